"""The hooks of a pytest run that has traced tests: one trace, cut into a part for each test."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Generator, Mapping
from typing import Any, NamedTuple

import pytest

from pktrace.api.feed import Feed
from pktrace.api.log import DEFAULT_LIMIT, Snapshot
from pktrace.api.selection import Selector, owned
from pktrace.api.telling import as_counted, tell_briefly
from pktrace.api.view import Trace
from pktrace.collect.request import LIMITS, Request
from pktrace.errors import CannotTrace, PktraceError, UsageError
from pktrace.findings.ignore import Ignored, parse_all
from pktrace.output.safe import printable_lines
from pktrace.pytest_plugin.scope import Scope, shared_filter

_SECTION = "pktrace: this test's packets and findings"


class _Plan(NamedTuple):
    filter: str | None
    pick: Selector
    by_process: bool
    all_drops: bool
    ignored: list[Ignored]


class _Window:
    """One test's part of the trace."""

    def __init__(self, feed: Feed, plan: _Plan) -> None:
        self._feed: Feed | None = feed
        self._plan = plan

    def snapshot(self) -> Snapshot:
        if self._feed is None:
            raise UsageError("packet_trace is used after its test has ended. Keep its packets instead.")
        seen = self._feed.snapshot()
        # Ownership first: a reply is known as ours by a request that the filter may leave out.
        return self._plan.pick(owned(seen) if self._plan.by_process else seen)

    def tell(self) -> str:
        return tell_briefly(as_counted(self.snapshot(), self._plan.all_drops, self._plan.ignored)).rstrip()

    def close(self) -> None:
        if self._feed:
            self._feed.pause()
        self._feed = None


class Run:
    """`traced` has the tests to trace, and for each whether it is unable to run without a trace."""

    def __init__(self, config: pytest.Config, traced: Mapping[pytest.Item, bool]) -> None:
        self.trace: Trace | None = None  # of the test that is running
        self._config = config
        self._traced = traced
        self._light: bool = config.option.pktrace_light
        self._snaplen = _snaplen(config)
        self._plans: dict[Scope, _Plan] = {}
        self._feed: Feed | None = None
        self._failure: PktraceError | None = None
        self._window: _Window | None = None

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """pytest calls this after it has looked at skip marks, and before it sets up fixtures."""
        if item not in self._traced:
            return
        try:
            self._begin(self._plan(item))
            return
        except PktraceError as error:
            problem = error
        needs_trace = self._traced[item]
        fatal = isinstance(problem, UsageError) or self._config.option.pktrace_required
        if fatal or (needs_trace and not isinstance(problem, CannotTrace)):
            pytest.fail(f"pktrace: {problem}", pytrace=False)
        if needs_trace:
            pytest.skip(f"pktrace: {problem}")
        _warn(item, f"the test runs without a trace. {problem}")

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, None]:
        report = (yield).get_result()
        if self._window is None:
            return
        if report.failed:
            try:
                text = self._window.tell()
            except UsageError as error:
                text = f"The packets cannot be shown: {error}"
            # A section of the failure itself also reaches JUnit XML, and ignores --show-capture.
            if hasattr(report.longrepr, "addsection"):
                report.longrepr.addsection(_SECTION, text)
            else:
                report.sections.append((_SECTION, text))
        if report.when == "teardown":
            self._end(item)

    def pytest_sessionfinish(self) -> None:
        if self._window:
            self._window.close()
        if self._feed:
            self._feed.stop()

    def _plan(self, item: pytest.Item) -> _Plan:
        marker = item.get_closest_marker("pktrace")
        scope = Scope.of_marker(marker.args, dict(marker.kwargs)) if marker else Scope()
        if scope not in self._plans:
            by_default = not scope.filter and not scope.netns
            whole = scope._replace(filter=scope.filter or self._config.getini("pktrace_filter") or None)
            by_process = by_default if scope.process is None else scope.process
            all_drops = self._config.option.pktrace_all_drops if scope.all_drops is None else scope.all_drops
            ignored = parse_all(
                [
                    *self._config.getini("pktrace_ignore"),
                    *self._config.option.pktrace_ignore,
                    *(scope.ignore or ()),
                ]
            )
            self._plans[scope] = _Plan(whole.filter, whole.selector(), by_process, all_drops, ignored)
        return self._plans[scope]

    def _begin(self, plan: _Plan) -> None:
        feed = self._attached()
        feed.restart()
        if feed.error:
            raise feed.error
        self._window = _Window(feed, plan)
        self.trace = Trace(self._window.snapshot, feed.wait, all_drops=plan.all_drops, ignored=plan.ignored)

    def _end(self, item: pytest.Item) -> None:
        if self._window and self._feed:
            self._window.close()
            for text in self._feed.take_notices():
                _warn(item, text)
        self._window = self.trace = None

    def _attached(self) -> Feed:
        """Tries once, when the first traced test begins."""
        if self._failure:
            raise self._failure.with_traceback(None)
        if self._feed is None:
            for item in self._traced:
                with contextlib.suppress(PktraceError):  # reported when that test is set up
                    self._plan(item)
            tree = shared_filter(plan.filter for plan in self._plans.values())
            pids = [os.getpid()] if any(plan.by_process for plan in self._plans.values()) else []
            request = Request(
                filter=tree, snaplen=self._snaplen, light=self._light, pids=pids, marks_owned=True
            )
            feed = Feed(request, DEFAULT_LIMIT)
            try:
                feed.start()
            except PktraceError as error:
                self._failure = error
                raise
            self._feed = feed
        return self._feed


def _snaplen(config: pytest.Config) -> int:
    text = str(config.getini("pktrace_snaplen"))
    try:
        return LIMITS["snaplen"].parse(text)
    except ValueError as wanted:
        raise pytest.UsageError(f"pktrace_snaplen takes {wanted}, not {text!r}.") from None


def _warn(item: pytest.Item, text: str) -> None:
    """Adds to pytest's warnings, bypassing `-W error`: a missing trace must not fail a passing test."""
    message = warnings.WarningMessage(
        RuntimeWarning(f"pktrace: {printable_lines(text)}"), RuntimeWarning, "pktrace", 0
    )
    item.ihook.pytest_warning_recorded.call_historic(
        kwargs={"warning_message": message, "when": "runtest", "nodeid": item.nodeid, "location": None}
    )
