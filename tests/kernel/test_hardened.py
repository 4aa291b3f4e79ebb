"""Hosts that hide their addresses, and advice that must help."""

import fcntl
import json
import os
import struct
import subprocess
from pathlib import Path

import pytest

from tests.kernel.support import FLAVOUR, PKTRACE, pktrace, tracing

RESTRICTION = Path("/proc/sys/kernel/kptr_restrict")
TUNSETIFF, IFF_TAP, IFF_NAPI_FRAGS, IFF_NO_PI = 0x400454CA, 0x2, 0x30, 0x1000


def receive_in_page_fragments(side, port):
    """As many drivers hand it over: all but the Ethernet header is in a page."""
    ip = struct.pack(">BxH4xBBH4B4B", 0x45, 28, 64, 17, 0, 10, 9, 0, 2, 10, 9, 0, 1)
    with side.entered(), open("/dev/net/tun", "r+b", buffering=0) as tap:
        fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH", b"tap0", IFF_TAP | IFF_NAPI_FRAGS | IFF_NO_PI))
        side.run("ip link set tap0 up")
        os.writev(tap.fileno(), [b"\xff" * 6 + b"\2" * 6 + b"\x08\0", ip + struct.pack(">4H", 1, port, 8, 0)])


@pytest.fixture
def hidden_addresses():
    before = RESTRICTION.read_text()
    RESTRICTION.write_text("2")
    yield
    RESTRICTION.write_text(before)


@pytest.mark.kernels("6.12", "7.3")
@pytest.mark.quick_on("6.12")
def test_with_hidden_addresses_nothing_is_missing(net, hidden_addresses):
    net.warm_up()
    net.router.run("iptables-legacy -A FORWARD -p udp --dport 5001 -j DROP")
    with tracing("udp dst port 5000 or udp dst port 5001", "--no-cache") as trace:
        receive_in_page_fragments(net.server, 5000)
        net.client.send("10.0.2.2", 5001)

    paged, dropped = sorted(trace.matched, key=lambda packet: packet["flow"]["dport"])
    assert paged["hops"][0]["function"] == "napi_gro_frags_entry"
    assert dropped["sender"]["pid"] == os.getpid()
    assert "--dport 5001 -j DROP" in dropped["verdict"]["rule"]["text"]
    assert [notice for notice in trace.notices if "kernel" in notice and "one by one" not in notice] == []


@pytest.mark.kernels("6.1")
def test_where_ftrace_lists_no_addresses_the_advice_is_what_helps(hidden_addresses):
    refused = pktrace("--no-cache", "--duration", 0.1)
    assert refused.returncode == 3 and "tracefs" not in refused.stderr, refused.stderr

    subprocess.run(refused.stderr.split("`")[1].split(), check=True)
    assert pktrace("--duration", 0.1).returncode == 0


@pytest.mark.quick_on()
def test_what_a_start_without_tracefs_found_is_not_kept_for_later_ones():
    def listed(*prefix):
        command = [*prefix, *PKTRACE, "functions", "--json"]
        lines = subprocess.run(command, capture_output=True, check=True).stdout.splitlines()
        return sorted((row["function"], row["not_attached"] or "") for row in map(json.loads, lines))

    def forget():
        subprocess.run(["rm", "-rf", "/run/pktrace"], check=True)

    forget()
    fresh = listed()
    forget()
    listed("unshare", "-m", "sh", "-c", 'umount -l /sys/kernel/tracing /sys/kernel/debug; exec "$@"', "sh")
    guessed = Path("/run/pktrace/functions").read_bytes()
    assert listed() == fresh and Path("/run/pktrace/functions").read_bytes() != guessed


@pytest.mark.quick_on()
def test_doctor_names_the_back_end_that_a_trace_takes():
    result = pktrace("doctor")
    with tracing("icmp", "--light") as trace:
        backend = trace.header["backend"]

    assert result.returncode == 0 and "This host can trace." in result.stdout, result.stdout
    assert ["ok", backend] in [line.split()[:2] for line in result.stdout.splitlines()]
    if FLAVOUR == "arm64":
        assert "only for x86-64" in result.stdout and "x86_64" in pktrace("kmod", "build").stderr
