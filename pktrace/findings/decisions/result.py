"""What the comparisons give a finding. It is apart from them, since a healthy trace never imports those."""

from __future__ import annotations

from typing import NamedTuple

from pktrace.findings.declarations import Remark
from pktrace.model import Decision, Rule

MAX_DECISIONS = 6


class Explanation(NamedTuple):
    remarks: tuple[Remark, ...] = ()
    decisions: tuple[Decision, ...] = ()  # the most telling first
    is_surveyed: bool = False

    def beside(self, rule: Rule | None) -> tuple[Decision, ...]:
        """Without the rule that its finding shows anyway."""
        return tuple(each for each in self.decisions if not rule or each.text != rule.text)[:MAX_DECISIONS]


UNEXPLAINED = Explanation()
