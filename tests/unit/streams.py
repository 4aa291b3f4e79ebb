"""Records as a collector would send them, built without a kernel."""

from pktrace.analysis.analyzer import Analyzer
from pktrace.analysis.logs import Log
from pktrace.model import Family
from pktrace.stream import layout
from pktrace.stream.records import Kind, Record

COUNTERS = {"ring_full": 0, "table_full": 0, "events": 0, "misses": 0, "unsampled": 0}
FUNCTION_COUNTS = {"found": 1, "attached": 1}


def event(number, hops=(1,), *, ending=layout.END_CONSUMED, notes=b"", time=1000, **more):
    """A packet's log. `hops` are the numbers of functions, 10 ns apart."""
    names = ("relation", "flags", "first_hop", "children", "parent")
    relation, flags, first_hop, children, parent = (more.pop(name, 0) for name in names)
    root = more.pop("root", number)
    assert not more
    sizes = (len(hops), len(notes), 0, first_hop, children, 0)
    head = layout.PACKET.pack(
        layout.EVENT_PACKET, ending, relation, flags, *sizes, number, root, parent, time
    )
    return head + b"".join(layout.HOP.pack(hop, 60, 10 * at) for at, hop in enumerate(hops)) + notes


def log(*arguments, **fields):
    data = event(*arguments, **fields)
    return Log(data, 0, len(data))


def note(kind, hops, content):
    return layout.NOTE.pack(kind, (layout.NOTE.size + len(content)) // 8, hops) + content


def batch(*events, kind=Kind.EVENTS):
    return Record(kind, b"".join(layout.RING_HEADER.pack(len(e), 0) + e + bytes(-len(e) % 8) for e in events))


def start(names=None, **options):
    texts = dict.fromkeys(("host", "kernel", "filter", "backend"), "x")
    plain = {"returns": False, "drops_only": False, "details": [], "fields": [], "time": 0, "clock_offset": 0}
    return Record.of(
        Kind.START, {**texts, **plain, "functions": FUNCTION_COUNTS, "names": names or {}, **options}
    )


def tick(time, **more):
    return Record.of(Kind.TICK, {"time": time, **COUNTERS, **more})


def end(time=1 << 40, alive=(), **counters):
    more = {"functions": FUNCTION_COUNTS, "device_drops": {}, "alive": list(alive)}
    return Record.of(Kind.END, {"time": time, **COUNTERS, **more, **counters})


def analyse(*records):
    """The packets of the families that ended, and the summary."""
    analyzer = Analyzer()
    events = [each for record in records for each in analyzer.feed(record)] + analyzer.finish()
    ended = [each for each in events if isinstance(each, Family) and not each.waiting]
    return [packet for family in ended for packet in family.packets], events[-1]


def verdict_of(path, drop=None, *, ending=layout.END_CONSUMED, flags=0, route_error=0, forwarding=3):
    """`path` names functions, and `drop` is the kernel's reason and the function that gave it."""
    functions = path.split()
    names = {"functions": {number: [name, "void"] for number, name in enumerate(functions)}}
    notes = note(layout.NOTE_PLACE, 0, layout.PLACE.pack(7, 1, b"eth0", 0, 0, 0))
    if drop:
        names |= {"reasons": {2: drop[0]}, "symbols": {4096: f"{drop[1]}+0x1f/0x90"}}
        notes += note(
            layout.NOTE_DROP, len(functions), layout.DROP.pack(2, 4096, 1400, route_error, forwarding)
        )
        ending = layout.END_DROPPED
    sent = event(1, range(len(functions)), ending=ending, notes=notes, flags=flags)
    (packet,), _ = analyse(start(names), batch(sent), end())
    return packet.verdict
