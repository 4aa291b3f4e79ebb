"""Lays a conversation out as a ladder: a lane for each namespace, and a rung for each packet."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from pktrace.model import CAPTURED, Conversation, Step, Stop, Way, spoken

ARRIVED = ("delivered", "merged")
LOST = ("dropped", "never-arrived")


class Lane(NamedTuple):
    host: str
    netns: str | None
    beyond: str = ""  # for an end that was not traced: client or server


class Ladder(NamedTuple):
    lanes: list[Lane]  # from the side that began the conversation
    rungs: list[tuple[Step, list[int]]]  # each with the numbers of the lanes that it passed


def _beyond(direction: str) -> Lane:
    return Lane("", None, "server" if direction == "there" else "client")


def _door(stop: Stop) -> tuple[object, ...]:
    return (stop.host, stop.netns, stop.dev)


def _lanes_of(way: Way, ways: Sequence[Way]) -> list[Lane]:
    lanes = [lane for lane, _ in groupby(Lane(stop.host, spoken(stop.netns)) for stop in way.places)]
    for other in ways:
        left_by_its_door = other.fate == "sent" and _door(other.places[-1]) == _door(way.places[0])
        if other.direction != way.direction and left_by_its_door:
            lanes.insert(0, _beyond(other.direction))
            break
    if way.fate == "sent":
        lanes.append(_beyond(way.direction))
    elif way.fate in ARRIVED and len(lanes) == 1:  # both ends are here, or one is not traced
        lanes.insert(0, lanes[0] if way.places[0].dev in ("lo", None) else _beyond(_opposite(way.direction)))
    return lanes


def _opposite(direction: str) -> str:
    return "back" if direction == "there" else "there"


def _thread(passed: Sequence[Lane], lanes: list[Lane]) -> list[int]:
    """Finds `passed` in `lanes` in its order, adding what is missing. A hairpin meets a namespace twice."""
    numbers: list[int] = []
    for lane in passed:
        start = numbers[-1] + 1 if numbers else 0
        if lane not in lanes[start:]:
            lanes.insert(start, lane)
        numbers.append(lanes.index(lane, start))
    return numbers


def _place(way: Way, passed: Sequence[Lane], lanes: list[Lane]) -> list[int]:
    if way.direction == "there":
        return _thread(passed, lanes)
    lanes.reverse()
    numbers = _thread(passed, lanes)
    lanes.reverse()
    return [len(lanes) - 1 - number for number in numbers]


def _way_of(step: Step, ways: Sequence[Way]) -> Way | None:
    """The way that fits it best. A conversation keeps only its first few, so there may be none."""
    kind = (step.direction, step.fate in LOST)
    fitting = [way for way in ways if (way.direction, way.fate in LOST) == kind]
    return max(
        fitting, key=lambda way: (way.what == step.what, not way.what, way.fate == step.fate), default=None
    )


def ladder(conversation: Conversation) -> Ladder:
    if conversation.ways and all(way.fate == CAPTURED for way in conversation.ways):
        rungs = [(step, [0, 1] if step.direction == "there" else [1, 0]) for step in conversation.steps]
        return Ladder([_beyond("back"), _beyond("there")], rungs)
    ways = [way for way in conversation.ways if way.places]
    passed = {way: _lanes_of(way, ways) for way in ways}
    lanes: list[Lane] = []
    for way in sorted(ways, key=lambda way: -len(passed[way])):
        _place(way, passed[way], lanes)
    # Only now do the lanes keep their numbers.
    numbers: dict[Way | None, list[int]] = {way: _place(way, passed[way], lanes) for way in ways}
    return Ladder(lanes, [(step, numbers.get(_way_of(step, ways), [])) for step in conversation.steps])
