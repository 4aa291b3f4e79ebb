"""`pktrace why TARGET` and `pktrace why -- COMMAND`: a trace of one attempt, with no filter to write."""

from __future__ import annotations

import json
import os
import time
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace

from pktrace.cli import requests
from pktrace.cli.trace import Trace
from pktrace.collect.request import Request
from pktrace.errors import UsageError
from pktrace.model import Event, Summary, Tick
from pktrace.probe.place import Place
from pktrace.session.launch import own_python
from pktrace.session.status import say
from pktrace.why import telling
from pktrace.why.attempt import Step
from pktrace.why.conclusions import may_lie_beyond, with_attempt
from pktrace.why.path import ask_the_path
from pktrace.why.target import Target, parse_target

SECONDS = 15.0
_ATTEMPTS_PART = 0.55  # of the time; the path gets the rest
_CLOSING_SECONDS = 0.5
_PROXIES = ("https_proxy", "http_proxy", "all_proxy")


def main(options: Namespace) -> int:
    if bool(options.words) == bool(options.command) or len(options.words) > 1:
        raise UsageError(
            "why takes one target or a command: pktrace why db.example:5432, or pktrace why -- curl URL"
        )
    if options.command and options.netns:
        raise UsageError(
            "--netns is for a target. For a command, write: pktrace why -- ip netns exec NAME ..."
        )
    target = parse_target(options.words.pop()) if options.words else None
    options.brief = not options.quiet
    request = requests.build_request(Namespace(**{**vars(options), "subcommand": "trace"}))
    request = replace(request, light=not options.full, children_of=os.getpid(), heartbeat=True)
    return (_Why(options, request, target) if target else Trace(options, request)).run()


class _Why(Trace):
    def __init__(self, options: Namespace, request: Request, target: Target) -> None:
        self._target, self._place = target, Place(options.netns, "why")
        with self._place.entered():  # so that it fails before anything is attached
            pass
        self._seconds, options.duration = options.duration or SECONDS, None
        self._reading, self._writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        place = self._place.file and (self._place.file[0], self._place.etc())
        orders = json.dumps([self._writing, _ATTEMPTS_PART * self._seconds, place, target])
        options.command = [*own_python("pktrace.why.attempt"), orders]
        super().__init__(options, request)
        self._steps: list[Step] = []
        self._deadline = 0.0

    def _begin(self) -> None:
        if self._target.path and any(
            os.environ.get(each) or os.environ.get(each.upper()) for each in _PROXIES
        ):
            say("A proxy is set, and this goes past it. To go through it: pktrace why -- curl URL")
        self._deadline = time.monotonic() + self._seconds - _CLOSING_SECONDS
        os.set_inheritable(self._writing, True)
        super()._begin()
        os.close(self._writing)

    def _events(self) -> Iterator[Event]:
        for event in super()._events():
            if isinstance(event, Tick):
                self._tell_steps()
            yield event

    def _tell_steps(self) -> None:
        """Each line is written in one piece, and all of them fit the pipe."""
        try:
            lines = os.read(self._reading, 1 << 16).splitlines()
        except BlockingIOError:
            return
        for step in (Step(*json.loads(line)) for line in lines):
            self._steps.append(step)
            self._views.tell(telling.step_text(step), telling.step_record(step))

    def _review(self, summary: Summary) -> None:
        """The trace is over by now, so the errors that the path's questions draw are not in it."""
        self._tell_steps()
        if not self._steps or self._signals.received:
            return
        last, path = self._steps[-1], None
        if last.address and may_lie_beyond(last, summary.conclusion):
            seconds = self._deadline - time.monotonic()
            path = ask_the_path(
                self._place.socket,
                last.address,
                self._target.port,
                seconds,
                lambda: bool(self._signals.received),
            )
            self._views.tell(telling.path_text(path), telling.path_record(path))
        summary.conclusion = with_attempt(summary.conclusion, last, path, os.uname().nodename, time.time_ns())
        verdict = (
            "It does not work."
            if not last.ok
            else "It works, but not without a fault."
            if summary.conclusion.findings
            else "It works."
        )
        self._views.tell(f"{verdict}\n\n", None)
