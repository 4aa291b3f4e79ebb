"""Recordings of a real kernel: replayed, compared, and cut off."""

import json
import socket
import subprocess

import pytest

import pktrace as api
from tests.kernel.support import PKTRACE, pktrace, tracing

pytestmark = pytest.mark.quick_on("6.1")

SECRET = b"a payload that must stay out of the file"
QUERY = bytes.fromhex("1234 0100 0001 0000 0000 0000 04") + b"shop" + bytes.fromhex("00 0001 0001")
BLOCK = "table inet fw { chain forward { type filter hook forward priority 0; udp dport 9 drop; }; }"


def test_a_recording_replays_as_the_live_run_and_shows_where_a_killed_one_parts_from_it(net, tmp_path):
    good, bad = str(tmp_path / "good"), str(tmp_path / "bad")
    send = ("ip", "netns", "exec", "client", "bash", "-c", f"echo {SECRET.decode()} > /dev/udp/10.0.2.2/9")
    live = pktrace("udp port 9", "-w", good, "--", *send)
    replay = pktrace("report", good)

    assert "DROPPED in server" in live.stdout
    assert (replay.returncode, replay.stdout, replay.stderr) == (0, live.stdout, live.stderr)
    assert SECRET[:9] not in (tmp_path / "good").read_bytes()

    net.router.nft(BLOCK)
    argv = [*PKTRACE, "udp port 9", "--json", "--duration", "120", "-w", bad]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as process:
        try:
            records = map(json.loads, process.stdout)
            assert next(records)["type"] == "header"
            with net.client.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
                sender.sendto(b"x", ("10.0.2.2", 9))
            shown = next(record for record in records if record["type"] == "packet")
        finally:
            process.kill()

    *records, summary = map(json.loads, pktrace("report", bad, "--json").stdout.splitlines())
    assert [record for record in records if record["type"] == "packet"] == [shown]
    assert (summary["complete"], summary["stop_reason"]) == (False, "truncated")

    difference = pktrace("diff", good, bad)
    assert difference.returncode == 1
    assert "udp dport 9 drop" in difference.stdout
    assert difference.stdout.splitlines()[-1].startswith("1 difference.")


def test_a_night_ends_at_its_first_finding_and_report_finds_the_moment(net, tmp_path):
    """The finding is a silence, so only time settles it. Before it comes an ignored drop."""
    net.warm_up()
    net.router.nft(BLOCK)
    night = tmp_path / "night"
    options = "--stop-on", "finding", "--ignore", "firewall-rule", "-w", night, "--rotate-size", "64K"
    with tracing("udp", *options, "--rotate-total", "100M") as trace, net.server.bound("10.0.2.2", 7) as echo:
        sender = net.client.send("10.0.2.2", 9)
        while not night.with_name("night.2").exists():
            sender.sendto(b"hello", ("10.0.2.2", 7))
            echo.recv(100)
        trace.wait_for(lambda packets: len(packets) > 9)
        assert trace.process.poll() is None
        with net.server.bound("10.0.2.2", 53) as mute:
            net.client.send("10.0.2.2", 53, QUERY)
            mute.recv(100)
            trace.process.wait(60)

    assert (trace.summary["stop_reason"], trace.summary["findings"]) == ("finding", 1)
    (query,) = (each for each in trace.packets if each["flow"]["dport"] == 53)

    def causes(*arguments):
        lines = pktrace("report", night, "--json", "-q", "--ignore", "firewall-rule", *arguments).stdout
        records = map(json.loads, lines.splitlines())
        return [(each["type"], each["cause"]) for each in records if each["type"] in ("finding", "note")]

    assert causes("--since", query["time"]) == causes("--packet", query["id"]) == [("finding", "unanswered")]
    assert causes("--until", trace.packets[9]["time"]) == [("note", "firewall-rule")]


def test_the_api_waits_for_a_finding_that_only_time_settles(net):
    net.warm_up()
    with api.trace("udp port 53") as trace, net.server.bound("10.0.2.2", 53) as mute:
        with pytest.raises(TimeoutError, match="No finding was settled"):
            trace.wait_for_finding(0)
        net.client.send("10.0.2.2", 53, QUERY)
        mute.recv(100)
        assert trace.wait_for_finding(60).cause == "unanswered"
