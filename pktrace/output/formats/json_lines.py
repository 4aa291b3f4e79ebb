"""The trace as JSON, one object per line. Everything outside printable ASCII is escaped."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, TextIO

from pktrace.model import (
    OUTPUT_LIMIT,
    Call,
    Code,
    Conversation,
    Event,
    Family,
    Finding,
    FindingUpdate,
    Flow,
    Header,
    Headers,
    Hop,
    Invocation,
    Notice,
    Owner,
    Packet,
    Summary,
    Tick,
)
from pktrace.output.base import Cache, FunctionFilter
from pktrace.output.invocations import Returns
from pktrace.output.times import iso_time
from pktrace.packets.codes import name_of
from pktrace.packets.gaps import skipped_hops_remarks

SCHEMA = 1

_BOOLEANS = ("false", "true")
_encode = json.JSONEncoder(check_circular=False).encode
_templates: Cache[int, tuple[list[str], object]] = Cache(256)  # by a shape's id; holding it keeps that taken


def plain(value: Any) -> Any:
    """The model's named tuples as dicts, at any depth."""
    if not isinstance(value, tuple):
        return (
            {name: plain(item) for name, item in vars(value).items()} if type(value) is Invocation else value
        )
    names = getattr(value, "_fields", None)
    items = [plain(item) for item in value]
    return items if names is None else dict(zip(names, items))


@lru_cache(maxsize=4096, typed=True)
def _shared(value: object) -> str:
    """The JSON of a value that many packets have in common."""
    return _encode(plain(value))


def _each(values: tuple[object, ...]) -> str:
    return _encode(plain(values)) if values else "[]"


@lru_cache(maxsize=16384)
def _hop_place(*values: object) -> str:
    return _encode(dict(zip(("function", "netns", "netns_inode", "dev", "cpu", "len", "mark"), values)))[1:-1]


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
    place = _hop_place(hop.function, hop.netns, hop.netns_inode, hop.dev, hop.cpu, hop.len, hop.mark)
    return f'{{"offset_ns": {hop.offset_ns}, {place}{rest}}}'


def _template(packet: Packet) -> list[str]:
    """The JSON of the hops, in pieces of which every other one is an offset."""
    pieces = [""]
    for hop in packet.hops:
        before, offset, after = _hop(hop).partition(str(hop.offset_ns))
        pieces[-1] += f", {before}" if pieces[-1] else before
        pieces += (offset, after)
    return pieces


def _hops(packet: Packet, functions: FunctionFilter | None) -> str:
    if functions is not None:
        return ", ".join([_hop(hop) for hop in packet.hops if functions(hop.function)])
    if packet.shape is None:
        return ", ".join(map(_hop, packet.hops))
    known = _templates.get(id(packet.shape))
    if known is None:
        known = _templates.keep(id(packet.shape), (_template(packet), packet.shape))
    pieces = known[0]
    pieces[1::2] = map(repr, packet.offsets_ns)
    return "".join(pieces)


def _headers(headers: Headers | None) -> str:
    if headers is None:
        return "null"
    flow, frame, has_link, length, _, vlan, ttl, ip_id, seq, ack, payload, tunnel, inner, _, dns, _, _ = (
        headers
    )
    numbers = f'"vlan": {vlan}, "ttl": {ttl}, "ip_id": {ip_id}, "tcp_seq": {seq}, "tcp_ack": {ack}'
    return (
        f'{{"flow": {_shared(flow)}, "frame": "{frame.hex()}", "has_link": {_BOOLEANS[bool(has_link)]}, '
        f'"length": {length}, "info": {_shared(headers.info)}, {numbers.replace("None", "null")}, '
        f'"payload_length": {payload}, "tunnel": {_shared(tunnel)}, "inner": {_shared(inner)}, '
        f'"dns": {_encode(plain(dns)) if dns else "null"}}}'
    )


@lru_cache(maxsize=256)
def _code(code: Code) -> str:
    return _encode({**plain(code), "name": name_of(code)})


def _packet(record_type: str, packet: Packet, functions: FunctionFilter | None) -> str:
    # Put together from cached pieces: encoding a dict per hop costs several times as much.
    first = _headers(packet.headers)
    last = first if packet.last_headers is packet.headers else _headers(packet.last_headers)
    return (
        f'{{"type": "{record_type}", "id": {packet.id}, "host": {_shared(packet.host)}, '
        f'"time": "{iso_time(packet.time_ns)}", '
        f'"matched": {_BOOLEANS[bool(packet.matched)]}, "complete": {_BOOLEANS[bool(packet.complete)]}, '
        f'"verdict_complete": {_BOOLEANS[bool(packet.verdict_complete)]}, '
        f'"parent": {"null" if packet.parent is None else packet.parent}, '
        f'"relation": {_shared(packet.relation)}, "links": {_each(packet.links)}, '
        f'"flow": {_shared(packet.flow)}, "verdict": {_shared(packet.verdict)}, '
        f'"sender": {_shared(packet.sender)}, "changes": {_each(packet.changes)}, '
        f'"context": {_shared(packet.context)}, "code": {_code(packet.code) if packet.code else "null"}, '
        f'"within": {_encode(plain(packet.within)) if packet.within else "null"}, '
        f'"programs": {_each(packet.programs)}, "headers": {first}, "last_headers": {last}, '
        f'"hops": [{_hops(packet, functions)}]}}\n'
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
        "light": header.light,
    }


def _call(call: Call) -> dict[str, object]:
    return {
        "type": "call",
        "host": call.host,
        "time": iso_time(call.time_ns),
        "call": call.call,
        "errno": call.errno,
        "process": plain(call.process),
        "flow": plain(call.flow),
        "verdict": plain(call.verdict),
    }


def _conversation(conversation: Conversation) -> dict[str, object]:
    fields = (
        "id",
        "flow",
        "outcome",
        "packets",
        "retransmissions",
        "duration_ns",
        "client",
        "server",
        "dns",
        "ways",
        "within",
        "bytes",
        "rtt_ns",
        "segments",
        "closing",
    )
    values = {name: plain(getattr(conversation, name)) for name in fields}
    return {
        "type": "conversation",
        **values,
        "time_spent_ns": {what.value: time_ns for what, time_ns in conversation.time_spent_ns.items()},
        "time": iso_time(conversation.time_ns),
        **_names(conversation.names),
    }


def _invocation(invocation: Invocation) -> dict[str, object]:
    return {"type": "invocation", **plain(invocation)}


def _names(owners: Mapping[str, Owner]) -> dict[str, object]:
    return {"names": {address: plain(owner) for address, owner in owners.items()}} if owners else {}


def _names_in(owners: Mapping[str, Owner], *flows: Flow | None) -> dict[str, object]:
    addresses = (address for flow in flows if flow for address in (flow.src, flow.dst) if address)
    return _names({address: owners[address] for address in addresses if address in owners})


def _with_names(line: str, packet: Packet, owners: Mapping[str, Owner]) -> str:
    names = _names_in(owners, packet.flow, packet.last_headers.flow if packet.last_headers else None)
    return f"{line[:-2]}, {_encode(names)[1:]}\n" if names else line


def finding_record(finding: Finding, record_type: str = "finding") -> dict[str, object]:
    fields = (
        "id cause subcause host netns headline explanation check rule packets calls examples conversations"
    )
    values = {
        name: plain(getattr(finding, name)) for name in (*fields.split(), "within", "root_cause", "decisions")
    }
    times = {"time": iso_time(finding.time_ns), "last_time": iso_time(finding.last_time_ns)}
    return {"type": record_type, **values, **times, **_names(finding.names)}


def _summary(summary: Summary) -> dict[str, object]:
    lost, part = summary.lost, summary.conclusion
    return {
        "type": "summary",
        "backend": summary.backend,
        "functions": _functions(summary),
        "packets": summary.packets,
        "verdicts": dict(summary.verdicts),
        "routine_drops": summary.routine_drops,
        "injected": summary.injected,
        "calls": summary.calls,
        "routine_calls": summary.routine_calls,
        "complete": summary.complete,
        "lost": {"events": lost.events, "packets": lost.packets, "causes": dict(lost.causes)},
        "unsampled": summary.unsampled,
        "device_drops": dict(summary.device_drops),
        "remarks": [*summary.remarks, *skipped_hops_remarks(summary)],
        "conversations": summary.conclusion.conversation_count,
        "findings": len(summary.conclusion.findings),
        "notes": len(summary.conclusion.notes),
        "caveats": list(summary.conclusion.caveats),
        **({"scope": part.scope, "findings_outside": part.findings_outside} if part.scope else {}),
        "unread_bytes": summary.unread_bytes,
        "stop_reason": "count" if summary.stop_reason == OUTPUT_LIMIT else summary.stop_reason,
        "command_exit": summary.command_exit,
    }


class JsonOutput:
    """`functions` narrows the hops that are written, never the packets."""

    def __init__(self, stream: TextIO, functions: FunctionFilter | None = None) -> None:
        self._stream = stream
        self._functions = functions
        self._started = False
        self._owners: Mapping[str, Owner] = {}
        self._returns = Returns()
        self._early: list[Notice] = []  # held back, because the header is always the first line

    def handle(self, event: Event) -> None:
        if isinstance(event, Family):
            record_type = "update" if event.waiting else "packet"
            for packet in event.packets:
                line = _packet(record_type, packet, self._functions)
                self._stream.write(_with_names(line, packet, self._owners) if self._owners else line)
                if packet.within and self._returns.on_packet(packet.within):
                    self._write(_invocation(packet.within))
        elif isinstance(event, Header):
            self._owners = self._owners if self._started else event.owners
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
        elif isinstance(event, Call):
            self._write(_call(event) | _names_in(self._owners, event.flow))
        elif isinstance(event, Invocation):
            if self._returns.on_return(event):
                self._write(_invocation(event))
        elif isinstance(event, Summary):
            self._start()
            for finding in event.conclusion.findings:
                self._write(finding_record(finding))
            for note in event.conclusion.notes:
                self._write(finding_record(note, "note"))
            self._write(_summary(event))
            self._stream.flush()

    def write_conversation(self, conversation: Conversation) -> None:
        self._write(_conversation(conversation))

    def write_update(self, update: FindingUpdate) -> None:
        record = finding_record(update.finding, "finding-update")
        record |= {"superseded_by": update.superseded_by} if update.superseded_by else {}
        self._write(record | {"withdrawn": True} if update.is_withdrawn else record)
        self._stream.flush()

    def _start(self) -> None:
        self._started = True
        while self._early:
            self.handle(self._early.pop(0))

    def _write(self, record: dict[str, object]) -> None:
        self._stream.write(_encode(record) + "\n")
