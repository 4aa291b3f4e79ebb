"""What connection tracking and NAT do to a packet between the chains."""

from __future__ import annotations

from pktrace.config.firewall.matching import Truth, fits
from pktrace.config.firewall.packet import (
    ALL_BITS,
    ANY_NUMBER,
    DESTINATION_NAT,
    SOURCE_NAT,
    STATES,
    WITH_PORTS,
    Bits,
    Number,
    Packet,
    Passage,
    bits,
    known_address,
)
from pktrace.model import Flow

TRACKING_PRIORITY = -200
NAT_PRIORITIES = {"prerouting": -100, "output": -100, "input": 100, "postrouting": 100}
DNAT_HOOKS, SNAT_HOOKS = ("prerouting", "output"), ("input", "postrouting")

_End = tuple["int | None", "int | None"]  # an address and a port


def _has_come_back(passage: Passage) -> bool:
    """Over loopback, with its connection, which was translated on the way out."""
    return passage.hooks[:1] != ("output",) and passage.iif == "lo"


def is_looked_up_on(passage: Passage) -> bool:
    """Whether the packet gets its connection in the first hook, and does not have it already."""
    return passage.hooks[0] in DNAT_HOOKS and not _has_come_back(passage)


def translates_at(passage: Passage, place: int) -> bool:
    """Each end is translated once, even if the packet comes back over loopback."""
    hook = passage.hooks[place]
    alike = DNAT_HOOKS if hook in DNAT_HOOKS else SNAT_HOOKS
    return hook in alike and not _has_come_back(passage) and not set(alike) & set(passage.hooks[:place])


def is_first(packet: Packet) -> Truth:
    """Whether NAT chains are asked about it. They are for a related connection, but not for an ICMP error."""
    if packet.state is None or (packet.state == STATES["related"] and packet.protocol in WITH_PORTS):
        return None
    return packet.state == STATES["new"]


def _end(flow: Flow | None, is_destination: bool, packet: Packet) -> _End | None:
    if flow is None:
        return None
    address, port = (flow.dst, flow.dport) if is_destination else (flow.src, flow.sport)
    number = known_address(address)
    is_of_this_version = number is not None and (":" in str(address)) == (packet.version == 6)
    return (number, port if packet.protocol in WITH_PORTS else None) if is_of_this_version else None


def _seen(passage: Passage, is_destination: bool, packet: Packet) -> _End | None:
    """That end after its translation."""
    return _end((passage.routed or passage.left) if is_destination else passage.left, is_destination, packet)


def _with_status(status: Number, bit: int, truth: Truth) -> Number:
    value, unknown = bits(status)
    return Bits(value & ~bit | (bit if truth else 0), unknown & ~bit | (bit if truth is None else 0))


def _status(packet: Packet, passage: Passage, has_nat: bool) -> Number:
    """Before this packet's own translation."""
    changed: list[Truth] = []
    for is_destination in (True, False):
        seen = _seen(passage, is_destination, packet)
        is_changed = (
            seen != _end(passage.arrived, is_destination, packet) if seen else None if has_nat else False
        )
        is_telling = not has_nat or not (_has_come_back(passage) or passage.state in ("related", None))
        changed.append(is_changed if is_telling else None)
    if passage.state == "new":  # a packet that is sent again finds its connection translated
        changed = [None if each else each for each in changed]
    elif packet.is_reply:
        changed.reverse()
    elif packet.is_reply is None and changed != [False, False]:
        changed = [None, None]
    return _with_status(_with_status(Bits(0, ALL_BITS), DESTINATION_NAT, changed[0]), SOURCE_NAT, changed[1])


def at_the_start(packet: Packet, passage: Passage, has_nat: bool) -> Packet:
    if _has_come_back(passage) and has_nat:
        packet = packet._replace(
            original_src=None, original_sport=None, original_dst=None, original_dport=None
        )
    return packet if passage.hooks and is_looked_up_on(passage) else tracked(packet, passage, has_nat)


def tracked(packet: Packet, passage: Passage, has_nat: bool) -> Packet:
    state = passage.state if packet.is_tracked else "untracked"
    return packet._replace(
        state=STATES.get(state or ""),
        status=0 if state in ("invalid", "untracked") else _status(packet, passage, has_nat),
        ct_mark=ANY_NUMBER if passage.ct_mark is None else passage.ct_mark,
    )


def _with_end(packet: Packet, end: _End) -> Packet:
    if packet.hook in DNAT_HOOKS:
        return packet._replace(dst=end[0], dport=end[1])
    return packet._replace(src=end[0], sport=end[1])


def as_seen(packet: Packet, passage: Passage, has_nat: bool) -> Packet:
    """After NAT, for a packet that is translated as its connection's first was."""
    if seen := _seen(passage, packet.hook in DNAT_HOOKS, packet):
        return _with_end(packet, seen)
    is_untouched = not has_nat or packet.state in (STATES["invalid"], STATES["untracked"])
    return packet if is_untouched else _with_end(packet, (None, None))


def _only(choice: tuple[int, int]) -> int | None:
    return choice[0] if choice[0] == choice[1] else None


def translated(packet: Packet, passage: Passage) -> Packet:
    """After the NAT chains, which may have left a `translation`."""
    is_destination, target = packet.hook in DNAT_HOOKS, packet.translation
    before = address, port = (packet.dst, packet.dport) if is_destination else (packet.src, packet.sport)
    addresses = target.addresses if target else None if address is None else (address, address)
    ports = target.ports if target and target.ports else None if port is None else (port, port)
    if packet.protocol not in WITH_PORTS:
        ports = None
    if addresses and packet.version == 4 and addresses[0] > ALL_BITS:
        addresses = None
    if seen := _seen(passage, is_destination, packet):
        # A source port also changes when another connection has it.
        is_port_fixed = ports and (is_destination or (target and target.ports))
        is_at_odds = (addresses and fits(seen[0], addresses) is False) or (
            ports and is_port_fixed and fits(seen[1], ports) is False
        )
        after, packet = seen, packet._replace(is_at_odds=packet.is_at_odds or bool(is_at_odds))
    else:
        is_port_known = ports and (is_destination or not target)
        after = _only(addresses) if addresses else None, _only(ports) if ports and is_port_known else None
    differences = [None if None in pair else pair[0] != pair[1] for pair in zip(before, after)]
    differences = differences if packet.protocol in WITH_PORTS else differences[:1]
    is_changed = True if True in differences else None if None in differences else False
    status = _with_status(packet.status, DESTINATION_NAT if is_destination else SOURCE_NAT, is_changed)
    return _with_end(packet, after)._replace(translation=None, status=status)
