"""The trace as one self-contained page. Its markup, style and script are in page/."""

from __future__ import annotations

import base64
import hashlib
import json
from importlib import resources
from string import Template
from typing import Any, TextIO

from pktrace.findings.scope import Scope
from pktrace.model import Call, Event, Family, Header, Hop, Notice, Packet, Summary, Tick, spoken
from pktrace.output import phrases
from pktrace.output.base import Cache, FunctionFilter
from pktrace.output.calls import CallCounter
from pktrace.output.html.overview import overview
from pktrace.output.html.timeline import Timeline
from pktrace.output.safe import printable
from pktrace.output.text.findings import caveats_of
from pktrace.output.text.hop_lines import detail_parts, result_text
from pktrace.output.text.landmarks import is_landmark, join_unplaced
from pktrace.output.times import date_of, time_of_day
from pktrace.packets.codes import code_text
from pktrace.packets.relevance import is_quiet_prerequisite
from pktrace.packets.totals import may_lack_packets
from pktrace.words import counted

MAX_BYTES = 6_000_000
_HEALTHY_SHARE = 2 / 3  # the rest is kept for drops, which may come after any amount of healthy traffic
_MAX_NOTICES = 20
_MAX_ROUTES = 1024
_MAX_CALLS = 20


def _encode(value: object) -> str:
    """JSON that cannot end the script element that holds it."""
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")


def _asset(name: str) -> str:
    return (resources.files("pktrace.output.html") / "page" / name).read_text(encoding="ascii")


def _digest(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _remark(hop: Hop) -> str:
    inline, below = detail_parts(hop)
    mark = f" mark={hop.mark:#x}" if hop.mark else ""
    flow = f" {phrases.flow_text(hop.flow)}" if hop.flow else ""
    return "\n".join([f"{result_text(hop)}{mark}{inline}{flow}".strip(), *below])


def _tone(packet: Packet) -> str:
    verdict = packet.verdict
    if verdict.kind == "dropped":
        return "plain" if verdict.is_expected else "bad"
    if phrases.is_trouble(verdict) or verdict.unread:
        return "warn"
    return "good" if verdict.kind in ("delivered", "sent") else "plain"


class HtmlOutput:
    """Writes the page, in ASCII, on the Summary. `left_out` counts the packets that did not fit."""

    def __init__(
        self,
        stream: TextIO,
        *,
        functions: FunctionFilter | None = None,
        max_bytes: int = MAX_BYTES,
        scope: Scope | None = None,
    ) -> None:
        self.left_out = 0
        self._left_out_drops = 0
        self._asides = 0  # packets that only asked for a next hop's address, and would crowd the drawing
        self._stream = stream
        self._timeline = Timeline(scope)
        self._began_ns: list[int] = []  # on each host
        self._functions = functions
        self._max_bytes = max_bytes
        self._size = 0
        self._full = {False: False, True: False}  # for healthy families, and for those in trouble
        self._headers: list[str] = []
        self._notices: list[str] = []
        self._packets: list[str] = []
        self._calls = CallCounter(_MAX_CALLS)
        self._sites: dict[tuple[str | None, str | None, str], int] = {}
        self._routes: dict[object, dict[str, Any]] = {}
        self._route_cache: Cache[tuple[int, int, str], tuple[dict[str, Any] | None, object]] = Cache()

    def handle(self, event: Event) -> None:
        if isinstance(event, Family):
            if not event.waiting:
                self._family(event)
        elif isinstance(event, Call):
            self._calls.add(event)
            self._timeline.reach(event.time_ns)
        elif isinstance(event, Tick):
            self._timeline.reach(event.time_ns)
        elif isinstance(event, Header):
            self._headers.append(phrases.header_text(event))
            self._began_ns.append(event.time_ns)
        elif isinstance(event, Notice):
            if len(self._notices) <= _MAX_NOTICES:
                last = len(self._notices) == _MAX_NOTICES
                self._notices.append("Further notices are left out." if last else printable(event.text))
        elif isinstance(event, Summary):
            self._write(event)

    def _family(self, family: Family) -> None:
        trouble = any(phrases.is_trouble(packet.verdict) for packet in family.packets)
        only_asks = is_quiet_prerequisite(family)
        room = self._max_bytes * (1 if trouble else _HEALTHY_SHARE)
        for packet in family.packets:
            is_aside = only_asks or packet.verdict.cause == "solicited"
            self._asides += is_aside
            self._timeline.count(packet.time_ns, is_drop=trouble and _tone(packet) == "bad")
            route = None if is_aside else self._route(packet, trouble)
            if route:
                route["count"] += 1
            if not self._full[trouble]:
                text = _encode(self._packet(packet, route))
                if self._size + len(text) <= room:
                    self._size += len(text)
                    self._packets.append(text)
                    continue
                self._full[trouble] = True
            self.left_out += 1
            self._left_out_drops += _tone(packet) == "bad"

    def _route(self, packet: Packet, trouble: bool) -> dict[str, Any] | None:
        """The line of the drawing that the packet counts towards, if there is room for it."""
        identity = (id(packet.legs), id(packet.verdict), packet.host)
        if identity not in self._route_cache:
            verdict = packet.verdict
            host = f"{packet.host}: " if len(self._headers) > 1 else ""
            places = [(leg.netns, leg.dev) for leg in join_unplaced(packet.legs)] or [(verdict.netns, None)]
            stops = tuple(
                (printable(host + (spoken(netns) or "-")), printable(dev or "no device"))
                for netns, dev in places
            )
            why = (verdict.cause or verdict.reason) if phrases.is_trouble(verdict) else None
            label = printable(f"{verdict.kind}: {why}") if why else phrases.outcome_text(verdict)
            key = (stops, label, _tone(packet))
            if key not in self._routes and len(self._routes) < _MAX_ROUTES * (
                1 if trouble else _HEALTHY_SHARE
            ):
                route = {"id": len(self._routes), "stops": stops, "label": label, "tone": key[2], "count": 0}
                size = len(_encode(route))
                if self._size + size <= self._max_bytes:
                    self._routes[key] = route
                    self._size += size
            self._route_cache.keep(identity, (self._routes.get(key), (packet.legs, verdict)))
        return self._route_cache[identity][0]

    def _packet(self, packet: Packet, route: dict[str, Any] | None) -> dict[str, object]:
        verdict = packet.verdict
        ties = [(phrases.relation_text(packet), packet.parent)]
        notes = [phrases.change_text(change) for change in packet.changes]
        notes += [phrases.program_text(each) for each in packet.programs if each != verdict.program]
        if why := phrases.context_text(packet):
            notes.insert(0, why)
        if packet.sender:
            notes.insert(0, f"from {phrases.process_text(packet.sender)}")
        if len(self._headers) > 1:
            notes.insert(0, f"on {printable(packet.host)}")
        return {
            "id": packet.id,
            "parent": packet.parent,
            "date": date_of(packet.time_ns),
            "time": time_of_day(packet.time_ns),
            "text": phrases.packet_text(packet.headers)
            + (f", {code_text(packet.code)}" if packet.code else ""),
            "route": route["id"] if route else None,
            "tone": _tone(packet),
            "kind": phrases.outcome_text(verdict),
            "verdict": phrases.verdict_text(verdict),
            "at": printable(verdict.function or ""),
            "details": phrases.verdict_details(verdict),
            "notes": notes,
            "complete": packet.complete,
            "sure": packet.verdict_complete,
            "ties": (ties if packet.parent is not None else [])
            + [(phrases.link_text(link), link.id) for link in packet.links],
            "hops": [
                self._hop(hop) for hop in packet.hops if not self._functions or self._functions(hop.function)
            ],
        }

    def _hop(self, hop: Hop) -> list[object]:
        site = (hop.netns, hop.dev, hop.function)
        if site not in self._sites:
            self._sites[site] = len(self._sites)
            self._size += len(_encode(self._site(*site)))
        row: list[object] = [self._sites[site], hop.offset_ns, hop.cpu, hop.len]
        if hop.mark or hop.flow or hop.program or hop.detail or hop.returned is not None or hop.duration_ns:
            row.append(_remark(hop))
        return row

    def _site(self, netns: str | None, dev: str | None, function: str) -> list[object]:
        return [
            phrases.place_text(spoken(netns), dev),
            printable(function),
            bool(self._functions or is_landmark(function)),
        ]

    def _call(self, call: Call, count: int) -> dict[str, object]:
        host = f"{printable(call.host)}  " if len(self._headers) > 1 else ""
        day = f"{date_of(call.time_ns)} " if self._timeline.has_several_days else ""
        more = f", and {count - 1:,} like it" if count > 1 else ""
        return {
            "text": f"{day}{time_of_day(call.time_ns)}  {host}{phrases.call_text(call)}{more}",
            "tone": "plain" if call.verdict.routine else "bad",
            "details": [phrases.verdict_text(call.verdict), *phrases.verdict_details(call.verdict)],
        }

    def _write(self, summary: Summary) -> None:
        for time_ns in () if summary.is_cut_off else self._began_ns:  # or its beginning may be gone
            self._timeline.reach(time_ns)
        warnings = [*map(printable, caveats_of(summary.conclusion)), *self._notices]
        warnings += phrases.summary_remarks(summary)
        if self.left_out:
            warnings.append(
                f"The page is full: the list lacks {counted(self.left_out, 'packet')}, "
                f"{self._left_out_drops:,} of them dropped. "
                "Keep a recording with -w, and narrow it with pktrace report --filter."
            )
        calls = self._calls.most_common()
        if more := self._calls.total - sum(each.count for each in calls):
            warnings.append(f"The page lacks {counted(more, 'failed call')} of other types.")
        trace = {
            **overview(summary, self._timeline, name_hosts=len(self._headers) > 1),
            "calls": [self._call(each.first, each.count) for each in calls],
            "headers": self._headers,
            "summary": phrases.summary_text(summary),
            "complete": not may_lack_packets(summary),
            "warnings": list(dict.fromkeys(warnings)),
            "total": len(self._packets) + self.left_out,
            "asides": self._asides,
            "sites": [self._site(*site) for site in self._sites],
            "routes": list(self._routes.values()),
        }
        style, script = _asset("page.css"), _asset("page.js")
        page = Template(_asset("page.html")).substitute(
            style=style,
            style_digest=_digest(style),
            script=script,
            script_digest=_digest(script),
            trace=_encode(trace),
            packets=",\n".join(self._packets),
        )
        self._stream.write(page)
        self._stream.flush()
