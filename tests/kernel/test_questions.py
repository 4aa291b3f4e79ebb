"""What pktrace asks the host costs it little, and holds up no other packet."""

import contextlib
import os
import shutil
import subprocess

import pytest

from tests.kernel.support import tracing, wait_until
from tests.kernel.test_fates import SERVER


@contextlib.contextmanager
def nft_that_first(command, folder):
    """The real one, behind a script."""
    real, script = shutil.which("nft"), folder / "script"
    shutil.copy(real, folder / "nft")
    script.write_text(f'#!/bin/sh\n{command}\nexec {folder}/nft "$@"\n')
    script.chmod(0o755)
    subprocess.run(["mount", "--bind", script, real], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", real], check=True)


def with_port(port):
    return lambda packets: [p for p in packets if p["matched"] and p["flow"]["dport"] == port]


@pytest.mark.quick_on("6.1")
def test_a_slow_answer_delays_only_its_own_drop(net, tmp_path):
    net.warm_up()
    net.router.nft("table ip fw { chain c { type filter hook forward priority 0; udp dport 5001 drop; }; }")
    os.mkfifo(gate := tmp_path / "gate")
    receiver = net.server.bound(SERVER, 5002)
    with nft_that_first(f"touch {tmp_path}/asked; cat {gate}", tmp_path), tracing("udp") as trace:
        net.client.send(SERVER, 5001)
        wait_until((tmp_path / "asked").exists)
        net.client.send(SERVER, 5002)
        receiver.recv(100)
        trace.wait_for(with_port(5002))
        assert not with_port(5001)(trace.packets)

        gate.write_text("")
        [dropped] = trace.wait_for(with_port(5001))
    assert dropped["verdict"]["rule"]["text"] == "udp dport 5001 drop"


@pytest.mark.long
def test_a_flood_through_many_rules_starts_one_process(net, tmp_path):
    net.warm_up()
    ports = range(5000, 5100)
    rules = "".join(f"udp dport {port} drop; " for port in ports)
    net.router.nft(f"table ip fw {{ chain c {{ type filter hook forward priority 0; {rules} }}; }}")
    sender = net.client.socket()
    with nft_that_first(f"echo >> {tmp_path}/runs", tmp_path), tracing("udp") as trace:
        for port in [*ports] * 3:
            sender.sendto(b"hello", (SERVER, port))

    assert [p["verdict"]["rule"]["text"] for p in trace.matched] == [f"udp dport {n} drop" for n in ports] * 3
    assert (tmp_path / "runs").read_text() == "\n"
