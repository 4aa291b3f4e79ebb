"""`pktrace fault FILTER --drop N|P%`: a trace that loses packets on purpose."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import replace

from pktrace.cli import requests, trace
from pktrace.collect.request import Fault
from pktrace.errors import UsageError


def main(options: Namespace) -> int:
    if options.version or options.explain_filter:
        return trace.main(options)
    if not options.drop:
        raise UsageError("pktrace fault needs --drop N for the first N packets, or --drop P% for a share.")
    if not (options.command or options.duration):
        raise UsageError("pktrace fault must not be left on. Give a command after --, or --duration SECONDS.")
    if options.best_effort:
        raise UsageError("With --best-effort the command could pass without a packet lost. Leave it out.")
    fault = Fault.of(options.drop, options.seed or 0)._replace(seconds=options.duration)
    if fault.first and options.seed is not None:
        raise UsageError(
            "--seed picks a share, and --drop N takes the first N. Give P%, or leave out --seed."
        )
    return trace.Trace(options, replace(requests.build_request(options), fault=fault)).run()
