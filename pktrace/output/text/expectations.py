"""What became of the expectations, in words."""

from __future__ import annotations

from collections.abc import Sequence

from pktrace.expect.checker import Expectation, Result
from pktrace.model import Finding
from pktrace.output.safe import printable
from pktrace.output.text.layout import indented
from pktrace.output.text.narrator import Narrator
from pktrace.words import counted


def _wanted(expectation: Expectation) -> str:
    least, most = expectation.least, expectation.most
    if most is None:
        return f"at least {least:,}"
    if least == most:
        return f"exactly {most:,}"
    return f"{least:,} to {most:,}" if least else f"at most {most:,}"


def first_of(findings: Sequence[Finding]) -> str:
    """`2 findings, the first: HEADLINE`"""
    first = ", the first" if len(findings) > 1 else ""
    return f"{counted(len(findings), 'finding')}{first}: {printable(findings[0].headline)}"


def grounds(result: Result) -> str:
    """`2 of 5 packets broke it`"""
    expectation = result.expectation
    if result.left_out:
        return "such hops are left out under --light, and among many rules. Trace with --exhaustive"
    if result.untraced:
        return "no traced function has that name. pktrace functions lists them"
    if result.unknown:
        return printable(result.unknown)
    if result.findings:
        return first_of(result.findings)
    packets = counted(result.families, "packet")  # each with its clones and segments
    if not result.families:
        text = "no packet matched the filter"
    elif expectation.test == "none":
        text = f"{packets} matched the filter"
    elif expectation.test == "no-findings":
        text = f"no finding in {packets}"
    elif expectation.least is None and result.failed:
        text = f"{result.failed:,} of {packets} broke it"
    else:
        text = f"true of {result.passed:,} of {packets}"
        if expectation.least is not None and result.outcome == "failed":
            text += f", wanted {_wanted(expectation)}"
    return f"{text}, but {printable(result.doubt or '')}" if result.outcome == "undecided" else text


def evidence(result: Result) -> str:
    """The packets that broke the expectation."""
    if not result.examples:
        return ""
    narrator = Narrator(width=78)
    narrator.name_hosts = len({packet.host for each in result.examples for packet in each.packets}) > 1
    text = "".join(map(narrator.tell, result.examples))
    most = result.expectation.most
    culprits = result.passed if most is not None and result.passed > most else result.failed
    more = culprits - len(result.examples)
    return f"{text}and {more:,} more\n" if more else text


def results_text(results: Sequence[Result]) -> str:
    """A line for each expectation, and under one that did not hold the packets that broke it."""
    text = ""
    for result in results:
        outcome = result.outcome if result.outcome == "held" else result.outcome.upper()
        text += f"Expectation '{printable(result.expectation.text)}' {outcome}: {grounds(result)}.\n"
        text += indented(evidence(result), "  ")
    return text
