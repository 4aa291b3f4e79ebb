"""A trace's findings as text."""

from __future__ import annotations

from pktrace.findings.observation import MAX_SUBJECTS
from pktrace.model import Conclusion, Decision, Finding, spoken
from pktrace.output.safe import printable
from pktrace.output.text.layout import BOLD, DIM, GREEN, RED, YELLOW, paint, rule_lines, wrap
from pktrace.output.times import iso_time
from pktrace.words import counted

MAX_LISTED = 10


def extent_text(finding: Finding) -> str:
    """`4 packets, first #2`"""
    parts = [counted(finding.packets, "packet")] if finding.packets else []
    parts += [counted(finding.calls, "call")] if finding.calls else []
    parts += [f"{'first ' if finding.packets > 1 else ''}#{finding.examples[0]}"] if finding.examples else []
    return ", ".join(parts)


def finding_text(
    finding: Finding,
    *,
    width: int = 80,
    color: bool = False,
    name_hosts: bool = False,
    extent: str | None = None,
) -> str:
    host = f"{finding.host}: " if name_hosts else ""
    extent = (extent or extent_text(finding)).replace(" ", "\N{NO-BREAK SPACE}")
    headline = wrap(f"{printable(host + finding.headline)} ({extent})", width, "  ", "  ")
    lines = [paint(line.replace("\N{NO-BREAK SPACE}", " "), RED if color else None) for line in headline]
    if finding.details:
        lines += wrap(printable(finding.details), width, "    ", "    ")
    if finding.rule:
        lines += rule_lines(finding.rule, width, "    ")
    lines += _decision_lines(finding, color)
    if finding.check:
        lines.append(f"    check: {printable(finding.check)}")
    if finding.consequences:
        lines += wrap(printable(finding.consequences), width, "    ", "    ")
    lines.append(paint(f"    {printable(label_text(finding))}", DIM if color else None))
    return "\n".join(lines) + "\n"


def decision_text(decision: Decision, room: int = 0) -> str:
    remark = f"  ({decision.remark})" if decision.remark else ""
    return printable(f"{decision.kind:{room}}  {spoken(decision.netns)}: {decision.text}{remark}")


def _decision_lines(finding: Finding, color: bool) -> list[str]:
    """Their texts are never broken, so that they can be searched for and pasted."""
    if not finding.decisions:
        return []
    lines, room = ["    Decided by"], max(len(each.kind) for each in finding.decisions)
    for each in finding.decisions:
        text = decision_text(each, room)
        lines.append(paint(f"    ! {text}", YELLOW if color else None) if each.blamed else f"      {text}")
    return lines


def label_text(finding: Finding) -> str:
    """`firewall-rule, 16:21:51 to 16:21:53`. The first word is what --ignore takes."""
    cause = "/".join(filter(None, (finding.cause, finding.subcause)))
    first, last = (iso_time(each)[11:19] for each in (finding.time_ns, finding.last_time_ns))
    return f"{cause}, at {first}" if first == last else f"{cause}, {first} to {last}"


def note_text(note: Finding, *, name_hosts: bool = False) -> str:
    times = len(note.conversations)
    more = f" ({times}{'+' * (times >= MAX_SUBJECTS)} conversations)" if times > 1 else ""
    return printable(f"{note.host}: " * name_hosts + note.headline + more)


def findings_text(
    conclusion: Conclusion, *, width: int = 80, color: bool = False, name_hosts: bool = False
) -> str:
    """With the notes and the caveats. It ends in a newline."""
    findings = conclusion.findings
    title, its_color = (counted(len(findings), "finding"), BOLD) if findings else ("No findings.", GREEN)
    text = paint(title, its_color if color else None) + "\n"
    for finding in findings[:MAX_LISTED]:
        text += finding_text(finding, width=width, color=color, name_hosts=name_hosts)
    if len(findings) > MAX_LISTED:
        text += f"  And {len(findings) - MAX_LISTED:,} more. --json has them all.\n"
    for note in conclusion.notes[:MAX_LISTED]:
        text += paint(f"Note: {note_text(note, name_hosts=name_hosts)}", DIM if color else None) + "\n"
    if len(conclusion.notes) > MAX_LISTED:
        text += f"And {counted(len(conclusion.notes) - MAX_LISTED, 'more note')}. --json has them all.\n"
    return text + "".join(f"{line}\n" for each in conclusion.caveats for line in wrap(printable(each), width))
