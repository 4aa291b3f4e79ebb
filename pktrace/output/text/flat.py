"""One line per event, as pwru prints them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TextIO

from pktrace.model import Call, Event, Family, Flow, Hop, Invocation, Packet, Verdict
from pktrace.output import phrases
from pktrace.output.base import Cache, FunctionFilter, Output
from pktrace.output.invocations import Returns
from pktrace.output.safe import printable
from pktrace.output.text.console import Console
from pktrace.output.text.hop_lines import detail_parts, result_text
from pktrace.output.text.narrator import Narrator
from pktrace.output.times import check_timestamp_style, iso_time

_MAX_WAITING = 65536
_TIMESTAMP_WIDTHS = {"absolute": 30, "current": 19, "relative": 10}


def _tuple_text(flow: Flow | None, flags: str = "") -> str:
    if flow is None:
        return "-"
    source, destination = phrases.endpoint(flow.src, flow.sport), phrases.endpoint(flow.dst, flow.dport)
    proto = f"{flow.proto}:{flags}" if flags and flow.proto == "tcp" else flow.proto
    return f"{source}->{destination}({printable(proto)})"


def _word(text: str | None) -> str:
    """`text` as one column, so that awk can count on the columns."""
    return printable(text).replace(" ", "\\x20") if text else "-"


def _flows(packet: Packet) -> Iterator[tuple[Flow | None, Flow | None]]:
    """The packet's flow at each hop, and the flow inside if that is a tunnel."""
    flow = packet.flow
    inner = packet.headers.inner if packet.headers else None
    changes = {change.hop: change for change in packet.changes if change.kind != "mark"}
    for number, hop in enumerate(packet.hops):
        change = changes.get(number)
        if change and change.kind != "rewrite":
            inner = flow if change.kind == "encapsulate" else None
        flow = hop.flow or flow
        yield flow, inner


class FlatOutput:
    """`meta`, `flow`, `tcp_flags` and `tunnel` are --output-meta, -tuple, -tcp-flags and -tunnel.

    `timestamp` is one of times.TIMESTAMP_STYLES. After `max_lines` events nothing more is written, and
    `full` is true.
    """

    def __init__(
        self,
        stream: TextIO,
        status_stream: TextIO | None,
        *,
        timestamp: str = "none",
        meta: bool = False,
        flow: bool = True,
        tcp_flags: bool = False,
        tunnel: bool = False,
        functions: FunctionFilter | None = None,
        max_lines: int | None = None,
        ending: Output | None = None,
    ) -> None:
        self._console = Console(stream, status_stream, ending, shows_hops=True)
        self._timestamp = check_timestamp_style(timestamp)
        self._meta = meta
        self._flow = flow or tcp_flags
        self._tcp_flags = tcp_flags
        self._tunnel = tunnel
        self._functions = functions
        self._max_lines = max_lines
        self._lines = 0
        self._name_hosts = False
        self._row = ""
        self._narrator = Narrator()
        self._returns = Returns()
        self._told: Cache[int, tuple[int, Verdict]] = Cache(_MAX_WAITING)

    @property
    def full(self) -> bool:
        return self._max_lines is not None and self._lines >= self._max_lines

    def handle(self, event: Event) -> None:
        if not isinstance(event, Family):
            self._console.handle(event)
            if isinstance(event, Call):  # it has no hops, and would not fit the columns
                self._narrator.name_hosts = self._console.hosts > 1
                self._console.say(self._narrator.tell_call(event).rstrip("\n"))
            elif isinstance(event, Invocation) and self._returns.on_return(event):
                self._console.say(phrases.invocation_text(event))
            return
        for packet in event.packets:
            for line in self._packet(packet, event.waiting):
                if self.full:
                    return
                self._lines += 1
                self._console.write(line)
            if packet.within and self._returns.on_packet(packet.within):
                self._console.flush()
                self._console.say(phrases.invocation_text(packet.within))

    def _start(self) -> None:
        self._name_hosts = self._console.hosts > 1
        columns = {
            "PACKET": 7,
            "HOST": 12 * self._name_hosts,
            "CPU": 3,
            "PROCESS": 16,
            "TIMESTAMP": _TIMESTAMP_WIDTHS.get(self._timestamp, 0),
            "NETNS": 10,
            "IFACE": 10,
            "MARK": 8 * self._meta,
            "LEN": 5 * self._meta,
            "TUPLE": 40 * self._flow,
            "TUNNEL": 40 * self._tunnel,
        }
        shown = {name: width for name, width in columns.items() if width}
        self._row = "".join(f"%-{width}s " for width in shown.values()) + "%s\n"
        self._console.write(self._row % (*shown, "FUNC"))

    def _packet(self, packet: Packet, waiting: bool) -> Iterator[str]:
        """The packet's untold hops. The verdict goes on the last of them, which is repeated if need be."""
        if not self._row:
            self._start()
        hops = packet.hops or [Hop(0, packet.verdict.function or "-", packet.verdict.netns, None, None, 0)]
        first, verdict = self._told.pop(packet.id, (0, None))
        if waiting:
            self._told.keep(packet.id, (len(packet.hops), packet.verdict))
        picked = [n for n, hop in enumerate(hops) if not self._functions or self._functions(hop.function)]
        untold = [number for number in picked if number >= first]
        if not untold and verdict != packet.verdict:
            untold = picked[-1:]
        flows = list(_flows(packet)) or [(packet.flow, None)]
        previous_ns = hops[untold[0]].offset_ns if untold else 0
        for number in untold:
            hop = hops[number]
            inline, below = detail_parts(hop) if hop.detail else ("", [])
            function = f"{_word(hop.function)}{result_text(hop)}{inline}"
            if number == untold[-1]:
                netns = packet.verdict.netns and str(packet.verdict.netns)  # as in its column, not `host`
                function += f"  {phrases.verdict_text(packet.verdict._replace(netns=netns))}"
                function += "" if packet.complete else ", INCOMPLETE"
            cells = self._cells(packet, hop, hop.offset_ns - previous_ns, *flows[number])
            previous_ns = hop.offset_ns
            yield self._row % (*cells, function) + "".join(f"    {line}\n" for line in below)

    def _cells(
        self, packet: Packet, hop: Hop, gap_ns: int, flow: Flow | None, inner: Flow | None
    ) -> list[object]:
        cells: list[object] = [packet.id]
        if self._name_hosts:
            cells.append(_word(packet.host))
        sender = packet.sender
        cells += (hop.cpu if packet.hops else "-", f"{_word(sender.comm)}:{sender.pid}" if sender else "-")
        if self._timestamp == "absolute":
            cells.append(iso_time(packet.time_ns + hop.offset_ns))
        elif self._timestamp == "current":
            cells.append(packet.time_ns + hop.offset_ns)
        elif self._timestamp == "relative":
            cells.append(gap_ns)
        cells += (_word(hop.netns), _word(hop.dev))
        if self._meta:
            cells += (f"{hop.mark:#x}", hop.len)
        headers = packet.headers
        flags = headers.info if self._tcp_flags and headers and headers.flow.proto == "tcp" else ""
        if self._flow:
            cells.append(_word(_tuple_text(flow, flags)))
        if self._tunnel:
            cells.append(_word(_tuple_text(inner, flags)))
        return cells
