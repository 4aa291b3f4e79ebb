"""How much a condition says about a packet, how nearly it held, and what the packet had instead."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from pktrace.config.firewall.matching import ADDRESSES, PORTS, Condition, Operand, Pattern, Value, fits
from pktrace.config.firewall.packet import (
    DESTINATION_NAT,
    ICMPV6,
    PROTOCOLS,
    SOURCE_NAT,
    STATES,
    Packet,
    address_text,
    bits,
)

_PROTOCOL_NAMES = {number: name for name, number in PROTOCOLS.items()} | {ICMPV6: "icmpv6"}
_STATE_NAMES = {number: name for name, number in STATES.items()}
_WEIGHTS = {"dport": 3, "original_dport": 3, "icmp_type": 3, "sport": 2, "iif": 2, "oif": 2, "uid": 2}
_WEIGHTS |= {"protocol": 1, "next_header": 1, "mark": 1, "dst_type": 1}
_WORDS = {
    "src": "from {}",
    "dst": "to {}",
    "sport": "source port {}",
    "dport": "port {}",
    "original_src": "originally from {}",
    "original_dst": "originally to {}",
    "original_sport": "originally source port {}",
    "original_dport": "originally port {}",
    "iif": "in on {}",
    "oif": "out on {}",
    "icmp_type": "ICMP type {}",
    "icmp_code": "ICMP code {}",
    "length": "length {}",
    "uid": "user {}",
    "version": "IPv{}",
    "src_type": "from a {} address",
    "dst_type": "to a {} address",
}
_ALTERNATIVES = {
    "is_reply": ("not a reply", "a reply"),
    "ipsec_in": ("did not come through IPsec", "came through IPsec"),
    "ipsec_out": ("not bound for IPsec", "bound for IPsec"),
}
SPECIFIC = 2  # as much as a device says
_MOST_ROWS = 2000


def fields_of(condition: Condition) -> list[str]:
    return [operand.field for operand in condition.operands]


def _width(packet: Packet) -> int:
    return 32 if packet.version == 4 else 128


def _weight(operand: Operand, pattern: Pattern | None, packet: Packet) -> float:
    if operand.field in ADDRESSES:
        free = (pattern[1] - pattern[0]).bit_length() if isinstance(pattern, tuple) else 0
        return 4 - 3 * free / _width(packet)
    return _WEIGHTS.get(operand.field, 0.25) + (operand.protocol is not None) / 4


def specificity(conditions: Iterable[Condition], packet: Packet) -> float:
    """Of conditions that hold. An address or a port says more than a device, and a negation says little."""
    total = 0.0
    for condition in conditions:
        row = condition.rows[0] if len(condition.rows) == 1 else [None] * len(condition.operands)
        weight = sum(_weight(operand, pattern, packet) for operand, pattern in zip(condition.operands, row))
        total += weight / 4 if condition.is_negated else weight
    return total


def _likeness(operand: Operand, value: Value, pattern: Pattern, packet: Packet) -> float:
    """From 0 to 1."""
    if isinstance(pattern, str):
        pairs = enumerate(zip(str(value) + "/", pattern + "//"))
        return next((at for at, (a, b) in pairs if a != b), 0) / (len(pattern) + 1)
    if not isinstance(value, int):
        return 0
    nearest = min(max(value, pattern[0]), pattern[1])
    if operand.field in ADDRESSES:
        return max(0, 1 - (value ^ nearest).bit_length() / _width(packet))
    return 0.25 + 0.75 / (1 + abs(value - nearest)) ** 0.25 if operand.field in PORTS else 0


def nearest_row(condition: Condition, packet: Packet) -> tuple[float, int]:
    """How near a condition that fails came, and with which element. What does fit counts fully."""
    best = (0.0, 0)
    if condition.is_negated:
        return best
    operands = condition.operands
    values = [operand.of(packet) for operand in operands]
    for number, row in enumerate(condition.rows[:_MOST_ROWS]):
        total = 0.0
        for operand, value, pattern in zip(operands, values, row):
            if operand.version not in (None, packet.version):
                continue
            if fits(value, pattern) and (operand.exists(packet) or operand.field in PORTS):
                total += _weight(operand, pattern, packet)
            elif operand.exists(packet):
                total += _likeness(operand, value, pattern, packet) + (operand.protocol is not None)
            else:  # both the protocol and the port are others
                total -= 1
        if number == 0 or total > best[0]:
            best = (total, number)
    return best


def _field(field: str, packet: Packet) -> str:
    field = "protocol" if field == "next_header" else field
    value = getattr(packet, field)
    if value is None:
        return ""
    if field in _ALTERNATIVES:
        return _ALTERNATIVES[field][bool(value)]
    if field == "protocol":
        return _PROTOCOL_NAMES.get(value, f"protocol {value}")
    if field == "state":
        return f"state {_STATE_NAMES[value]}"
    if field == "tcp_flags":
        names = [
            name for bit, name in enumerate(("FIN", "SYN", "RST", "PSH", "ACK", "URG")) if value >> bit & 1
        ]
        return f"flags {','.join(names) or 'none'}"
    if field == "status":
        known = [(name, bit) for name, bit in (("DNAT", DESTINATION_NAT), ("SNAT", SOURCE_NAT))]
        value, unknown = bits(value)
        return ", ".join(name if value & bit else f"no {name}" for name, bit in known if not unknown & bit)
    if field in ("mark", "ct_mark"):
        value, unknown = bits(value)
        mask = f"/{~unknown & 0xFFFFFFFF:#x}" if unknown else ""
        return f"{'mark' if field == 'mark' else 'connection mark'} {value:#x}{mask}"
    if value == "":
        return "no input device" if field == "iif" else "no output device"
    return _WORDS[field].format(address_text(value, packet.version) if field in ADDRESSES else value)


def actual(conditions: Sequence[Condition], packet: Packet) -> str:
    """What the packet has where those conditions look."""
    operands = [operand for condition in conditions for operand in condition.operands]
    if any(operand.version not in (None, packet.version) for operand in operands):
        return _field("version", packet)
    fields = [operand.field for operand in operands if operand.exists(packet)]
    if len(fields) < len(operands) or "protocol" in fields:
        port = _field("dport", packet) if any(operand.field == "dport" for operand in operands) else ""
        service = f"{_field('protocol', packet)} {port}".strip()
        others = [_field(field, packet) for field in fields if field not in ("protocol", "dport")]
        return ", ".join(filter(None, (service, *others)))
    return ", ".join(filter(None, (_field(field, packet) for field in dict.fromkeys(fields))))
