"""Records as a collector would send them, built without a kernel."""

import json

from pktrace import abi
from pktrace.model import Family
from pktrace.packets.logs import Log
from pktrace.packets.pipeline import Pipeline
from pktrace.stream.records import (
    RING_HEADER,
    Counts,
    EvidenceLayout,
    Kind,
    Names,
    Record,
    Start,
    Status,
    Traced,
    Value,
)
from pktrace.subsystems.framework.declarations import EVIDENCE
from pktrace.subsystems.framework.rules import needed_functions
from pktrace.typed import plain

COUNTERS = {"ring_full": 0, "table_full": 0, "events": 0, "misses": 0, "unsampled": 0}
FUNCTION_COUNTS = Counts(1, 1)


def packed(form, **fields):
    """The struct, with zeros for the fields that are not given."""
    return form.pack(form.read(bytes(form.size))._replace(**fields))


def event(number, hops=(1,), *, ending=abi.END_CONSUMED, notes=b"", headers=b"", time=1000, **more):
    """A packet's log. `hops` are the numbers of functions, 10 ns apart."""
    sizes = {"hops": len(hops), "notes_size": len(notes), "headers_size": len(headers)}
    more = {"root": number, **sizes, **more}
    head = packed(abi.PACKET_EVENT, kind=abi.EVENT_PACKET, ending=ending, id=number, time=time, **more)
    return head + b"".join(abi.HOP.pack((hop, 60, 10 * at)) for at, hop in enumerate(hops)) + notes + headers


def log(*arguments, **fields):
    data = event(*arguments, **fields)
    return Log(data, 0, len(data))


def note(kind, hops, form, rest=b"", **fields):
    content = packed(form, **fields) + rest
    content += bytes(-len(content) % 8)
    return abi.NOTE.pack((kind, len(content) // 8, hops)) + content[abi.NOTE.size :]


def batch(*events, kind=Kind.EVENTS):
    return Record(kind, b"".join(RING_HEADER.pack(len(e), 0) + e + bytes(-len(e) % 8) for e in events))


def start(names=None, **options):
    texts = dict.fromkeys(("host", "kernel", "filter", "backend"), "x")
    plain = {"returns": False, "drops_only": False, "details": [], "fields": [], "time": 0, "clock_offset": 0}
    fields = {
        **texts,
        **plain,
        "functions": FUNCTION_COUNTS,
        "names": Names(**names or {}),
        "has_evidence": True,
    }
    return Record.of(Kind.START, Start(**{**fields, **options}))


def tick(time, **more):
    return Record.of(Kind.TICK, Status(time=time, **{**COUNTERS, **more}))


def end(time=1 << 40, alive=(), **counters):
    return Record.of(
        Kind.END, Status(time, **{**COUNTERS, **counters}, functions=FUNCTION_COUNTS, alive=alive)
    )


def analyse(*records):
    """The packets of the families that ended, and the summary."""
    pipeline = Pipeline()
    events = [each for record in records for each in pipeline.feed(record)] + pipeline.finish()
    ended = [each for each in events if isinstance(each, Family) and not each.waiting]
    return [packet for family in ended for packet in family.packets], events[-1]


def _layout_and_bytes(function, values):
    fields = [
        Value(
            name,
            *((32, 0, 0, False, "string") if isinstance(value, str) else (8, 0, 0, True, "int")),
            False,
            {},
        )
        for name, value in values.items()
    ]
    data = (
        v.encode().ljust(32, b"\0") if isinstance(v, str) else v.to_bytes(8, "little", signed=True)
        for v in values.values()
    )
    return EvidenceLayout(function, fields), b"".join(data)


def verdict_of(
    path,
    drop=None,
    *,
    ending=abi.END_CONSUMED,
    flags=0,
    route_error=0,
    forwarding=3,
    dev="eth0",
    frame=b"",
    seen=None,
    untraced=None,
    answers=None,
    before=(),
    skipped=None,
    left_out=(),
    driver=None,
    stated_reason="NOT_SPECIFIED",
    **options,
):
    """`path` names functions, and `drop` is the kernel's reason and the function that gave it.

    `seen` has the evidence by function, `untraced` why functions were not attached, `before` more events, and
    `answers` the host's, by the question and its arguments. `skipped` is the id of a NOTE_SKIPPED.
    """
    functions, seen = path.split(), seen or {}
    answers = {
        json.dumps([1, ask.name, *rest], separators=(",", ":")): plain(answer)
        for (ask, *rest), answer in (answers or {}).items()
    }
    attached = [*functions, *sorted(needed_functions() - {*functions, *left_out})]
    names = {
        "functions": dict(enumerate(map(Traced, attached))),
        "untraced": untraced,
        "ways_in": {"7": []},
        "answers": answers,
        "evidence": {},
    }
    notes = note(abi.NOTE_PLACE, 0, abi.PLACE_NOTE, netns=7, netns_cookie=1, dev=dev.encode())
    if skipped is not None:
        notes += note(abi.NOTE_SKIPPED, 0, abi.LINK_NOTE, id=skipped)
    if driver is not None:
        notes += note(abi.NOTE_DRIVER, 0, abi.LINK_NOTE, id=driver)
    for number, function in enumerate(EVIDENCE, 1):
        names["evidence"][number], data = _layout_and_bytes(function, seen.get(function, {}))
        if function in seen:
            hops = len(functions) - (functions[::-1].index(function) if function in functions else 0)
            notes += note(abi.NOTE_EVIDENCE, hops, abi.EVIDENCE_NOTE, data, number=number, readable=0xFFFF)
    names["reasons"] = {2: stated_reason}
    if drop:
        names |= {
            "reasons": {2: drop[0]},
            "symbols": {4096: drop[1] if "+" in drop[1] else f"{drop[1]}+0x1f/0x90"},
        }
        facts = {
            "reason": 2,
            "location": 4096,
            "mtu": 1400,
            "route_error": route_error,
            "forwarding": forwarding,
        }
        notes += note(abi.NOTE_DROP, len(functions), abi.DROP_NOTE, **facts)
        ending = abi.END_DROPPED
    sizes = {"length": len(frame), "captured": len(frame), "has_link": 1}
    headers = note(abi.NOTE_HEADERS, 1, abi.HEADERS_NOTE, frame, **sizes) if frame else b""
    sent = event(1, range(len(functions)), ending=ending, notes=notes, headers=headers, flags=flags)
    (packet,), _ = analyse(start(names, **options), batch(*before, sent), end())
    return packet.verdict
