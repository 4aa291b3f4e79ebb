"""--pcapng, read back by tshark."""

import io
import json
import random
import re
import struct
import subprocess

import pytest

from pktrace.model import Change, Family, Link, Tick
from pktrace.output.formats.pcapng import PcapngOutput
from tests.unit import builders as b
from tests.unit.stand_ins import SAMPLE

WARNING = 0x600000  # Wireshark's PI_WARN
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
    assert numbers == ["#1", "#2", "#4", "#5", "#6", "#2"]
    assert not any("_ws.malformed" in frame for frame in frames)


def test_a_frame_has_nanoseconds_its_place_and_its_story(frames):
    drop = frames[0]
    assert (drop["frame.time_epoch"], drop["frame.interface_name"]) == ("1798207327.113204118", "client/eth0")
    for part in ("DROPPED in router", "handle 7: tcp dport 80 drop", "ip_forward > nf_hook_slow"):
        assert part in drop["frame.comment"]


def test_a_rewrite_shows_on_both_sides_with_the_true_length(frames):
    names = ("frame.interface_name", "ip.dst", "frame.len", "frame.cap_len")
    assert [[frame[name] for name in names] for frame in (frames[1], frames[-1])] == [
        ["router/left", "10.96.0.10", "942", "42"],
        ["server/eth0", "10.0.2.2", "942", "42"],
    ]


def test_hostile_and_overlong_text_stays_text(frames):
    assert "x1b" in frames[3]["frame.interface_name"]
    assert b.controls(frames[3]["frame.interface_name"] + frames[3]["frame.comment"]) == set()
    assert "DROPPED" in frames[4]["frame.comment"]


def test_an_empty_trace_opens(tmp_path):
    assert dissected(tmp_path, b.trace()) == []


def tshark(path, *arguments):
    command = [b.program("tshark"), "-n", "-r", path, *arguments]
    return subprocess.run(command, capture_output=True, check=True, text=True).stdout.splitlines()


@pytest.mark.parametrize("sample", ["http-6.1", "pair-good", "bulk"])
def test_wiresharks_tools_take_a_healthy_trace_and_flag_nothing(cli, sample):
    """bulk has downloads through NAT and a tunnel, cut into segments on the way, beside a running tcpdump."""
    [recording], capture = SAMPLE.parent.glob(f"{sample}.pktrace*"), cli.folder / "p"
    capture.write_text("old")
    assert cli.run("report", recording, "-q", "--pcapng", capture).returncode == 0

    rows = [
        line.split("\t")
        for line in tshark(capture, "-Tfields", "-etcp.analysis.flags", "-e_ws.expert.severity")
    ]
    assert len(rows) > 10 and not any(flags for flags, _ in rows)
    assert max(int(level) for _, levels in rows for level in levels.split(",")) < WARNING
    reorder = [b.program("reordercap"), capture, cli.folder / "sorted"]
    assert subprocess.check_output(reorder, text=True) == f"{len(rows)} frames, 0 out of order\n"


def at(seconds):
    return b.START_NS + int(seconds * 1e9)


def blocks(data):
    """Each block's type and content."""
    found = []
    while data:
        kind, length = struct.unpack_from("<II", data)
        assert data[length - 4 : length] == data[4:8]
        found.append((kind, data[:length]))
        data = data[length:]
    return found


def written(stream):
    """The id and the verdict at the start of each frame's comment."""
    comments = (
        re.search(rb"#(\d+)[^:]*: ([A-Z]+)", block) for kind, block in blocks(stream.getvalue()) if kind == 6
    )
    return [(int(each[1]), each[2].decode()) for each in comments]


def test_a_pipe_gets_each_frame_soon_and_in_order_and_hears_of_a_late_drop():
    stream = io.BytesIO()
    output = PcapngOutput(stream, is_watched=True)
    waits = [b.family(number, verdict=b.PENDING, waiting=True, time_ns=at(number / 10)) for number in (1, 2)]
    b.play(output, [b.header(), b.family(3, time_ns=at(0.3)), Tick(at(0.4)), *waits, Tick(at(2))])
    assert written(stream) == [(1, "PENDING"), (2, "PENDING"), (3, "DELIVERED")]

    b.play(output, [b.dropped(1, time_ns=at(0.1)), b.family(2, time_ns=at(0.2)), b.summary()])
    assert written(stream)[3:] == [(1, "DROPPED")]


def test_a_file_waits_for_the_verdict_of_a_packet_that_lives_long():
    stream = io.BytesIO()
    waits = b.family(1, verdict=b.PENDING, waiting=True)
    events = [b.header(), b.family(2, time_ns=at(1)), waits, Tick(at(30)), b.dropped(1), Tick(at(31))]
    b.play(PcapngOutput(stream), events)
    assert written(stream) == [(1, "DROPPED"), (2, "DELIVERED")]


def test_no_more_is_held_than_the_limit_though_a_packet_waits(monkeypatch):
    monkeypatch.setattr("pktrace.output.formats.frames.MAX_HELD_BYTES", 10_000)
    stream = io.BytesIO()
    later = [b.family(number, time_ns=at((number ^ 1) / 1e6)) for number in range(2, 200)]
    b.play(PcapngOutput(stream), [b.header(), b.family(1, verdict=b.PENDING, waiting=True), *later])
    numbers = [number for number, _ in written(stream)]
    assert len(numbers) > 180 and numbers == [1, *(number ^ 1 for number in range(2, len(numbers) + 1))]


def test_a_copy_is_told_in_its_originals_comment_and_a_retransmission_is_not(tmp_path):
    copy = b.packet(2, b.DROPPED_PATH, b.FIREWALLED, parent=1, relation="clone")
    again = b.packet(3, parent=1, relation="clone", links=(Link("retransmits", 1),), time_ns=at(1))
    first, second = dissected(tmp_path, b.trace(Family([b.packet(1), copy, again])))
    assert re.match(r"#1: DELIVERED.*\n#2, clone of #1: DROPPED", first["frame.comment"], re.DOTALL)
    assert second["frame.comment"].startswith("#3")


@pytest.mark.parametrize("seed", range(5))
def test_putting_the_interfaces_first_moves_nothing_else(monkeypatch, seed):
    monkeypatch.setattr("pktrace.output.formats.pcapng._MOVE_BYTES", 100)
    rng, stream, events = random.Random(seed), io.BytesIO(), []
    for number in range(1, 40):
        path = f"client eth{rng.randrange(2 * seed + 1)}: ip_output"
        events += [b.family(number, path, time_ns=at(number * 10)), Tick(at(number * 10 + 9))]
    stream.write(b"before")
    output = b.play(PcapngOutput(stream), b.trace(*events))
    section, *rest = blocks(stream.getvalue()[6:])

    output.put_interfaces_first(stream)

    assert stream.getvalue()[:6] == b"before"
    assert blocks(stream.getvalue()[6:]) == [section, *sorted(rest, key=lambda block: block[0] != 1)]
