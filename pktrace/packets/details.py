"""Decodes what evidence, --show and the --output-* options recorded."""

from __future__ import annotations

import socket
from collections.abc import Iterator, Sequence
from itertools import dropwhile
from typing import Any

from pktrace import abi
from pktrace.forms import text
from pktrace.kernel.machines import AT_ENTRY
from pktrace.packets.tables import Tables
from pktrace.stream.records import Value
from pktrace.subsystems.core.skb import REPORTING_FREES
from pktrace.subsystems.core.tracing import MACHINERY

Detail = dict[str, Any]

_PACKET_TYPES = dict(enumerate(("host", "broadcast", "multicast", "otherhost", "outgoing", "loopback")))
_CONNTRACK_STATES = {0: "none", 1: "established", 2: "related", 3: "new", 4: "established-reply"}
_CONNTRACK_STATES |= {5: "related-reply", 8: "untracked"}
_CONNTRACK_STATUS = {1: "seen-reply", 2: "assured", 3: "confirmed", 4: "snat", 5: "dnat", 9: "dying"}


def decode_value(field: Value, raw: bytes) -> int | str:
    raw = raw[: field.size]
    if field.kind == "string":
        return text(raw)
    if field.kind == "mac":
        return raw.hex(":")
    if (field.kind, len(raw)) in (("ipv4", 4), ("ipv6", 16)):
        return socket.inet_ntop(socket.AF_INET if field.kind == "ipv4" else socket.AF_INET6, raw)
    bits = (field.bits or 8 * len(raw)) & 0xFF or 8
    number = (
        int.from_bytes(raw, "big" if field.big_endian else "little") >> (field.shift & 0xFF) & (1 << bits) - 1
    )
    if field.signed and number >> bits - 1:
        number -= 1 << bits
    if field.kind in ("pointer", "hex"):
        return f"{number:#x}"
    return next((name for name, value in reversed(field.names.items()) if value == number), number)


def _frames(data: bytes, tables: Tables) -> Iterator[str]:
    for at in range(0, len(data), 8):
        address = int.from_bytes(data[at : at + 8], "little")
        yield (tables.symbols.get(address) or f"{address:#x}").partition("/")[0]


def drops_place(stack: bytes, tables: Tables) -> str | None:
    """The function that a drop returns to, once all return probes have run."""
    frames = dropwhile(lambda frame: frame.partition("+")[0] not in REPORTING_FREES, _frames(stack, tables))
    names = (frame.partition("+")[0].partition(".")[0] for frame in frames if not frame.endswith(AT_ENTRY))
    return next((name for name in names if name not in MACHINERY and name not in REPORTING_FREES), None)


class Details:
    def __init__(self, wanted: Sequence[str], fields: Sequence[Value], tables: Tables) -> None:
        self._wanted, self._fields, self.tables = wanted, fields, tables

    def decode(self, kind: int, data: bytes) -> Detail:
        if kind == abi.DETAIL_STACK:
            return self._stack(data)
        if kind == abi.DETAIL_META:
            meta = abi.META_DETAIL.read(data)
            name = _PACKET_TYPES.get(meta.pkt_type, meta.pkt_type)
            return {
                "ifindex": meta.ifindex,
                "mtu": meta.mtu,
                "protocol": f"{meta.protocol:#06x}",
                "pkt_type": name,
            }
        if kind == abi.DETAIL_SKB:
            return {"skb": text(data)}
        if kind == abi.DETAIL_SHARED_INFO:
            return {"shared_info": text(data)}
        if kind == abi.DETAIL_CB:
            return {"cb": data.hex()}
        if kind == abi.DETAIL_CONNTRACK:
            state, status = abi.CONNTRACK_DETAIL.read(data)
            flags = [name for bit, name in _CONNTRACK_STATUS.items() if status >> bit & 1]
            return {"conntrack": ",".join([_CONNTRACK_STATES.get(state, str(state)), *flags])}
        if kind == abi.DETAIL_FIELDS:
            # The last byte of each says whether every pointer on the way was good.
            raws = (data[at : at + abi.SHOWN_FIELD_SIZE] for at in range(0, len(data), abi.SHOWN_FIELD_SIZE))
            return {
                field.path: decode_value(field, raw[:-1]) if raw[-1] else "unavailable"
                for field, raw in zip(self._fields, raws)
            }
        return {}

    def _stack(self, data: bytes) -> Detail:
        frames = list(dropwhile(MACHINERY.__contains__, _frames(data, self.tables)))
        if frames and frames[0].endswith(AT_ENTRY):  # the probed function itself
            del frames[0]
        detail: Detail = {}
        if "caller" in self._wanted:
            detail["caller"] = frames[0].partition("+")[0] if frames else "unknown"
        if "stack" in self._wanted:
            detail["stack"] = frames
        return detail
