"""A rotated recording reads as one. The reference is the same records in a single file."""

import gzip
import json
from pathlib import Path

import pytest

import pktrace
from pktrace.cli.main import main
from pktrace.stream.parts import JoinedReader
from pktrace.stream.recording import RecordingReader, RecordingWriter, Rotation
from pktrace.stream.records import Kind, Names, Outcome, Record, Settings
from tests.unit import streams

SAMPLES = Path(__file__).parent / "samples"


def records_of(name):
    with RecordingReader(str(SAMPLES / name)) as reader:
        return list(reader.records())


def written(path, records, rotation=None, hosts=1):
    writer = RecordingWriter(str(path), Settings(hosts), rotation)
    for source, record in records:
        writer.write(source, record)
    writer.finish(Outcome("signal"))
    return path


def spread(name):
    """With a part's worth of padding after each batch of packets, so that conversations span parts."""
    records = records_of(name)
    size = 2 * sum(len(record.payload) + 16 for _, record in records if record.kind <= Kind.NAMES)
    padding = (0, Record(100, bytes(size)))
    return [each for one in records for each in ((one, padding) if one[1].kind == Kind.EVENTS else (one,))]


@pytest.fixture
def run(capfd):
    return lambda *arguments: (main(list(map(str, arguments))), *capfd.readouterr())


@pytest.fixture
def night(tmp_path):
    path = written(tmp_path / "night", spread("http-lossy.pktrace"), Rotation(1000, 1 << 30))
    assert path.with_name("night.4").exists()
    return path


def summary_of(run, path):
    code, out, _ = run("report", path, "--json", "-q")
    assert code == 0
    return json.loads(out.splitlines()[-1])


@pytest.mark.parametrize(
    "name", ["v1.pktrace", "v3.pktrace", "http-lossy.pktrace", "pair-firewalled.pktrace"]
)
@pytest.mark.filterwarnings("ignore:pktrace. The kernel skipped")
def test_the_parts_give_what_one_file_gives(run, tmp_path, name):
    whole = written(tmp_path / "whole", spread(name))
    night = written(tmp_path / "night", spread(name), Rotation(1000, 1 << 30))

    assert (tmp_path / "night.1").exists()
    assert run("report", night, "--json") == run("report", whole, "--json")
    assert run("diff", whole, night, "--json")[0] == run("diff", whole, whole, "--json")[0]
    assert [each.id for each in pktrace.read(night).packets] == [
        each.id for each in pktrace.read(whole).packets
    ]


def test_what_a_part_repeats_comes_once_for_each_of_several_hosts(tmp_path):
    records = [(host, streams.start(host=f"node{host}")) for host in (0, 1)]
    for number in range(600):
        names = Names(sockets={number: (1, "a")}) if number % 9 else Names(namespaces={1: f"ns{number % 2}"})
        records += [(number % 2, Record.of(Kind.NAMES, names)), (0, Record(Kind.EVENTS, bytes(number)))]
    night = written(tmp_path / "night", records, Rotation(2000, 1 << 30), hosts=2)

    with JoinedReader(str(night)) as reader:
        assert len(reader.older) > 5 and list(reader.records()) == records
        assert (reader.lacks, reader.outcome.stop_reason, reader.consumed) == (None, "signal", reader.size)


def test_parts_are_found_when_gzipped_and_through_a_link(run, night, tmp_path):
    expected = summary_of(run, night)
    for part in (night, night.with_name("night.2")):
        part.with_name(f"{part.name}.gz").write_bytes(gzip.compress(part.read_bytes()))
        part.unlink()
    (tmp_path / "latest").symlink_to("night.gz")

    assert summary_of(run, tmp_path / "night.gz") == summary_of(run, tmp_path / "latest") == expected


def test_an_older_part_is_read_alone(run, night):
    summary = summary_of(run, f"{night}.3")
    assert 0 < summary["packets"] < summary_of(run, night)["packets"]
    assert (summary["complete"], summary["stop_reason"]) == (False, "rotated")


def test_parts_that_rotation_has_deleted_are_said(run, night):
    for number in (1, 2):
        night.with_name(f"night.{number}").unlink()

    summary = summary_of(run, night)
    assert not summary["complete"] and "parts 1 to 2 are gone" in summary["remarks"][-1]
    assert "parts 1 to 2 are gone" in run("report", night, "-q")[2]
    assert run("report", night, "--expect", "not-through:ip_error")[0] == 4


@pytest.mark.parametrize("is_replaced", [False, True])
def test_nothing_is_joined_across_a_missing_part_or_one_of_another_run(run, night, tmp_path, is_replaced):
    (tmp_path / "night.3").unlink()
    if is_replaced:
        start, *rest = spread("http-lossy.pktrace")
        later = Record(Kind.START, json.dumps({**json.loads(start[1].payload), "time": 7}).encode())
        written(tmp_path / "other", [(0, later), *rest], Rotation(1000, 1 << 30))
        (tmp_path / "other.3").rename(tmp_path / "night.3")

    summary = summary_of(run, night)
    remark = summary["remarks"][-1]
    assert ("night.3 is not part 3 of this trace" if is_replaced else "part 3 is missing") in remark
    assert f"{night}.1 to {night}.2 had to be left out" in remark and not summary["complete"]
    for number in (1, 2):
        (tmp_path / f"night.{number}").unlink()
    assert summary["packets"] == summary_of(run, night)["packets"] > 0


@pytest.mark.parametrize(("ending", "words"), [(b"", "was cut off"), (b"x" * 99, "is damaged")])
def test_a_spoiled_part_is_named(run, night, ending, words):
    part = night.with_name("night.2")
    part.write_bytes(part.read_bytes()[:-99] + ending)

    code, _, error = run("report", night, "-q")
    assert code == 2 and f"{part} {words}" in error


def test_no_output_overwrites_a_part(run, night):
    code, _, error = run("report", night, "--html", f"{night}.1")
    assert code == 2 and "would overwrite a part of the recording" in error
