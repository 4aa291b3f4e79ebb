"""From a capture's records to the model's events."""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain
from typing import Callable

from pktrace.capture.copies import Copies
from pktrace.capture.files import Captured, CaptureFile
from pktrace.capture.links import Frame, frame_of
from pktrace.capture.payload import code_in, end_of_headers
from pktrace.errors import UsageError
from pktrace.filter.needs import view_members
from pktrace.filter.tree import Namespace, SkbField, Tree, leaves
from pktrace.model import (
    CAPTURE,
    CAPTURED,
    INCOMING,
    OUTGOING,
    Event,
    Family,
    Flow,
    Header,
    Notice,
    Packet,
    Summary,
    Tick,
    Verdict,
)
from pktrace.packets.headers import decode, inner
from pktrace.packets.tables import Recent
from pktrace.stream.recording import RecordingReader
from pktrace.wire import ACK
from pktrace.words import counted

_TICK_NS = 100_000_000
_LIVE_WITHIN_NS = 60_000_000_000  # of this machine's clock
_HELD_BACK_NS = 1_500_000_000  # libpcap hands packets over once a second
_LONGEST_SILENCE_NS = 86_400_000_000_000  # a later end is that of a program that rewrote the file
_LINK_TYPES = "pktrace reads Ethernet, Linux's cooked captures (tcpdump -i any), raw IP and loopback"


@lru_cache(maxsize=256)  # outputs know a repeated verdict by its identity
def _verdict(interface: str | None, is_outgoing: bool | None) -> Verdict:
    way, words = {None: (None, ""), True: (OUTGOING, "going out"), False: (INCOMING, "coming in")}[
        is_outgoing
    ]
    headline = f"{words} on {interface}".strip() if interface else words
    return Verdict(CAPTURED, headline=headline, dev=interface, subcause=way)


def check_filter(tree: Tree | None) -> None:
    """One that could never match would look like a capture without such packets."""
    if tree and any(
        isinstance(test, (Namespace, SkbField)) or set(view_members(test)) - {"length"}
        for test in leaves(tree.test)
    ):
        raise UsageError(
            "cannot run this filter on a capture, which holds no namespaces, devices, marks or processes. "
            "Filter by what is in the packets."
        )


class Capture:
    """It waits for the first packet. Raises UsageError for a file that cannot be read, then or later."""

    def __init__(self, reader: RecordingReader) -> None:
        assert reader.capture
        self._reader, self._file = reader, CaptureFile(reader.capture)
        self._name = "stdin" if reader.path == "-" else os.path.basename(reader.path)
        self._copies, self._receivers = Copies(), Recent[str, bool](65536)
        self._acknowledged: Recent[Flow, int | None] = Recent(16384)  # by each flow's latest data
        self._packets = self._copy_count = self._too_short = 0
        self._foreign: Counter[int] = Counter()  # packets, by link type
        self._frames = self._read()
        self._first = next(self._frames, None)
        if not self._first and self._foreign:
            raise UsageError(
                f"{reader.path} is a capture of link type {min(self._foreign)}, and {_LINK_TYPES}. "
                "Capture on such an interface, or open it with Wireshark."
            )
        self._start_ns = self._first[0].time_ns if self._first else 0
        self.is_live = not reader.size and abs(time.time_ns() - self._start_ns) < _LIVE_WITHIN_NS

    def events(self, stopped: Callable[[], str | None] = lambda: None) -> Iterator[Event]:
        now_ns = ticked_ns = self._start_ns
        yield Header(
            self._name, "", "", CAPTURE, 0, 0, now_ns, follows_errors=True, receivers=self._receivers
        )
        early = None
        for record, frame in chain([self._first] if self._first else [], self._frames):
            if early := stopped():
                break
            now_ns = max(now_ns, record.time_ns)
            if now_ns - ticked_ns >= _TICK_NS:
                yield Tick(ticked_ns := now_ns)
            if packet := self._packet(record, frame):
                yield Family([packet])
            if self.is_live:
                since_ns = time.monotonic_ns()
                while not stopped() and self._reader.is_quiet(self._file.whole_bytes, _TICK_NS / 1e9):
                    now_ns = max(now_ns, record.time_ns + time.monotonic_ns() - since_ns - _HELD_BACK_NS)
                    yield Tick(ticked_ns := now_ns)
        if self._first and now_ns < self._file.end_ns < now_ns + _LONGEST_SILENCE_NS:
            now_ns = self._file.end_ns
        yield Tick(now_ns, is_last=True)
        if self._file.is_cut_off:
            yield Notice(f"{self._reader.path} was cut off. It was read up to its last whole packet.")
        yield self._summary(early or stopped())

    def _read(self) -> Iterator[tuple[Captured, Frame]]:
        with self._reader.refusing(lambda: self._file.whole_bytes):
            for record in self._file.records():
                if frame := frame_of(record):
                    yield record, frame
                else:
                    self._foreign[record.link_type] += 1

    def _packet(self, record: Captured, frame: Frame) -> Packet | None:
        headers = decode(frame.data, frame.length, frame.has_link)
        if self._copies.is_copy(record.time_ns, frame, headers):
            self._copy_count += 1
            return None
        end, code = end_of_headers(headers), None
        carried = inner(headers) if headers.inner else headers
        flow = carried.flow
        if len(frame.data) < min(end, frame.length) and _lacks_what_counts(carried.transport_at, frame, flow):
            self._too_short += 1
        elif carried.payload_length and flow.sport is not None:
            starts_a_turn = self._acknowledged.get(flow) != carried.tcp_ack
            if starts_a_turn:
                self._acknowledged.keep(flow, carried.tcp_ack)
            code = code_in(carried, end, starts_a_turn=starts_a_turn)
        if flow.dst and not self._receivers.get(flow.dst):
            self._receivers.keep(flow.dst, True)
        if flow.src and carried.tcp_flags & ACK and flow.src not in self._receivers:
            self._receivers.keep(flow.src, False)  # it acknowledges what the capture has not shown
        if end < len(frame.data):
            headers = headers._replace(frame=frame.data[:end])
        self._packets += 1
        verdict = _verdict(record.interface, frame.is_outgoing)
        return Packet(
            self._packets + self._copy_count + sum(self._foreign.values()),  # as Wireshark numbers it
            *(self._name, record.time_ns, True, True, verdict, (), (), (), headers, headers),
            code=code,
        )

    def _summary(self, early: str | None) -> Summary:
        reader, remarks = self._reader, []
        if self._copy_count:
            remarks.append(f"Left out: {counted(self._copy_count, 'packet')} that the capture held already.")
        for link_type, count in self._foreign.items():
            remarks.append(f"Left out: {counted(count, 'packet')} of link type {link_type}. {_LINK_TYPES}.")
        if self._too_short:
            cut = counted(self._too_short, "packet")
            remarks.append(f"The snap length cut the headers of {cut}. Capture with -s 256 or more.")
        if missed := sum(self._file.missed.values()):
            remarks.append(f"The capturing program missed {counted(missed, 'packet')}. Narrow its filter.")
        summary = Summary(CAPTURE, 0, 0, self._packets, {CAPTURED: self._packets} if self._packets else {})
        summary.is_cut_off = self._file.is_cut_off
        if early == "signal" and not self.is_live:
            summary.is_cut_off, summary.unread_bytes = True, max(reader.size - reader.consumed, 1)
            remarks.append(f"The signal left the rest of {reader.path} unread.")
        summary.complete = not (summary.is_cut_off or self._foreign or self._too_short or missed)
        summary.stop_reason = early or ("truncated" if summary.is_cut_off else "end")
        summary.remarks = remarks
        return summary


def _lacks_what_counts(transport_at: int, frame: Frame, flow: Flow) -> bool:
    """TCP's options and a DNS question can be done without."""
    return flow.dst is None or len(frame.data) < transport_at + (16 if flow.proto == "tcp" else 8)
