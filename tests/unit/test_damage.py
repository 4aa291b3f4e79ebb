"""Damage that passes the checksums is refused as damage, and a bug in the analysis is not."""

import json
import random
from pathlib import Path

import pytest

from pktrace.analysis import packets
from pktrace.analysis.pipeline import Pipeline
from pktrace.cli.main import main
from pktrace.model import Family
from pktrace.stream.recording import RecordingReader
from pktrace.stream.records import Kind, Record
from pktrace.typed import Malformed

SAMPLES = Path(__file__).parent / "samples"
ODD_VALUES = [None, -1, 1 << 70, "", "x", [], [[]], {}, {"x": 1}, True, 0.5]


def spoiled_json(value, rng):
    if not value or not isinstance(value, (dict, list)) or rng.random() < 0.15:
        return rng.choice(ODD_VALUES)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value[key] = spoiled_json(value[key], rng)
    return value


def spoiled(record, rng):
    if record.kind not in (Kind.EVENTS, Kind.WAITING):
        return Record(record.kind, json.dumps(spoiled_json(json.loads(record.payload), rng)).encode())
    data = bytearray(record.payload)
    for _ in range(rng.randint(1, 30) if data else 0):
        data[rng.randrange(len(data))] = rng.choice([0, 1, 12, 13, 255, rng.randrange(256)])
    return Record(record.kind, bytes(data))


@pytest.mark.parametrize("name", ["v1.pktrace", "v2.pktrace"])
def test_spoiled_records_raise_nothing_but_malformed(name):
    with RecordingReader(str(SAMPLES / name)) as reader:
        records = [record for _, record in reader.records()]
    rng, refused = random.Random(1), 0
    for _ in range(250):
        chosen, pipeline = (
            rng.choice([r for r in records if r.kind != Kind.TICK or rng.random() < 0.1]),
            Pipeline(),
        )
        try:
            events = [e for r in records for e in pipeline.feed(spoiled(r, rng) if r is chosen else r)]
            for family in (event for event in events + pipeline.finish() if isinstance(event, Family)):
                assert all(len(list(packet.hops)) == len(packet.offsets_ns) for packet in family.packets)
        except Malformed:
            refused += 1
    assert 25 < refused < 225


def test_a_bug_in_the_analysis_is_called_a_bug_and_debug_shows_where(monkeypatch, capfd):
    def judge(*_):
        raise KeyError("a bug")

    monkeypatch.setattr(packets, "judge", judge)
    assert main(["report", str(SAMPLES / "v1.pktrace"), "--debug"]) == 5
    said = capfd.readouterr().err
    assert "Internal error" in said and "Traceback" in said and "damaged" not in said
