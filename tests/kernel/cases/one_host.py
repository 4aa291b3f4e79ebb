"""Judges a case as the client's host alone sees it. A finding may know less, and must say nothing false."""

import re

from tests.kernel.cases.answers import ANSWERS
from tests.kernel.cases.names import ONE_HOST

# The faults of which nothing shows on the client's host.
INVISIBLE = {
    "conntrack-window": "the stray segment and the reset pass only between router and server",
    "netem-delay": "a steady delay beyond the card looks like distance",
}
# What one host can say of a fault that lies beyond its card.
SYMPTOMS = (
    *("unanswered", "icmp-error", "refused", "reset", "stalled", "full-size-stall", "zero-window"),
    *("neighbour-failed", "dns-error", "http-error", "tls-alert", "delay", "slow-transfer", "unseen-loss"),
)
# "The server" is a role. After these words it is a namespace, as it is where a process is named.
_ELSEWHERE = re.compile(r"\b(?:in|of|on|at|left|exec|-n) (?:router|server|balancer|branch|standby)\b")


def assert_says_what_one_host_can(name, records):
    case, summary = name.removesuffix(ONE_HOST), records[-1]
    findings, notes = ([each for each in records if each["type"] == kind] for kind in ("finding", "note"))
    if case.startswith("healthy-"):
        assert summary["command_exit"] == 0 and summary["packets"], summary
        assert not findings, findings
    else:
        assert summary["command_exit"] not in (0, None), "the cable has cured it"
        assert bool(findings or summary["caveats"]) != (case in INVISIBLE), (findings, summary)
    for entry in (*findings, *notes):
        _assert_stays_at_home(entry)
    for finding in findings:
        _assert_accuses_nothing_innocent(ANSWERS[case], finding)


def _assert_stays_at_home(entry):
    assert {entry["netns"], *(each["netns"] for each in entry["decisions"])} <= {"client", None}, entry
    lines = [each[field] for each in entry["decisions"] for field in ("text", "remark")]
    lines += [entry[field] for field in ("headline", "explanation", "check")]
    assert not _ELSEWHERE.search("\n".join(filter(None, lines))), entry


def _assert_accuses_nothing_innocent(answer, finding):
    """A drop, a rule or a line of the client's must be one that the view of all namespaces has too."""
    at_home = [each for each in (*answer.losses, answer.finding) if each and each.netns == "client"]
    is_known = any(each.cause.partition("/")[0] == finding["cause"] for each in at_home)
    assert is_known or (finding["cause"] in SYMPTOMS and not finding["rule"]), finding
    assert finding["root_cause"] in (None, answer.root_cause, "unowned-address"), finding
    guilty = [text for _, netns, text in answer.blamed or () if netns == "client"]
    for decision in (each for each in finding["decisions"] if each["blamed"]):
        assert any(text in decision["text"] for text in guilty), finding
