"""What --on-failure prints, and JUnit has for a failed command: examples, the summary, and the findings."""

from __future__ import annotations

from pktrace.model import Conclusion, Event, Family, Finding, Header, Summary
from pktrace.output import phrases
from pktrace.output.text.conversations import conversation_text
from pktrace.output.text.examples import Examples
from pktrace.output.text.findings import MAX_LISTED, findings_text
from pktrace.output.text.narrator import Narrator

_GIVE_A_FILTER = "With a filter, such as 'tcp port 80', --on-failure looks for those too.\n"


class FailureReport:
    """Without `chose_drops`, a trace has only drops because it has no filter."""

    def __init__(self, *, chose_drops: bool = False) -> None:
        self._chose_drops = chose_drops
        self._wants_filter = False
        self._examples = Examples()
        self._hosts = 0

    @property
    def name_hosts(self) -> bool:
        return self._hosts > 1

    def handle(self, event: Event) -> None:
        if isinstance(event, Family):
            if not event.waiting:
                self._examples.consider(event)
        elif isinstance(event, Header):
            self._hosts += 1
            self._wants_filter = event.drops_only and not self._chose_drops

    def text(self, summary: Summary, *, width: int = 80, color: bool = False) -> str:
        """The findings come last, because the last screen is what is read. It ends in a newline."""
        conclusion = summary.conclusion
        narrator = Narrator(width=width, color=color)
        narrator.name_hosts = self.name_hosts
        parts = []
        for finding in conclusion.findings[:MAX_LISTED]:
            family = self._examples.find(finding.examples[0]) if finding.examples else None
            parts.append(narrator.tell(family) if family else self._ways(finding, conclusion, width, color))
        parts += [f"{line}\n" for line in (*phrases.summary_remarks(summary), phrases.summary_text(summary))]
        parts.append("\n" + findings_text(conclusion, width=width, color=color, name_hosts=self.name_hosts))
        return "".join(parts) + (_GIVE_A_FILTER if self._wants_filter else "")

    def _ways(self, finding: Finding, conclusion: Conclusion, width: int, color: bool) -> str:
        """Its first conversation stands in for an example that was not kept."""
        for conversation in conclusion.conversations:
            if conversation.id in finding.conversations:
                return conversation_text(conversation, width=width, color=color, name_hosts=self.name_hosts)
        return ""
