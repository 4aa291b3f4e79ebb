"""The pytest plugin. pytest loads this file in every run, so all that tracing needs is imported elsewhere."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Callable

import pytest

if TYPE_CHECKING:
    from pktrace.api.view import Trace

_RUN = "pktrace-run"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("pktrace", "packet tracing")
    group.addoption(
        "--pktrace",
        action="store_true",
        help="trace every test, and add its packets and findings to its report if it fails",
    )
    group.addoption(
        "--pktrace-required",
        action="store_true",
        help="where the host cannot trace, fail the traced tests",
    )
    group.addoption(
        "--pktrace-all-drops",
        action="store_true",
        help="count and show routine drops like any other",
    )
    group.addoption(
        "--pktrace-light",
        action="store_true",
        help="attach only what the verdicts need: the same answers, and shorter paths",
    )
    group.addoption(
        "--pktrace-ignore",
        action="append",
        default=[],
        metavar="CAUSE[:FILTER]",
        help="make notes of the findings of this cause",
    )
    parser.addini("pktrace_ignore", "as --pktrace-ignore, one on each line", type="linelist")
    parser.addini("pktrace_filter", "the filter for traced tests whose marker has none")
    parser.addini("pktrace_snaplen", "bytes kept of each packet, for filters that read payload", default="0")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "pktrace(filter=None, *, netns=None, process=None, all_drops=False, ignore=()): "
        "trace this test, and add its packets and findings to its report if it fails",
    )


def pytest_collection_finish(session: pytest.Session) -> None:
    config = session.config
    traced = [
        item
        for item in session.items
        if config.option.pktrace or item.get_closest_marker("pktrace") or _needs_trace(item)
    ]
    if traced and not config.pluginmanager.has_plugin(_RUN):
        from pktrace.pytest_plugin.run import Run

        config.pluginmanager.register(Run(config, {item: _needs_trace(item) for item in traced}), _RUN)


def _needs_trace(item: pytest.Item) -> bool:
    return "packet_trace" in getattr(item, "fixturenames", ())


@pytest.fixture
def packet_trace(request: pytest.FixtureRequest) -> Trace:
    """This test's packets, as a pktrace.Trace. The pktrace marker says which those are."""
    run = request.config.pluginmanager.get_plugin(_RUN)
    trace: Trace | None = run and run.trace
    if trace is None:
        pytest.fail(
            "packet_trace was asked for after the test had begun, too late to trace it. "
            "Name it as an argument of the test or of one of its fixtures.",
            pytrace=False,
        )
    return trace


@pytest.fixture
def packet_fault(request: pytest.FixtureRequest) -> Iterator[Callable[..., Trace]]:
    """Takes the arguments of pktrace.fault, and drops packets from then until the test ends."""
    from pktrace.pytest_plugin.faults import Faults

    with contextlib.ExitStack() as stack:
        yield Faults(request.config, stack).start
