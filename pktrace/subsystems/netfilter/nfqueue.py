"""Netfilter's queues, where a program decides on each packet."""

from __future__ import annotations

from typing import NamedTuple

from pktrace.kernel.host import read_text
from pktrace.kernel.processes import socket_owners
from pktrace.model import Rule, Verdict
from pktrace.subsystems.framework.case import Case
from pktrace.subsystems.framework.declarations import MILESTONES, Cause, Diagnosis, Evidence, question, stage
from pktrace.subsystems.framework.rules import describes, explains
from pktrace.subsystems.framework.wording import Verbatim
from pktrace.subsystems.netfilter.netfilter import HOOK, HOOK_USERS, hook_user
from pktrace.subsystems.netfilter.nftables import nft_listing
from pktrace.subsystems.netfilter.xtables import legacy_listing, legacy_rule
from pktrace.words import counted

QUEUED = Evidence("nf_queue", asks=True, queue="verdict & 0xffff0000")
_NETLINK_NETFILTER = "12"

HOOK_USERS.add("nf_queue")
stage("nfqueue", "nf_queue")
MILESTONES.add("nf_queue")

QUEUE = Cause(
    "nfqueue",
    "by a netfilter queue",
    "Its program refused it, or the queue was full, or none listens.",
    "cat /proc/net/netfilter/nfnetlink_queue",
    places="nf_reinject nf_queue",
)
NO_LISTENER = QUEUE.variant(
    "no-listener",
    "Nobody listens on queue {queue}. Start its program, or let packets pass without one: {bypass}.",
    "{listing}",
    headline="because nobody listens on netfilter queue {queue}",
)
FULL = QUEUE.variant(
    "full",
    "{program} listens on it, but does not keep up: a moment later it owed {waiting}.",
    headline="because netfilter queue {queue} is full",
)
REFUSED = QUEUE.variant(
    "refused",
    "{program} said to drop this, unless the queue was flushed, as it is when a device goes down.",
    headline="by netfilter queue {queue}",
)
ABANDONED = QUEUE.variant(
    "program-ended",
    "Its program has ended. It refused this packet, or left it in the queue.",
    headline="by netfilter queue {queue}",
)


class Listener(NamedTuple):
    program: str | None  # None if there is none
    waiting: int = 0
    has_overflowed: bool = False


@question(Listener)
def queue_listener(queue: int) -> Listener:
    net = "/proc/thread-self/net"
    for number, port, waiting, _, _, *lost in map(
        str.split, read_text(f"{net}/netfilter/nfnetlink_queue").splitlines()
    ):
        if int(number) == queue:
            rows = map(str.split, read_text(f"{net}/netlink").splitlines())
            owners = socket_owners({int(row[-1]) for row in rows if row[1:3] == [_NETLINK_NETFILTER, port]})
            program = next((f"{name}[{pid}]" for pid, name in owners.values()), "A program")
            return Listener(program, int(waiting), lost[:2] != ["0", "0"])
    return Listener(None)


def _queuing_rule(case: Case, at: int) -> Rule | None:
    hook = next((hop for hop in range(at, -1, -1) if case.functions[hop] in HOOK), 0)
    acted = (rule for hop, rule in reversed(case.acted) if hook <= hop <= at)
    return next(acted, None) or legacy_rule(case, ("NFQUEUE", "QUEUE"), hook, at)


@explains(rank=-2)
def by_a_queue(case: Case) -> Diagnosis | None:
    if hook_user(case) != "nf_queue":
        return None
    if not (seen := case.last(QUEUED, 0)):
        return QUEUE()
    rule = _queuing_rule(case, seen.at)
    if not (listener := case.ask(queue_listener, seen.queue)):
        return QUEUE(rule=rule, more=f"The queue is number {seen.queue}.")
    if case.place != "nf_queue":  # so it was in the queue
        cause = REFUSED if listener.program else ABANDONED
    elif listener.program and not listener.has_overflowed:
        more = f"A moment later {listener.program} listened on queue {seen.queue}, and had not overflowed it."
        return QUEUE(rule=rule, more=more)
    else:
        cause = FULL if listener.has_overflowed else NO_LISTENER
    listing = (
        Verbatim("nft list ruleset") if not rule else (nft_listing if rule.handle else legacy_listing)(rule)
    )
    is_nft = rule and rule.text and not rule.text.startswith("-A ")
    bypass = f"add {'the flag bypass' if is_nft else '--queue-bypass'} to the rule"
    return cause(
        rule=rule,
        queue=seen.queue,
        program=listener.program,
        waiting=counted(listener.waiting, "verdict"),
        bypass=bypass,
        listing=listing,
    )


@describes(near="nf_queue")
def waiting_for_its_verdict(case: Case, verdict: Verdict) -> Verdict | None:
    if verdict.cause != "awaiting-verdict" or not (seen := case.last(QUEUED)):
        return None
    return verdict._replace(
        headline=f"waiting for the program behind netfilter queue {seen.queue}",
        check=case.command(str(QUEUE.check)),
        rule=_queuing_rule(case, seen.at),
    )
