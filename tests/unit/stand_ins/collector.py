"""Takes the collector's place in a copy of the package. $PLAN lists what it reports, a word each."""

import itertools
import os
import pkgutil
import queue
import sys

from pktrace.errors import CannotTrace
from pktrace.stream.records import Kind, Record

GRACE_SECONDS = 0.3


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

    def sync(self):
        number = next(self._syncs)
        self._orders.put(("sync", number))
        return number

    def records(self):
        facts = {
            "host": os.environ.get("HOST", "node1"),
            "request": vars(self._request),
            "file": __file__,
            "object": pkgutil.get_data("pktrace.collect", "stand-in.o").hex(),
            "modules": sorted(sys.modules),
        }
        yield Record.of(Kind.START, facts)
        for word in self._plan:
            if word == "die":
                os._exit(9)
            if word == "crash":
                raise KeyError("a bug")
            while word == "flood" and self._orders.empty():
                yield Record(Kind.EVENTS, b"delivered".ljust(1000))
            if word in ("delivered", "dropped"):
                yield Record(Kind.EVENTS, word.encode())
        yield Record.of(Kind.TICK, {})
        while (order := self._orders.get())[0] == "sync":
            yield Record.of(Kind.TICK, {"sync": order[1]})
        yield Record.of(Kind.END, {"grace": order[1], "lost": self._plan.count("lost")})
