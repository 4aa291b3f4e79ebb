"""A comparison of two traces, as text and as JSON."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import TextIO

from pktrace.diff.comparison import Difference
from pktrace.diff.faults import Account, Fault, ends_alike
from pktrace.diff.profiles import Profile, Sort, Way
from pktrace.diff.routes import Step
from pktrace.model import Finding, Flow, spoken
from pktrace.output import phrases
from pktrace.output.formats.json_lines import SCHEMA, finding_record, plain
from pktrace.output.safe import printable
from pktrace.output.text.findings import finding_text
from pktrace.output.text.landmarks import is_landmark
from pktrace.output.text.layout import BOLD, fill, paint, verdict_color, wrap
from pktrace.words import counted

_MAX_SHOWN = 20
_MAX_LISTED = 4
_NEXT_STEPS = 4
_WIDTH = 80
_INDENT = " " * 10
_ROOM = _WIDTH - len(_INDENT)


def _place(step: Step) -> str:
    return phrases.place_text(spoken(step.netns), step.dev)


def _next_text(steps: Sequence[Step], before: Step | None) -> list[str]:
    """The very next function, and the landmarks after it."""
    telling = [step for number, step in enumerate(steps) if not number or is_landmark(step.function)]
    pieces = []
    for step in telling[:_NEXT_STEPS]:
        moved = before is None or (step.netns, step.dev) != (before.netns, before.dev)
        place = f"{_place(step)}: " if moved else ""
        pieces.append(place + printable(step.function))
        before = step
    if len(telling) > _NEXT_STEPS:
        pieces.append("...")
    return fill(pieces, " > ", _ROOM) if pieces else []


def _side(label: str, way: Way, path: list[str], *, explains: bool, color: bool) -> Iterator[str]:
    route = way.route
    others = f", and {way.packets - 1:,} like it" if way.packets > 1 else ""
    yield f"    {label:5} #{route.packet_id} {phrases.packet_text(route.headers)}{others}"
    shade = verdict_color(route.verdict) if color else None
    lines = path + [
        paint(line, shade) for line in wrap(phrases.verdict_text(route.verdict), _ROOM, "", "    ")
    ]
    if explains and phrases.is_trouble(route.verdict):
        lines += [f"  {line}" for line in phrases.verdict_details(route.verdict)]
    yield from (_INDENT + line for line in lines)


def _lead_lines(fault: Fault, lead: Difference, color: bool) -> Iterator[str]:
    paths: tuple[list[str], list[str]] = ([], [])
    if parting := lead.parting:
        step = parting.last_common
        where = f"in {_place(step)}, after {printable(step.function)}" if step else "at once"
        yield f"  The paths part {where}"
        paths = (_next_text(parting.good_next, step), _next_text(parting.bad_next, step))
    elif lead.kind == "parted":
        yield "  The ends differ. pktrace missed events earlier on the path"
    else:
        yield f"  The {'good' if lead.bad else 'bad'} trace has no such packet"
    for label, way, path in zip(("good", "bad"), (lead.good, lead.bad), paths):
        if way:
            is_told = fault.finding is not None and label == fault.side
            yield from _side(label, way, path, explains=not is_told, color=color)


def _other_text(difference: Difference) -> str:
    good, bad = difference.good, difference.bad
    way = bad or good
    assert way
    if not (good and bad):
        how = "only in bad" if bad else "only in good"
    elif ends_alike(difference):
        how = "another path"
    else:
        how = f"{bad.route.verdict.kind} in bad"
    return f"{how + ':':15} #{way.route.packet_id} {phrases.packet_text(way.route.headers)}"


def _order(difference: Difference) -> tuple[bool, bool, int]:
    """What happened in the bad trace comes first, as it explains what did not."""
    way = difference.bad or difference.good
    return ends_alike(difference), not difference.bad, way.route.packet_id if way else 0


def _listed(title: str, lines: Sequence[str]) -> Iterator[str]:
    if lines:
        yield title
        indent = title[: -len(title.lstrip())] + "  "
        shown = lines if len(lines) <= _MAX_LISTED + 1 else lines[:_MAX_LISTED]
        for line in shown:
            yield from wrap(line, _WIDTH, indent, indent + "  ")
        if len(shown) < len(lines):
            yield f"{indent}and {len(lines) - len(shown):,} more"


def _title(fault: Fault) -> str:
    if fault.is_in_both:
        return f"A fault of both traces hits other packets in the {fault.side} one"
    if fault.finding or (fault.lead and fault.lead.kind != "parted"):
        return f"Only in the {fault.side} trace"
    return "Packets take another path" if fault.lead and ends_alike(fault.lead) else "Packets end differently"


def _fault_lines(fault: Fault, color: bool) -> Iterator[str]:
    yield paint(_title(fault), BOLD if color else None)
    if fault.finding:
        yield from finding_text(fault.finding, width=_WIDTH, color=color).splitlines()
    if fault.lead:
        yield from _lead_lines(fault, fault.lead, color)
    yield from _listed("  With it:", [_other_text(each) for each in sorted(fault.others, key=_order)])


def _sort_flow(sort: Sort) -> Flow:
    direction, port = sort.service or (None, None)
    return Flow(
        sort.proto,
        sort.src,
        port if direction == "from" else None,
        sort.dst,
        port if direction == "to" else None,
    )


def _undecided(account: Account) -> list[str]:
    lines = [f"seen in {side}: {printable(finding.headline)}" for side, finding in account.undecided]
    flows = (_sort_flow(sort) if sort.proto else None for sort in account.comparison.undecided)
    return [*lines, *dict.fromkeys(map(phrases.flow_text, flows)), *map(printable, account.doubts)]


def _caveats(account: Account) -> Iterator[str]:
    good, bad = account.comparison.good, account.comparison.bad
    for label, profile in (("good", good), ("bad", bad)):
        if not profile.packets:
            yield f"The {label} trace has no matching packet."
        if profile.doubt:
            yield f"The {label} trace is INCOMPLETE: what is missing from it may have happened."
        if profile.drops_only:
            yield f"The {label} trace was made with --drops, and has no other packets."
        if profile.light and not (good.light and bad.light):
            yield f"The {label} trace was made with --light, so only its functions are compared."
    if good.filter != bad.filter:
        yield printable(f"The traces have different filters: '{good.filter}' and '{bad.filter}'.")
    if any(profile.doubt or profile.unusable for profile in (good, bad)):
        yield "`pktrace report FILE -q` says what a trace lacks, and how to record it whole."


def _last_line(account: Account) -> str:
    faults, comparison = account.faults, account.comparison
    count = counted(len(faults), "difference") if faults else "No difference"
    if len(faults) > _MAX_SHOWN:
        count += f", of which {_MAX_SHOWN} are shown (--json has all)"
    if not faults and account.undecided_count:
        if not comparison.alike:
            return "The traces cannot be compared."
        count += " in the rest"
    return f"{count}. {counted(comparison.alike, 'type')} of packet took the same path in both."


def write_diff(stream: TextIO, account: Account, *, color: bool = False) -> None:
    blocks = [_fault_lines(fault, color) for fault in account.faults[:_MAX_SHOWN]]
    blocks.append(_listed("In both traces", [printable(each.headline) for each in account.shared]))
    blocks.append(_listed("Cannot compare", _undecided(account)))
    texts = [*map("\n".join, blocks), "\n".join([*_caveats(account), _last_line(account)])]
    stream.write("\n\n".join(filter(None, texts)) + "\n")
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


def _finding_json(finding: Finding, side: str, fault: int) -> object:
    return {**finding_record(finding), "trace": side, "fault": fault}


def write_diff_json(stream: TextIO, account: Account) -> None:
    comparison, faults = account.comparison, list(enumerate(account.faults, start=1))
    numbers = {id(each): number for number, fault in faults for each in (fault.lead, *fault.others)}
    records: list[object] = [{"type": "header", "schema": SCHEMA}]
    for difference in comparison.differences:
        last_common, good_next, bad_next = difference.parting or (None, None, None)
        sides = {"good": _way_json(difference.good, good_next), "bad": _way_json(difference.bad, bad_next)}
        fields = {"kind": difference.kind, "after": plain(last_common), **sides}
        records.append({"type": "difference", **fields, "fault": numbers[id(difference)]})
    records += [_finding_json(fault.finding, fault.side, number) for number, fault in faults if fault.finding]
    totals = {"differences": len(comparison.differences), "alike": comparison.alike, "faults": len(faults)}
    totals["undecided"] = account.undecided_count
    profiles = {"good": _profile_json(comparison.good), "bad": _profile_json(comparison.bad)}
    records.append({"type": "summary", **totals, **profiles})
    stream.writelines(json.dumps(record) + "\n" for record in records)
    stream.flush()
