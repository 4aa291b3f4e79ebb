"""Takes a Session's place in this process. A test says what happens with `report`."""

import itertools
import queue

from pktrace.model import Tick
from tests.unit import builders


class Session:
    opened = []  # noqa: RUF012
    refusal = None

    def __init__(self, request, recording=None):
        self.request = request
        self.error = None
        self.missed = 0
        self.closed = False
        self._now_ns = builders.START_NS
        self._events = queue.SimpleQueue()
        self._syncs = itertools.count(1)

    def __enter__(self):
        self.opened.append(self)
        if self.refusal:
            raise self.refusal
        self._events.put(builders.header())
        return self

    def __exit__(self, *_):
        self.closed = True

    def ask(self, host, order):
        raise AssertionError("no test has a question for the host")

    def now(self):
        self._now_ns += 1000
        return self._now_ns

    def report(self, *events):
        for event in events:
            self._events.put(event)

    def break_off(self, error):
        self.error = error
        self._events.put(None)

    def sync(self):
        number = next(self._syncs)
        self._events.put(Tick(self.now(), number, self.missed))
        return number

    def stop(self, grace=False):
        self._events.put(None)

    def events(self):
        yield from iter(self._events.get, None)
        yield builders.summary(complete=not self.error)
