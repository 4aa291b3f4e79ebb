"""Cuts each scenario's own recording out of the trace that the scenarios share.

A scenario has the families that began in its span of time, except those of an earlier one's namespaces.
"""

from pktrace import abi, typed
from pktrace.kernel.namespaces import is_host
from pktrace.packets.logs import Log, each_note
from pktrace.stream.recording import RecordingReader, RecordingWriter
from pktrace.stream.records import Kind, Names, Outcome, Record, Start, Status, events_in

COUNTERS = ("misses", "ring_full", "table_full", "events", "unsampled", "skipped", "busy")
PASSING = (
    "answers",
    "rules",
    "sockets",
    "namespaces",
    "survey",
)  # tables of which a scenario needs only its own


def _logs(record):
    spans = events_in(record.payload) if record.kind in (Kind.EVENTS, Kind.WAITING) else ()
    return [Log(record.payload, at, size) for at, size in spans if record.payload[at] == abi.EVENT_PACKET]


def _namespace_of(log):
    """The cookie of the first, unless that is the host's."""
    notes = (at for kind, _, at in each_note(log.notes, 0) if kind == abi.NOTE_PLACE)
    place = next(filter(lambda each: each.netns, (abi.PLACE_NOTE.read(log.notes, at) for at in notes)), None)
    return place.netns_cookie if place and not is_host(place.netns, place.netns_cookie) else None


class SharedTrace:
    def __init__(self, path, spans):
        with RecordingReader(str(path)) as reader:
            self._settings, (first, *self._records) = reader.settings, (each for _, each in reader.records())
        self._start = typed.loads(Start, first.payload)
        self._ticks = [
            (number, typed.loads(Status, record.payload))
            for number, record in enumerate(self._records)
            if record.kind in (Kind.TICK, Kind.END)
        ]
        self._ends = [end for _, end in spans]
        self._spans = {}  # by family
        self._first_records = {}  # by span
        by_namespace = {}
        logs = ((number, log) for number, each in enumerate(self._records) for log in _logs(each) if log.time)
        for number, log in logs:
            span = next((each for each in spans if each[0] <= log.time <= each[1]), None)
            namespace = _namespace_of(log)
            is_leftover = namespace and by_namespace.setdefault(namespace, span) != span
            self._spans.setdefault(log.root, None if is_leftover else span)
            self._first_records.setdefault(span, number)

    def _tick_before(self, span):
        """Its namespaces are made and named before its span, and a tick may repeat an earlier one's time."""
        since = max((end for end in self._ends if end < span[0]), default=0)
        limit = self._first_records.get(span, len(self._records))
        ticks = ((number, status) for number, status in self._ticks if status.time < since and number < limit)
        return max(ticks, key=lambda tick: tick[1].time, default=(-1, None))  # the first with that time

    def write(self, span, path):
        first, before = self._tick_before(span)
        last = next(number for number, status in self._ticks if status.time > span[1] and not status.gap)
        writer = RecordingWriter(str(path), self._settings)
        writer.write(0, Record.of(Kind.START, self._start._replace(time=span[0], takes_surveys=False)))
        for record in self._records[: first + 1]:
            if record.kind == Kind.NAMES:
                names = typed.loads(Names, record.payload)._replace(**dict.fromkeys(PASSING))
                if any(names):
                    writer.write(0, Record.of(Kind.NAMES, names))
        alive = set()
        for number in range(first + 1, last + 1):
            record = self._records[number]
            if record.kind in (Kind.EVENTS, Kind.WAITING):
                record = Record(record.kind, self._own_events(record.payload, span))
                for log in _logs(record):
                    (alive.add if log.ending == abi.END_NOT_YET else alive.discard)(log.id)
            elif record.kind in (Kind.TICK, Kind.END):
                status = _since(before, typed.loads(Status, record.payload))
                if number == last:
                    record = Record.of(Kind.END, status._replace(alive=sorted(alive), device_drops=None))
                else:
                    record = Record.of(Kind.TICK, status)
            if record.payload:
                writer.write(0, record)
        writer.finish(Outcome("signal"))

    def _own_events(self, data, span):
        return b"".join(
            data[at - 8 : at + (size + 7 & ~7)]
            for at, size in events_in(data)
            if data[at] != abi.EVENT_PACKET or self._spans.get(Log(data, at, size).root) == span
        )


def _since(before, status):
    if before is None:
        return status
    return status._replace(**{name: getattr(status, name) - getattr(before, name) for name in COUNTERS})
