"""Sets what pktrace says of a recording against the kernel's own list of drops."""

from collections import Counter
from typing import NamedTuple

from pktrace.model import Family, Packet, Summary
from pktrace.packets.gather import END_OF_STREAM, Gathered, Gatherer
from pktrace.packets.story import Story
from pktrace.packets.tables import Recent, Tables
from pktrace.session.events import read_events
from pktrace.stream.recording import RecordingReader
from pktrace.stream.records import Names, Start

# Of the packets that the kernel frees as drops when they have done their job: docs/how-it-works.md.
DOCUMENTED = {
    ("split", "raw-socket"),
    ("delivered", "socket"),
    ("delivered", "unread"),
    ("delivered", "packet-socket"),
    ("delivered", "kernel"),
    ("merged", "reassembled"),
    ("merged", "gro"),
    ("consumed", "redirected"),
}


class End(NamedTuple):
    """A packet that pktrace shows as dropped, or at whose end it saw the drop tracepoint."""

    time: float  # of its last hop, on the monotonic clock
    hit: object  # the tracepoint's place and reason; None if the kernel freed it as if all were well
    packet: Packet

    @property
    def is_drop(self):
        return self.packet.verdict.kind == "dropped"

    @property
    def is_documented(self):
        return (self.packet.verdict.kind, self.packet.verdict.cause) in DOCUMENTED

    @property
    def lacks_cause(self):
        verdict = self.packet.verdict
        return verdict.cause == "unspecified" or (verdict.cause == "other" and not verdict.explanation)


def _recorded_hits(path):
    """The place and reason by packet id, which only a drop's verdict gives; and the clock's offset."""
    gatherer, tables, hits, offset = Gatherer(), Tables(), {}, 0
    with RecordingReader(path) as reader:
        records = [*(record for _, record in reader.records()), END_OF_STREAM]
    for item in (item for record in records for item in gatherer.feed(record)):
        if isinstance(item, Start):
            tables.add(item.names)
            offset = item.clock_offset
        elif isinstance(item, Names):
            tables.add(item)
        elif isinstance(item, Gathered):
            for log in (log for family in item.families for log in family):
                if drop := Story(log, tables, Recent(2)).drop:
                    hits[log.id] = drop.function, drop.reason
    return hits, offset


def read_ends(path):
    """The ends, and the trace's summary."""
    (hits, offset), ends = _recorded_hits(path), []
    for event in read_events(path):
        for packet in event.packets if isinstance(event, Family) and not event.waiting else ():
            if packet.id in hits or packet.verdict.kind == "dropped":
                time = packet.time_ns - offset + max(packet.offsets_ns, default=0)
                ends.append(End(time / 1e9, hits.get(packet.id), packet))
    assert isinstance(event, Summary)
    return ends, event


def differences(hits, ends, until):
    """By place and reason: the hits on network packets that pktrace lacks, and its own that tracefs lacks.

    The trace ends at some moment after `until`.
    """
    recorded = Counter(end.hit for end in ends if end.hit)
    certain = Counter((hit.place, hit.reason) for hit in hits if hit.is_network_packet and hit.time < until)
    return certain - recorded, recorded - Counter((hit.place, hit.reason) for hit in hits)
