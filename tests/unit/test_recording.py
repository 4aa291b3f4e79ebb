"""The file format, apart from what the records mean."""

import json
import os
import re
import struct
import zlib
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pktrace.errors import TraceBroke, UsageError
from pktrace.stream.framing import Decoder, encode
from pktrace.stream.recording import RecordingReader, RecordingWriter, Rotation
from pktrace.stream.records import Kind, Outcome, Record, Settings

START = Record.of(Kind.START, {})
RECORDS = [START, Record.of(Kind.NAMES, {"a": {}}), Record(Kind.EVENTS, b"hops"), Record.of(Kind.END, {})]


def write(path, records=RECORDS, rotation=None):
    writer = RecordingWriter(str(path), Settings(), rotation)
    for record in records:
        writer.write(0, record)
    writer.finish(Outcome("command", 7))
    return path


def read(path):
    with RecordingReader(str(path)) as reader:
        return [record for _, record in reader.records()], reader.outcome


def frames_by_the_docs(data):
    """Each frame's kind, payload and end, read as docs/outputs.md says."""
    assert data[:16] == b"\x89PKTRACE\r\n\x1a\n\x03\0\0\0"
    at = 16
    while at < len(data):
        kind, host, length, checksum, head_checksum = struct.unpack_from("<BBxxIII", data, at)
        payload = data[at + 16 : at + 16 + length]
        assert (host, checksum, head_checksum) == (0, zlib.crc32(payload), zlib.crc32(data[at : at + 12]))
        at += 16 + length
        yield kind, payload, at


def test_the_format_is_as_documented(tmp_path):
    first, *middle, last = frames_by_the_docs(write(tmp_path / "r").read_bytes())
    assert (first[0], json.loads(first[1])) == (
        128,
        {"hosts": 1, "families": None, "part": 1, "skips_routine": False, "probe": None},
    )
    assert [frame[:2] for frame in middle] == RECORDS
    assert (last[0], json.loads(last[1])) == (129, {"stop_reason": "command", "command_exit": 7})


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 255), st.binary(max_size=40))), st.integers(1, 50))
def test_frames_survive_any_chunking(items, step):
    sent = [(host, Record(Kind.EVENTS, payload)) for host, payload in items]
    data = b"".join(encode(record, host) for host, record in sent)
    decoder, received = Decoder(), []
    for at in range(0, len(data), step):
        decoder.feed(data[at : at + step])
        received += decoder.frames()
    assert received == sent


def test_a_file_cut_anywhere_opens_up_to_its_last_whole_record(tmp_path):
    data = write(tmp_path / "r").read_bytes()
    ends = [end for kind, _, end in frames_by_the_docs(data) if kind < 128]
    for length in range(len(data)):
        (tmp_path / "r").write_bytes(data[:length])
        if length < ends[0]:
            with pytest.raises(UsageError, match="holds no trace"):
                read(tmp_path / "r")
        else:
            assert read(tmp_path / "r") == (RECORDS[: sum(end <= length for end in ends)], None)


def test_a_change_to_any_byte_is_refused(tmp_path):
    data = write(tmp_path / "r").read_bytes()
    for at in range(len(data)):
        (tmp_path / "r").write_bytes(data[:at] + bytes([data[at] ^ 0x10]) + data[at + 1 :])
        with pytest.raises(UsageError):
            read(tmp_path / "r")


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (b"\x89PKTRACE\r\n\x1a\n\x04\0\0\0", "newer pktrace"),
        (b"\x89PKTRACE\n\x1a\n\x01\0\0\0", "binary mode"),
        (b"\x1f\x8b\x08", "zcat"),
        (b'{"type": "header"}', "not a pktrace recording"),
    ],
)
def test_a_foreign_file_is_recognised(tmp_path, start, message):
    (tmp_path / "r").write_bytes(start + bytes(32))
    with pytest.raises(UsageError, match=message):
        read(tmp_path / "r")


def test_rotation_keeps_the_newest_parts_under_the_cap_and_each_reads_alone(tmp_path):
    events = [Record(Kind.EVENTS, b"%100d" % number) for number in range(300)]
    write(tmp_path / "r", RECORDS[:2] + events, Rotation(2000, 7000))

    older = sorted(tmp_path.glob("r.*"), key=lambda path: int(path.suffix[1:]))
    sizes = [path.stat().st_size for path in [*older, tmp_path / "r"]]
    assert (len(older), max(sizes) <= 2000, sum(sizes) <= 7000) == (2, True, True)
    kept = []
    for path in [*older, tmp_path / "r"]:
        records, outcome = read(path)
        assert records[:2] == RECORDS[:2]
        assert outcome.stop_reason == ("rotated" if path in older else "command")
        kept += records[2:]
    assert kept == events[-len(kept) :]


def rotated(path, name, count, rotation=Rotation(2000, 1 << 20)):  # noqa: B008
    start = Record.of(Kind.START, {"host": name})
    return write(path, [start, *[Record(Kind.EVENTS, bytes(100))] * count], rotation)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("rotation", [Rotation(2000, 1 << 20), None])
def test_a_recording_replaces_every_part_of_the_one_before_and_no_other_file(tmp_path, rotation):
    rotated(tmp_path / "r", "first", 200)
    for name in ("r.01", "r.1.gz", "r.20261231", "rr.1", "r1"):
        (tmp_path / name).write_bytes((tmp_path / "r.1").read_bytes())
    others = {
        name: data for name, data in contents(tmp_path).items() if not re.fullmatch(r"r(\.[1-9]\d?)?", name)
    }

    rotated(tmp_path / "r", "second", 40, rotation)

    now = contents(tmp_path)
    assert {name: now.pop(name) for name in others} == others and len(others) == 5
    assert sorted(now) == (["r", "r.1", "r.2"] if rotation else ["r"])
    assert all(b"second" in data for data in now.values())


@pytest.mark.parametrize(
    "put_in_the_way",
    [
        lambda folder: (folder / "r.1").write_text("notes"),
        lambda folder: write(folder / "r.1"),
        lambda folder: (folder / "r.9").write_bytes((folder / "r").read_bytes()),
        lambda folder: (folder / "r").unlink(),
        lambda folder: rotated(folder / "x", "other", 40).with_name("x.1").rename(folder / "r.1"),
    ],
)
def test_a_file_that_is_only_named_like_a_part_is_neither_lost_nor_mixed_in(tmp_path, put_in_the_way):
    rotated(tmp_path / "r", "first", 20)
    put_in_the_way(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(UsageError, match=r"need the name of \S+/r\.[19]") as refusal:
        rotated(tmp_path / "r", "second", 40)
    assert contents(tmp_path) == before

    name = re.search(r"r\.[19]", str(refusal.value))[0]
    write(tmp_path / "r")
    assert (tmp_path / name).read_bytes() == before[name]


def test_a_file_that_comes_in_the_way_later_is_not_overwritten(tmp_path):
    writer = RecordingWriter(str(tmp_path / "r"), Settings(), Rotation(2000, 7000))
    writer.write(0, START)
    (tmp_path / "r.1").write_text("notes")
    with pytest.raises(TraceBroke, match="in the way"):
        for _ in range(40):
            writer.write(0, Record(Kind.EVENTS, bytes(100)))
    assert (tmp_path / "r.1").read_text() == "notes"


def test_a_long_rotation_does_not_repeat_the_owner_of_every_socket_ever_seen(tmp_path):
    owners = [Record.of(Kind.NAMES, {"sockets": {inode: [1, "sshd"]}}) for inode in range(5000)]
    write(tmp_path / "r", RECORDS[:2] + owners, Rotation(40_000, 200_000))

    records, _ = read(tmp_path / "r")
    assert records[:2] == RECORDS[:2]
    assert records[2:] == owners[2 - len(records) :]
    assert 256 <= len(records) < 1000


def test_an_old_file_is_replaced_and_not_written_through(tmp_path):
    (tmp_path / "r").write_text("old")
    (tmp_path / "r").chmod(0o666)
    os.link(tmp_path / "r", tmp_path / "link")
    assert write(tmp_path / "r").stat().st_mode & 0o777 == 0o600
    assert (tmp_path / "link").read_text() == "old"


@pytest.mark.parametrize("early", [True, False])
def test_another_users_link_is_refused_whenever_it_appears(tmp_path, monkeypatch, early):
    (tmp_path / "victim").write_text("old")
    writer = None if early else RecordingWriter(str(tmp_path / "r"), Settings())
    (tmp_path / "r").symlink_to("victim")
    owner = SimpleNamespace(st_mode=os.lstat(tmp_path / "r").st_mode, st_uid=os.geteuid() + 1)
    with monkeypatch.context() as patch, pytest.raises(UsageError, match="another user's"):
        patch.setattr(os, "lstat", lambda _path: owner)
        writer.write(0, START) if writer else RecordingWriter(str(tmp_path / "r"), Settings())
    assert (tmp_path / "victim").read_text() == "old"
