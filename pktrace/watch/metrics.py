"""Serves the totals to Prometheus. It needs the extra `metrics`."""

from __future__ import annotations

import socket
import socketserver
import threading
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, MetricsHandler
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from pktrace.errors import UsageError
from pktrace.output.safe import printable
from pktrace.watch.totals import Series, Totals
from pktrace.words import endpoint


class _Metrics(Collector):
    def __init__(self, totals: Totals) -> None:
        self._totals = totals

    def collect(self) -> Iterator[Metric]:
        totals = self._totals
        yield _by_place(
            "pktrace_drops",
            "Dropped packets. If one type of drop has several causes, their shares are estimates.",
            "cause",
            totals.drops,
        )
        yield _by_place(
            "pktrace_device_drops",
            "The rise of a device's counter that the drop tracepoint does not account for.",
            "counter",
            totals.device_drops,
        )
        failures = CounterMetricFamily(
            "pktrace_connection_failures",
            "Connections that were refused or reset, or stood still.",
            labels=["cause", "netns"],
        )
        for (cause, netns, _), value in totals.failures.values.copy().items():
            failures.add_metric([cause, printable(netns)], value)
        yield failures
        findings = CounterMetricFamily("pktrace_findings", "Findings that were reported.", labels=["cause"])
        for cause, count in list(totals.findings.items()):
            findings.add_metric([cause], count)
        yield findings
        for name, text, value in (
            ("harmless_drops", "Routine drops, and frees that lost nothing.", totals.harmless),
            ("unclassified_drops", "Drops that did not fit into the table of types.", totals.unclassified),
            ("harmless_connection_failures", "Resets and waits that did no harm.", totals.harmless_failures),
            (
                "unclassified_connection_failures",
                "Resets and waits that did not fit into the table of types.",
                totals.unclassified_failures,
            ),
            ("traces", "Traces that were made.", totals.traces),
            ("failed_traces", "Traces that failed.", totals.failed_traces),
            ("trace_seconds", "The time that traces took, from start to detaching.", totals.trace_seconds),
        ):
            yield CounterMetricFamily(f"pktrace_{name}", text, value)
        yield GaugeMetricFamily("pktrace_drop_kinds", "Types of drop that are known now.", totals.kinds)


def _by_place(name: str, text: str, label: str, series: Series) -> Metric:
    family = CounterMetricFamily(name, text, labels=[label, "netns", "device"])
    for labels, value in series.values.copy().items():  # the watcher's thread goes on adding
        family.add_metric([*map(printable, labels)], value)
    return family


def serve(totals: Totals, address: str, port: int) -> int:
    """Until the process ends. Returns the port, which the kernel chooses for 0."""
    metrics = CollectorRegistry()
    metrics.register(_Metrics(totals))

    class Handler(MetricsHandler):
        registry, timeout = metrics, 10

    # Not the library's own server, which wakes twice a second.
    class Server(socketserver.ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
        allow_reuse_address = daemon_threads = True

        def handle_error(self, request: object, client_address: object) -> None:
            """A client that goes away is no news."""

    try:
        server = Server((address, port), Handler)
    except OSError as error:
        raise UsageError(
            f"--metrics: cannot listen on {endpoint(address, port)}: {error.strerror}. "
            "Choose a free port, and an address of this host."
        ) from None
    threading.Thread(target=server.serve_forever, args=(None,), name="pktrace-metrics", daemon=True).start()
    return int(server.server_address[1])
