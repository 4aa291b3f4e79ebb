"""Recordings of a real kernel: replayed, compared, and cut off."""

import json
import socket
import subprocess

import pytest

from tests.kernel.support import PKTRACE, pktrace

pytestmark = pytest.mark.quick_on("6.1")

SECRET = b"a payload that must stay out of the file"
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
