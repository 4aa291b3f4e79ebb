"""`pktrace watch [FILTER]`: reports new kinds of drop for as long as it runs."""

from __future__ import annotations

import argparse
import json
import os
import shlex
import sys

from pktrace.cli import requests
from pktrace.cli.parser import parse as parse_options
from pktrace.cli.signals import Interrupted, Signals
from pktrace.cli.trace import prepare_ready_file
from pktrace.cli.values import LOOPBACK
from pktrace.cli.views import wants_color, width_of
from pktrace.collect.request import Request
from pktrace.errors import UsageError
from pktrace.filter.parse import parse
from pktrace.model import Header, Notice
from pktrace.output.formats.json_lines import SCHEMA, finding_record
from pktrace.output.safe import printable
from pktrace.output.text.findings import finding_text
from pktrace.output.times import iso_time
from pktrace.session.status import say
from pktrace.stream.files import create_file
from pktrace.watch.keeping import DEFAULT_BYTES, Keeper
from pktrace.watch.ledger import Change, Report
from pktrace.watch.totals import Totals
from pktrace.watch.watcher import Event, Watcher
from pktrace.words import counted, endpoint

_POD_PORT = 9464
_CHANGES = {
    Change.SUPERSEDED: "is replaced by finding {}, which a trace has shown",
    Change.SPREAD: "hits more ports or addresses, which are only counted",
    Change.ENDED: "has not been seen since then",
    Change.CAME_BACK: "has come back",
}


def main(options: argparse.Namespace) -> int:
    if options.unit:
        if vars(options) != vars(parse_options(["--unit"], "watch")):
            raise UsageError(
                "--unit takes nothing else: the unit reads its filter and options from "
                "/etc/default/pktrace-watch."
            )
        from pktrace.session.launch import one_file
        from pktrace.watch.unit import unit

        print(unit(one_file()), end="")
        return 0
    text, totals = " ".join(options.words), Totals()
    request = Request(filter=parse(text), filter_text=" ".join(text.split()), backend=options.backend)
    if options.daemonset:
        print(_daemonset(options, text), end="")
        return 0
    if options.image is not None:
        raise UsageError("--image needs --daemonset. Add that, or leave out --image.")
    if options.keep_size and not options.keep:
        raise UsageError("--keep-size needs --keep DIR. Add that, or leave out --keep-size.")
    keeper = Keeper(options.keep, options.keep_size or DEFAULT_BYTES) if options.keep else None
    if options.ready_file:
        prepare_ready_file(options.ready_file)
    url = _serve(totals, *options.metrics) if options.metrics else None
    watcher = Watcher(request, totals, share=options.budget / 100, revisit=options.revisit, keeper=keeper)
    try:
        with Signals(None, lambda _reason: watcher.stop(), lambda: None) as signals, watcher:
            for event in watcher.events():
                _show(event, url, as_json=options.json)
                if isinstance(event, Header):
                    signals.arm(options.duration)
                    if options.ready_file:
                        os.close(create_file(options.ready_file))
    except Interrupted:
        say("Stopped before watching began.")
        return 0
    _summarise(totals, as_json=options.json)
    return 0


def _daemonset(options: argparse.Namespace, filter_text: str) -> str:
    """Its metrics are on the pod's own address, since Prometheus cannot reach the pod's loopback."""
    from pktrace.watch.daemonset import manifest

    address, port = options.metrics or (LOOPBACK, _POD_PORT)
    if options.duration or options.ready_file or not port:
        raise UsageError(
            "A DaemonSet runs for good, on a known port. Leave out --duration, --ready-file and --metrics 0."
        )
    if options.keep or options.keep_size:
        raise UsageError("A DaemonSet's pods have no folder to write to. Leave out --keep and --keep-size.")
    arguments = [f"--metrics={endpoint('0.0.0.0' if address == LOOPBACK else address, port)}"]
    defaults = parse_options([], "watch")
    for name in ("budget", "revisit", "backend"):
        if (value := getattr(options, name)) != getattr(defaults, name):
            arguments.append(f"--{name}={value}")
    arguments += ["--json"] * options.json + [filter_text] * bool(filter_text)
    return manifest(requests.image(options.image), arguments, port)


def _serve(totals: Totals, address: str, port: int) -> str:
    try:
        from pktrace.watch.metrics import serve
    except ImportError:
        raise UsageError(
            "--metrics needs the package prometheus_client. Install it: pip install prometheus-client"
        ) from None
    return f"http://{endpoint(address, serve(totals, address, port))}/metrics"


def _show(event: Event, url: str | None, *, as_json: bool) -> None:
    record: dict[str, object]
    if isinstance(event, Header):
        record = {"type": "header", "schema": SCHEMA, "host": event.host, "kernel": event.kernel}
        record |= {"filter": event.filter, "time": iso_time(event.time_ns), "metrics": url}
        of = f" of {event.filter!r}" if event.filter else ""
        say(
            f"Watching for drops and failed connections{of} on {event.host}."
            + (f" Metrics are at {url}" if url else "")
        )
    elif isinstance(event, Notice):
        record = {"type": "notice", "text": event.text}
        say(event.text)
    else:
        record = finding_record(event.finding, "finding-update" if event.change else "finding")
        record |= {"dev": event.dev, "traced": event.traced, "estimated": event.traced}
        record |= {"inferred": event.is_inferred, "recording": event.recording}
        record |= {"change": event.change.value} if event.change else {}
        record |= {"superseded_by": event.superseded_by} if event.superseded_by else {}
    if as_json:
        print(json.dumps(record), flush=True)
    elif isinstance(event, Report):
        print(_text(event), end="", flush=True)


def _text(report: Report) -> str:
    finding, change = report.finding, report.change
    packets = f"{'an estimated ' * report.traced}{counted(finding.packets, 'packet')}"
    time_ns = finding.last_time_ns if change else finding.time_ns
    lead = f"{iso_time(time_ns)[:19]}Z  Finding {finding.id}"
    if change and change is not Change.CONFIRMED:
        said = _CHANGES[change].format(report.superseded_by)
        return f"{lead} {said}: {printable(finding.headline)} ({packets} so far)\n"
    color, extent = wants_color("auto", sys.stdout), packets if report.traced else None
    text = finding_text(finding, width=width_of(sys.stdout), color=color, extent=extent)
    kept = (
        f"    kept: pktrace report {printable(shlex.quote(report.recording))}\n" if report.recording else ""
    )
    return f"{lead}{' is confirmed by a trace' if change else ''}\n{text}{kept}"


def _summarise(totals: Totals, *, as_json: bool) -> None:
    causes = {cause: round(drops) for cause, drops in totals.drops.by_cause.items()}
    drops, findings = round(sum(totals.drops.by_cause.values())), sum(totals.findings.values())
    on_devices = round(sum(totals.device_drops.by_cause.values()))
    failures = {cause: round(count) for cause, count in totals.failures.by_cause.items()}
    if as_json:
        record = {
            "type": "summary",
            "findings": findings,
            "drops": drops,
            "causes": causes,
            "harmless_drops": round(totals.harmless),
            "unclassified_drops": totals.unclassified,
            "device_drops": on_devices,
            "connection_failures": failures,
            "harmless_connection_failures": totals.harmless_failures,
            "unclassified_connection_failures": totals.unclassified_failures,
            "traces": totals.traces,
            "failed_traces": totals.failed_traces,
            "trace_seconds": round(totals.trace_seconds, 3),
        }
        print(json.dumps(record), flush=True)
    parts = [counted(findings, "finding"), counted(drops, "drop"), f"{round(totals.harmless):,} harmless"]
    parts += [f"{totals.unclassified:,} unclassified"] if totals.unclassified else []
    parts += [f"{on_devices:,} only in devices' counters"] if on_devices else []
    parts += [counted(sum(failures.values()), "connection failure")] if failures else []
    say(f"{', '.join(parts)}; {counted(totals.traces, 'trace')} took {totals.trace_seconds:.1f} s.")
