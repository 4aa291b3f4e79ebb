"""The stage that ties a packet that went up to Open vSwitch's daemon to the one that came back."""

from __future__ import annotations

from collections.abc import Sequence

from pktrace.model import Event, Family, Header, Headers, Link, Packet, Summary, Tick
from pktrace.packets.tables import Tables
from pktrace.subsystems.link import openvswitch
from pktrace.subsystems.link.openvswitch import COMES_BACK
from pktrace.wire import Message

PATIENCE_NS = 3_000_000_000  # enough for one that is back, and then waits somewhere, to be announced
LAST_PATIENCE_NS = 500_000_000  # when the trace ends, or is asked for all that it has
MAX_HELD = 4096
_REPLIES: dict[Message | None, Message] = {
    Message.ARP_REQUEST: Message.ARP_REPLY,
    Message.ECHO_REQUEST: Message.ECHO_REPLY,
}
_REPLIES |= {Message.NEIGHBOUR_SOLICITATION: Message.NEIGHBOUR_ADVERTISEMENT}


class _Group:
    """Families that go out as one, when none of their ends waits for a partner."""

    def __init__(self, packets: list[Packet]) -> None:
        self.packets = packets
        self.ends: list[_End] = []


class _End:
    """A packet's going up, or its coming back. It has no group while its own family is still alive."""

    def __init__(self, packet: Packet, is_up: bool, group: _Group | None, missed: int) -> None:
        self.packet, self.is_up, self.group, self.missed = packet, is_up, group, missed
        self.time_ns = packet.time_ns + (packet.offsets_ns[-1] if is_up and packet.offsets_ns else 0)
        self.key = _identity(packet.last_headers if is_up else packet.headers)


def _identity(headers: Headers | None) -> object:
    return headers and (
        headers.flow,
        headers.message,
        headers.tcp_flags,
        headers.fragment_at,
        headers.ip_id,
        headers.tcp_seq,
        headers.payload_length,
    )


def _as_reply(headers: Headers | None) -> Headers | None:
    """The daemon may itself turn a request into its reply."""
    if headers is None or headers.message not in _REPLIES:
        return None
    flow = headers.flow._replace(src=headers.flow.dst, dst=headers.flow.src)
    return headers._replace(flow=flow, message=_REPLIES[headers.message])


def _is_back(packet: Packet) -> bool:
    return packet.parent is None and bool(packet.legs) and packet.legs[0].functions[0] == COMES_BACK


class Upcalls:
    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._drops_only = False
        self._now = self._missed = 0
        self._open: dict[_End, None] = {}  # oldest first
        self._by_key: dict[tuple[bool, object], list[_End]] = {}
        self._announced: dict[int, _End] = {}  # those that are back and still alive, by id
        self._ready: list[Event] = []

    def feed(self, event: Event) -> Sequence[Event]:
        if isinstance(event, Family):
            if COMES_BACK not in self._tables.names or not self._take(event):
                return (event,)
        elif isinstance(event, (Tick, Summary)):
            self._expire(event)
            self._ready.append(event)
        else:
            self._drops_only |= isinstance(event, Header) and event.drops_only
            return (event,)
        ready, self._ready = self._ready, []
        return ready

    def _take(self, family: Family) -> bool:
        """False if the family is none of this stage's business."""
        first = family.packets[0]
        is_back = first.verdict.subcause == openvswitch.RECEIPT if self._drops_only else _is_back(first)
        ups = [packet for packet in family.packets if packet.verdict.subcause in openvswitch.UPCALLS]
        if not is_back and not ups:
            return False
        if family.waiting:
            if is_back and first.id not in self._announced:
                self._announced[first.id] = end = _End(first, False, None, self._missed)
                self._pair(end)
            self._ready += [family] if family.matched and not self._drops_only else []
        else:
            self._hold(_Group(list(family.packets)), is_back, ups)
        while len(self._open) > MAX_HELD:
            self._close(next(iter(self._open)))
        while len(self._announced) > MAX_HELD:
            del self._announced[next(iter(self._announced))]
        return True

    def _hold(self, group: _Group, is_back: bool, ups: list[Packet]) -> None:
        first = group.packets[0]
        group.ends += [_End(packet, True, group, self._missed) for packet in ups]
        if announced := self._announced.pop(first.id, None):
            first.links += tuple(link for link in announced.packet.links if link.kind == "continues")
            announced.packet = first
        elif is_back:
            group.ends.append(_End(first, False, group, self._missed))
        if not group.ends:
            self._release(group)
        for end in list(group.ends):
            self._pair(end)

    def _pair(self, end: _End) -> None:
        self._open[end] = None
        self._by_key.setdefault((end.is_up, end.key), []).append(end)
        self._pair_by(end, end.key)

    def _pair_by(self, end: _End, key: object) -> None:
        for other in self._by_key.get((not end.is_up, key), ()):
            up, back = (end, other) if end.is_up else (other, end)
            # An upcall's last hop is its free, which on another CPU may come after the return.
            if up.packet.time_ns <= back.time_ns and up.packet is not back.packet:
                up.packet.verdict = openvswitch.came_back(up.packet.verdict)
                if not self._drops_only:
                    up.packet.links += (Link("continued-by", back.packet.id),)
                    back.packet.links += (Link("continues", up.packet.id),)
                    _merge(up.group, back.group)
                self._close(up)
                self._close(back)
                return

    def _expire(self, event: Tick | Summary) -> None:
        if isinstance(event, Tick):
            self._now, self._missed = event.time_ns, event.overflowed
        is_last = isinstance(event, Summary) or bool(event.sync)
        is_watched = COMES_BACK in self._tables.with_evidence and COMES_BACK not in self._tables.untraced
        due = [end for end in self._open if is_last or self._now - end.time_ns > PATIENCE_NS]
        for end in due:  # only now, because the request itself may have been reported after its true reply
            if end.is_up and (reply := _as_reply(end.packet.last_headers)):
                self._pair_by(end, _identity(reply))
        for end in filter(self._open.__contains__, due):
            # Probes that an interrupt skipped do not matter: a packet comes back in the daemon's own call.
            if end.is_up and is_watched and end.missed == self._missed:
                is_overdue = self._now - end.time_ns > LAST_PATIENCE_NS
                end.packet.verdict = openvswitch.not_back(end.packet.verdict, is_overdue)
            self._close(end)

    def _close(self, end: _End) -> None:
        del self._open[end]
        alike = self._by_key[end.is_up, end.key]
        alike.remove(end)
        if not alike:
            del self._by_key[end.is_up, end.key]
        if end.group:
            end.group.ends.remove(end)
            if not end.group.ends:
                self._release(end.group)

    def _release(self, group: _Group) -> None:
        family, first = Family(group.packets), group.packets[0]
        if self._drops_only:
            is_wanted = any(packet.verdict.kind == "dropped" for packet in group.packets)
        else:  # it may have been followed only for its likeness to another
            is_wanted = family.matched or not _is_back(first) or bool(first.links)
        self._ready += [family] if is_wanted else []


def _merge(earlier: _Group | None, later: _Group | None) -> None:
    if earlier and later and earlier is not later:
        earlier.packets += later.packets
        earlier.ends += later.ends
        for end in later.ends:
            end.group = earlier
