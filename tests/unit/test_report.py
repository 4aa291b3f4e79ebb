"""`report` and `diff` on a recording of format 1 from a real kernel, whole and spoiled."""

import json
import random
import shutil
from pathlib import Path

import pytest

from pktrace.analysis import judge as builder
from pktrace.cli.main import main
from pktrace.stream.recording import RecordingReader, RecordingWriter
from pktrace.stream.records import Kind, Outcome, Record, Settings

SAMPLE = Path(__file__).parent / "samples/v1.pktrace"
ODD_VALUES = [None, True, -1, 2**70, 1.5, "", "\x1b[2J", [], [None], {}, {"1": None}]


@pytest.fixture
def report(capfd):
    def run(*arguments):
        code = main(["report", *map(str, arguments)])
        return code, *capfd.readouterr()

    return run


@pytest.fixture
def packets(report):
    def run(*arguments):
        code, out, _ = report(*arguments, "--json")
        header, *records, summary = map(json.loads, out.splitlines())
        found = [record for record in records if record["type"] == "packet"]
        assert (code, header["type"], summary["packets"]) == (0, "header", len(found))
        return found

    return run


def sample_records(sample=SAMPLE):
    with RecordingReader(str(sample)) as reader:
        return [record for _, record in reader.records()]


def rewrite(path, records):
    writer = RecordingWriter(str(path), Settings())
    for record in records:
        writer.write(0, record)
    writer.finish(Outcome("signal"))
    return path


def test_a_filter_picks_from_the_recording(packets):
    everything = packets(SAMPLE)
    tcp = {packet["id"] for packet in everything if packet["flow"] and packet["flow"]["proto"] == "tcp"}
    assert tcp
    assert {packet["id"] for packet in packets(SAMPLE, "tcp") if packet["matched"]} == tcp
    assert packets(SAMPLE, "udp port 1") == []


def test_format_2_keeps_evidence_rules_and_context(packets):
    """The sample is the case hairpin-port on Linux 7.3."""
    found = packets(SAMPLE.with_name("v2.pktrace"))
    drops = [packet for packet in found if packet["verdict"]["kind"] == "dropped"]

    assert (len(found), len(drops), "solicitation" in {packet["context"] for packet in found}) == (5, 2, True)
    for packet in drops:
        assert (packet["verdict"]["cause"], packet["verdict"]["subcause"]) == ("no-target", "hairpin-off")
        assert {"function": "br_forward", "name": "hairpin", "value": 0} in packet["verdict"]["evidence"]
        assert packet["changes"][0]["rule"]["text"] == "ip daddr 10.96.0.10 dnat to 10.0.1.2"


def test_drops_keeps_every_drop_and_little_else(packets):
    def drops(found):
        return [packet for packet in found if packet["verdict"]["kind"] == "dropped"]

    assert drops(packets(SAMPLE, "--drops")) == drops(packets(SAMPLE)) != []
    assert len(packets(SAMPLE, "--drops")) < len(packets(SAMPLE))


def test_filter_func_narrows_hops_and_keeps_packets(packets):
    narrowed = packets(SAMPLE, "--filter-func", "ip_rcv|ip_output")
    assert {hop["function"] for packet in narrowed for hop in packet["hops"]} == {"ip_rcv", "ip_output"}
    assert [packet["verdict"] for packet in narrowed] == [packet["verdict"] for packet in packets(SAMPLE)]


def test_expectations_can_be_checked_afterwards(report):
    assert report(SAMPLE, "--expect", "any dropped")[0] == 0
    assert report(SAMPLE, "--expect", "no-drops")[0] == 1


def test_a_recording_is_not_overwritten_by_its_own_report(report, tmp_path):
    copy = shutil.copy(SAMPLE, tmp_path)
    assert report(copy, "--html", copy)[0] == 2
    assert Path(copy).read_bytes() == SAMPLE.read_bytes()


def test_a_recording_that_was_cut_off_says_so_and_proves_nothing(report, tmp_path):
    (tmp_path / "r").write_bytes(SAMPLE.read_bytes()[:-200])
    code, out, err = report(tmp_path / "r", "--expect", "not-through:no_such_function")
    assert (code, out[:1], "was cut off" in err) == (4, "#", True)


def test_diff_exits_1_only_for_a_difference(capfd, tmp_path):
    empty = [record for record in sample_records() if record.kind not in (Kind.EVENTS, Kind.WAITING)]
    assert main(["diff", str(SAMPLE), str(SAMPLE)]) == 0
    assert main(["diff", str(SAMPLE), str(rewrite(tmp_path / "r", empty))]) == 1
    assert main(["diff", str(SAMPLE), str(tmp_path / "missing")]) == 2


def with_an_odd_value(value, rng):
    if not isinstance(value, (dict, list)) or not value or rng.random() < 0.15:
        return rng.choice(ODD_VALUES)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value[key] = with_an_odd_value(value[key], rng)
    return value


def spoil(record, rng):
    if record.kind not in (Kind.EVENTS, Kind.WAITING):
        return Record(record.kind, json.dumps(with_an_odd_value(json.loads(record.payload), rng)).encode())
    payload = bytearray(record.payload)
    for _ in range(rng.choice([1, 5, 50]) if payload else 0):
        payload[rng.randrange(len(payload))] = rng.choice([0, 1, 0x1B, 0xFF, rng.randrange(256)])
    return Record(record.kind, bytes(payload[: rng.choice([None, None, len(payload) // 2])]))


@pytest.mark.parametrize("seed", range(120))
def test_nonsense_with_good_checksums_is_shown_or_refused(report, tmp_path, seed):
    rng = random.Random(seed)
    records = sample_records(SAMPLE.with_name(f"v{1 + seed % 2}.pktrace"))
    kind = rng.choice(sorted({record.kind for record in records}))
    at = rng.choice([number for number, record in enumerate(records) if record.kind == kind])
    records[at : at + 1] = rng.choice([[], [records[at]] * 2, *[[spoil(records[at], rng)]] * 8])
    view = rng.choice([[], ["--json"], ["--flat"], ["--stats"], ["--pcapng", tmp_path / "p"]])

    code, out, err = report(rewrite(tmp_path / "r", records), *view)

    assert code in (0, 2), err
    assert "\x1b" not in out + err


def test_a_bug_in_the_analysis_is_called_a_bug_and_debug_shows_where(report, monkeypatch):
    def judge(*_):
        raise KeyError("a bug")

    monkeypatch.setattr(builder, "judge", judge)
    code, _, said = report(SAMPLE, "--debug")
    assert code == 5 and "Internal error" in said and "Traceback" in said and "damaged" not in said
