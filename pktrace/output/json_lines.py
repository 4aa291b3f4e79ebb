"""The trace as JSON, one object per line. Everything outside printable ASCII is escaped."""

from __future__ import annotations

import json
from functools import lru_cache
from typing import Any, TextIO

from pktrace.model import Event, Family, Header, Headers, Hop, Notice, Packet, Summary, Tick
from pktrace.output.base import FunctionFilter
from pktrace.output.times import iso_time

SCHEMA = 1

_encode = json.JSONEncoder(check_circular=False).encode


def plain(value: Any) -> Any:
    """The model's named tuples as dicts, at any depth."""
    if not isinstance(value, tuple):
        return value
    names = getattr(value, "_fields", None)
    items = [plain(item) for item in value]
    return items if names is None else dict(zip(names, items))


@lru_cache(maxsize=4096, typed=True)
def _shared(value: object) -> str:
    """The JSON of a value that many packets have in common."""
    return _encode(plain(value))


def _each(values: tuple[object, ...]) -> str:
    return _encode(plain(values)) if values else "[]"


@lru_cache(maxsize=8192)
def _hop_place(function: str, netns: str | None, netns_inode: int | None, dev: str | None, cpu: int) -> str:
    place = {"function": function, "netns": netns, "netns_inode": netns_inode, "dev": dev, "cpu": cpu}
    return _encode(place)[1:-1]


def _hop(hop: Hop) -> str:
    rest = ""
    if hop.flow:
        rest += f', "flow": {_shared(hop.flow)}'
    if hop.program:
        rest += f', "program": {_shared(hop.program)}'
    if hop.returned is not None:
        rest += f', "return": {hop.returned:d}, "return_name": {_shared(hop.return_name)}'
    if hop.duration_ns is not None:
        rest += f', "duration_ns": {hop.duration_ns}'
    if hop.depth or hop.duration_ns is not None:
        rest += f', "depth": {hop.depth}'
    if hop.detail:
        rest += f', "detail": {_encode(hop.detail)}'
    place = _hop_place(hop.function, hop.netns, hop.netns_inode, hop.dev, hop.cpu)
    return f'{{"offset_ns": {hop.offset_ns}, {place}, "len": {hop.len}, "mark": {hop.mark}{rest}}}'


def _headers(headers: Headers | None) -> str:
    if headers is None:
        return "null"
    fields = headers._asdict()
    fields.update(flow=headers.flow._asdict(), frame=headers.frame.hex(), inner=plain(headers.inner))
    return _encode(fields)


def _packet(record_type: str, packet: Packet, functions: FunctionFilter | None) -> str:
    # Put together from cached pieces: encoding a dict per hop costs several times as much.
    hops = packet.hops if functions is None else [hop for hop in packet.hops if functions(hop.function)]
    first = _headers(packet.headers)
    last = first if packet.last_headers is packet.headers else _headers(packet.last_headers)
    return (
        f'{{"type": "{record_type}", "id": {packet.id}, "host": {_shared(packet.host)}, '
        f'"time": "{iso_time(packet.time_ns)}", '
        f'"matched": {_shared(bool(packet.matched))}, "complete": {_shared(bool(packet.complete))}, '
        f'"parent": {"null" if packet.parent is None else packet.parent}, '
        f'"relation": {_shared(packet.relation)}, "links": {_each(packet.links)}, '
        f'"flow": {_shared(packet.flow)}, "verdict": {_shared(packet.verdict)}, '
        f'"sender": {_shared(packet.sender)}, "changes": {_each(packet.changes)}, '
        f'"programs": {_each(packet.programs)}, "headers": {first}, "last_headers": {last}, '
        f'"hops": [{", ".join(map(_hop, hops))}]}}\n'
    )


def _functions(event: Header | Summary) -> dict[str, int]:
    return {"found": event.functions_found, "attached": event.functions_attached}


def _header(record_type: str, header: Header) -> dict[str, object]:
    return {
        "type": record_type,
        "schema": SCHEMA,
        "host": header.host,
        "kernel": header.kernel,
        "filter": header.filter,
        "backend": header.backend,
        "functions": _functions(header),
        "time": iso_time(header.time_ns),
        "returns": header.returns,
        "drops_only": header.drops_only,
    }


def _summary(summary: Summary) -> dict[str, object]:
    lost = summary.lost
    return {
        "type": "summary",
        "backend": summary.backend,
        "functions": _functions(summary),
        "packets": summary.packets,
        "verdicts": dict(summary.verdicts),
        "complete": summary.complete,
        "lost": {"events": lost.events, "packets": lost.packets, "causes": dict(lost.causes)},
        "unsampled": summary.unsampled,
        "device_drops": dict(summary.device_drops),
        "remarks": list(summary.remarks),
        "stop_reason": summary.stop_reason,
        "command_exit": summary.command_exit,
    }


class JsonOutput:
    """`functions` narrows the hops that are written, never the packets."""

    def __init__(self, stream: TextIO, functions: FunctionFilter | None = None) -> None:
        self._stream = stream
        self._functions = functions
        self._started = False
        self._early: list[Notice] = []  # held back, because the header is always the first line

    def handle(self, event: Event) -> None:
        if isinstance(event, Family):
            record_type = "update" if event.waiting else "packet"
            for packet in event.packets:
                self._stream.write(_packet(record_type, packet, self._functions))
        elif isinstance(event, Header):
            self._write(_header("host" if self._started else "header", event))
            self._start()
            self._stream.flush()
        elif isinstance(event, Notice):
            if self._started:
                self._write({"type": "notice", "text": event.text})
            else:
                self._early.append(event)
        elif isinstance(event, Tick):
            self._stream.flush()
        else:
            self._start()
            self._write(_summary(event))
            self._stream.flush()

    def _start(self) -> None:
        self._started = True
        while self._early:
            self.handle(self._early.pop(0))

    def _write(self, record: dict[str, object]) -> None:
        self._stream.write(_encode(record) + "\n")
