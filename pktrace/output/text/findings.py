"""A trace's findings as text."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from pktrace.findings.observation import MAX_SUBJECTS
from pktrace.model import Conclusion, Decision, Finding, spoken
from pktrace.output.safe import printable
from pktrace.output.text.layout import BOLD, DIM, GREEN, RED, YELLOW, paint, rule_lines, unpainted, wrap
from pktrace.output.times import date_of, iso_time
from pktrace.words import counted

MAX_LISTED = 10
MAX_LINES = 15  # of one finding
_FEW_DECISIONS = 3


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
    dated: bool = False,
) -> str:
    host = f"{finding.host}: " if name_hosts else ""
    extent = (extent or extent_text(finding)).replace(" ", "\N{NO-BREAK SPACE}")
    headline = wrap(f"{printable(host + finding.headline)} ({extent})", width, "  ", "  ")
    lines = [paint(line.replace("\N{NO-BREAK SPACE}", " "), RED if color else None) for line in headline]
    if finding.details:
        lines += wrap(printable(finding.details), width, "    ", "    ")
    if finding.rule:
        lines += rule_lines(finding.rule, width, "    ")
    check = [f"    check: {printable(finding.check)}"] if finding.check else []
    followed = wrap(printable(finding.consequences), width, "    ", "    ") if finding.consequences else []
    label = paint(f"    {printable(label_text(finding, dated=dated))}", DIM if color else None)
    room = MAX_LINES - _height([*lines, *check, label], width)
    decisions = _decision_lines(finding.decisions, room - len(followed), width, color)
    if len(decisions[1:]) < min(len(finding.decisions), _FEW_DECISIONS):  # they say more than what followed
        decisions = _decision_lines(finding.decisions[:_FEW_DECISIONS], room, width, color)
        followed = followed if _height([*decisions, *followed], width) <= room else []
    return "\n".join([*lines, *decisions, *check, *followed, label]) + "\n"


def _height(lines: Iterable[str], width: int) -> int:
    return sum(-(-len(unpainted(line)) // width) for line in lines)


def decision_text(decision: Decision, column: int = 0) -> str:
    remark = f"  ({decision.remark})" if decision.remark else ""
    return printable(f"{decision.kind:{column}}  {spoken(decision.netns)}: {decision.text}{remark}")


def _decision_lines(decisions: Sequence[Decision], room: int, width: int, color: bool) -> list[str]:
    """As many as fit. Their texts are never broken, so that they can be searched for and pasted."""
    for count in range(len(decisions), 0, -1):
        column, lines = max(len(each.kind) for each in decisions[:count]), ["    Decided by"]
        for each in decisions[:count]:
            text = decision_text(each, column)
            lines.append(
                paint(f"    ! {text}", YELLOW if color else None) if each.blamed else f"      {text}"
            )
        if _height(lines, width) <= room:
            return lines
    return []


def label_text(finding: Finding, *, dated: bool = False) -> str:
    """`firewall-rule, 16:21:51 to 16:21:53`. The first word is what --ignore takes."""
    cause = "/".join(filter(None, (finding.cause, finding.subcause)))
    first, last = (iso_time(each)[11:19] for each in (finding.time_ns, finding.last_time_ns))
    first_day, last_day = date_of(finding.time_ns), date_of(finding.last_time_ns)
    if first_day != last_day:
        return f"{cause}, {first_day} {first} to {last_day} {last}"
    day = f"{first_day} " if dated else ""
    return f"{cause}, at {day}{first}" if first == last else f"{cause}, {day}{first} to {last}"


def note_text(note: Finding, *, name_hosts: bool = False) -> str:
    times = len(note.conversations)
    more = f" ({times}{'+' * (times >= MAX_SUBJECTS)} conversations)" if times > 1 else ""
    return printable(f"{note.host}: " * name_hosts + note.headline + more)


def answer_text(conclusion: Conclusion) -> str:
    count = counted(len(conclusion.findings), "finding") if conclusion.findings else "No findings"
    return f"{count} {conclusion.scope}".rstrip()


def caveats_of(conclusion: Conclusion) -> list[str]:
    caveats = list(conclusion.caveats)
    if outside := conclusion.findings_outside:
        other = "other " if conclusion.findings else ""
        caveats.append(f"The rest of the recording has {counted(outside, f'{other}finding')}.")
    return caveats


def findings_text(
    conclusion: Conclusion,
    *,
    width: int = 80,
    color: bool = False,
    name_hosts: bool = False,
    dated: bool = False,
) -> str:
    """With the notes and the caveats. It ends in a newline."""
    findings = conclusion.findings
    title, its_color = (answer_text(conclusion), BOLD) if findings else (f"{answer_text(conclusion)}.", GREEN)
    text = paint(title, its_color if color else None) + "\n"
    for finding in findings[:MAX_LISTED]:
        text += finding_text(finding, width=width, color=color, name_hosts=name_hosts, dated=dated)
    if len(findings) > MAX_LISTED:
        text += f"  And {len(findings) - MAX_LISTED:,} more. --json has them all.\n"
    for note in conclusion.notes[:MAX_LISTED]:
        text += paint(f"Note: {note_text(note, name_hosts=name_hosts)}", DIM if color else None) + "\n"
    if len(conclusion.notes) > MAX_LISTED:
        text += f"And {counted(len(conclusion.notes) - MAX_LISTED, 'more note')}. --json has them all.\n"
    return text + "".join(
        f"{line}\n" for each in caveats_of(conclusion) for line in wrap(printable(each), width)
    )
