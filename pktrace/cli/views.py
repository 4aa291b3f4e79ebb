"""The outputs that the options ask for, fed as one. A live trace and `report` share them."""

from __future__ import annotations

import contextlib
import gc
import io
import json
import os
import stat
import sys
from argparse import Namespace
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, BinaryIO, Callable, TextIO

from pktrace.cli.hints import nothing_matched
from pktrace.cli.parser import stdout_is_taken
from pktrace.cli.requests import details, skips_routine
from pktrace.errors import TraceBroke
from pktrace.findings.engine import Engine
from pktrace.findings.ignore import parse_all
from pktrace.findings.questions import Ask
from pktrace.findings.scope import Narrowing, Scope
from pktrace.model import (
    OUTPUT_LIMIT,
    Call,
    Conversation,
    Event,
    Family,
    Finding,
    FindingUpdate,
    Header,
    Invocation,
    Packet,
    Summary,
    Tick,
)
from pktrace.output.base import FunctionFilter, Output
from pktrace.output.text.ending import Ending, Screen
from pktrace.output.text.findings import finding_text
from pktrace.output.text.output import TextOutput
from pktrace.packets.relevance import without_routine
from pktrace.packets.totals import Totals
from pktrace.session.outlet import Outlet
from pktrace.session.selection import Selection
from pktrace.session.status import say
from pktrace.stream.files import reserve_file
from pktrace.words import counted

if TYPE_CHECKING:
    from pktrace.expect.checker import Checker
    from pktrace.filter.tree import Tree
    from pktrace.output.html.output import HtmlOutput
    from pktrace.output.text.failure import FailureReport

_EXIT_CODE_ORDER = (2, 3, 1, 5, 4)
_BUFFER_BYTES = 1 << 16
_STUCK_SECONDS = 5.0
_LONG_TRACE_NS = 10_000_000_000  # from then on, findings are also said as they are settled
_MAX_LIVE = 100
_MIN_WIDTH, _PLAIN_WIDTH = 60, 80


def worst(codes: Iterable[int]) -> int:
    return min(filter(None, codes), key=_EXIT_CODE_ORDER.index, default=0)


def collect_garbage_seldom() -> None:
    """Packets make no cycles, so the cycle collector need not run every few of them."""
    gc.freeze()
    gc.set_threshold(20_000)
    gc.enable()


def may_show_progress(options: Namespace) -> bool:
    """Not while packets go into a pipe: a pager or grep may be writing to the terminal, unseen from here."""
    tables = options.stats and not (options.verbose or options.flat or options.interval)
    elsewhere = options.quiet or options.brief or tables or options.output_file or stdout_is_taken(options)
    mode = os.fstat(1).st_mode
    return bool(elsewhere or not (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)))


def wants_color(when: str, stream: TextIO) -> bool:
    if when != "auto":
        return when == "always"
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


class _WithoutPackets:
    def __init__(self, output: Output) -> None:
        self._output = output

    def handle(self, event: Event) -> None:
        if not isinstance(event, (Family, Call, Invocation)):
            self._output.handle(event)


class _WithoutRoutine:
    def __init__(self, output: Output) -> None:
        self._output = output

    def handle(self, event: Event) -> None:
        self._output.handle(without_routine(event))


class Views:
    """Calls `stop` with a reason when a count is reached or an output fails.

    `matches` and `is_bound`, which run `tree`, and `drops` select packets. Paths are checked at once, but no
    file is replaced before `create_files`, `finish` or the first write to it. `ask` is for a live trace.
    With `scope`, the outputs get only a part of what the engine judges.
    """

    def __init__(
        self,
        options: Namespace,
        stop: Callable[[str], None],
        *,
        matches: Callable[[Packet], bool] | None = None,
        is_bound: Callable[[Packet], bool] | None = None,
        tree: Tree | None = None,
        drops: bool = False,
        scope: Scope | None = None,
        ask: Ask | None = None,
    ) -> None:
        ignored = parse_all(options.ignore or ())
        self._options = options
        self._stop = stop
        self._scope, self._shown = scope, Totals()
        self._outlets: list[Outlet] = []
        self._streams: list[TextIO | BinaryIO] = []
        self._header: Header | None = None
        self._is_full: Callable[[], bool] | None = None
        self._checker: Checker | None = None
        self._failure: FailureReport | None = None
        self._page: HtmlOutput | None = None
        self._finish_capture: Callable[[], None] = lambda: None
        self._functions: FunctionFilter | None = None
        self._on_conversation: Callable[[Conversation], None] | None = None
        self._unsaid: list[Finding] = []
        self._on_update: Callable[[FindingUpdate], None] | None = None
        if pattern := options.filter_func:
            self._functions = lru_cache(maxsize=8192)(lambda name: bool(pattern.fullmatch(name)))

        count = options.count or (options.json and options.output_limit_lines) or None
        self._count_reason = "count" if options.count else OUTPUT_LIMIT
        narrows = count or matches or drops
        selection = Selection(
            count=count,
            matches=matches,
            is_bound=is_bound,
            drops=drops,
            skips_routine=skips_routine(options),
            counts=scope.shows if scope else lambda _family: True,
        )
        self._selection = selection if narrows else None
        outputs = self._checkers()
        # Status that cannot be written is no reason to stop: the data may still have a reader.
        self._outlets.append(Outlet(os.dup(2), "stderr", lambda _outlet: None))
        self._status = self._text(self._outlets[0], _encoding(sys.stderr))
        path = options.output_file or "-"
        self._data = self._text(self._open(path), _encoding(sys.stdout) if path == "-" else "utf-8")
        outputs += self._printers() + self._files()
        self._junit = self._text(self._open(options.junit, reports_failure=True)) if options.junit else None
        self.only_counts = not narrows and all(isinstance(each, _WithoutPackets) for each in outputs)
        if options.all_drops:
            outputs = list(map(_WithoutRoutine, outputs))
        if options.json:  # it says what is routine in any case
            outputs.insert(0, self._json_output())
            self.only_counts &= isinstance(outputs[0], _WithoutPackets)
        self._says_live = bool(ask and not options.on_failure and not self._on_update)
        wants_updates = self._on_update or self._says_live or options.stop_on == "finding"
        self._engine = Engine(
            all_drops=options.all_drops,
            filters=[tree] if tree else [],
            ignore=ignored,
            on_conversation=self._on_conversation,
            on_update=self._take_update if wants_updates else None,
            ask=ask,
            narrowing=Narrowing(scope) if scope else None,
        )
        self._handlers = [output.handle for output in (*outputs, self._engine)]

    def create_files(self) -> None:
        for outlet in self._outlets:
            outlet.create()

    def handle(self, event: Event) -> None:
        if type(event) is Header:
            self._header = self._header or event
        selection = self._selection
        for chosen in selection.feed(event) if selection else (event,):
            if self._scope:
                if not self._scope.shows(chosen):
                    self._engine.handle(chosen)
                    continue
                self._shown.feed(chosen)
            for handle in self._handlers:
                handle(chosen)
        if self._unsaid and type(event) is Tick and self._is_long(event):
            self.say_findings()
        if selection and selection.full:
            self._stop(self._count_reason)
        elif self._is_full and self._is_full():
            self._stop(OUTPUT_LIMIT)

    def finish(
        self, summary: Summary, *, error: str | None = None, review: Callable[[Summary], None] | None = None
    ) -> int:
        """Ends every output, and returns the exit code that the expectations and the files call for."""
        self.create_files()
        if self._selection:
            summary = self._selection.recount(summary)
        cut_short = bool(summary.unread_bytes or (self._selection and self._selection.full))
        summary.conclusion = self._engine.conclude(summary, cut_short=cut_short)
        if self._scope:
            summary = self._shown.recount(summary)
        if review:
            review(summary)
        for handle in self._handlers:
            handle(summary)
        if self._checker and self._selection and self._selection.full and self._count_reason == OUTPUT_LIMIT:
            # Whatever ended the trace, the later packets were kept from the checker.
            self._checker.handle(replace(summary, stop_reason=OUTPUT_LIMIT))
        self.flush()
        self._finish_capture()
        if self._page and self._page.left_out:
            advice = "Keep a recording with -w, and narrow it with pktrace report --filter."
            say(
                f"The HTML page is full, and lacks {counted(self._page.left_out, 'packet')}. {advice}",
                self._status,
            )
        if self._options.all_drops:
            summary = without_routine(summary)
        code = self._report_expectations(summary, error)
        is_empty = not summary.packets and summary.calls == summary.routine_calls
        if is_empty and not error and not self._options.on_failure and self._options.subcommand != "why":
            self._hint(summary)
        self.flush()
        failures = [outlet.error for outlet in self._outlets[1:] if outlet.error]
        for failure in failures:
            say(str(failure), self._status)
        return worst([code, *(failure.exit_code for failure in failures)])

    def fail(self, reason: str, *, skipped: bool = False) -> None:
        """Writes the JUnit report of a trace that could not start, or could not be read."""
        if self._junit:
            from pktrace.output.formats.junit import write_junit

            write_junit(
                self._junit, [], error=None if skipped else reason, skipped=reason if skipped else None
            )

    def tell(self, text: str, record: dict[str, object] | None) -> None:
        """For what a command has to say beside the trace."""
        if self._options.json and record:
            self._data.write(json.dumps(record) + "\n")
        is_aside = self._options.json or (stdout_is_taken(self._options) and not self._options.output_file)
        (self._status if is_aside else self._data).write(text)
        self.flush()

    def flush(self) -> None:
        for stream in self._streams:
            stream.flush()

    def close(self) -> None:
        for outlet in self._outlets:
            outlet.broken |= outlet.descriptor is None  # or buffered data would replace the old file
        for stream in self._streams:
            with contextlib.suppress(OSError):
                stream.close()

    def abandon_stuck(self) -> None:
        for outlet in self._outlets:
            if outlet.abandon_if_stuck(_STUCK_SECONDS):
                outlet.error = TraceBroke(f"Nothing reads {outlet.label}, so the rest of it was left out.")

    def _checkers(self) -> list[Output]:
        options = self._options
        outputs: list[Output] = []
        if options.expect:
            from pktrace.expect import checker as expect

            expectations = [expect.parse_expectation(text) for text in options.expect]
            if options.drops:
                expect.check_drops_only(expectations)
            self._checker = expect.Checker(expectations)
            outputs.append(self._checker)
        if options.on_failure or options.junit:
            from pktrace.output.text import failure

            self._failure = failure.FailureReport(chose_drops=options.drops)
            outputs.append(self._failure)
        return outputs

    def _printers(self) -> list[Output]:
        options = self._options
        if options.json:
            return [] if options.on_failure else [_WithoutPackets(self._text_output())]
        tables = options.stats or options.interval
        flat = options.flat or options.output_limit_lines
        outputs: list[Output] = []
        if tables:
            from pktrace.output.text.stats import StatsOutput

            outputs.append(StatsOutput(self._data, None, interval=options.interval, scope=self._scope))
        if options.on_failure:
            return outputs
        printer = self._flat_output() if flat else self._text_output()
        silent = options.quiet or options.brief or (tables and not flat and not options.verbose)
        if silent or (stdout_is_taken(options) and not options.output_file):
            printer = _WithoutPackets(printer)
        return [*outputs, printer]

    def _json_output(self) -> Output:
        from pktrace.output.formats.json_lines import JsonOutput

        lines = JsonOutput(self._data, self._functions)
        self._on_conversation = None if self._options.quiet else lines.write_conversation
        self._on_update = lines.write_update
        return _WithoutPackets(lines) if self._options.quiet or self._options.brief else lines

    def _take_update(self, update: FindingUpdate) -> None:
        if self._on_update:
            self._on_update(update)
        if update.is_at_the_end:
            return
        if self._says_live and update.finding.id <= _MAX_LIVE:
            self._unsaid.append(update.finding)
        if self._options.stop_on == "finding":
            self._stop("finding")

    def _is_long(self, tick: Tick) -> bool:
        """A short trace has only its last screen, and so has one that its first finding ends."""
        is_long = bool(self._header and tick.time_ns - self._header.time_ns >= _LONG_TRACE_NS)
        return is_long and self._options.stop_on != "finding"

    def say_findings(self) -> None:
        """Those that are settled, and have not been said."""
        if self._header:
            self.flush()
            color, name_hosts = wants_color(self._options.color, self._status), self._header.hosts > 1
            for finding in self._unsaid:
                text = finding_text(finding, width=width_of(self._status), color=color, name_hosts=name_hosts)
                self._status.write(f"Found so far:\n{text}")
            self._unsaid.clear()
            self._status.flush()

    def _ending(self) -> Ending:
        options, data, status = self._options, self._data, self._status
        aside = Screen(status, width_of(status), wants_color(options.color, status))
        is_for_people = not (options.json or options.quiet or options.flat or options.output_limit_lines)
        if not is_for_people or (stdout_is_taken(options) and not options.output_file):
            return Ending(aside)
        main = Screen(
            data,
            width_of(data),
            wants_color(options.color, data),
            with_conversations=True,
            is_after_packets=not options.brief,
        )
        return Ending(main, aside) if options.output_file not in (None, "-") else Ending(main)

    def _text_output(self) -> Output:
        options, data = self._options, self._data
        return TextOutput(
            data,
            self._status,
            verbose=bool(options.verbose or options.show or details(options) or options.filter_non_skb_funcs),
            color=wants_color(options.color, data),
            width=width_of(data),
            functions=self._functions,
            timestamp=options.timestamp or "absolute",
            ending=self._ending(),
            focus=vars(options).get("packet"),
        )

    def _flat_output(self) -> Output:
        from pktrace.output.text.flat import FlatOutput

        options = self._options
        output = FlatOutput(
            self._data,
            self._status,
            timestamp=options.timestamp or "none",
            meta=options.output_meta,
            flow=options.output_tuple,
            tcp_flags=options.output_tcp_flags,
            tunnel=options.output_tunnel,
            functions=self._functions,
            max_lines=options.output_limit_lines or None,
            ending=self._ending(),
        )
        self._is_full = lambda: output.full
        return output

    def _files(self) -> list[Output]:
        outputs: list[Output] = []
        if self._options.pcapng:
            from pktrace.output.formats.pcapng import PcapngOutput

            outlet = self._open(self._options.pcapng, private=True)
            stream = io.BufferedWriter(outlet, _BUFFER_BYTES)
            self._streams.append(stream)
            is_live = self._options.subcommand != "report" or self._options.words[0] == "-"
            capture = PcapngOutput(stream, is_watched=is_live and not outlet.is_file)
            self._finish_capture = lambda: outlet.revise(capture.put_interfaces_first)
            outputs.append(capture)
        if self._options.html:
            from pktrace.output.html import output as html

            self._page = html.HtmlOutput(
                self._text(self._open(self._options.html)), functions=self._functions, scope=self._scope
            )
            outputs.append(self._page)
        return outputs

    def _report_expectations(self, summary: Summary, error: str | None) -> int:
        code, verdicts, failure = 0, "", self._failure
        if self._checker:
            from pktrace.expect.checker import exit_code
            from pktrace.output.text.expectations import results_text

            results = self._checker.results()
            code, verdicts = exit_code(results), results_text(results).rstrip("\n") + "\n"
            if self._junit and failure:
                from pktrace.output.formats.junit import write_junit

                report, name_hosts = failure.text(summary), failure.name_hosts
                write_junit(self._junit, results, summary, report=report, name_hosts=name_hosts, error=error)
        if not (failure and self._options.on_failure):
            self._status.write(verdicts)
        elif code or summary.command_exit:
            self._status.write(verdicts)
            self.flush()
            stream = self._status if self._options.json or stdout_is_taken(self._options) else self._data
            color = wants_color(self._options.color, stream)
            stream.write(failure.text(summary, width=width_of(stream), color=color))
        return code

    def _hint(self, summary: Summary) -> None:
        expected = self._checker and all(result.outcome == "held" for result in self._checker.results())
        if self._header and summary.complete and not expected:
            self._status.write(nothing_matched(self._options, self._header, summary) + "\n")

    def _open(self, path: str, *, private: bool = False, reports_failure: bool = False) -> Outlet:
        name = "stdout" if path == "-" else path
        # A recording may turn out to be damaged when most of it has been read.
        spares_old = self._options.subcommand == "report" and not reports_failure
        self._outlets.append(
            Outlet(reserve_file(path), name, self._on_broken, private=private, spares_old=spares_old)
        )
        return self._outlets[-1]

    def _text(self, outlet: Outlet, encoding: str = "utf-8") -> TextIO:
        stream = io.TextIOWrapper(
            io.BufferedWriter(outlet, _BUFFER_BYTES), encoding, errors="backslashreplace"
        )
        self._streams.append(stream)
        return stream

    def _on_broken(self, outlet: Outlet) -> None:
        self._stop("error" if outlet.error else "pipe")


def _encoding(stream: TextIO | None) -> str:
    return getattr(stream, "encoding", None) or "utf-8"


def width_of(stream: TextIO) -> int:
    try:
        return max(os.get_terminal_size(stream.fileno()).columns or _PLAIN_WIDTH, _MIN_WIDTH)
    except OSError:
        return _PLAIN_WIDTH
