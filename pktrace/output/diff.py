"""A comparison of two traces, as text and as JSON."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import TextIO

from pktrace.analysis.diff import Comparison, Difference, Profile, Way
from pktrace.analysis.routes import Step
from pktrace.output import phrases
from pktrace.output.json_lines import SCHEMA, plain
from pktrace.output.landmarks import is_landmark
from pktrace.output.layout import BOLD, fill, paint, verdict_color, wrap
from pktrace.output.safe import printable

_MAX_SHOWN = 20
_NEXT_STEPS = 4
_INDENT = " " * 8
_ROOM = 80 - len(_INDENT)
_TITLES = {"only-good": "only in the good trace", "only-bad": "only in the bad trace"}


def _next_text(steps: Sequence[Step], before: Step | None) -> list[str]:
    """The very next function, and the landmarks after it."""
    telling = [step for number, step in enumerate(steps) if not number or is_landmark(step.function)]
    pieces = []
    for step in telling[:_NEXT_STEPS]:
        moved = before is None or (step.netns, step.dev) != (before.netns, before.dev)
        place = f"{phrases.place_text(step.netns, step.dev)}: " if moved else ""
        pieces.append(place + printable(step.function))
        before = step
    if len(telling) > _NEXT_STEPS:
        pieces.append("...")
    return fill(pieces, " > ", _ROOM) if pieces else []


def _side(label: str, way: Way, path: list[str], color: bool) -> Iterator[str]:
    route = way.route
    others = f", and {way.packets - 1:,} like it" if way.packets > 1 else ""
    yield f"  {label:5} #{route.packet_id} {phrases.packet_text(route.headers)}{others}"
    shade = verdict_color(route.verdict) if color else None
    lines = path + [
        paint(line, shade) for line in wrap(phrases.verdict_text(route.verdict), _ROOM, "", "    ")
    ]
    if phrases.is_trouble(route.verdict):
        lines += [f"  {line}" for line in phrases.verdict_details(route.verdict)]
    yield from (_INDENT + line for line in lines)


def _difference_lines(difference: Difference, color: bool) -> Iterator[str]:
    parting = difference.parting
    paths: tuple[list[str], list[str]] = ([], [])
    if parting:
        step = parting.last_common
        where = f"in {phrases.place_text(step.netns, step.dev)}, after {step.function}" if step else "at once"
        title = f"the paths part {printable(where)}"
        paths = (_next_text(parting.good_next, step), _next_text(parting.bad_next, step))
    else:
        title = _TITLES.get(difference.kind, "the ends differ; events were lost on the way there")
    yield paint(title[0].upper() + title[1:], BOLD if color else None)
    for label, way, path in zip(("good", "bad"), (difference.good, difference.bad), paths):
        if way:
            yield from _side(label, way, path, color)


def _caveats(comparison: Comparison) -> Iterator[str]:
    for label, profile in (("good", comparison.good), ("bad", comparison.bad)):
        if not profile.packets:
            yield f"The {label} trace has no matching packet."
        if not profile.complete:
            yield f"The {label} trace is INCOMPLETE: what is missing from it may have happened."
        if profile.unusable:
            packets = phrases.counted(profile.unusable, "packet")
            yield f"Not compared: {packets} of the {label} trace, incomplete or of too many sorts."


def write_diff(stream: TextIO, comparison: Comparison, *, color: bool = False) -> None:
    lines = []
    differences = comparison.differences
    for difference in differences[:_MAX_SHOWN]:
        lines += [*_difference_lines(difference, color), ""]
    count = phrases.counted(len(differences), "difference") if differences else "No difference"
    if len(differences) > _MAX_SHOWN:
        count += f", of which {_MAX_SHOWN} are shown (--json has all)"
    alike = f"{phrases.counted(comparison.alike, 'sort')} of packet went the same way in both"
    stream.write("\n".join([*lines, *_caveats(comparison), f"{count}. {alike}."]) + "\n")
    stream.flush()


def _way_json(way: Way | None, following: tuple[Step, ...] | None) -> object:
    if way is None:
        return None
    route = way.route
    return {
        "id": route.packet_id,
        "packets": way.packets,
        "complete": route.complete,
        "flow": plain(route.headers.flow) if route.headers else None,
        "verdict": plain(route.verdict),
        "next": plain(following),
    }


def _profile_json(profile: Profile) -> object:
    return {"packets": profile.packets, "not_compared": profile.unusable, "complete": profile.complete}


def write_diff_json(stream: TextIO, comparison: Comparison) -> None:
    records: list[object] = [{"type": "header", "schema": SCHEMA}]
    for kind, good, bad, parting in comparison.differences:
        last_common, good_next, bad_next = parting or (None, None, None)
        sides = {"good": _way_json(good, good_next), "bad": _way_json(bad, bad_next)}
        records.append({"type": "difference", "kind": kind, "after": plain(last_common), **sides})
    totals = {"differences": len(comparison.differences), "alike": comparison.alike}
    profiles = {"good": _profile_json(comparison.good), "bad": _profile_json(comparison.bad)}
    records.append({"type": "summary", **totals, **profiles})
    stream.writelines(json.dumps(record) + "\n" for record in records)
    stream.flush()
