"""The trace as text for people."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from functools import partial
from typing import TextIO

from pktrace.model import Call, Event, Family, Header, Invocation, Summary, Tick
from pktrace.output.base import FunctionFilter, Output
from pktrace.output.text.console import BATCH, Console
from pktrace.output.text.narrator import Narrator
from pktrace.output.text.order import SendOrder, Told, time_of
from pktrace.output.text.repeater import Repeater
from pktrace.packets.relevance import has_drop, is_quiet_prerequisite
from pktrace.words import counted

_PREREQUISITES = {
    "solicitation": "ARP or neighbour discovery that went well",
    "handshake": "WireGuard's handshakes without a drop",
}


class TextOutput:
    """Writes packets to `stream`, and everything about the trace itself to `status_stream`.

    The packet numbered `focus` is told once more at the end, in full, if there were others.
    """

    def __init__(
        self,
        stream: TextIO,
        status_stream: TextIO | None,
        *,
        verbose: bool = False,
        color: bool = False,
        width: int = 80,
        functions: FunctionFilter | None = None,
        timestamp: str = "absolute",
        ending: Output | None = None,
        focus: int | None = None,
    ) -> None:
        self._console = Console(stream, status_stream, ending, shows_hops=verbose or bool(functions))
        self._verbose = verbose
        self._drops_only = False
        self._order = SendOrder()
        self._is_flood = False  # since the last tick
        self._left_out: Counter[str | None] = Counter()  # packets, by their context
        self._pending = self._console.pending  # used directly, which saves a call for each packet
        self._new_narrator = partial(
            Narrator, verbose=verbose, color=color, width=width, functions=functions, timestamp=timestamp
        )
        self._narrator = self._new_narrator()
        self._focus, self._has_others = focus, False
        self._focused: Family | None = None
        self._repeater = Repeater(self._narrator, width) if timestamp == "absolute" and not verbose else None

    def handle(self, event: Event) -> None:
        if isinstance(event, Family):
            is_focused = self._focus is not None and self._is_focused(event)
            if (self._drops_only or event.packets[0].context) and not is_focused and self._leaves_out(event):
                return
            if self._order.holds:
                if due := self._order.add(event.packets[0].time_ns, event):
                    self._tell(due)
                return
            repeater, pending = self._repeater, self._pending
            pending.append((repeater is not None and repeater.tell(event)) or self._narrator.tell(event))
            if len(pending) >= BATCH:
                self._is_flood = True
                self._console.drain()
        elif isinstance(event, (Call, Invocation)):
            if not (self._drops_only and isinstance(event, Call) and event.verdict.routine):
                self._tell((self._order.add(time_of(event), event) or []) if self._order.holds else [event])
        else:
            self._keep_order(event)
            if isinstance(event, Header):
                self._drops_only = event.drops_only
                if self._narrator.owners is None:
                    self._narrator.owners = event.owners
            elif isinstance(event, Summary) and self._left_out:
                hidden = " and ".join(
                    f"{counted(self._left_out[context], 'packet')} of {words}"
                    for context, words in _PREREQUISITES.items()
                    if context in self._left_out
                )
                remark = f"Left out: {hidden}. See -v."
                event = replace(event, remarks=[*event.remarks, remark])
            self._console.handle(event)
            if self._console.hosts > 1:
                self._narrator.name_hosts = True
                self._repeater = None

    def _keep_order(self, event: Event) -> None:
        if isinstance(event, Tick):
            self._tell(self._order.tick(event, is_flood=self._is_flood))
            self._is_flood = False
        elif isinstance(event, Header):
            self._tell(self._order.add_host())
        elif isinstance(event, Summary):
            self._tell(self._order.release())
            if self._focused and self._has_others:
                narrator = self._new_narrator()
                narrator.name_hosts, narrator.owners = self._narrator.name_hosts, self._narrator.owners
                self._pending.append(
                    f"\nPacket #{self._focus} again, by itself:\n{narrator.tell(self._focused)}"
                )

    def _is_focused(self, family: Family) -> bool:
        if is_focused := any(packet.id == self._focus for packet in family.packets):
            self._focused = family
        elif not is_quiet_prerequisite(family):
            self._has_others = True
        return is_focused

    def _tell(self, events: list[Told]) -> None:
        narrator, repeater, pending = self._narrator, self._repeater, self._pending
        for event in events:
            if isinstance(event, Family):
                pending.append((repeater is not None and repeater.tell(event)) or narrator.tell(event))
            else:
                pending.append(narrator.tell_any(event))
        if len(pending) >= BATCH:
            self._console.drain()

    def _leaves_out(self, family: Family) -> bool:
        if self._drops_only:
            return not has_drop(family)
        if self._verbose or not is_quiet_prerequisite(family):
            return False
        if not family.waiting:
            self._left_out[family.packets[0].context] += len(family.packets)
        return True
