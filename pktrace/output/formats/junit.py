"""Expectations as a JUnit XML report."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TextIO
from xml.etree import ElementTree

from pktrace.expect.checker import Result
from pktrace.model import Conclusion, Summary
from pktrace.output import phrases
from pktrace.output.safe import printable, printable_lines
from pktrace.output.text.expectations import evidence, first_of, grounds
from pktrace.output.text.findings import findings_text

_TAGS = {"failed": "failure", "undecided": "error"}


def _case(suite: ElementTree.Element, name: str, tag: str | None, message: str = "", text: str = "") -> None:
    case = ElementTree.SubElement(suite, "testcase", classname="pktrace", name=printable(name), time="0")
    if tag:  # XML has no way to write most control characters, not even as references
        ElementTree.SubElement(case, tag, message=printable(message)).text = printable_lines(text)


def write_junit(
    stream: TextIO,
    results: Sequence[Result],
    summary: Summary | None = None,
    *,
    report: str = "",
    name_hosts: bool = False,
    error: str | None = None,
    skipped: str | None = None,
) -> None:
    """One test case per expectation, one for the command if `summary` has its exit code, one for the trace.

    `report` (FailureReport.text) goes with a failed command. `error` says why the trace could not start
    or broke off, and `skipped` why --best-effort went without one.
    """
    conclusion = summary.conclusion if summary else Conclusion()
    findings = findings_text(conclusion, name_hosts=name_hosts) if summary else ""
    # Many CI systems list only a failure's message.
    cause = f" {first_of(conclusion.findings)}." if conclusion.findings else ""
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name="pktrace", time="0")
    _case(suite, "trace", "error" if error else "skipped" if skipped else None, error or skipped or "")
    if summary and summary.command_exit is not None:
        message = f"The command exited with {summary.command_exit}.{cause}"
        _case(suite, "command", "failure" if summary.command_exit else None, message, report)
    for result in results:
        name = f"expect {result.expectation.text}"
        if skipped:
            _case(suite, name, "skipped", skipped)
        else:
            message = grounds(result) + (f".{cause}" if cause and not result.findings else "")
            _case(suite, name, _TAGS.get(result.outcome), message, evidence(result) + findings)
    if summary:
        lines = [*phrases.summary_remarks(summary), phrases.summary_text(summary)]
        ElementTree.SubElement(suite, "system-out").text = printable_lines(findings + "\n".join(lines))
    counts = {"tests": "", "failures": "/failure", "errors": "/error", "skipped": "/skipped"}
    for attribute, path in counts.items():
        suite.set(attribute, str(len(suite.findall(f"testcase{path}"))))
    ElementTree.indent(root)
    stream.write('<?xml version="1.0" encoding="UTF-8"?>\n')
    stream.write(ElementTree.tostring(root, encoding="us-ascii").decode() + "\n")
    stream.flush()
