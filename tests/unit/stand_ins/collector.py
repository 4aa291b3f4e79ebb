"""Takes the collector's place in a copy of the package, and replays a real recording to the real analysis.

$SAMPLE is samples/udp.pktrace: in lab/topology on Linux 7.3, the client sent one datagram to port 53, where
the server read it, and one to port 80, which the router's rule `udp dport 80 drop` dropped.
$PLAN has a word for each event: delivered, dropped, flood, idle, backlog, lost, cannot, hang, crash, die.
"""

import itertools
import json
import os
import pkgutil
import queue
import sys

from pktrace.errors import CannotTrace
from pktrace.stream.recording import RecordingReader
from pktrace.stream.records import Kind, Record

GRACE_SECONDS = 0.3
BACKLOG = 3000


def changed(record, **fields):
    return Record(record.kind, json.dumps({**json.loads(record.payload), **fields}).encode())


class Collector:
    def __init__(self, request, progress=None):
        self._request = request
        self._plan = os.environ.get("PLAN", "").split()
        self._orders = queue.SimpleQueue()
        self._syncs = itertools.count(1)
        self._progress = progress

    def __enter__(self):
        self._progress("Attaching")
        with open(os.environ["ATTACHED"], "w") as mark:
            mark.write(str(os.getpid()))
        if "cannot" in self._plan:
            raise CannotTrace("This kernel refuses tracing programs.")
        if "hang" in self._plan:
            self._orders.get()
        return self

    def __exit__(self, *_):
        return None

    def stop(self, grace=0.0):
        self._orders.put(("stop", grace))

    def hurry(self, seconds):
        pass

    def sync(self):
        number = next(self._syncs)
        self._orders.put(("sync", number))
        return number

    def records(self):
        with RecordingReader(os.environ["SAMPLE"]) as reader:
            start, *middle, tick, end = (record for _, record in reader.records())
        # Each of the two packets follows the names that it was the first to need.
        delivered, dropped = (pair for pair in zip(middle, middle[1:]) if pair[0].kind == Kind.NAMES)
        request, modules = self._request, sorted(sys.modules)
        host = request.host_name or os.environ.get("HOST", "node1")
        start = changed(start, has_evidence=True)  # or its recording would be read as one of format 1
        yield changed(start, host=host, filter=request.filter_text, drops_only=request.drops_only)
        for word in self._plan:
            if word == "die":
                os._exit(9)
            if word == "crash":
                raise KeyError("a bug")
            while word == "flood" and self._orders.empty():
                yield from delivered
            yield from {"delivered": delivered, "dropped": dropped}.get(word, ())
        yield tick
        for _ in range(20) if "idle" in self._plan else ():  # in which findings are settled
            tick = changed(tick, time=json.loads(tick.payload)["time"] + 10**9)
            yield tick
        while (order := self._orders.get())[0] == "sync":
            yield changed(tick, sync=order[1])
        if "backlog" in self._plan:  # it had piled up by the stop, and ends with a drop
            names, events = delivered
            for left in range(BACKLOG, 0, -1):
                self._progress(f"Catching up: {left}")
                yield from (names, events) if left == BACKLOG else (events,)
            yield from dropped
        facts = {
            "file": __file__,
            "object": pkgutil.get_data("pktrace.collect", "stand-in.o").hex(),
            "modules": modules,
            "cache": request.cache,
            "grace": order[1],
            "carriers": request.carriers,
            "filter": repr(request.filter),
        }
        with open(os.environ["ATTACHED"] + ".json", "w") as file:
            json.dump(facts, file)
        yield changed(end, ring_full=self._plan.count("lost"))
