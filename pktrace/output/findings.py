"""A trace's findings as text."""

from __future__ import annotations

from pktrace.model import Conclusion, Finding
from pktrace.output.layout import BOLD, GREEN, RED, paint, rule_lines, wrap
from pktrace.output.safe import printable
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
    if finding.explanation:
        lines += wrap(printable(finding.explanation), width, "    ", "    ")
    if finding.rule:
        lines += rule_lines(finding.rule, width, "    ")
    if finding.check:
        lines.append(f"    check: {printable(finding.check)}")
    return "\n".join(lines) + "\n"


def findings_text(
    conclusion: Conclusion, *, width: int = 80, color: bool = False, name_hosts: bool = False
) -> str:
    """With the caveats. It ends in a newline."""
    findings = conclusion.findings
    title, its_color = (counted(len(findings), "finding"), BOLD) if findings else ("No findings.", GREEN)
    text = paint(title, its_color if color else None) + "\n"
    for finding in findings[:MAX_LISTED]:
        text += finding_text(finding, width=width, color=color, name_hosts=name_hosts)
    if len(findings) > MAX_LISTED:
        text += f"  And {len(findings) - MAX_LISTED:,} more. --json has them all.\n"
    return text + "".join(f"{line}\n" for each in conclusion.caveats for line in wrap(printable(each), width))
