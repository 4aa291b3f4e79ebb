"""The short cut for packets that repeat an earlier one gives exactly what the long way gives."""

import random
from pathlib import Path

import pytest

from pktrace import abi
from pktrace.findings.engine import Engine
from pktrace.model import Family
from pktrace.packets.logs import Log
from pktrace.packets.lookalikes import Lookalikes
from pktrace.packets.pipeline import Pipeline
from pktrace.packets.repeats import Repeats, Run
from pktrace.stream.recording import RecordingReader
from pktrace.stream.records import Kind, events_in
from tests.unit.streams import batch

SAMPLES = Path(__file__).with_name("samples")
COPIES = 60


def records_of(name):
    with RecordingReader(str(SAMPLES / f"{name}.pktrace")) as reader:
        return [record for _, record in reader.records()]


def copies(event, numbers, chance):
    """Of a real log: mostly with other running numbers, and some with any other byte of a frame, or slow."""
    head, log = abi.PACKET_EVENT.read(event), Log(event, 0, len(event))
    frames, at = [], len(event) - len(log.headers)
    while at < len(event):
        start = at + abi.HEADERS_NOTE.size
        frames.append(range(start, start + abi.HEADERS_NOTE.read(event, at).captured))
        at += 8 * abi.NOTE.read(event, at).words
    for later in range(COPIES):
        number, copy = next(numbers), bytearray(event)
        new_head = head._replace(id=number, root=number, time=head.time + later)
        copy[: abi.PACKET_EVENT.size] = abi.PACKET_EVENT.pack(new_head)
        for frame in frames:
            copy[frame[19]] = number % 256  # of IPv4's id
        if frames and chance.random() < 0.3:
            copy[chance.choice(chance.choice(frames))] ^= 1 << chance.randrange(8)
        if head.hops and chance.random() < 0.02:
            copy[abi.PACKET_EVENT.size + abi.HOP.size * head.hops - 1] = 0x40  # the last hop, a second later
        yield bytes(copy)


def busy(name):
    """The recording, with many packets like each of its first ones."""
    numbers, chance, room = iter(range(1 << 20, 1 << 21)), random.Random(name), 12
    for record in records_of(name):
        yield record
        for at, size in events_in(record.payload) if record.kind == Kind.EVENTS else ():
            event = record.payload[at : at + size]
            if room and event[0] == abi.EVENT_PACKET and not abi.PACKET_EVENT.read(event).children:
                room -= 1
                yield batch(*copies(event, numbers, chance))


def analyse(name, runs=False):
    pipeline, engine = Pipeline(runs=runs), Engine()
    *events, summary = [event for record in busy(name) for event in pipeline.feed(record)] + pipeline.finish()
    for event in events:
        engine.handle(event)
    summary.conclusion = engine.conclude(summary)
    return events, summary


@pytest.mark.parametrize("name", ["udp", "v1", "v2", "http-6.1", "http-lossy", "noise", "pair-good"])
def test_the_short_cut_gives_the_same_events_and_conclusion(name, monkeypatch):
    events, summary = analyse(name)
    assert analyse(name, runs=True)[1] == summary
    monkeypatch.setattr(Lookalikes, "find", lambda *_: None)
    assert analyse(name) == (events, summary)
    monkeypatch.setattr(Repeats, "find", lambda *_: None)
    assert analyse(name) == (events, summary)


@pytest.mark.parametrize(("name", "short_cut"), [("udp", Repeats), ("http-6.1", Lookalikes)])
def test_the_short_cut_is_taken(name, short_cut, monkeypatch):
    found, find = [], short_cut.find
    monkeypatch.setattr(short_cut, "find", lambda *arguments: found.append(find(*arguments)) or found[-1])
    analyse(name)
    assert sum(map(bool, found)) > COPIES / 2


def test_datagrams_come_as_runs_only_on_request():
    assert any(type(event) is Run for event in analyse("udp", runs=True)[0])
    assert {type(event) for event in analyse("udp")[0] if isinstance(event, Family)} == {Family}
