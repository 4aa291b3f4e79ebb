"""A story that is copied from an earlier one, with what was concluded of it, gives what a fresh one gives."""

import random

import pytest

from pktrace import abi
from pktrace.packets.logs import Log, each_note
from pktrace.packets.lookalikes import Lookalikes
from pktrace.packets.pipeline import Pipeline
from pktrace.packets.story import Stories, Story
from pktrace.packets.tables import Tables
from pktrace.stream.records import Kind, Names, events_in
from pktrace.subsystems.framework.rules import NOT_DROPS, RULES
from tests.unit.streams import batch, log, note
from tests.unit.test_repeats import records_of

COPIES = 12
SAMPLES = ["udp", "v1", "v2", "call", "http-6.1", "http-lossy", "noise"]


def copies(event, numbers, chance):
    """Of a real log, each with one bit of a note or of a frame changed."""
    head, whole = abi.PACKET_EVENT.read(event), Log(event, 0, len(event))
    start = len(event) - len(whole.headers) - len(whole.notes)
    spans = [
        range(start + at + abi.NOTE.size, start + at + 8 * abi.NOTE.read(event, start + at).words)
        for _, _, at in each_note(event[start:], 0)
    ]
    for _ in range(COPIES if spans else 0):
        number, copy = next(numbers), bytearray(event)
        copy[: abi.PACKET_EVENT.size] = abi.PACKET_EVENT.pack(head._replace(id=number, root=number))
        copy[chance.choice(chance.choice(spans))] ^= 1 << chance.randrange(8)
        yield bytes(copy)


def varied(name):
    numbers, chance = iter(range(1 << 20, 1 << 21)), random.Random(name)
    for record in records_of(name):
        yield record
        for at, size in events_in(record.payload) if record.kind == Kind.EVENTS else ():
            event = record.payload[at : at + size]
            if event[0] == abi.EVENT_PACKET and not abi.PACKET_EVENT.read(event).children:
                yield batch(*copies(event, numbers, chance))


def analyse(name):
    pipeline = Pipeline()
    return [event for record in varied(name) for event in pipeline.feed(record)] + pipeline.finish()


@pytest.mark.parametrize("name", SAMPLES)
def test_copies_give_the_same_events(name, monkeypatch):
    copied, with_particulars = [], Story.with_particulars
    monkeypatch.setattr(Story, "with_particulars", lambda *args: copied.append(1) or with_particulars(*args))
    events = analyse(name)
    assert copied
    monkeypatch.setattr(Lookalikes, "find", lambda *_: None)
    of = Stories.of
    monkeypatch.setattr(Stories, "of", lambda stories, each: stories.forget() or of(stories, each))
    assert analyse(name) == events


def test_a_new_name_is_not_hidden_by_an_earlier_story():
    tables = Tables()
    stories, place = Stories(tables), note(abi.NOTE_PLACE, 0, abi.PLACE_NOTE, netns=7, netns_cookie=70)
    assert stories.of(log(1, notes=place)).legs[0].netns == "7"
    tables.add(Names(namespaces={70: "blue"}))
    assert stories.of(log(2, notes=place)).legs[0].netns == "blue"


def test_no_function_is_two_rules():
    """Ruling one out would rule out the other."""
    tests = [*(rule.test for rule in RULES), *NOT_DROPS]
    assert len(set(tests)) == len(tests)
