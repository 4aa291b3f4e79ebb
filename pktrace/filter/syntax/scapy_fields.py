"""The offsets, widths and value names of a layer's fields, read from scapy's definition of it."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

from pktrace.filter.protocols import PROTOCOLS, protocol_of
from pktrace.filter.ranges import Ranges, normalize
from pktrace.filter.syntax.values import Domain

_ASSUMED = {"ARP": {"hwlen": 6, "plen": 4}}  # conditions.py tests that a packet has these
_VXLAN_BOTH_EXTENSIONS = 0x84  # they exclude each other, and scapy would lay out one after the other


class Placement(NamedTuple):
    bit_offset: int
    bits: int
    first_bytes: Ranges | None  # the values of the header's first byte that put it there; None is all


class LayerField(NamedTuple):
    placements: list[Placement]  # empty if it has no fixed place or size
    domain: Domain


class Layer(NamedTuple):
    fields: dict[str, LayerField]
    message_type: int | None  # for a layer that is one kind of ICMPv6 message


def import_scapy(module: str) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about ciphers that scapy's IPsec layer imports
        return import_module(module)


def icmpv6_messages() -> dict[str, int]:
    """The type of each of scapy's ICMPv6 layers."""
    classes = import_scapy(PROTOCOLS["ICMPv6"].module).icmp6typescls.items()
    return {cls.__name__: number for number, cls in classes if cls.__name__.startswith("ICMPv6")}


@cache
def load_layer(name: str) -> Layer | None:
    protocol = protocol_of(name)
    if protocol is None:
        return None
    class_name, message_type = protocol, None
    if name == "ICMPv6":
        class_name = "ICMPv6Unknown"
    elif protocol == "ICMPv6":
        class_name, message_type = name, icmpv6_messages().get(name)
        if message_type is None:
            return None
    return Layer(_fields(name, getattr(import_scapy(PROTOCOLS[protocol].module), class_name)), message_type)


def _fields(layer: str, cls: Any) -> dict[str, LayerField]:
    # Conditional fields (ICMP, GRE, VXLAN) depend on the header's first byte, so each value of it is tried.
    varies = any(_is(field, "ConditionalField") for field in cls.fields_desc)
    first_bytes = [
        byte
        for byte in range(256 if varies else 1)
        if layer != "VXLAN" or byte & _VXLAN_BOTH_EXTENSIONS != _VXLAN_BOTH_EXTENSIONS
    ]
    places: dict[str, dict[tuple[int, int], list[int]]] = {field.name: {} for field in cls.fields_desc}
    definitions, packet = {}, cls(**_ASSUMED.get(layer, {}))
    for byte in first_bytes:
        for field, bit_offset, bits in _layout(packet, byte if varies else None):
            places[field.name].setdefault((bit_offset, bits), []).append(byte)
            definitions[field.name] = field
    fields = {}
    for name, found in places.items():
        placements = [
            Placement(*place, None if when == first_bytes else normalize(zip(when, when)))
            for place, when in found.items()
        ]
        field, bits = definitions.get(name), max((bits for _, bits in found), default=0)
        fields[name] = LayerField(placements, Domain(f"{layer}.{name}", bits, _format(field), _names(field)))
    return fields


def _layout(packet: Any, first_byte: int | None) -> Iterator[tuple[Any, int, int]]:
    """The fields up to the first of variable size, each with its offset and width in bits."""
    bit_offset = 0
    for wrapped in packet.fields_desc:
        field = _unwrap(wrapped, packet)
        if field is None:
            continue
        if not field.sz or field.islist or _is(field, "_StrField", "_PhantomAutoPadField"):
            return
        bits = _width(field, packet)
        if first_byte is not None and bit_offset + bits <= 8:
            packet.setfieldval(field.name, first_byte >> 8 - bit_offset - bits & (1 << bits) - 1)
        yield field, bit_offset, bits
        bit_offset += bits


def _width(field: Any, packet: Any) -> int:
    """The bits that scapy consumes for a field. Its `sz` can be wrong: 4 for three bytes, before 2.8."""
    if _is(field, "_BitField"):
        return int(field.size)
    data = bytes(field.sz)
    rest, _ = field.getfield(packet, data)
    return 8 * (len(data) - len(rest))


def _unwrap(field: Any, packet: Any) -> Any:
    """The plain field that stands in this packet, or None if none does."""
    if _is(field, "MultipleTypeField"):
        return _unwrap(field._find_fld_pkt(packet), packet)
    if _is(field, "ConditionalField") and not field.cond(packet):
        return None
    return _unwrap(field.fld, packet) if _is(field, "ConditionalField", "Emph", "MayEnd") else field


def _is(field: object, *class_names: str) -> bool:
    # By name, because some of these classes are private and not in every version of scapy.
    return any(cls.__name__ in class_names for cls in type(field).__mro__)


def _format(field: object) -> str:
    formats = {"FlagsField": "flags", "IPField": "ip", "IP6Field": "ipv6", "MACField": "mac"}
    return next((name for class_name, name in formats.items() if _is(field, class_name)), "number")


def _names(field: Any) -> dict[str, int]:
    if _is(field, "FlagsField"):
        return {name: 1 << bit for bit, name in enumerate(field.names)}
    names = getattr(field, "s2i_all", None) or getattr(field, "s2i", None) or {}
    return {name: value for name, value in names.items() if isinstance(name, str)}
