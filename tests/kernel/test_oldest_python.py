"""The collector, shipped as it is over ssh, traces on the oldest Python that it supports."""

import os
import shlex
import socket
import subprocess
from pathlib import Path

import pytest

from tests.kernel.support import tracing
from tests.kernel.test_changes import TABLE, about, changed, findings, lose

pytestmark = [pytest.mark.kernels("7.3", "6.1"), pytest.mark.quick_on("6.1")]

SERVER = "10.0.2.2"
OPEN_PORT, BLOCKED_PORT = 5000, 5001
RULES = f"""
table inet fw {{
    chain transit {{
        type filter hook forward priority 0
        udp dport {BLOCKED_PORT} drop
    }}
}}
"""


@pytest.fixture
def oldest_python():
    if not os.environ.get("PKTRACE_OLDEST_PYTHON"):
        pytest.skip("run by ./check kernel, which fetches the oldest Python")
    return os.environ["PKTRACE_OLDEST_PYTHON"]


def test_a_far_host_with_the_oldest_python_explains_a_delivery_and_a_drop(oldest_python, net, tmp_path):
    pid_file = tmp_path / "pid"
    python3 = tmp_path / "python3"
    python3.write_text(f'#!/bin/sh\necho $$ > {pid_file}\nexec {shlex.quote(oldest_python)} "$@"\n')
    python3.chmod(0o755)
    net.router.nft(RULES)
    sender = net.client.socket(socket.AF_INET, socket.SOCK_DGRAM)
    receiver = net.server.socket(socket.AF_INET, socket.SOCK_DGRAM)
    receiver.bind((SERVER, OPEN_PORT))
    receiver.settimeout(60)

    expression = f"udp dst portrange {OPEN_PORT}-{BLOCKED_PORT}"
    with tracing(expression, "--via", f"env PATH={tmp_path}:/usr/bin:/bin") as trace:
        collector = Path("/proc", pid_file.read_text().strip(), "exe").readlink()
        sender.sendto(b"blocked", (SERVER, BLOCKED_PORT))
        sender.sendto(b"open", (SERVER, OPEN_PORT))
        assert receiver.recv(16) == b"open"
        trace.wait_for(lambda packets: len(packets) >= 2)

    assert subprocess.check_output([collector, "--version"], text=True).startswith("Python 3.9.")
    verdicts = {packet["flow"]["dport"]: packet["verdict"] for packet in trace.matched}
    assert {port: verdict["kind"] for port, verdict in verdicts.items()} == {
        OPEN_PORT: "delivered",
        BLOCKED_PORT: "dropped",
    }
    assert verdicts[BLOCKED_PORT]["netns"] == "router"
    assert verdicts[BLOCKED_PORT]["rule"]["chain"] == "transit"
    assert trace.summary["complete"]


@pytest.mark.quick_on()
def test_a_far_host_with_the_oldest_python_names_a_change(net, oldest_python, tmp_path):
    (tmp_path / "python3").symlink_to(oldest_python)
    with tracing("--light", "udp", "--via", f"env PATH={tmp_path}:/usr/bin:/bin") as trace:
        net.router.run("ip route add blackhole 10.0.5.0/24")
        lose(trace, net.client, "10.0.5.1", 5000)
        net.router.nft(TABLE % "udp dport 5001 drop;")
        lose(trace, net.client, SERVER, 5001)

    assert "added the route blackhole 10.0.5.0/24" in changed(about(findings(trace), "10.0.5.1"))
    assert changed(about(findings(trace), ":5001 ")).startswith("nft[N] added this rule")
