"""`report` and `diff` on a recording of format 1 from a real kernel, whole and spoiled."""

import gzip
import json
import random
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import pytest

import pktrace
from pktrace.cli.main import main
from pktrace.packets import judge as builder
from pktrace.stream.recording import RecordingReader, RecordingWriter, Rotation
from pktrace.stream.records import Kind, Names, Outcome, Record, Settings, Tenants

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


def test_format_3_keeps_samples_of_sockets_and_exits():
    """The sample is the case worker-closes on Linux 7.3."""
    trace = pktrace.read(SAMPLE.with_name("v3.pktrace"))
    sendings = [packet.sending for packet in trace.packets if packet.sending]

    assert [(each.cause, each.root_cause) for each in trace.findings] == [("unanswered", "process-exited")]
    assert {each.exit_status for each in sendings} >= {1 << 8}
    assert {(each.socket.mss, each.socket.most_send_buffer) for each in sendings if each.socket} == {
        (1448, 1 << 22)
    }


def test_format_2_keeps_faults_calls_programs_and_details(packets):
    """Three datagrams on Linux 7.3, under `fault --uprobe libc:sendto --returns --show skb.len`."""
    sent, injected, filtered, refused = packets(SAMPLE.with_name("v2-fault.pktrace"))

    assert (sent["verdict"]["kind"], injected["verdict"]["cause"]) == ("sent", "injected")
    assert (sent["within"]["function"], sent["within"]["returned"]) == ("sendto", 3)
    assert filtered["verdict"]["rule"]["text"] == "-A FORWARD -p udp -m udp --dport 5001 -j DROP"
    assert [(each["name"], each["result"]) for each in refused["programs"]] == [("refuse", "TC_ACT_SHOT")]
    hook = injected["hops"][-2]
    assert (hook["return_name"], hook["detail"]) == ("-EPERM", {"conntrack": "none", "skb.len": 8 + 3})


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


@pytest.mark.parametrize(
    ("habit", "meaning"),
    [
        ("-n", ""),
        ("-nn -i any", ""),
        ("-nni left", "--filter-ifname left"),
        ("-ileft -n tcp", "--filter-ifname left tcp"),
        ("-nnvi any tcp", "-v tcp"),
        ("-nnc1", "-c 1"),
    ],
)
def test_tcpdumps_flags(report, habit, meaning):
    code, out, _ = said = report(SAMPLE, *habit.split())
    assert code == 0 and "#" in out and said == report(SAMPLE, *meaning.split())


def test_a_gzipped_recording_is_read_by_every_reader(report, tmp_path):
    whole, packed = SAMPLE.read_bytes(), tmp_path / "r"
    packed.write_bytes(gzip.compress(whole[:5]) + gzip.compress(whole[5:]) + bytes(10))
    expected = report(SAMPLE, "--json")
    assert report(packed, "--json") == expected
    assert main(["diff", str(SAMPLE), str(packed)]) == 0
    assert len(pktrace.read(packed).packets) == len(pktrace.read(SAMPLE).packets) > 0
    command = [sys.executable, "-m", "pktrace", "report", "-", "--json"]
    piped = subprocess.run(command, input=packed.read_bytes(), capture_output=True, check=True)
    assert piped.stdout.decode() == expected[1]


@pytest.mark.parametrize("share", [0, 0.002, 0.5, 0.9, 0.99])
def test_a_gzipped_recording_that_was_cut_off_is_read_as_far_as_it_unpacks(report, tmp_path, share):
    packed = gzip.compress(SAMPLE.read_bytes())
    packed = packed[: 2 + int(len(packed) * share)]
    (tmp_path / "r").write_bytes(zlib.decompressobj(31).decompress(packed))
    expected = report(tmp_path / "r")
    (tmp_path / "r").write_bytes(packed)
    assert report(tmp_path / "r") == expected
    assert "cut off" in expected[2] or "holds no trace" in expected[2]


def test_damaged_gzip_is_refused(report, tmp_path):
    packed = gzip.compress(SAMPLE.read_bytes())
    (tmp_path / "r").write_bytes(packed[:-8] + bytes(8))
    code, _, err = report(tmp_path / "r")
    assert code == 2 and "damaged" in err and "zcat FILE | head -c" in err


@pytest.mark.parametrize("flag", ["--output-file", "--pcapng", "--html"])
def test_an_old_file_is_replaced_only_once_the_recording_has_been_read(report, tmp_path, flag):
    (damaged := tmp_path / "damaged").write_bytes(SAMPLE.read_bytes()[:-1] + b"?")
    (old := tmp_path / "old").write_text("precious")
    assert report(damaged, "-v", flag, old)[0] == 2
    assert old.read_text() == "precious"

    assert report(SAMPLE, "-v", flag, old)[0] == report(SAMPLE, "-v", flag, new := tmp_path / "new")[0] == 0
    assert old.read_bytes() == new.read_bytes()
    assert set(tmp_path.iterdir()) == {damaged, old, new}


def test_no_older_part_of_a_rotated_recording_proves_an_expectation(report, tmp_path):
    """The drops are in the first part, and the last has a proper end."""
    *records, end = sample_records()
    tick = next(record for record in reversed(records) if record.kind == Kind.TICK)
    writer = RecordingWriter(str(tmp_path / "r"), Settings(), Rotation(1 << 16, 1 << 30))
    for record in [*records, *[tick] * 4000, end]:
        writer.write(0, record)
    writer.finish(Outcome("signal"))
    codes = {part.name: report(part, "--expect", "none")[0] for part in tmp_path.iterdir()}
    assert codes["r"] == 1 and set(codes.values()) == {1, 4}


def with_containers(path, containers):
    """The sample, as if these had been listed."""
    start, *records = sample_records()
    return rewrite(path, [start, Record.of(Kind.NAMES, Names(containers=containers)), *records])


def test_report_finds_a_containers_packets_and_those_that_never_reached_it(report, packets, tmp_path):
    web = Tenants("server", [("ab" * 32, "nginx", "shop/web-0")], ["10.0.2.2"])
    recording = with_containers(tmp_path / "r", {1: web, 2: Tenants("other", [("", "db", "")], ["10.9.9.9"])})
    arrived = {each["id"] for each in packets(SAMPLE, "--filter-netns", "server") if each["matched"]}
    lost = {
        each["id"]
        for each in packets(SAMPLE)
        if each["verdict"]["kind"] == "dropped"
        and each["flow"]["dst"] == "10.0.2.2"
        and each["id"] not in arrived
    }
    assert arrived and lost
    for option in (["--container", "nginx"], ["--container", "abab"], ["--pod", "web-0"]):
        found = packets(recording, *option)
        assert {each["id"] for each in found if each["matched"]} == arrived
        assert {each["id"] for each in found if each["context"] == "container"} == lost
    assert packets(recording, "--container", "db") == packets(recording, "--pod", "web-0", "udp port 1") == []
    assert not any(each["context"] == "container" for each in packets(recording, 'not pod == "web-0"'))
    code, out, _ = report(recording, "--container", "ngnix")
    assert code == 0 and "no container 'ngnix'. It has: db, nginx." in " ".join(out.split())
    no_drops = ("--drops", "--expect", "no-drops")
    assert [report(recording, "--container", name, *no_drops)[0] for name in ("db", "ngnix")] == [0, 4]


def test_a_name_that_is_not_in_the_recording_lists_those_that_are(report):
    for option, wanted in (("--filter-netns", "router"), ("-i", "left"), ("--container", "router")):
        code, out, _ = report(SAMPLE, option, "nope")
        assert code == 0 and wanted in out.partition("'nope'")[2]
        code, out, _ = report(SAMPLE, option, wanted)
        assert code == 0 and "#" in out and "not there" not in out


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
