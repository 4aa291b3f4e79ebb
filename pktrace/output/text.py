"""The trace as text for people."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TextIO

from pktrace.model import Event, Family, Header, Leg, Notice, Packet, Process, Summary, Tick, Verdict
from pktrace.output import phrases
from pktrace.output.base import Cache, FunctionFilter
from pktrace.output.hop_lines import header_line, hop_lines
from pktrace.output.landmarks import Outline, outline
from pktrace.output.safe import printable
from pktrace.output.times import SECOND_NS, check_timestamp_style, duration, time_of_day

_BOLD, _DIM, _RED, _GREEN, _YELLOW = "1", "2", "1;31", "1;32", "1;33"
_MAX_TREE_INDENT = 15
_MAX_PLACE_WIDTH = 20
_MIN_ROOM = 30
_MAX_WAITING = 65536
_INCOMPLETE = "INCOMPLETE: events were lost, so hops may be missing"


class _Branch(NamedTuple):
    """A packet's place in its family's tree."""

    packet: Packet
    parent: Packet | None
    root: Packet
    head: str  # what its first line starts with
    body: str  # and its other lines


class _First(NamedTuple):
    """The first packet that had some path and verdict."""

    id: int
    sender: Process | None
    note: str  # "as #3, DROPPED"
    painted: str


def _tree(packets: Sequence[Packet]) -> Iterator[_Branch]:
    children: dict[int, list[Packet]] = {}
    roots = []
    for packet in packets:
        (children[packet.parent] if packet.parent in children else roots).append(packet)
        children.setdefault(packet.id, [])
    for root in roots:
        stack: list[tuple[Packet, Packet | None, str, str]] = [(root, None, "", "")]
        while stack:
            packet, parent, head, trunk = stack.pop()
            below = children.pop(packet.id, [])
            yield _Branch(packet, parent, root, head, trunk + ("│   " if below else "    "))
            trunk = trunk[:_MAX_TREE_INDENT]
            for child in reversed(below):
                twig, bar = ("└─ ", "   ") if child is below[-1] else ("├─ ", "│  ")
                stack.append((child, packet, trunk + twig, trunk + bar))


def _legs_from(legs: tuple[Leg, ...], first_hop: int) -> tuple[Leg, ...]:
    return tuple(
        leg._replace(
            start=max(leg.start, first_hop), functions=leg.functions[max(first_hop - leg.start, 0) :]
        )
        for leg in legs
        if leg.start + len(leg.functions) > first_hop
    )


def _fill(pieces: Sequence[str], separator: str, room: int) -> list[str]:
    """Joins `pieces` into lines of `room` columns, breaking only after a separator."""
    lines = [pieces[0]]
    for number, piece in enumerate(pieces[1:], start=2):
        ending = separator.rstrip() if number < len(pieces) else ""
        if len(lines[-1]) + len(separator) + len(piece) + len(ending) <= room:
            lines[-1] += separator + piece
        else:
            lines[-1] += separator.rstrip()
            lines.append(piece)
    return lines


def _wrap(text: str, room: int, indent: str, hanging: str) -> list[str]:
    if len(indent) + len(text) <= room:
        return [indent + text]
    return textwrap.wrap(
        text,
        room,
        initial_indent=indent,
        subsequent_indent=hanging,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _verdict_color(verdict: Verdict) -> str:
    if verdict.kind == "dropped":
        return _RED
    if phrases.is_trouble(verdict) or verdict.unread:
        return _YELLOW
    return _GREEN if verdict.kind in ("delivered", "sent") else _BOLD


class _Narrator:
    """Turns families into lines, and remembers what it has told already."""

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
        # `_repeats` answers for a repeated packet with one lookup. The other two go by what was printed,
        # so that paths that differ only in hidden hops count as the same.
        self._repeats: Cache[object, _First] = Cache()
        self._endings: Cache[object, _First] = Cache()
        self._paths: Cache[object, int] = Cache()
        self._announced: Cache[int, tuple[int, Verdict, bool]] = Cache(_MAX_WAITING)

    def tell(self, family: Family) -> str:
        packets = family.packets
        lines: list[str] = []
        branches = [_Branch(packets[0], None, packets[0], "", "    ")] if len(packets) == 1 else None
        news = self._news(family) if family.waiting or self._announced else None
        for branch in branches or _tree(packets if news is None else [p for p in packets if p.id in news]):
            first_hop = None if news is None else news.get(branch.packet.id, -1)
            if first_hop != -1:
                lines += self._packet(branch, first_hop)
        return "\n".join(lines) + "\n" if lines else ""

    def _news(self, family: Family) -> dict[int, int | None]:
        """The packets that have something to tell, with the first untold hop of those announced before."""
        news: dict[int, int | None] = {}
        for packet in family.packets:
            now = (len(packet.offsets_ns), packet.verdict, packet.complete)
            before = self._announced.pop(packet.id, None)
            if before != now:
                news[packet.id] = before[0] if before else None
            if family.waiting:
                self._announced.keep(packet.id, now)
        return news

    def _packet(self, branch: _Branch, first_hop: int | None) -> list[str]:
        packet = branch.packet
        room = max(self._width - len(branch.body), _MIN_ROOM)
        first = None
        if self._verbose:
            body = self._hops(branch, first_hop or 0) + self._verdict(packet, room)
        elif first_hop is not None:
            rest = outline(_legs_from(packet.legs, first_hop), packet.verdict.function, self._functions)
            body = self._path(branch, rest, room) + self._verdict(packet, room)
        else:
            key = (packet.host, packet.legs, packet.verdict, packet.programs)
            first = self._repeats.get(key)
            body = []
            if first is None:
                first, body = self._unseen(branch, room)
                self._repeats.keep(key, first)
            if body:
                first = None
        if packet.changes:
            body = self._changes(packet, first_hop or 0, room) + body
        if not packet.complete:
            body.append(self._paint(_INCOMPLETE, _YELLOW))
        lines = self._head(branch, first, continued=first_hop is not None)
        if body:
            lines += [branch.body + line for line in body]
        return lines

    def _unseen(self, branch: _Branch, room: int) -> tuple[_First, list[str]]:
        """Who first told this path and verdict, and the lines that tell them if that is this packet."""
        packet, verdict = branch.packet, branch.packet.verdict
        shown = outline(packet.legs, verdict.function, self._functions)
        path = (
            packet.host,
            tuple((leg.netns, leg.dev, leg.functions) for leg in shown.legs),
            packet.programs,
        )
        ending = self._verdict(packet, room)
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
        note = f"as #{packet.id}, "
        first = _First(
            packet.id, packet.sender, note + kind, note + self._paint(kind, _verdict_color(verdict))
        )
        return self._endings.keep(key, first), lines + ending

    def _head(self, branch: _Branch, first: _First | None, *, continued: bool) -> list[str]:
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
        elif packet.sender and packet.sender != (parent or first or _NOBODY).sender:
            notes.append(f"from {phrases.process_text(packet.sender)}")
        if packet.links:
            notes += map(phrases.link_text, packet.links)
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

    def _stamp(self, packet: Packet) -> str:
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

    def _path(self, branch: _Branch, shown: Outline, room: int) -> list[str]:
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
            rows = _fill([printable(name) for name in leg.functions], " > ", room - len(label))
            lines += [label + rows[0], *(" " * len(label) + row for row in rows[1:])]
        if shown.hidden:
            note = f"({phrases.counted(shown.hidden, 'hop')} hidden)"
            if lines and len(lines[-1]) + len(note) < room:
                lines[-1] += " " + self._paint(note, _DIM)
            else:
                lines.append((" " * (place_width + 11) if lines else "") + self._paint(note, _DIM))
        return lines

    def _hops(self, branch: _Branch, first_hop: int) -> list[str]:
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
            label = f"{what} in {printable(netns)}:" if netns else f"{what}:"
            if len(f"{label} {before} → {after}") <= room:
                lines.append(f"{label} {before} → {after}")
            else:
                lines += [f"{label} {before}", f"{'→':>{len(label)}} {after}"]
        return lines

    def _verdict(self, packet: Packet, room: int) -> list[str]:
        verdict = packet.verdict
        color = _verdict_color(verdict)
        lines = [self._paint(line, color) for line in _wrap(phrases.verdict_text(verdict), room, "", "    ")]
        if verdict.rule:
            # A rule and a command are never broken, so that they can be searched for and pasted.
            where, says = phrases.rule_parts(verdict.rule)
            lines += (
                [f"  {where}: {says}"] if len(where + says) + 4 <= room else [f"  {where}:", f"    {says}"]
            )
        if verdict.program:
            lines.append(f"  {phrases.program_text(verdict.program)}")
        if verdict.explanation and (self._verbose or color in (_RED, _YELLOW) or verdict.inferred):
            lines += _wrap(printable(verdict.explanation), room, "  ", "  ")
        if verdict.check:
            lines.append(f"  check: {printable(verdict.check)}")
        return lines

    def _paint(self, text: str, color: str) -> str:
        return f"\x1b[{color}m{text}\x1b[0m" if self._color else text


_NOBODY = _First(0, None, "", "")


def story(family: Family) -> str:
    """One family, told without reference to any other."""
    narrator = _Narrator()
    narrator.name_hosts = len({packet.host for packet in family.packets}) > 1
    return narrator.tell(family)


class TextOutput:
    """Writes packets to `stream`, and everything about the trace itself to `status_stream`."""

    def __init__(
        self,
        stream: TextIO,
        status_stream: TextIO,
        *,
        verbose: bool = False,
        color: bool = False,
        width: int = 80,
        functions: FunctionFilter | None = None,
        timestamp: str = "absolute",
    ) -> None:
        self._stream = stream
        self._status_stream = status_stream
        self._narrator = _Narrator(
            verbose=verbose, color=color, width=width, functions=functions, timestamp=timestamp
        )
        self._headers = 0

    def handle(self, event: Event) -> None:
        if isinstance(event, Family):
            self._stream.write(self._narrator.tell(event))
        elif isinstance(event, Tick):
            self._stream.flush()
        elif isinstance(event, Header):
            self._headers += 1
            self._narrator.name_hosts = self._headers > 1
            self._say(_tracing(event))
        elif isinstance(event, Notice):
            self._say(printable(event.text))
        elif isinstance(event, Summary):
            self._say("\n".join(["", *phrases.summary_remarks(event), phrases.summary_text(event)]))

    def _say(self, text: str) -> None:
        try:
            self._stream.flush()  # keeps the order where both streams are one terminal
        finally:
            self._status_stream.write(text + "\n")
            self._status_stream.flush()


def _tracing(header: Header) -> str:
    what = f"'{header.filter}'" if header.filter else "all packets"
    drops = ", drops only" if header.drops_only else ""
    functions = phrases.counted(header.functions_attached, "function")
    return printable(
        f"Tracing {what} on {header.host} ({header.kernel}){drops}: {functions} through {header.backend}."
    )
