"""A real kernel whose description of nftables is not the one that pktrace knows."""

import subprocess
from pathlib import Path

import pytest

from tests.kernel.support import tracing

TYPES = Path("/sys/kernel/btf/nf_tables")


@pytest.mark.kernels("6.17")
def test_no_rule_is_named_from_an_unknown_layout(net, tmp_path):
    """RHEL 9.2 has rules_gen_0 in place of blob_gen_0."""
    net.warm_up()
    net.router.nft("""table ip fw {
        chain forward { type filter hook forward priority 0; policy drop; udp dport 6999 drop; }
    }""")
    types = TYPES.read_bytes()
    assert b"blob_gen_0\0" in types
    (tmp_path / "types").write_bytes(types.replace(b"blob_gen_0\0", b"rule_gen_0\0"))
    subprocess.run(["mount", "--bind", tmp_path / "types", TYPES], check=True)
    try:
        with tracing("udp dst port 6999") as trace:
            net.client.send("10.0.2.2", 6999)
            [packet] = trace.wait_for(lambda packets: packets)
    finally:
        subprocess.run(["umount", TYPES], check=True)

    verdict = packet["verdict"]
    assert (verdict["cause"], verdict["rule"]) == ("firewall", None)
    assert "a form that pktrace does not know" in verdict["explanation"]
    assert "rules of nftables" in str(trace.notices)
