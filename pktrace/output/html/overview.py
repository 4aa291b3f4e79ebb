"""The top of the HTML page, as data for its script: findings, and conversations with their ladders."""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import replace

from pktrace.model import Conversation, Finding, Step, Summary, spoken
from pktrace.output import phrases
from pktrace.output.html.ladder import ARRIVED, LOST, Ladder, ladder
from pktrace.output.html.timeline import Timeline
from pktrace.output.safe import printable
from pktrace.output.text.conversations import names_text, outcome_text, title_text
from pktrace.output.text.findings import answer_text, decision_text, extent_text, label_text, note_text
from pktrace.output.times import date_of, duration, time_of_day
from pktrace.output.transfers import figures, is_bulk, shares, size_text
from pktrace.packets.totals import may_lack_packets
from pktrace.words import counted, span

_MAX_FINDINGS = 50
_MAX_CONVERSATIONS = 100
_MAX_EXAMPLES = 5
_LONG_NS = 100_000_000  # of a pause or a passage that is worth pointing out
_FAIR_PART = 0.05
_TONES = {**dict.fromkeys((*ARRIVED, "sent"), "good"), **dict.fromkeys(LOST, "bad"), "pending": "warn"}


def _finding(finding: Finding, name_hosts: bool) -> dict[str, object]:
    host = f"{finding.host}: " if name_hosts and finding.host else ""
    label = printable(label_text(finding, dated=True))
    return {
        "headline": printable(host + finding.headline),
        "cause": printable(finding.cause),
        "rule": ": ".join(phrases.rule_parts(finding.rule)) if finding.rule else "",
        "explanation": printable(finding.explanation),
        "decisions": [[decision_text(each), each.blamed] for each in finding.decisions],
        "check": printable(finding.check or ""),
        "count": f"{extent_text(replace(finding, examples=()))}; {label}",
        "examples": finding.examples[:_MAX_EXAMPLES],
        "conversations": finding.conversations,
    }


def _lanes(conversation: Conversation, laid_out: Ladder, name_hosts: bool) -> Iterator[tuple[str, str]]:
    """Each lane's name, and what was done to the packets there."""
    flow = conversation.flow
    ends = {"client": (flow.src, flow.sport), "server": (flow.dst, flow.dport)}
    stops = [
        stop for way in conversation.ways if way.direction == "there" for stop in way.places if stop.note
    ]
    for lane in laid_out.lanes:
        if lane.beyond:
            yield "not traced", phrases.endpoint(*ends[lane.beyond])
            continue
        notes = (stop.note for stop in stops if (stop.host, spoken(stop.netns)) == (lane.host, lane.netns))
        host = f"{lane.host}: " if name_hosts else ""
        yield printable(host + (lane.netns or "-")), printable(", ".join(dict.fromkeys(notes)))


def _rung(step: Step, lanes: list[int], pause_ns: int, examples: Container[int]) -> dict[str, object]:
    tone = _TONES.get(step.fate, "plain")
    is_slow = step.duration_ns >= _LONG_NS
    fate = "" if tone == "good" else step.fate.replace("-", " ")
    remarks = [f"#{step.id}", fate, f"took {duration(step.duration_ns)}" if is_slow else ""]
    return {
        "id": step.id,
        "time": duration(step.time_ns) if step.time_ns else "0",
        "text": printable(f"{'→' if step.direction == 'there' else '←'} {step.what}"),
        "remark": printable(" ".join(filter(None, remarks))),
        "tone": "warn" if tone != "bad" and step.id in examples else tone,
        "lanes": lanes,
        "pause": f"{duration(pause_ns)} later" if pause_ns >= _LONG_NS else "",
    }


def _tone(conversation: Conversation) -> str:
    if conversation.troubled:
        return "warn" if conversation.outcome in ("completed", "open") else "bad"
    return "good" if conversation.outcome == "completed" else "plain"


def _progress(conversation: Conversation) -> list[dict[str, object]]:
    """A chart for each direction that carried a fair part of a transfer. Time is in percent of the whole."""
    points = conversation.progress
    if not points or not points[-1].time_ns or not is_bulk(conversation):
        return []
    charts: list[dict[str, object]] = []
    end_ns = max(conversation.duration_ns, points[-1].time_ns)
    for index, title in enumerate(("→ Sent by the client", "← Sent by the server")):
        size, resent = points[-1].bytes[index], points[-1].resent_bytes[index]
        if size and size >= _FAIR_PART * max(points[-1].bytes):
            charts.append(
                {
                    "title": f"{title}: {size_text(size)}",
                    "losses": f"{size_text(resent)} sent again" if resent else "",
                    "end": span(end_ns),
                    "points": [
                        [round(100 * each.time_ns / end_ns, 2), each.bytes[index], each.resent_bytes[index]]
                        for each in points
                    ],
                }
            )
    return charts


def _conversation(
    conversation: Conversation, examples: Container[int], name_hosts: bool
) -> dict[str, object]:
    laid_out = ladder(conversation)
    rungs, before_ns = [], 0
    for step, lanes in laid_out.rungs:
        rungs.append(_rung(step, lanes, step.time_ns - before_ns, examples))
        before_ns = step.time_ns + step.duration_ns
    notes = [f"{names}."] if (names := names_text(conversation)) else []
    if len(rungs) < conversation.packets:
        notes.append(f"The first {len(rungs):,} of {conversation.packets:,} packets.")
    if conversation.retransmissions:
        notes.append(f"{counted(conversation.retransmissions, 'retransmission')}.")
    return {
        "id": conversation.id,
        "date": date_of(conversation.time_ns),
        "time": time_of_day(conversation.time_ns),
        "text": title_text(conversation),
        "outcome": outcome_text(conversation),
        "tone": _tone(conversation),
        "packets": conversation.packets,
        "note": " ".join(notes),
        "figures": ", ".join(figures(conversation)),
        "shares": [
            {"kind": each.spent.value, "part": each.fraction, "text": str(each), "time": span(each.time_ns)}
            for each in shares(conversation)
        ],
        "progress": _progress(conversation),
        "lanes": list(_lanes(conversation, laid_out, name_hosts)),
        "rungs": rungs,
    }


def overview(summary: Summary, timeline: Timeline, *, name_hosts: bool) -> dict[str, object]:
    conclusion = summary.conclusion
    findings, conversations = conclusion.findings, conclusion.conversations[:_MAX_CONVERSATIONS]
    answer = answer_text(conclusion)
    if findings:
        tone = "bad"
        if len(findings) > _MAX_FINDINGS:
            answer += f", of which {_MAX_FINDINGS} are shown"
    elif not summary.packets:
        answer, tone = f"{answer}, and no packets", "warn"
    elif conclusion.caveats or may_lack_packets(summary) or summary.verdicts.get("unknown"):
        answer, tone = f"{answer}, but not everything could be judged", "warn"
    else:
        tone = "good"
    examples = {number for finding in findings for number in finding.examples}
    note = "Click one for its time and its ladder."
    if len(conversations) < conclusion.conversation_count:
        note = f"{len(conversations):,} of {conclusion.conversation_count:,}, the troubled ones first. {note}"
    return {
        "answer": answer,
        "tone": tone,
        "timeline": timeline.data(findings[:_MAX_FINDINGS]),
        "dated": timeline.has_several_days,
        "findings": [_finding(finding, name_hosts) for finding in findings[:_MAX_FINDINGS]],
        "notes": [note_text(each, name_hosts=name_hosts) for each in conclusion.notes[:_MAX_FINDINGS]],
        "conversations": [_conversation(each, examples, name_hosts) for each in conversations],
        "conversations_note": note,
    }
