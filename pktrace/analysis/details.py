"""Decodes what --show and the --output-* options recorded."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from itertools import dropwhile
from typing import Any, NamedTuple

from pktrace.analysis.tables import Tables
from pktrace.stream import layout

Detail = dict[str, Any]

_PACKET_TYPES = dict(enumerate(("host", "broadcast", "multicast", "otherhost", "outgoing", "loopback")))
_CONNTRACK_STATES = {0: "none", 1: "established", 2: "related", 3: "new", 4: "established-reply"}
_CONNTRACK_STATES |= {5: "related-reply", 8: "untracked"}
_CONNTRACK_STATUS = {1: "seen-reply", 2: "assured", 3: "confirmed", 4: "snat", 5: "dnat", 9: "dying"}
# The frames of the probe itself, which come before those of the kernel's own calls.
_MACHINERY = (
    "bpf_",
    "kprobe_",
    "fprobe_",
    "ftrace_",
    "pktrace_",
    "0x",
    "function_graph",
    "fgraph_",
    "opt_pre",
    "prepare_ftrace",
    "trace_call_bpf",
    "aggr_pre",
    "rethook_",
    "arch_rethook",
    "pre_handler_",
)


class Field(NamedTuple):
    path: str
    size: int
    shift: int
    bits: int
    signed: bool
    kind: str
    big_endian: bool
    names: dict[int, str]

    @classmethod
    def from_json(cls, field: dict[str, Any]) -> Field:
        size, shift, bits = (int(field[name]) & 0xFF for name in ("size", "shift", "bits"))
        names = {int(value): str(name) for name, value in field["names"].items()}
        signed, big_endian = bool(field["signed"]), bool(field["big_endian"])
        return cls(str(field["path"]), size, shift, bits, signed, str(field["kind"]), big_endian, names)

    def value(self, raw: bytes) -> int | str:
        if not raw[-1]:
            return "unavailable"  # a pointer on the way was NULL
        if self.kind == "string":
            return layout.text(raw[:-1])
        bits = self.bits or 8 * self.size
        value = (
            int.from_bytes(raw[: self.size], "big" if self.big_endian else "little") >> self.shift
            & (1 << bits) - 1
        )
        if self.signed and value >> bits - 1:
            value -= 1 << bits
        return f"{value:#x}" if self.kind == "pointer" else self.names.get(value, value)


class Details:
    def __init__(self, wanted: Sequence[str], fields: Sequence[Field], tables: Tables) -> None:
        self._wanted, self._fields, self._tables = wanted, fields, tables

    def decode(self, kind: int, data: bytes) -> Detail:
        if kind == layout.DETAIL_STACK:
            return self._stack(data)
        if kind == layout.DETAIL_META:
            ifindex, mtu, protocol, packet_type = layout.META.unpack(data)
            name = _PACKET_TYPES.get(packet_type, packet_type)
            return {"ifindex": ifindex, "mtu": mtu, "protocol": f"{protocol:#06x}", "pkt_type": name}
        if kind == layout.DETAIL_SKB:
            return {"skb": layout.text(data)}
        if kind == layout.DETAIL_SHARED_INFO:
            return {"shared_info": layout.text(data)}
        if kind == layout.DETAIL_CB:
            return {"cb": data.hex()}
        if kind == layout.DETAIL_CONNTRACK:
            state, status = layout.CONNTRACK.unpack(data)
            flags = [name for bit, name in _CONNTRACK_STATUS.items() if status >> bit & 1]
            return {"conntrack": ",".join([_CONNTRACK_STATES.get(state, str(state)), *flags])}
        if kind == layout.DETAIL_FIELDS:
            size = layout.FIELD_SIZE
            return {
                field.path: field.value(data[size * i : size * i + size])
                for i, field in enumerate(self._fields)
            }
        return {}

    def _stack(self, data: bytes) -> Detail:
        symbols = (self._tables.symbols.get(address) or f"{address:#x}" for address in array("Q", data))
        frames = list(
            dropwhile(lambda frame: frame.startswith(_MACHINERY), (s.partition("/")[0] for s in symbols))
        )
        # Some probes show the probed function itself, stopped in its first instruction.
        if frames and frames[0].endswith(("+0x1", "+0x4", "+0x5", "+0x9")):
            del frames[0]
        detail: Detail = {}
        if "caller" in self._wanted:
            detail["caller"] = frames[0].partition("+")[0] if frames else "unknown"
        if "stack" in self._wanted:
            detail["stack"] = frames
        return detail
