"""Formats families as lines of text, without repeating a path."""

from __future__ import annotations

from typing import NamedTuple

from pktrace.model import Call, Family, Leg, Packet, Process, Program, Verdict
from pktrace.output import phrases
from pktrace.output.base import Cache, FunctionFilter
from pktrace.output.hop_lines import header_line, hop_lines
from pktrace.output.landmarks import Outline, outline
from pktrace.output.layout import DIM, INDENT, RED, YELLOW, Branch, fill, paint, tree, verdict_color, wrap
from pktrace.output.safe import printable
from pktrace.output.times import SECOND_NS, check_timestamp_style, duration, time_of_day

_MAX_PLACE_WIDTH = 20
_MIN_ROOM = 30
_MAX_WAITING = 65536
_INCOMPLETE = "INCOMPLETE: events were lost, so hops may be missing"


class First(NamedTuple):
    """The first packet that had some path and verdict."""

    sender: Process | None
    note: str  # "as #3, DROPPED"
    painted: str


class _Repeat(NamedTuple):
    """What a packet must share to be printed as a repeat of `first`. The references prevent reuse of ids."""

    legs: tuple[Leg, ...]
    verdict: Verdict
    host: str
    programs: tuple[Program, ...]
    first: First


_NO_FIRST = First(None, "", "")


def _legs_from(legs: tuple[Leg, ...], first_hop: int) -> tuple[Leg, ...]:
    return tuple(
        leg._replace(
            start=max(leg.start, first_hop), functions=leg.functions[max(first_hop - leg.start, 0) :]
        )
        for leg in legs
        if leg.start + len(leg.functions) > first_hop
    )


class Narrator:
    """Remembers what it has printed, and refers back to it."""

    def __init__(
        self,
        *,
        verbose: bool = False,
        color: bool = False,
        width: int = 80,
        functions: FunctionFilter | None = None,
        timestamp: str = "absolute",
    ) -> None:
        self.name_hosts = False
        self._verbose = verbose
        self._color = color
        self._width = width
        self._functions = functions
        self._timestamp = check_timestamp_style(timestamp)
        self._previous_ns: Cache[str, int] = Cache()
        # Keyed by identity: the analyzer interns paths and verdicts, and hashing a path is costly.
        self._repeats: Cache[tuple[int, int], _Repeat] = Cache()
        self._outlines: Cache[tuple[int, str | None], tuple[tuple[Leg, ...], Outline]] = Cache()
        # Keyed by what was printed, so that paths that differ only in hidden hops count as the same.
        self._endings: Cache[object, First] = Cache()
        self._paths: Cache[object, int] = Cache()
        self._calls: Cache[object, int] = Cache()  # when each sort first failed
        self.announced: Cache[int, tuple[int, Verdict, bool]] = Cache(_MAX_WAITING)

    def tell(self, family: Family) -> str:
        packets = family.packets
        lines: list[str] = []
        changed = self._changed(family) if family.waiting or self.announced else None
        for branch in tree(packets if changed is None else [each for each in packets if each.id in changed]):
            lines += self._packet(branch, changed[branch.packet.id] if changed else None)
        return "\n".join(lines) + "\n" if lines else ""

    def tell_call(self, call: Call) -> str:
        """One that failed as an earlier one did takes a single line."""
        head = self._stamp(call) + phrases.call_text(call)
        key = (call.host, call.call, call.errno, call.verdict)
        if key in self._calls:
            when = f"at {time_of_day(self._calls[key])}" if self._timestamp == "absolute" else "before"
            return f"{head}  as {when}{' (routine)' if call.verdict.routine else ''}\n"
        self._calls.keep(key, call.time_ns)
        body = self._verdict(call.verdict, max(self._width - len(INDENT), _MIN_ROOM))
        return "\n".join([head, *(INDENT + line for line in body)]) + "\n"

    def first_alike(self, packet: Packet) -> First | None:
        """The packet that was printed in full with this one's path and verdict."""
        known = self._repeats.get((id(packet.legs), id(packet.verdict)))
        if known and known.host == packet.host and known.programs == packet.programs:
            return known.first
        return None

    def _changed(self, family: Family) -> dict[int, int | None]:
        """The ids of the packets that have changed, each with its first new hop if it was printed before."""
        changed: dict[int, int | None] = {}
        for packet in family.packets:
            now = (len(packet.offsets_ns), packet.verdict, packet.complete)
            before = self.announced.pop(packet.id, None)
            if before != now:
                changed[packet.id] = before[0] if before else None
            if family.waiting:
                self.announced.keep(packet.id, now)
        return changed

    def _packet(self, branch: Branch, first_hop: int | None) -> list[str]:
        packet = branch.packet
        room = max(self._width - len(branch.body), _MIN_ROOM)
        first = None
        body: list[str] = []
        if self._verbose:
            body = self._hops(branch, first_hop or 0) + self._verdict(packet.verdict, room)
        elif first_hop is not None:
            rest = outline(_legs_from(packet.legs, first_hop), packet.verdict.function, self._functions)
            body = self._path(branch, rest, room) + self._verdict(packet.verdict, room)
        else:
            first = self.first_alike(packet)
            if first is None:
                earliest, body = self._first_and_lines(branch, room)
                repeat = _Repeat(packet.legs, packet.verdict, packet.host, packet.programs, earliest)
                self._repeats.keep((id(packet.legs), id(packet.verdict)), repeat)
                first = None if body else earliest
        if packet.changes:
            body = self._changes(packet, first_hop or 0, room) + body
        if not packet.complete:
            body.append(self._paint(_INCOMPLETE, YELLOW))
        lines = self._head(branch, first, continued=first_hop is not None)
        if body:
            lines += [branch.body + line for line in body]
        return lines

    def _first_and_lines(self, branch: Branch, room: int) -> tuple[First, list[str]]:
        """The first packet with this path and verdict and, if that is this packet, the lines for them."""
        packet, verdict = branch.packet, branch.packet.verdict
        shown = self._outline(packet)
        path = (
            packet.host,
            tuple((leg.netns, leg.dev, leg.functions) for leg in shown.legs),
            packet.programs,
        )
        key = (path, phrases.verdict_text(verdict), *phrases.verdict_details(verdict))
        first = self._endings.get(key)
        if first:
            return first, []
        if shown.legs and path in self._paths:
            lines = [f"path as #{self._paths[path]}"]
        else:
            self._paths.keep(path, packet.id)
            lines = self._path(branch, shown, room)
            lines += [phrases.program_text(each) for each in packet.programs if each != verdict.program]
        kind = phrases.kind_text(verdict) + (", NEVER ARRIVED" if verdict.cause == "never-arrived" else "")
        kind += " (routine)" if verdict.routine else ""
        note = f"as #{packet.id}, "
        first = First(packet.sender, note + kind, note + self._paint(kind, verdict_color(verdict)))
        return self._endings.keep(key, first), lines + self._verdict(verdict, room)

    def _outline(self, packet: Packet) -> Outline:
        legs, function = packet.legs, packet.verdict.function
        known = self._outlines.get((id(legs), function))
        if known is None:
            known = self._outlines.keep(
                (id(legs), function), (legs, outline(legs, function, self._functions))
            )
        return known[1]

    def _head(self, branch: Branch, first: First | None, *, continued: bool) -> list[str]:
        packet, parent = branch.packet, branch.parent
        headers = packet.headers
        line = f"{branch.head}#{packet.id}  "
        notes = []
        if packet.parent is not None:
            notes.append(f"{printable(packet.relation or 'child')} of #{packet.parent}")
        if parent is None:
            line += self._stamp(packet) + phrases.packet_text(headers)
        elif headers is None or headers.flow == parent.flow:
            line += notes.pop() + phrases.content_text(headers)
        else:
            line += f"{notes.pop()}: {phrases.packet_text(headers)}"
        if continued:
            notes.append("continued")
        elif packet.sender and packet.sender != (parent or first or _NO_FIRST).sender:
            notes.append(f"from {phrases.process_text(packet.sender)}")
        if packet.links:
            notes += map(phrases.link_text, packet.links)
        if packet.context and (why := phrases.context_text(packet)):
            notes.append(why)
        lines = [line]
        for note in notes:
            if len(lines[-1]) + len(note) + 2 <= self._width:
                lines[-1] += f", {note}"
            else:
                lines.append(branch.body + note)
        if first is None:
            return lines
        if len(lines[-1]) + len(first.note) + 2 <= self._width:
            lines[-1] += f"  {first.painted}"
        else:
            lines.append(branch.body + first.painted)
        return lines

    def _stamp(self, packet: Packet | Call) -> str:
        host = f"{printable(packet.host)}  " if self.name_hosts else ""
        if self._timestamp == "absolute":
            return f"{time_of_day(packet.time_ns)}  {host}"
        if self._timestamp == "current":
            return f"{packet.time_ns}  {host}"
        if self._timestamp == "relative":
            gap_ns = packet.time_ns - self._previous_ns.get(packet.host, packet.time_ns)
            self._previous_ns.keep(packet.host, packet.time_ns)
            return f"{gap_ns / SECOND_NS:+.6f}  {host}"
        return host

    def _path(self, branch: Branch, shown: Outline, room: int) -> list[str]:
        packet = branch.packet
        places = [phrases.place_text(leg.netns, leg.dev) for leg in shown.legs]
        place_width = min(max(map(len, places), default=0), _MAX_PLACE_WIDTH)
        lines = []
        for leg, place in zip(shown.legs, places):
            if len(place) > place_width:
                lines.append(place)
                place = ""
            offset = f"+{duration(packet.time_ns - branch.root.time_ns + packet.offsets_ns[leg.start])}"
            label = f"{place:{place_width}} {offset:>8}  "
            rows = fill([printable(name) for name in leg.functions], " > ", room - len(label))
            lines += [label + rows[0], *(" " * len(label) + row for row in rows[1:])]
        if shown.hidden:
            note = f"({phrases.counted(shown.hidden, 'hop')} hidden)"
            if lines and len(lines[-1]) + len(note) < room:
                lines[-1] += " " + self._paint(note, DIM)
            else:
                lines.append((" " * (place_width + 11) if lines else "") + self._paint(note, DIM))
        return lines

    def _hops(self, branch: Branch, first_hop: int) -> list[str]:
        packet = branch.packet
        hops = list(packet.hops)[first_hop:]
        if self._functions:
            hops = [hop for hop in hops if self._functions(hop.function)]
        lines = [header_line(packet.headers)] if packet.headers and not first_hop else []
        return [*lines, *hop_lines(hops, packet.time_ns - branch.root.time_ns)]

    def _changes(self, packet: Packet, first_hop: int, room: int) -> list[str]:
        lines = []
        for change in packet.changes:
            if change.hop < first_hop:
                continue
            what, before, after = phrases.change_parts(change)
            netns = next((leg.netns for leg in reversed(packet.legs) if leg.start <= change.hop), None)
            label = f"{what} in {phrases.place_text(netns)}:" if netns else f"{what}:"
            if len(f"{label} {before} → {after}") <= room:
                lines.append(f"{label} {before} → {after}")
            else:
                lines += [f"{label} {before}", f"{'→':>{len(label)}} {after}"]
            if author := phrases.author_text(change):
                lines.append(f"  {author}")
        return lines

    def _verdict(self, verdict: Verdict, room: int) -> list[str]:
        color = verdict_color(verdict)
        lines = [self._paint(line, color) for line in wrap(phrases.verdict_text(verdict), room, "", "    ")]
        if verdict.rule:
            # A rule and a command are never broken, so that they can be searched for and pasted.
            where, says = phrases.rule_parts(verdict.rule)
            lines += (
                [f"  {where}: {says}"] if len(where + says) + 4 <= room else [f"  {where}:", f"    {says}"]
            )
        if verdict.program:
            lines.append(f"  {phrases.program_text(verdict.program)}")
        if verdict.routine and not self._verbose:  # there is nothing to mend
            return lines
        if verdict.explanation and (self._verbose or color in (RED, YELLOW) or verdict.inferred):
            lines += wrap(printable(verdict.explanation), room, "  ", "  ")
        for line in phrases.evidence_lines(verdict):
            lines += wrap(line, room, "  ", "    ")
        if verdict.check:
            lines.append(f"  check: {printable(verdict.check)}")
        return lines

    def _paint(self, text: str, color: str) -> str:
        return paint(text, color if self._color else None)
