"""Packets that wait for the link address of their next hop, and what became of the request for it.

arp.py and ndisc.py say why a host that received a request did not answer.
"""

from __future__ import annotations

import socket
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pktrace.model import Headers, Packet, Verdict, spoken
from pktrace.subsystems.core.skb import PURGED
from pktrace.subsystems.framework.case import Case
from pktrace.subsystems.framework.declarations import (
    INCIDENTAL,
    NO_REASON,
    URGENT,
    Cause,
    Consulted,
    Diagnosis,
    Evidence,
    role,
    stage,
)
from pktrace.subsystems.framework.rules import Memory, describes, explains, reviews
from pktrace.subsystems.link.bridge_flood import left_out
from pktrace.subsystems.link.links import listed
from pktrace.wire import SOLICITATIONS, Message

SOLICITS = Consulted("arp_solicit ndisc_solicit")
_GIVES_UP = Consulted("arp_error_report ndisc_error_report")

role("SOLICIT", "arp_solicit ndisc_solicit")
role("RESOLVE", "arp_process ndisc_rcv")
stage("neighbour", "neigh_resolve_output __neigh_event_send")
stage("kernel", "arp_rcv arp_process ndisc_rcv")
URGENT.add("arp_*")
INCIDENTAL.add("neigh_* *_neigh_lookup")

WAITS = "__neigh_event_send"  # only while the link address is unknown or stale
ENTRY = Evidence(
    WAITS,
    family="neigh.tbl.family",
    asked_on="neigh.dev.name",
    asked_on_kind="neigh.dev.rtnl_link_ops.kind as string?",
    has_macvlans="neigh.dev.priv_flags & 0x100?",
)
NEXT_HOP = {
    2: Evidence(WAITS, next_hop_ipv4="neigh.primary_key as ipv4"),
    10: Evidence(WAITS, next_hop_ipv6="neigh.primary_key as ipv6"),
}
OTHER_ADDRESS = "other-address"  # the subcause of a request at a host that it was not meant for
_ON_ANOTHER_DEVICE = ("other-device", "other-vrf")
_REQUEST_LIFE_NS = 5_000_000_000  # one that came longer before a packet was not on its behalf

_SHOW = "ip neigh show dev {dev}"
FAILED = Cause(
    "neighbour-failed",
    "because the next hop did not answer",
    "The MAC address of the next hop to {dst} was not resolved on {dev}.",
    _SHOW,
    reasons="NEIGH_FAILED",
    places=" ".join([*_GIVES_UP, "neigh_invalidate"]),
)
FAILED.variant(
    "entry-removed",
    "The neighbour entry of the next hop to {dst} was removed just before the packet could wait on it.",
    headline="because the next hop's entry was removed",
    reasons="NEIGH_DEAD",
)
UNANSWERED = FAILED.variant("unanswered", "The MAC address of {next_hop} was not resolved on {dev}.")
# The review gives these in the place of `unanswered`, and their words.
REQUEST_DROPPED = FAILED.variant("request-dropped", "")
REQUEST_IGNORED = FAILED.variant("request-ignored", "")
REQUEST_SENT = FAILED.variant("request-sent", "")
REPLY_LOST = FAILED.variant("reply-lost", "")
NO_OWNER = FAILED.variant("no-owner", "")
QUEUE_FULL = Cause(
    "neighbour-queue-full",
    "while waiting for the next hop's address",
    "Too many packets were waiting for it.",
    _SHOW + "; sysctl net.{ipv}.neigh.{dev_setting}.unres_qlen_bytes",
    reasons="NEIGH_QUEUEFULL",
)
ABANDONED = PURGED.variant(
    "neighbour",
    "It still waited for the link address of {next_hop} when that entry was removed, as happens when "
    "{dev} goes down.",
    _SHOW,
)
Cause(
    "neighbour-table-full",
    "because the neighbour table is full",
    "No entry could be made for the next hop. A lack of memory would look the same.",
    "host: sysctl net.{ipv}.neigh.default.gc_thresh3",
    reasons="NEIGH_CREATEFAIL",
)


def _next_hop(case: Case) -> str | None:
    entry = case.last(ENTRY, since=case.netns_hop)
    if not entry or entry.family not in NEXT_HOP or not (seen := case.last(NEXT_HOP[entry.family], entry.at)):
        return None
    return str(seen.next_hop_ipv4 if entry.family == 2 else seen.next_hop_ipv6)


@explains(reasons=f"{NO_REASON} NEIGH_FAILED")
def for_lack_of_an_answer(case: Case) -> Diagnosis | None:
    if (case.reason == NO_REASON and not _GIVES_UP.any_of(case.tail)) or not (next_hop := _next_hop(case)):
        return None
    return UNANSWERED(inferred=case.reason == NO_REASON, next_hop=next_hop)


@explains(reasons="NEIGH_QUEUEFULL")
def for_a_full_queue(case: Case) -> Diagnosis | None:
    next_hop = _next_hop(case)
    return QUEUE_FULL(inferred=False, more=f"The next hop is {next_hop}.") if next_hop else None


@explains(near="neigh_destroy", reasons="QUEUE_PURGE")
def with_its_entry(case: Case) -> Diagnosis | None:
    return ABANDONED(inferred=False, next_hop=next_hop) if (next_hop := _next_hop(case)) else None


@describes(near=WAITS)
def while_it_waits(case: Case, verdict: Verdict) -> Verdict | None:
    if verdict.cause != "awaiting-neighbour" or not (next_hop := _next_hop(case)):
        return None
    return verdict._replace(
        explanation=case.say("The MAC address of {next_hop} is not resolved on {dev} yet.", next_hop=next_hop)
    )


def awaited_by(verdict: Verdict) -> str | None:
    """The next hop that the packet waited for."""
    return next((str(fact.value) for fact in verdict.evidence if fact.name.startswith("next_hop_ip")), None)


def request_got_through(subcause: str | None) -> bool:
    """For a packet that waited in vain: whether the request for its next hop was seen not to be lost."""
    return subcause in (REQUEST_IGNORED.subcause, REQUEST_SENT.subcause, NO_OWNER.subcause)


def subject_of(headers: Headers) -> str | None:
    """Whose link address an ARP or neighbour discovery message is about."""
    if headers.message in (Message.ARP_REQUEST, Message.ARP_REPLY):
        return headers.flow.dst if headers.message is Message.ARP_REQUEST else headers.flow.src
    if headers.message not in (Message.NEIGHBOUR_SOLICITATION, Message.NEIGHBOUR_ADVERTISEMENT):
        return None
    target = headers.frame[headers.transport_at + 8 : headers.transport_at + 24]
    return socket.inet_ntop(socket.AF_INET6, target) if len(target) == 16 else None


def target_of(headers: Headers | None) -> str | None:
    """The address that an ARP request or a neighbour solicitation asks for."""
    return subject_of(headers) if headers and headers.message in SOLICITATIONS else None


def went_unanswered(case: Case) -> bool:
    """Replies are seen only to the requests that a followed packet has caused."""
    return case.is_solicitation and not any(kind == "answered-by" for kind, _ in case.trail.links)


class Reason(NamedTuple):
    """Why a host ignores a request or a reply. The texts are filled in as those of a Cause are."""

    subcause: str
    explanation: str
    check: str


def ignored(
    case: Case, verdict: Verdict, reason: Reason, words: Mapping[str, object], more: str = ""
) -> Verdict:
    """The verdict of a request or a reply that a host received and did not act on, which is no drop."""
    if reason.subcause == "no-reply":  # the others rest on a setting, and this only on what was not seen
        case.require_complete()
    # A bridge's own stack gets each flooded request, and is seldom the one that it was meant for.
    ports = left_out(case) if reason.subcause in _ON_ANOTHER_DEVICE else ""
    return verdict._replace(
        kind="delivered",
        cause="kernel",
        subcause=reason.subcause,
        inferred=True,
        headline="to the kernel, which "
        + ("does not have that address" if reason.subcause == OTHER_ADDRESS else "ignored it"),
        explanation=" ".join(filter(None, (ports, case.say(reason.explanation, **words), more))),
        check=case.command(reason.check, **words),
    )


class End(NamedTuple):
    """Of one copy of a request or a reply."""

    verdict: Verdict
    is_answered: bool


class Ends(NamedTuple):
    time_ns: int
    by_id: dict[int, End]


class Account(NamedTuple):
    cause: Cause
    text: str
    check: str | None = None


@reviews
def tell_what_became_of_the_request(packets: Sequence[Packet], memory: Memory) -> None:
    if packets[0].context == "solicitation":
        _remember(packets, memory)
    for packet in packets:
        if packet.verdict.cause in (FAILED.name, QUEUE_FULL.name, "awaiting-neighbour"):
            has_asked = any(each.verdict.cause == "solicited" for each in packets)
            since = packets[0].time_ns if has_asked else packet.time_ns - _REQUEST_LIFE_NS
            packet.verdict = _continued(packet.verdict, since, memory)


def _recall(memory: Memory, key: object) -> Ends | None:
    return ends if isinstance(ends := memory.recall(key), Ends) else None


def _remember(packets: Sequence[Packet], memory: Memory) -> None:
    first = packets[0]
    key: object = next((("reply to", link.id) for link in first.links if link.kind == "answers"), None)
    if first.legs and any(link.kind == "solicits-for" for link in first.links):
        key = ("request for", target_of(first.headers), first.legs[0].netns, first.legs[0].dev)
    if key is None:
        return
    earlier = _recall(memory, key)
    # With --drops each copy comes by itself, and has the time of the original.
    if earlier is None or first.time_ns >= earlier.time_ns:
        ends = dict(earlier.by_id) if earlier and earlier.time_ns == first.time_ns else {}
        for packet in packets:
            ends[packet.id] = End(packet.verdict, any(link.kind == "answered-by" for link in packet.links))
        memory.keep(key, Ends(first.time_ns, ends))


def _continued(verdict: Verdict, since_ns: int, memory: Memory) -> Verdict:
    """Its own request may be reported after it, and the fate of an older one must not pass for that."""
    facts: dict[str, Any] = {fact.name: fact.value for fact in verdict.evidence}
    next_hop = facts.get("next_hop_ipv4") or facts.get("next_hop_ipv6")
    ends = _recall(memory, ("request for", next_hop, verdict.netns, facts.get("asked_on")))
    if not next_hop or not ends or ends.time_ns < since_ns:
        return verdict
    answered = next((number for number, end in ends.by_id.items() if end.is_answered), None)
    if answered is None:
        name = "neighbour solicitation" if ":" in next_hop else "ARP request"
        account = _of_the_request(name, [end.verdict for end in ends.by_id.values()])
    else:
        replies = _recall(memory, ("reply to", answered))
        verdicts = [end.verdict for end in replies.by_id.values()] if replies else []
        account = _of_the_reply(
            ends.by_id[answered].verdict.netns, verdicts, verdict.netns, facts["asked_on"]
        )
    if account is None:
        return verdict
    note = _macvlan_note(facts) if account.cause in (REQUEST_SENT, NO_OWNER) else ""
    return verdict._replace(
        subcause=account.cause.subcause if verdict.cause == FAILED.name else verdict.subcause,
        explanation=" ".join(filter(None, (verdict.explanation, account.text, note))),
        check=account.check or verdict.check,
    )


def _macvlan_note(facts: dict[str, Any]) -> str:
    """Such a request goes out on the wire, and nothing drops it."""
    if facts.get("asked_on_kind") in ("macvlan", "macvtap"):
        return (
            f"{facts['asked_on']} is a macvlan device: it cannot reach its parent device, nor another on the "
            "same parent unless both are in bridge mode."
        )
    if facts.get("has_macvlans"):
        return f"{facts['asked_on']} has macvlan devices, and cannot reach those itself."
    return ""


def _drop(subject: str, verdict: Verdict) -> str:
    rule = verdict.rule
    where = (
        f"{subject} was dropped in {spoken(verdict.netns)} {verdict.headline or f'in {verdict.function}'}."
    )
    by_rule = rule and rule.chain and f"That is in chain {rule.chain} of table {rule.table}"
    by_rule = by_rule and rule and (f"{by_rule}: {rule.text}" if rule.text else f"{by_rule}.")
    return " ".join(filter(None, (where, verdict.explanation, by_rule)))


def _of_the_request(name: str, verdicts: Sequence[Verdict]) -> Account | None:
    """A flooded request ends in many ways. Unless one is at the owner of the address, all are told."""
    received = [each for each in verdicts if each.cause == "kernel"]
    drops = sorted((each for each in verdicts if each.kind == "dropped"), key=lambda each: each.routine)
    # That a bridge keeps no copy for itself matters only if the request got nowhere else.
    drops = [each for each in drops if each.subcause != "own-copy"] or drops
    owners = (each for each in received if each.subcause not in (None, OTHER_ADDRESS))
    if owner := min(owners, key=lambda each: each.subcause in _ON_ANOTHER_DEVICE, default=None):
        place = f"{spoken(owner.netns)} on {owner.dev}"
        text = f"The {name} reached {place}, and was not answered. {owner.explanation}"
        if owner.subcause in _ON_ANOTHER_DEVICE and drops and not drops[0].routine:
            return Account(
                REQUEST_DROPPED, f"{_drop(f'A copy of the {name}', drops[0])} {text}", drops[0].check
            )
        return Account(REQUEST_IGNORED, text, owner.check)
    sent = [f"{spoken(each.netns)} through {each.dev}" for each in verdicts if each.kind == "sent"]
    bystanders = list(dict.fromkeys(str(spoken(each.netns)) for each in received if each.subcause))
    unexplained = list(dict.fromkeys(str(spoken(each.netns)) for each in received if not each.subcause))
    drops = [each for each in drops if not each.routine] or drops[:1]
    is_alone = len(drops) + len(sent) + len(received) == 1
    subject = f"The {name}" if is_alone else f"A copy of the {name}"
    sentences = [_drop(subject, each) for each in drops[:2]]
    if sent:
        sentences.append(f"{subject} left {listed(sent)}; what happened beyond is not seen.")
    if bystanders:
        who = "which does not have" if len(bystanders) == 1 else "none of which has"
        sentences.append(f"{subject} reached {listed(bystanders)}, {who} that address.")
        sentences += (each.explanation for each in received if each.explanation)
    if unexplained:
        sentences.append(f"{subject} reached {listed(unexplained)}, and no reply was seen.")
    text = " ".join(dict.fromkeys(sentences))
    if drops and (is_alone or not drops[0].routine):
        return Account(REQUEST_DROPPED, text, drops[0].check)
    # A bystander's explanation tells of ports that a bridge left out, and the owner may be behind one.
    is_hidden = any(each.explanation for each in received) or any(map(_was_kept_from_somebody, verdicts))
    cause = REQUEST_SENT if sent else UNANSWERED if unexplained or is_hidden else NO_OWNER
    return Account(cause, text) if text else None


def _was_kept_from_somebody(verdict: Verdict) -> bool:
    return verdict.kind == "dropped" and verdict.cause not in ("not-subscribed", "other-host", "ipv6-off")


def _of_the_reply(
    owner: str | None, verdicts: Sequence[Verdict], netns: str | None, dev: str
) -> Account | None:
    received = [each for each in verdicts if each.cause == "kernel" and each.netns == netns]
    if any(each.dev == dev and not each.subcause for each in received):
        return None
    subject = f"{spoken(owner)} answered, but the reply"
    if received:
        why = received[0].explanation or f"The request had gone out on {dev}."
        return Account(REPLY_LOST, f"{subject} was ignored on {received[0].dev}. {why}", received[0].check)
    if drops := sorted((each for each in verdicts if each.kind == "dropped"), key=lambda each: each.routine):
        return Account(REPLY_LOST, _drop(subject, drops[0]), drops[0].check)
    if astray := next((each for each in verdicts if each.kind in ("sent", "delivered")), None):
        way = "left {0} through {1}" if astray.kind == "sent" else "went to {1} in {0}"
        return Account(REPLY_LOST, f"{subject} {way.format(spoken(astray.netns), astray.dev)}.")
    return None
