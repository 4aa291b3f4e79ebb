"""When `pktrace watch` speaks of a finding again, and what it keeps of it."""

import os
import random
from dataclasses import dataclass

import pytest

from pktrace.findings.detectors.drops import observe_drop
from pktrace.findings.facts import Subject
from pktrace.findings.incident import Incident
from pktrace.model import Finding
from pktrace.session.events import read_events
from pktrace.stream.records import Kind, Message, Record
from pktrace.watch.keeping import Keeper
from pktrace.watch.ledger import MAX_ENTRIES, MAX_QUIET_NS, MAX_SUBJECTS, Change, Ledger, Report, Sighting
from tests.unit.builders import START_NS, dropped
from tests.unit.streams import end, start

SECOND = 1_000_000_000


@dataclass(eq=False)
class Counted:
    count: int = 1
    last_ns: int = START_NS


def sighting(subject, source=None, **more):
    found = observe_drop(dropped().packets[0])
    found.subjects = {Subject(subject): None}
    return Sighting(Incident(found), source, **more)


def told(ledger, *sightings):
    ledger.add(Report(Finding("firewall-rule", "router", "", packets=1, last_time_ns=START_NS)), sightings)
    return ledger


def changes(seconds_with_a_drop, until):
    source = Counted()
    ledger, found = told(Ledger(60 * SECOND), sighting("db", source)), []
    for second in range(1, until):
        if second in seconds_with_a_drop:
            source.count, source.last_ns = source.count + 1, START_NS + second * SECOND
        found += [
            (second, each.change, each.finding.packets) for each in ledger.review(START_NS + second * SECOND)
        ]
    return found


def test_a_single_occurrence_has_no_end():
    assert changes((), 1000) == []


def test_a_fault_that_went_on_ends_once_and_comes_back_once():
    assert changes({*range(1, 100), 500}, 1000) == [(159, Change.ENDED, 100), (500, Change.CAME_BACK, 101)]


@pytest.mark.parametrize("seed", range(5))
def test_a_fault_that_keeps_coming_back_grows_quiet(seed):
    period = random.Random(seed).randrange(61, 400)
    assert 1 <= len(changes(set(range(period, 20_000, period)), 20_000)) <= 3


def test_a_scan_is_taken_in_and_a_real_service_never():
    ledger = told(Ledger(SECOND), *map(sighting, range(MAX_SUBJECTS - 1)))
    assert ledger.find(sighting("one more")) is None
    told(ledger, sighting("one more"))
    said = [
        each.change
        for port in range(50, 60)
        for each in ledger.join(ledger.find(sighting(port)), sighting(port))
    ]
    assert said.count(Change.SPREAD) == 1
    assert ledger.find(sighting("db", is_real=True)) is None


def test_it_is_bounded_and_forgets():
    ledger = Ledger(SECOND)
    for number in range(MAX_ENTRIES + 10):
        told(ledger, sighting(number))
    assert len(ledger) == MAX_ENTRIES
    assert list(ledger.review(START_NS + SECOND + MAX_QUIET_NS)) == [] and len(ledger) == 0


def keep(keeper, number, size):
    records = [start({}), Record.of(Kind.NOTICE, Message("x" * size)), end()]
    return keeper.keep(
        Finding("no-route", None, "", id=number, time_ns=START_NS + number * SECOND), records, None
    )


def test_the_oldest_recordings_make_room_and_other_files_stay(tmp_path):
    (tmp_path / "notes.pktrace").write_bytes(bytes(200_000))
    keeper, sizes = Keeper(str(tmp_path), 100_000), random.Random(1)
    paths = [keep(keeper, number, sizes.randrange(30_000)) for number in range(30)]
    left = [each for each in paths if os.path.exists(each)]
    assert 2 < len(left) < 30 and left == paths[-len(left) :]
    assert sum(os.stat(each).st_blocks * 512 for each in left) <= 100_000
    assert (tmp_path / "notes.pktrace").exists() and keeper.notices == []
    assert list(read_events(left[0]))[-1].complete


def test_a_recording_that_cannot_be_kept_is_said_once(tmp_path):
    keeper = Keeper(str(tmp_path), 70_000)
    first = keep(keeper, 1, 10)
    assert keep(keeper, 2, 80_000) is keep(keeper, 3, 80_000) is None
    assert len(keeper.notices) == 1 and "--keep-size" in keeper.notices[0]
    assert os.listdir(tmp_path) == [os.path.basename(first)]
