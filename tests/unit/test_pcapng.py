"""--pcapng, read back by tshark."""

import json
import subprocess

import pytest

from pktrace.model import Change, Family
from pktrace.output.pcapng import PcapngOutput
from tests.unit import builders as b

FIELDS = "frame.time_epoch frame.interface_name frame.comment frame.len frame.cap_len ip.dst _ws.malformed"


def dissected(folder, events):
    path = folder / "trace.pcapng"
    with path.open("wb") as stream:
        b.play(PcapngOutput(stream), events)
    command = [b.program("tshark"), "-n", "-r", path, "-T", "json", *(f"-e{name}" for name in FIELDS.split())]
    frames = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return [{name: values[0] for name, values in frame["_source"]["layers"].items()} for frame in frames]


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    service = b.DNS._replace(dst="10.96.0.10")
    translated = b.family(
        2,
        "router left: ip_rcv | server eth0: udp_rcv",
        headers=b.headers(service, payload=900),
        last_headers=b.headers(b.DNS, payload=900),
        changes=(Change(1, "rewrite", service, b.DNS),),
    )
    cloned = Family([b.packet(3, "client -: tcp_connect", b.SPLIT), b.packet(4, parent=3, relation="clone")])
    wordy = b.family(6, verdict=b.FIREWALLED._replace(explanation="é" * 70000))
    early, headless = b.dropped(1, waiting=True), b.family(7, flow=None)
    events = b.trace(early, b.dropped(1), translated, cloned, b.hostile_family(5), wordy, headless)
    return dissected(tmp_path_factory.mktemp("pcapng"), events)


def test_each_packet_is_one_frame_and_a_rewritten_one_two(frames):
    numbers = [frame["frame.comment"][:2] for frame in frames]
    assert numbers == ["#1", "#2", "#2", "#4", "#5", "#6"]
    assert not any("_ws.malformed" in frame for frame in frames)


def test_a_frame_has_nanoseconds_its_place_and_its_story(frames):
    drop = frames[0]
    assert (drop["frame.time_epoch"], drop["frame.interface_name"]) == ("1798207327.113204118", "client/eth0")
    for part in ("DROPPED in router", "handle 7: tcp dport 80 drop", "ip_forward > nf_hook_slow"):
        assert part in drop["frame.comment"]


def test_a_rewrite_shows_on_both_sides_with_the_true_length(frames):
    names = ("frame.interface_name", "ip.dst", "frame.len", "frame.cap_len")
    assert [[frame[name] for name in names] for frame in frames[1:3]] == [
        ["router/left", "10.96.0.10", "942", "42"],
        ["server/eth0", "10.0.2.2", "942", "42"],
    ]


def test_hostile_and_overlong_text_stays_text(frames):
    assert "x1b" in frames[4]["frame.interface_name"]
    assert b.controls(frames[4]["frame.interface_name"] + frames[4]["frame.comment"]) == set()
    assert "DROPPED" in frames[5]["frame.comment"]


def test_an_empty_trace_opens(tmp_path):
    assert dissected(tmp_path, b.trace()) == []
