"""A flow that failed after it had been idle, compared with itself when it still worked."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from pktrace.findings.case import FlowCase
from pktrace.findings.declarations import Remark, Sentence
from pktrace.findings.detectors.drops import ANY_DROP
from pktrace.findings.detectors.resets import RESET
from pktrace.findings.detectors.stalls import STALLED
from pktrace.findings.evidence import SECOND
from pktrace.findings.facts import Duration, Endpoint, Seconds
from pktrace.findings.incident import Incident
from pktrace.findings.observation import Observation
from pktrace.findings.rules import annotates, detects
from pktrace.flows.paths import Namespace, Visit, visits
from pktrace.flows.state import SHORTEST_PAUSE_NS, Pause, Protocol
from pktrace.model import Change, Flow
from pktrace.subsystems.netfilter import ipvs
from pktrace.subsystems.netfilter.state import KEEPERS, Keeper, Timeout

_MINUTE = 60 * SECOND
_STREAM_NS = 2 * SECOND  # conntrack takes an answered UDP flow that lasts longer for a stream
FAR_PAUSE_NS = 3 * SECOND  # without evidence of an entry, a shorter one is no clue
_AUTHORS = {"rule": "a rule", "conntrack-entry": "NAT", "ipvs": "IPVS", "tc": "tc", "ovs": "Open vSwitch"}
_AUTHORS["bpf"] = "a BPF program"
_CLOSED_PORT = ("closed-port", "no-listener", "other-namespace")
_BY_CONFIGURATION = (
    "firewall",
    "no-route",
    "blackhole-route",
    "unreachable-route",
    "rp-filter",
    "forwarding-off",
)

_LOST_IT = "The {noun}{s} to {subjects} lost the {keeper} entry in {there} while idle"
_IDLE = "It had been idle for {idle}"
_UNTIL_THEN = "Earlier, {author} had translated it to {translated}. "
_EXPIRED = "The {keeper} entry in {there} expired while the {noun}{s} to {subjects} {was} idle"
_NEW_ONES_WORK = Sentence(
    "It had worked until it was idle for {idle}, and a new connection worked afterwards. So its state was "
    "lost in that time, on the path or at the other end. Try keepalives at shorter intervals.",
    root_cause="state-lost",
)
WORKED_BEFORE = Sentence(
    "It had worked until it was idle for {idle}. If a new connection works, this one's state was lost in "
    "that time, on the path or at the other end."
)
_NOT_TRANSLATED = Sentence(
    _UNTIL_THEN + _IDLE + ". Either its entry is gone, or the configuration has changed.",
    headline="The {noun}{s} to {subjects} lost the translation in {there} while idle",
    root_cause="state-lost",
)
_OTHER_WAY = Sentence(
    "Before it was idle for {idle}, it had left {there} through {before}, and now it took {after}.",
    root_cause="path-changed",
)
_PASSED_BEFORE = Sentence(
    "Its packets had passed {there} until it was idle for {idle}. So an entry for it there is gone, or the "
    "configuration has changed."
)


class _Loss(NamedTuple):
    """Of an entry. `seconds` is the value of its timeout, if the host has told it."""

    keeper: Keeper
    place: Namespace
    timeout: Timeout | None
    seconds: int | None


def _state(case: FlowCase, until_ns: int) -> str:
    directions = case.flow.directions
    if case.client.tcp:
        has_fin = any(each.tcp and each.tcp.fin and each.tcp.fin.time_ns <= until_ns for each in directions)
        return "half-closed" if has_fin else "tcp"
    starts = [each.first.time_ns for each in directions if each.first and each.first.time_ns <= until_ns]
    return "udp-stream" if len(starts) == 2 and until_ns - min(starts) > _STREAM_NS else "udp"


def _timeouts(case: FlowCase, keeper: Keeper, place: Namespace, since_ns: int) -> dict[str, int]:
    return case.ask_in(*place, keeper.question, since_ns // _MINUTE) or {}


@detects(Protocol.TCP, Protocol.UDP)
def while_it_is_idle(case: FlowCase) -> Iterator[Observation]:
    """Asks for the timeouts now. An entry keeps the one that it got, and a failure may end the trace."""
    flow, last = case.flow, case.client.last
    if last and case.can_ask and case.now_ns(last) - flow.last_ns >= SHORTEST_PAUSE_NS // 2:
        path = None if flow.has_ended() else case.client.path
        for place, visit in visits(path).items() if path else ():
            for keeper in (each for each in KEEPERS if each.uses_an_entry.any_of(visit.functions)):
                _timeouts(case, keeper, place, flow.last_ns)
    return iter(())


def _is_trusted(pause: Pause, case: FlowCase) -> bool:
    """Whether the trace would have shown any packet within it."""
    coverage = case.coverage
    if coverage.throughout or coverage.has_gap(pause.packet.host, pause.since_ns, pause.packet.time_ns):
        return False
    offsets = [host.offset_ns for host in coverage.values()]
    if max(offsets) - min(offsets) > pause.idle_ns // 4:
        return False
    return not coverage.filter_hides_replies(case.client, case.server)


def _follows(pause: Pause, root: Observation) -> bool:
    """Whether it is what became of the packet that ended the pause."""
    packet = pause.packet
    if root.last_ns < packet.time_ns or root.is_of_an_error:
        return False
    if packet.is_lost:
        return ANY_DROP.picks(root.kind) and root.verdict is not None and _site(root) == _site_of(pause)
    return (RESET | STALLED).picks(root.kind) and root.kind.subcause not in ("unread", "application")


def _site(root: Observation) -> tuple[str | None, str | None]:
    return root.netns, root.kind.cause


def _site_of(pause: Pause) -> tuple[str | None, str | None]:
    return pause.packet.verdict.netns, pause.packet.verdict.cause


def _results(visit: Visit | None) -> list[Flow | int]:
    return [each.after for each in visit.rewrites] if visit else []


def _had_an_entry(keeper: Keeper, visit: Visit, pause: Pause) -> bool:
    """Past the handshake, a segment that tries to make one belongs to a connection that never got one."""
    is_without = pause.sender.tcp and keeper.makes_an_entry.any_of(visit.functions)
    return keeper.uses_an_entry.any_of(visit.functions) and not is_without


def _needed_it(pause: Pause, keeper: Keeper, place: Namespace, visit: Visit, is_changed: bool) -> bool:
    """Whether a packet failed for want of its entry. `is_changed`: it was not translated as before."""
    verdict = pause.packet.verdict
    if is_changed:  # a port that is closed would not have taken it with the old translation either
        return not (visit.rewrites and verdict.subcause in _CLOSED_PORT)
    if not pause.packet.is_lost or verdict.netns != place[1]:
        return False
    return (verdict.cause or "").startswith("firewall") or not keeper.uses_an_entry.any_of(visit.functions)


def _lost_entries(case: FlowCase, pause: Pause, now: dict[Namespace, Visit]) -> Iterator[_Loss]:
    """Only those whose loss made a difference. conntrack takes most connections up again unnoticed."""
    earlier = [visits(path) for path in pause.before.values()]
    own = visits(pause.before[pause.sender]) if pause.sender in pause.before else None
    for place, visit in now.items():
        others = [each[place] for each in earlier if place in each]
        if own is not None:
            is_changed = _results(own.get(place)) != _results(visit)
        else:
            is_changed = not visit.rewrites and any(each.rewrites for each in others)
        for keeper in KEEPERS:
            had_one = any(_had_an_entry(keeper, each, pause) for each in others)
            if not had_one or not keeper.lacked_an_entry(visit.functions):
                continue
            if _needed_it(pause, keeper, place, visit, is_changed):
                timeout = keeper.timeouts.get(_state(case, pause.since_ns))
                seconds = _timeouts(case, keeper, place, pause.since_ns).get(timeout.key) if timeout else None
                yield _Loss(keeper, place, timeout, seconds)


def _translation(case: FlowCase, pause: Pause, place: Namespace) -> Change | None:
    """What was done there to the client's packets, or else to the server's."""
    paths = (pause.before[each] for each in (case.client, case.server) if each in pause.before)
    return next(
        (visit.rewrites[0] for path in paths if (visit := visits(path).get(place)) and visit.rewrites), None
    )


def _in_words(change: Change) -> dict[str, object]:
    before, after = change.before, change.after
    assert isinstance(before, Flow) and isinstance(after, Flow)
    new = Endpoint(*after[3:]) if before[3:] != after[3:] else f"come from {Endpoint(*after[1:3])}"
    return {"author": _AUTHORS.get(change.author or "", "something"), "translated": new}


def _of_an_entry(case: FlowCase, pause: Pause, losses: list[_Loss], facts: dict[str, object]) -> Remark:
    expired = [each for each in losses if each.seconds and pause.idle_ns >= each.seconds * SECOND]
    keeper, place, timeout, seconds = (expired or losses)[0]
    change = _translation(case, pause, place)
    facts |= {"keeper": keeper.name, "there": place[1], **(_in_words(change) if change else {})}
    until_then = _UNTIL_THEN if change else ""
    if not timeout or not seconds:
        text = f"{until_then}{_IDLE}. The entry expired or was deleted; its timeout is not known."
    else:
        facts |= {"setting": timeout.name, "timeout": Seconds(seconds)}
        facts["seconds"] = max(2 * pause.idle_ns // SECOND, 900)
        text = f"{until_then}{_IDLE}, and {{setting}} is {{timeout}}. "
        if expired:
            how = f" (`in there: {timeout.change}`)" if timeout.change else ""
            text += f"Raise that{how}, or send keepalives more often."
        else:
            text += "So the entry was deleted or evicted, or the configuration has changed."
    headline, root_cause = (_EXPIRED, "state-expired") if expired else (_LOST_IT, "state-lost")
    return Remark(text, facts, root_cause, headline, f"in there: {keeper.check}")


def _on_this_host(case: FlowCase, pause: Pause, facts: dict[str, object]) -> Remark | None:
    now = visits(pause.path)
    if _site_of(pause)[1] != ipvs.STALE.name and (losses := list(_lost_entries(case, pause, now))):
        return _of_an_entry(case, pause, losses, facts)
    if pause.sender not in pause.before or len(pause.before) < 2:
        return None
    netns, cause = _site_of(pause)
    for place, earlier in visits(pause.before[pause.sender]).items():
        if not (visit := now.get(place)):
            break
        facts["there"], ended_there = place[1], pause.packet.is_lost and netns == place[1]
        # A drop may have come before the translation, unless it was for want of a socket.
        if earlier.rewrites and not visit.rewrites and (not ended_there or cause == "no-socket"):
            return _NOT_TRANSLATED(**facts, **_in_words(earlier.rewrites[0]))
        if earlier.left_by and visit.left_by and earlier.left_by != visit.left_by:
            return _OTHER_WAY(**facts, before=earlier.left_by, after=visit.left_by)
        if ended_there and (cause or "").startswith(_BY_CONFIGURATION):
            return _PASSED_BEFORE(**facts)
    return None


def _beyond_it(case: FlowCase, pause: Pause, root: Observation) -> Remark | None:
    """One end cannot tell who has lost the state, or after what time."""
    has_left = pause.packet.verdict.is_on_its_way and pause.idle_ns >= FAR_PAUSE_NS
    if not has_left or not pause.sender.tcp or (RESET.picks(root.kind) and root.sender is pause.sender):
        return None
    is_serving = case.history.was_open_after(case.addresses, pause.packet.time_ns)
    return (_NEW_ONES_WORK if is_serving else WORKED_BEFORE)(idle=Duration(pause.idle_ns))


def _telling_pause(incident: Incident, case: FlowCase) -> Pause | None:
    pause = case.flow.pause
    if not pause or pause.is_overcome or not _follows(pause, incident.root):
        return None
    return pause if pause.was_idle and _is_trusted(pause, case) else None


def _compared(incident: Incident, case: FlowCase) -> Remark | None:
    if not (pause := _telling_pause(incident, case)):
        return None
    noun = "connection" if pause.sender.tcp else "flow"
    facts: dict[str, object] = {"idle": Duration(pause.idle_ns), "noun": noun}
    here = _on_this_host(case, pause, facts) if pause.is_complete else None
    return here or _beyond_it(case, pause, incident.root)


@annotates(sets_apart=True)
def with_the_state_that_it_lost(incident: Incident, case: FlowCase) -> Remark | None:
    remark = _compared(incident, case)
    return remark if remark and remark.headline else None


@annotates()
def with_how_it_went_before(incident: Incident, case: FlowCase) -> Remark | None:
    """These differ in their idle times, which must not make a finding of each connection."""
    remark = _compared(incident, case)
    return remark if remark and not remark.headline else None
