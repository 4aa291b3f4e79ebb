"""Counts packets for the summary, and adds up the summaries of several hosts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from pktrace.model import INJECTED, OUTPUT_LIMIT, SKIPPED_HOPS, Call, Event, Family, Lost, Summary
from pktrace.packets.repeats import Run

MISSED_EVENTS = "pktrace missed events"
# The stop reasons that the user did not ask for. What happened after such a stop is unknown.
_UNREQUESTED_STOPS = {
    "pipe": "a closed pipe ended the trace early",
    "error": "the trace broke off",
    OUTPUT_LIMIT: "--output-limit-lines cut the trace short. Leave it out, or stop with -c",
}


class Totals:
    """The stage that makes the summary count the packets and the failed calls that have passed."""

    def __init__(self) -> None:
        self._verdicts: Counter[str] = Counter()
        self._routine_drops = self._injected_drops = self._calls = self._routine_calls = 0

    def feed(self, event: Event) -> Sequence[Event]:
        if isinstance(event, Family):
            count = 1 + len(event.logs) if type(event) is Run else 1
            for packet in () if event.waiting else event.packets:
                self._verdicts[packet.verdict.kind] += count + packet.run.packets if packet.run else count
                if packet.verdict.kind == "dropped":
                    self._routine_drops += count * packet.verdict.routine
                    self._injected_drops += count * (packet.verdict.cause == INJECTED)
        elif isinstance(event, Call):
            self._calls += 1
            self._routine_calls += event.verdict.routine
        elif isinstance(event, Summary):
            return (self.recount(event),)
        return (event,)

    def recount(self, summary: Summary) -> Summary:
        return replace(
            summary,
            packets=sum(self._verdicts.values()),
            verdicts=dict(self._verdicts),
            routine_drops=self._routine_drops,
            injected_drops=self._injected_drops,
            calls=self._calls,
            routine_calls=self._routine_calls,
        )


def _total(counts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    total: Counter[str] = Counter()
    for each in counts:
        total.update(each)
    return dict(total)


def sum_of(named: list[tuple[str, Summary]], remarks: list[str]) -> Summary:
    """`named` has each host's name and summary. `remarks` come after the hosts' own."""
    parts = [summary for _, summary in named]
    injected = [part.injected for part in parts if part.injected is not None]
    return Summary(
        backend=", ".join(dict.fromkeys(part.backend for part in parts)),
        functions_found=sum(part.functions_found for part in parts),
        functions_attached=sum(part.functions_attached for part in parts),
        packets=sum(part.packets for part in parts),
        verdicts=_total(part.verdicts for part in parts),
        lost=Lost(
            sum(part.lost.events for part in parts),
            sum(part.lost.packets for part in parts),
            _total(part.lost.causes for part in parts),
        ),
        complete=all(part.complete for part in parts),
        is_cut_off=any(part.is_cut_off for part in parts),
        unsampled=sum(part.unsampled for part in parts),
        device_drops=_total({f"{name} {k}": n for k, n in part.device_drops.items()} for name, part in named),
        remarks=[f"{name}: {remark}" for name, part in named for remark in part.remarks] + remarks,
        routine_drops=sum(part.routine_drops for part in parts),
        calls=sum(part.calls for part in parts),
        routine_calls=sum(part.routine_calls for part in parts),
        host_namespaces=frozenset(name for part in parts for name in part.host_namespaces),
        injected=sum(injected) if injected else None,
        unread_bytes=sum(part.unread_bytes for part in parts),
        at_sockets=sum(part.at_sockets for part in parts),
        injected_drops=sum(part.injected_drops for part in parts),
    )


def may_lack_packets(summary: Summary) -> bool:
    """Not if all that was lost are hops of packets that say so."""
    hops = summary.lost.causes.get(SKIPPED_HOPS, 0)
    return (
        summary.is_cut_off
        or summary.lost.events > hops
        or bool(summary.lost.packets)
        or not (summary.complete or hops)
    )


def doubt_in(summary: Summary) -> str | None:
    """Why a trace that ended with this summary may lack packets, if it may."""
    if summary.unread_bytes:
        return "a signal left a part of the trace unread"
    lacks_packets = may_lack_packets(summary)
    if lacks_packets and (summary.lost.events or summary.lost.packets):
        return MISSED_EVENTS
    if summary.stop_reason in _UNREQUESTED_STOPS:
        return _UNREQUESTED_STOPS[summary.stop_reason]
    if lacks_packets:
        return "the trace is incomplete"
    return "--sample left packets out" if summary.unsampled else None
