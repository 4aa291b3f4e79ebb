"""Takes the analyzer's place, and reads what the stand-in collector says."""

import itertools
from collections import Counter
from dataclasses import replace

import builders

from pktrace.model import Lost, Tick
from pktrace.stream.records import Kind


class Analyzer:
    def __init__(self, host_number, hosts):
        self._ids = itertools.count(host_number + 1, hosts)
        self._verdicts = Counter()
        self._end = None

    def feed(self, record):
        if record.kind == Kind.START:
            self._host, request = record.json()["host"], record.json()["request"]
            header = builders.header(self._host, drops_only=request["drops_only"])
            return [replace(header, filter=request["filter_text"])]
        if record.kind == Kind.EVENTS:
            kind = record.payload.decode().strip()
            self._verdicts[kind] += 1
            build = builders.dropped if kind == "dropped" else builders.family
            return [build(next(self._ids), host=self._host)]
        if record.kind == Kind.TICK:
            return [Tick(builders.START_NS, record.json().get("sync", 0))]
        self._end = record.json()
        return []

    def finish(self):
        lost = self._end["lost"] if self._end else 0
        counts = {"packets": sum(self._verdicts.values()), "verdicts": dict(self._verdicts)}
        return [builders.summary(**counts, lost=Lost(lost, lost), complete=bool(self._end) and not lost)]
