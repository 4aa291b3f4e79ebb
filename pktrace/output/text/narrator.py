"""Formats families as lines of text, without repeating a path."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from pktrace.model import (
    CAPTURED,
    Call,
    Change,
    Family,
    Flow,
    Invocation,
    Leg,
    Owner,
    Packet,
    Process,
    Program,
    Verdict,
)
from pktrace.output import phrases
from pktrace.output.base import Cache, FunctionFilter
from pktrace.output.invocations import Returns
from pktrace.output.safe import printable
from pktrace.output.text.hop_lines import header_lines, hop_lines
from pktrace.output.text.landmarks import Outline, is_cut_short, outline, outline_to
from pktrace.output.text.layout import (
    DIM,
    INDENT,
    RED,
    YELLOW,
    Branch,
    fill,
    paint,
    rule_lines,
    tree,
    unpainted,
    verdict_color,
    wrap,
)
from pktrace.output.times import SECOND_NS, check_timestamp_style, duration, time_of_day
from pktrace.packets.codes import code_text
from pktrace.words import counted

_MAX_PLACE_WIDTH = 20
_MIN_OFFSET_WIDTH = 8
_MIN_ROOM = 30
_MIN_SHARED_LEGS = 3
_MAX_WAITING = 65536
_INCOMPLETE = "INCOMPLETE: pktrace may have missed some of its hops"


@dataclass
class First:
    """The first packet that had some path and verdict."""

    sender: Process | None
    note: str  # "as #3, DROPPED"
    painted: str
    with_sender: First | None = None  # if it had none, as a SYN-ACK: the first like it that had one

    def like(self, packet: Packet) -> First:
        later = self.with_sender
        return later if later and later.sender == packet.sender else self


class _Repeat(NamedTuple):
    """What a packet must share to be printed as a repeat of `first`. The references prevent reuse of ids."""

    legs: tuple[Leg, ...]
    verdict: Verdict
    host: str
    programs: tuple[Program, ...]
    first: First


def _legs_from(legs: tuple[Leg, ...], first_hop: int) -> tuple[Leg, ...]:
    return tuple(
        leg._replace(
            start=max(leg.start, first_hop), functions=leg.functions[max(first_hop - leg.start, 0) :]
        )
        for leg in legs
        if leg.start + len(leg.functions) > first_hop
    )


def _path_key(packet: Packet, shown: tuple[Leg, ...]) -> object:
    return packet.host, tuple((leg.netns, leg.dev, leg.functions) for leg in shown), packet.programs


def _netns_at(packet: Packet, hop: int) -> str | None:
    return next((leg.netns for leg in reversed(packet.legs) if leg.start <= hop), None)


def _changes_key(packet: Packet) -> object:
    return packet.host, *((each.before, each.after, _netns_at(packet, each.hop)) for each in packet.changes)


def _without_soliciting_clones(packets: list[Packet]) -> list[Packet]:
    """The kernel clones a packet only to read from it which address to ask for."""
    parents = {packet.parent for packet in packets}
    others = [each for each in packets[1:] if each.verdict.cause != "solicited" or each.id in parents]
    return [packets[0], *others]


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
        self.owners: Mapping[str, Owner] | None = None  # of addresses
        self._introduced: Cache[object, bool] = Cache()
        self._verbose = verbose
        self._color = color
        self._width = width
        self._functions = functions
        self._timestamp = check_timestamp_style(timestamp)
        self._previous_ns: Cache[str, int] = Cache()
        # Keyed by identity: the analyzer interns paths and verdicts, and hashing a path is costly.
        self._repeats: Cache[tuple[int, int], _Repeat] = Cache()
        self._outlines: Cache[int, tuple[tuple[Leg, ...], Outline]] = Cache()
        # Keyed by what was printed, so that paths that differ only in hidden hops count as the same.
        self._endings: Cache[object, First] = Cache()
        self._paths: Cache[object, tuple[int, Process | None]] = Cache()
        self._approaches: Cache[object, int] = Cache()  # paths without their last row
        self._changes_told: Cache[object, tuple[int, tuple[Change, ...]]] = Cache()
        self._calls: Cache[object, int] = Cache()  # when each sort first failed
        self._returns = Returns()
        self._overdue: list[str] = []  # the lines of returns that came before the family that is being told
        self.announced: Cache[int, tuple[int, Verdict, bool]] = Cache(_MAX_WAITING)

    def tell(self, family: Family) -> str:
        packets = family.packets
        if len(packets) > 1 and not self._verbose and not self._functions:
            packets = _without_soliciting_clones(packets)
        lines: list[str] = []
        changed = self._changed(family) if family.waiting or self.announced else None
        for branch in tree(packets if changed is None else [each for each in packets if each.id in changed]):
            lines += self._packet(branch, changed[branch.packet.id] if changed else None)
        if self._overdue:
            lines, self._overdue = lines + self._overdue, []
        return "\n".join(lines) + "\n" if lines else ""

    def tell_any(self, event: Family | Call | Invocation) -> str:
        if isinstance(event, Family):
            return self.tell(event)
        return self.tell_call(event) if isinstance(event, Call) else self.tell_return(event)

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

    def introduction(self, flow: Flow) -> str:
        """The names of its ends, unless a packet from one to the other has shown them."""
        if not self.owners or (flow.src, flow.dst) in self._introduced:
            return ""
        return phrases.owners_text(flow, self.owners)

    def tell_return(self, invocation: Invocation) -> str:
        """Nothing, until one of its packets has been printed."""
        return "\n".join(self._return(invocation)) + "\n" if self._returns.on_return(invocation) else ""

    def _return(self, invocation: Invocation) -> list[str]:
        host = f"{printable(invocation.host)}: " if self.name_hosts else ""
        return wrap(host + phrases.invocation_text(invocation), self._width, "", INDENT)

    def first_alike(self, packet: Packet) -> First | None:
        """The packet that was printed in full with this one's path and verdict."""
        known = self._repeats.get((id(packet.legs), id(packet.verdict)))
        if known and known.host == packet.host and known.programs == packet.programs:
            return known.first.like(packet)
        return None

    def _changed(self, family: Family) -> dict[int, int | None]:
        """The ids of the packets that have changed, each with its first new hop if it was printed before."""
        changed: dict[int, int | None] = {}
        for packet in family.packets:
            now = (len(packet.offsets_ns), packet.verdict, self._is_marked(packet))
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
        implied: Process | None = None  # the sender of the packet that it refers to
        body: list[str] = []
        if packet.verdict.kind == CAPTURED and not packet.verdict.cause:  # all that is known fits its line
            lines = self._head(branch, None, printable(packet.verdict.headline), None, continued=False)
            return lines + [branch.body + line for line in (self._hops(branch, 0) if self._verbose else ())]
        if self._verbose:
            body = self._hops(branch, first_hop or 0) + self._verdict(packet.verdict, room)
        elif first_hop is not None:
            rest = outline_to(packet.verdict, _legs_from(packet.legs, first_hop), self._functions)
            body = self._path(branch, rest, room) + self._verdict(packet.verdict, room)
        else:
            first = self.first_alike(packet)
            if first is None:
                earliest, body, implied = self._first_and_lines(branch, room)
                repeat = _Repeat(packet.legs, packet.verdict, packet.host, packet.programs, earliest)
                self._repeats.keep((id(packet.legs), id(packet.verdict)), repeat)
                first = None if body else earliest.like(packet)
            if first and packet.sender and not (first.sender or first.with_sender):
                first.with_sender = self._as_first(packet)
        changed_as = None
        if packet.changes:
            is_brief = not self._verbose and first_hop is None and (first or not is_cut_short(packet.verdict))
            changed_as = self._changed_as(packet) if is_brief else None
            if not changed_as:
                self._changes_told.keep(_changes_key(packet), (packet.id, packet.changes))
                body = self._changes(packet, first_hop or 0, room) + body
        if first and self._is_marked(packet):
            flag = self._paint("INCOMPLETE", YELLOW)
            first = First(first.sender, f"{first.note}, INCOMPLETE", f"{first.painted}, {flag}")
        elif self._is_marked(packet):
            self._mark_incomplete(packet.verdict, body, room)
        lines = self._head(branch, first, changed_as, implied, continued=first_hop is not None)
        if body:
            lines += [branch.body + line for line in body]
        return lines

    def _is_marked(self, packet: Packet) -> bool:
        """A skipped hop that left the verdict standing matters only to those who ask for hops."""
        if packet.sampled:  # it was never followed
            return False
        return not (packet.complete if self._verbose or self._functions else packet.verdict_complete)

    def _mark_incomplete(self, verdict: Verdict, body: list[str], room: int) -> None:
        """Where all went well the word will do: a notice has just explained it."""
        is_plain = verdict.kind in ("delivered", "sent") and not (
            self._verbose or phrases.is_trouble(verdict)
        )
        if (
            is_plain
            and not (verdict.explanation or verdict.check)
            and len(unpainted(body[-1]) + ", INCOMPLETE") <= room
        ):
            body[-1] += f", {self._paint('INCOMPLETE', YELLOW)}"
        else:
            body.append(self._paint(_INCOMPLETE, YELLOW))

    def _first_and_lines(self, branch: Branch, room: int) -> tuple[First, list[str], Process | None]:
        """The first packet with this path and verdict and, if that is this packet, the lines for them.

        The third value is the sender that those lines imply.
        """
        packet, verdict = branch.packet, branch.packet.verdict
        steady = self._outline(packet)
        ended_early = is_cut_short(verdict)
        key = (
            _path_key(packet, steady.legs),
            verdict.function if ended_early else None,
            phrases.verdict_text(verdict),
            *phrases.verdict_details(verdict, evidence=False),
        )
        first = self._endings.get(key)
        if first:
            return first, [], None
        shown = outline_to(verdict, packet.legs, self._functions) if ended_early else steady
        ending, implied = self._verdict(verdict, room), None
        if same := self._paths.get(_path_key(packet, shown.legs)) if shown.legs else None:
            note, implied = f"path as #{same[0]}", same[1]
            if ended_early or len(ending) > 1 or len(phrases.verdict_text(verdict) + note) + 2 > room:
                lines = [note, *ending]
            else:
                lines = [f"{ending[0]}, {note}"]
        else:
            lines = self._new_path(branch, shown, room)
            lines += [phrases.program_text(each) for each in packet.programs if each != verdict.program]
            lines += ending
        return self._endings.keep(key, self._as_first(packet)), lines, implied

    def _as_first(self, packet: Packet) -> First:
        verdict = packet.verdict
        kind = phrases.kind_text(verdict) + (", NEVER ARRIVED" if verdict.cause == "never-arrived" else "")
        kind += " (routine)" if verdict.routine else ""
        note = f"as #{packet.id}, "
        return First(packet.sender, note + kind, note + self._paint(kind, verdict_color(verdict)))

    def _new_path(self, branch: Branch, shown: Outline, room: int) -> list[str]:
        """Only its last row, if the many before that have been printed."""
        packet, before = branch.packet, shown.legs[:-1]
        self._paths.keep(_path_key(packet, shown.legs), (packet.id, packet.sender))
        if len(before) < _MIN_SHARED_LEGS:
            return self._path(branch, shown, room)
        key = _path_key(packet, before)
        if key not in self._approaches:
            self._approaches.keep(key, packet.id)
            return self._path(branch, shown, room)
        place = phrases.place_text(before[-1].netns, before[-1].dev)
        return [
            f"path as #{self._approaches[key]} through {place}, then",
            *self._path(branch, Outline(shown.legs[-1:], 0), room),
        ]

    def _outline(self, packet: Packet) -> Outline:
        legs = packet.legs
        known = self._outlines.get(id(legs))
        return (known or self._outlines.keep(id(legs), (legs, outline(legs, self._functions))))[1]

    def _head(
        self,
        branch: Branch,
        first: First | None,
        changed_as: str | None,
        implied: Process | None,
        *,
        continued: bool,
    ) -> list[str]:
        packet, parent = branch.packet, branch.parent
        headers, like = packet.headers, parent or first
        line = f"{branch.head}#{packet.id}  "
        notes = []
        if packet.parent is not None:
            notes.append(phrases.relation_text(packet))
        if parent is None:
            line += self._stamp(packet) + phrases.packet_text(headers)
            notes += [code_text(packet.code)] if packet.code else ()
        elif headers is None or headers.flow == parent.flow:
            line += notes.pop() + phrases.content_text(headers)
        else:
            line += f"{notes.pop()}: {phrases.packet_text(headers)}"
        if continued:
            notes.append("continued")
        elif packet.sender and packet.sender != (like.sender if like else implied):
            notes.append(f"from {phrases.process_text(packet.sender)}")
        if self.owners and headers and (names := self.introduction(headers.flow)):
            self._introduced.keep((headers.flow.src, headers.flow.dst), True)
            notes.append(names)
        if packet.within and not continued:
            if self._returns.on_packet(packet.within):
                self._overdue += self._return(packet.within)
            notes.append(f"in {printable(packet.within.function)}")
        if packet.links:
            notes += map(phrases.link_text, packet.links)
        if packet.context and (why := phrases.context_text(packet)):
            notes.append(why)
        if changed_as:
            notes.append(changed_as)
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
        start_ns = packet.time_ns - branch.root.time_ns
        offsets = [f"+{duration(start_ns + packet.offsets_ns[leg.start])}" for leg in shown.legs]
        offset_width = max([_MIN_OFFSET_WIDTH, *map(len, offsets)])
        lines = []
        for leg, place, offset in zip(shown.legs, places, offsets):
            if len(place) > place_width:
                lines.append(place)
                place = ""
            label = f"{place:{place_width}} {offset:>{offset_width}}  "
            rows = fill([printable(name) for name in leg.functions], " > ", room - len(label))
            lines += [label + rows[0], *(" " * len(label) + row for row in rows[1:])]
        if shown.hidden:
            note = f"({counted(shown.hidden, 'hop')} hidden)"
            if lines and len(lines[-1]) + len(note) < room:
                lines[-1] += " " + self._paint(note, DIM)
            else:
                lines.append(
                    (" " * (place_width + offset_width + 3) if lines else "") + self._paint(note, DIM)
                )
        return lines

    def _hops(self, branch: Branch, first_hop: int) -> list[str]:
        packet = branch.packet
        hops = list(packet.hops)[first_hop:]
        if self._functions:
            hops = [hop for hop in hops if self._functions(hop.function)]
        lines = header_lines(packet.headers) if packet.headers and not first_hop else []
        return [*lines, *hop_lines(hops, packet.time_ns - branch.root.time_ns)]

    def _changed_as(self, packet: Packet) -> str | None:
        """`rewritten as #1`, if that had the same changes, by the same rules or by their entries."""
        major = next((change for change in packet.changes if change.kind != "mark"), None)
        if major is None or not (told := self._changes_told.get(_changes_key(packet))):
            return None
        number, changes = told
        for now, then in zip(packet.changes, changes):
            if now.author != "conntrack-entry" and (now.author, now.rule) != (then.author, then.rule):
                return None
        return f"{phrases.change_parts(major)[0]} as #{number}"

    def _changes(self, packet: Packet, first_hop: int, room: int) -> list[str]:
        lines = []
        for change in packet.changes:
            if change.hop < first_hop:
                continue
            what, before, after = phrases.change_parts(change)
            netns = _netns_at(packet, change.hop)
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
            lines += rule_lines(verdict.rule, room, "  ")
        if verdict.program:
            lines.append(f"  {phrases.program_text(verdict.program)}")
        if verdict.routine and not self._verbose:  # there is nothing to mend
            return lines
        if verdict.explanation and (self._verbose or color in (RED, YELLOW) or verdict.inferred):
            lines += wrap(printable(verdict.explanation), room, "  ", "  ")
        for line in phrases.evidence_lines(verdict) if self._verbose else ():
            lines += wrap(line, room, "  ", "    ")
        if verdict.check:
            lines.append(f"  check: {printable(verdict.check)}")
        return lines

    def _paint(self, text: str, color: str) -> str:
        return paint(text, color if self._color else None)
