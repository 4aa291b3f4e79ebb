"""Fills in what a probe's text leaves open, and builds its bytes.

Nothing is left for scapy to look up: it would read the wrong namespace's routes, and send ARP requests.
"""

from __future__ import annotations

import functools
import itertools
import operator
import random
from typing import Protocol

from pktrace.errors import UsageError
from pktrace.filter.protocols import ETHER_SIZE, numbers
from pktrace.probe.text import MAX_BYTES, Layer

BROADCAST = "ff:ff:ff:ff:ff:ff"
OTHER_MAC = "02:00:00:00:00:01"  # a locally administered address
ZERO_MAC = "00:00:00:00:00:00"

_ETHER_TYPES = {name: numbers("Ether", name)[0] for name in ("IP", "IPv6", "ARP", "Dot1Q", "Dot1AD")}
# IP fields that the kernel overwrites in a routed packet: always (None), or if they have this value.
_KERNEL_WRITES = {"len": None, "chksum": None, "id": 0, "src": "0.0.0.0"}


class Origin(Protocol):
    """Where the probe starts."""

    inbound: bool

    def own_mac(self) -> str: ...

    def source_for(self, destination: str) -> str: ...

    def free_port(self, layer: str, source: str) -> int: ...


def is_routed(layers: list[Layer], *, inbound: bool) -> bool:
    """Whether the kernel routes the probe, and adds its link header."""
    return not inbound and layers[0].name in ("IP", "IPv6")


def craft(layers: list[Layer], origin: Origin) -> bytes:
    """The probe as an Ethernet frame, with zeros for addresses if it is routed. Raises UsageError."""
    first = layers[0]
    if first.name != "Ether" and first.name not in _ETHER_TYPES:
        raise UsageError(
            f'A probe cannot begin with {first.name}. Begin with IP(dst="..."), IPv6, ARP, Dot1Q or Ether.'
        )
    routed = is_routed(layers, inbound=origin.inbound)
    if routed and first.name == "IP":
        _refuse_overwritten(first)
    if first.name != "Ether":
        from scapy.layers import l2

        addresses = {"src": ZERO_MAC, "dst": ZERO_MAC} if routed else {}
        layers = [Layer("Ether", l2.Ether, {"type": _ETHER_TYPES[first.name], **addresses}), *layers]
    defaults = _Defaults(origin, [layer.name for layer in layers])
    frame = _build([layer._replace(fields=defaults.fields(layer)) for layer in layers])
    if len(frame) - ETHER_SIZE > MAX_BYTES:
        raise UsageError(f"A packet has {MAX_BYTES:,} bytes at most. Use a shorter payload.")
    return frame


def _refuse_overwritten(layer: Layer) -> None:
    for name, only_if in _KERNEL_WRITES.items():
        if name in layer.fields and only_if in (None, layer.fields[name]):
            raise UsageError(
                f"The kernel would replace this IP.{name} in a packet that it routes. "
                'Send a whole frame, Ether(dst="...")/IP(...) with --dev, or use --inject.'
            )


def _build(layers: list[Layer]) -> bytes:
    try:
        packet = functools.reduce(operator.truediv, (layer.build() for layer in layers))
        frames = [bytes(each) for each in itertools.islice(packet, 2)]
    except Exception as error:  # scapy's fields raise whatever their conversions do
        raise UsageError(f"scapy cannot build this packet: {error}. Check its values and its size.") from None
    if len(frames) != 1:
        raise UsageError("This stands for several packets or none, and a probe is one. Give single values.")
    return frames[0]


class _Defaults:
    """Takes the layers from the outside in. Numbers are random, so that the probe is like no other packet."""

    def __init__(self, origin: Origin, names: list[str]) -> None:
        self._origin = origin
        self._names = names
        self._mac: str | None = None  # the frame's source
        self._source: str | None = None  # the outermost IP source
        self._has_port = False

    def fields(self, layer: Layer) -> dict[str, object]:
        given = layer.fields
        defaults: dict[str, object] = {}
        if layer.name == "Ether":
            defaults = self._link(given)
        elif layer.name == "ARP":
            defaults = {"hwsrc": self._mac, "psrc": self._address(layer, "psrc", "pdst")}
        elif layer.name in ("IP", "IPv6"):
            defaults = {"src": self._address(layer, "src", "dst")}
        elif layer.name in ("TCP", "UDP", "SCTP") and "sport" not in given:
            outermost = self._source and not self._has_port
            port = self._origin.free_port(layer.name, self._source or "") if outermost else random_port()
            defaults = {"sport": port}
        self._has_port |= layer.name in ("TCP", "UDP", "SCTP")
        if layer.name in ("IP", "ICMP", "ICMPv6EchoRequest", "DNS"):
            defaults["id"] = random.randrange(1, 1 << 16)
        elif layer.name == "TCP":
            defaults["seq"] = random.randrange(1 << 32)
        return {**defaults, **given}

    def _link(self, given: dict[str, object]) -> dict[str, object]:
        if self._mac:  # inside a tunnel
            return {"src": OTHER_MAC, "dst": BROADCAST}
        origin = self._origin
        self._mac = str(given.get("src") or (OTHER_MAC if origin.inbound else origin.own_mac()))
        if "dst" in given:
            return {"src": self._mac}
        if origin.inbound:
            return {"src": self._mac, "dst": origin.own_mac()}
        if "ARP" not in self._names:
            raise UsageError(
                'A whole frame needs its Ether(dst="..."). To have the kernel find it, begin with IP or IPv6.'
            )
        return {"src": self._mac, "dst": BROADCAST}

    def _address(self, layer: Layer, source: str, destination: str) -> str:
        given, known = layer.fields, self._source
        needed = [source, destination] if known or self._origin.inbound else [destination]
        if missing := [name for name in needed if name not in given]:
            where = " inside a tunnel" if known else " in an injected packet" if self._origin.inbound else ""
            raise UsageError(
                f'{layer.name}{where} needs its {missing[0]}. Write {layer.name}({missing[0]}="...").'
            )
        address: str = given.get(source) or self._origin.source_for(given[destination])
        self._source = known or address
        return address


def random_port() -> int:
    return random.randrange(32768, 61000)  # Linux's range for clients
