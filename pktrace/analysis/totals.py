"""Counts packets for the summary, and adds up the summaries of several hosts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from pktrace.model import Event, Family, Lost, Summary


class Totals:
    """The stage that makes the summary count the packets that have passed."""

    def __init__(self) -> None:
        self._verdicts: Counter[str] = Counter()

    def feed(self, event: Event) -> Sequence[Event]:
        if isinstance(event, Family):
            for packet in () if event.waiting else event.packets:
                self._verdicts[packet.verdict.kind] += 1
        elif isinstance(event, Summary):
            event.packets, event.verdicts = sum(self._verdicts.values()), dict(self._verdicts)
        return (event,)


def _total(counts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    total: Counter[str] = Counter()
    for each in counts:
        total.update(each)
    return dict(total)


def sum_of(named: list[tuple[str, Summary]], remarks: list[str]) -> Summary:
    """`named` has each host's name and summary. `remarks` come after the hosts' own."""
    parts = [summary for _, summary in named]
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
        unsampled=sum(part.unsampled for part in parts),
        device_drops=_total({f"{name} {k}": n for k, n in part.device_drops.items()} for name, part in named),
        remarks=[f"{name}: {remark}" for name, part in named for remark in part.remarks] + remarks,
    )
