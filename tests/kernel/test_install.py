"""Each way of installing gives a pktrace that traces without the checkout. ./check makes the installs."""

import json
import os
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.kernels("7.3")

CHECKOUT = Path(__file__).resolve().parents[2]
# Empty folders cover the checkout's code, so that nothing can come from there.
TRACE_A_PING = """
for folder in pktrace bpf kmod; do mount -t tmpfs hidden "$1/$folder"; done
ip link set lo up
exec "$2/bin/pktrace" --json --filter 'icmp[icmptype] == icmp-echo' -- ping -n -c 1 127.0.0.1
"""


@pytest.fixture(params=["checkout", "wheel", "git"])
def installed(request):
    if not os.environ.get("PKTRACE_INSTALLS"):
        pytest.skip("run by ./check kernel 7.3, which makes the installs")
    return Path(os.environ["PKTRACE_INSTALLS"], request.param)


def test_an_installed_pktrace_traces_from_another_folder(installed, tmp_path):
    result = subprocess.run(
        ["unshare", "--mount", "--net", "sh", "-ec", TRACE_A_PING, "sh", CHECKOUT, installed],
        env={**os.environ, "PYTHONPATH": str(installed)},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=180,
    )

    assert result.returncode == 0, result.stderr
    records = [json.loads(line) for line in result.stdout.splitlines()]
    [request] = [r for r in records if r["type"] == "packet" and r["matched"] and r["parent"] is None]
    assert (request["flow"]["proto"], request["flow"]["dst"]) == ("icmp", "127.0.0.1")
    assert "icmp_rcv" in [hop["function"] for hop in request["hops"]]
    assert records[-1]["complete"]


def test_an_install_has_the_module_sources_and_no_path_of_the_build_machine(installed):
    package = installed / "pktrace"
    assert list(package.glob("kmod_source/*.c"))
    assert (package / "watch/watch.bpf.o").exists() and (package / "watch/pktrace-watch.service").exists()
    compiled = (package / "collect/pktrace.bpf.o").read_bytes()
    assert b"\0" + bytes(CHECKOUT) not in compiled
    assert b"/tmp/" not in compiled
    assert b"site-packages" not in compiled
