"""--ignore: makes notes of the findings that a team knows and accepts."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Callable, NamedTuple

from pktrace.errors import UsageError
from pktrace.findings import detectors  # noqa: F401 (importing them declares them)
from pktrace.findings.declarations import SYMPTOMS, Sentence
from pktrace.findings.incident import Incident
from pktrace.flows.state import FlowState
from pktrace.model import Call, Packet, as_packet
from pktrace.packets.verdicts import OUTCOMES
from pktrace.subsystems.framework.declarations import CAUSES

IGNORED = Sentence("Ignored: {headline}")


class Ignored(NamedTuple):
    cause: str
    subcause: str | None
    matches: Callable[[Packet], bool] | None


def _words() -> set[str]:
    pairs = {(each.name, each.subcause) for each in CAUSES} | {each.kind[1:3] for each in SYMPTOMS}
    pairs |= {(cause, None) for cause in (*OUTCOMES["pending"], "never-arrived")}
    return {cause for cause, _ in pairs if cause} | {f"{cause}/{sub}" for cause, sub in pairs if sub}


def parse_ignored(text: str) -> Ignored:
    """`CAUSE[/SUBCAUSE][:FILTER]`. Raises UsageError."""
    word, has_filter, filter_text = (part.strip() for part in text.partition(":"))
    word, known = word.lower(), _words()
    cause, _, subcause = word.partition("/")
    # A DNS result and an ICMP error are subcauses by their own names.
    if word not in known and not (cause in ("dns-error", "icmp-error") and subcause):
        import difflib  # slow to load, and a trace must start at once

        alike = sorted(each for each in known if word and word in each and "/" not in each)[:4]
        alike = alike or difflib.get_close_matches(word, known, 3)
        hint = f" Did you mean {' or '.join(alike)}?" if alike else ""
        raise UsageError(
            f"--ignore {text!r}: {word!r} is no cause.{hint} A finding's last line names its cause."
        )
    if has_filter and not filter_text:
        raise UsageError(f"--ignore {text!r} has no filter after its colon. Add one, or leave the colon out.")
    if not has_filter:
        return Ignored(cause, subcause or None, None)
    from pktrace.filter.interpret.matcher import matcher
    from pktrace.filter.parse import parse

    tree = parse(filter_text)
    return Ignored(cause, subcause or None, matcher(tree) if tree else None)


def parse_all(texts: Iterable[str]) -> list[Ignored]:
    return [parse_ignored(str(text)) for text in ([texts] if isinstance(texts, str) else texts)]


class Ignoring:
    """A filter picks a whole flow if it picks any of its packets."""

    def __init__(self, ignored: Sequence[Ignored]) -> None:
        self._ignored = ignored
        self._picked: dict[FlowState, set[Ignored]] = {}

    def see(self, flow: FlowState, packets: Sequence[Packet]) -> None:
        for each in self._ignored:
            if each.matches and each not in self._picked.get(flow, ()) and any(map(each.matches, packets)):
                self._picked.setdefault(flow, set()).add(each)

    def see_call(self, flow: FlowState, call: Call) -> None:
        self.see(flow, [as_packet(call)])

    def forget(self, flow: FlowState) -> None:
        self._picked.pop(flow, None)

    def apply(self, incident: Incident, flow: FlowState) -> bool:
        _, cause, subcause, _ = incident.root.kind
        for each in self._ignored:
            is_named = each.cause == cause and each.subcause in (None, subcause)
            if is_named and (not each.matches or each in self._picked.get(flow, ())):
                incident.note = IGNORED()
                return True
        return False
