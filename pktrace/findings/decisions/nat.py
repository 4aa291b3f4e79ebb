"""Translations: the rule, entry or IPVS service that made one, and the one that was meant to."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from pktrace.config.addresses import is_private
from pktrace.config.firewall.evaluator import Walk
from pktrace.findings.decisions import firewall
from pktrace.findings.decisions.attempt import Attempt
from pktrace.findings.decisions.declarations import Contrast, Rank, Step, compares, line, lists, missing
from pktrace.findings.decisions.visits import Visit
from pktrace.findings.declarations import Sentence
from pktrace.model import Change, Decision, Flow
from pktrace.words import endpoint

NOT_TAKEN = ("no-socket", "refused")
_AUTHORS = {
    "conntrack-entry": "its entry in connection tracking",
    "ipvs": "IPVS",
    "rule": "a rule",
    "tc": "tc",
}
_AUTHORS |= {"bpf": "a BPF program", "ovs": "Open vSwitch"}

_NEAR_MISS = Sentence(
    "No NAT rule in {place} translated it. The nearest fails on '{condition}'.", root_cause="near-miss"
)
_SHADOWED = Sentence(
    "The NAT rule to {target} in {place} took it, and a later one would have sent it to {later}. Delete the "
    "one that is out of date.",
    root_cause="shadowed-rule",
)
_PRIVATE_SOURCE = Sentence(
    "Their source, {address}, is private and was not translated in {place}. Masquerade there, unless the "
    "next router has a route back to it."
)
_NOT_SERVED = Sentence(
    "The translation in {place} leads to {target}, where nothing listens.", root_cause="wrong-target"
)
_OTHER_SERVICE = Sentence(
    "An IPVS service in {place} would have taken it, but for its {what}.", root_cause="near-miss"
)


def _flows(change: Change) -> tuple[Flow, Flow]:
    assert isinstance(change.before, Flow) and isinstance(change.after, Flow)
    return change.before, change.after


def _kind_of(change: Change) -> str:
    before, after = _flows(change)
    return "dnat" if before[3:] != after[3:] else "snat"


def lines_of(attempt: Attempt, visit: Visit, change: Change) -> list[Decision]:
    (before, after), config = _flows(change), attempt.config(visit)
    if (rule := change.rule) and rule.text:
        return [line("nat", visit, rule.text, None if rule.text.startswith("-A ") else f"in {rule.chain}")]
    for service in config.services if config and change.author == "ipvs" else ():
        for server in service.servers if not service.misses(before) else ():
            if (server.address, server.port) == (after.dst, after.dport):
                return [line("ipvs", visit, service.line_of(server))]
    walk = firewall.walk_of(attempt, visit) if change.author in ("rule", "conntrack-entry") else None
    for each in walk.translations if walk else ():
        if (each.hook in ("prerouting", "output")) == (_kind_of(change) == "dnat"):
            return [firewall.rule_line("nat", visit, each.step)]
    ends = (
        ((before.dst, before.dport), (after.dst, after.dport)),
        ((before.src, before.sport), (after.src, after.sport)),
    )
    text = ", ".join(f"{endpoint(*old)} to {endpoint(*new)}" for old, new in ends if old != new)
    author = _AUTHORS.get(change.author or "")
    return [line("ipvs" if change.author == "ipvs" else "nat", visit, text, author and f"by {author}")]


def chooser_of(attempt: Attempt, address: str | None, *, as_source: bool = False) -> list[Decision]:
    """What gave a request that destination or that source, and so its reply that destination."""
    for visit in reversed(attempt.there):
        for change in visit.rewrites:
            before, after = _flows(change)
            if after.src == address != before.src or (after.dst == address != before.dst and not as_source):
                return lines_of(attempt, visit, change)
    return []


@lists
def translation(attempt: Attempt, visit: Visit) -> Iterator[Step]:
    """A reply is only translated back."""
    for change in visit.rewrites if not visit.is_reply or not attempt.there else ():
        yield from map(Step, lines_of(attempt, visit, change))


def lacking_source_nat(attempt: Attempt, routers: Sequence[Visit]) -> list[Decision]:
    """For those that forwarded a request with its source as it was."""
    for visit in routers:
        walk = firewall.walk_of(attempt, visit)
        if near := walk.near_misses("snat") if walk else None:
            return [firewall.near_miss_line("nat", visit, near[0])]
    return [_lacks(each, "snat") for each in routers[:1]]


def _lacks(visit: Visit, kind: str) -> Decision:
    flow = visit.arrived
    what = f"the source {flow.src}" if kind == "snat" else endpoint(flow.dst, flow.dport)
    return missing("nat", visit, f"no rule translates {what}")


@compares(Rank.MISMATCH)
def with_the_later_rules(attempt: Attempt) -> Iterator[Contrast]:
    """For a connection that came to nothing where its translation sent it."""
    if not attempt.is_astray and attempt.cause not in NOT_TAKEN and not attempt.cause.startswith("firewall"):
        return
    for visit in (each for each in attempt.there if each.rewrites):
        walk = firewall.walk_of(attempt, visit)
        for kind in dict.fromkeys(map(_kind_of, visit.rewrites)) if walk else ():
            yield from _about_a_later_rule(attempt, visit, walk, kind) if walk else ()


def _about_a_later_rule(attempt: Attempt, visit: Visit, walk: Walk, kind: str) -> Iterator[Contrast]:
    for later in walk.shadowed(kind)[:1]:
        first = next((each.target for each in walk.translations if each.step == later.by), "")
        blamed = [firewall.rule_line("nat", visit, later.by)]
        shown = [firewall.rule_line("nat", visit, later.step, "comes too late")]
        is_told = kind == "dnat" and first and later.target and not attempt.is_reply
        says = _SHADOWED(target=first, place=visit.netns, later=later.target)
        yield Contrast(says if is_told and _is_served(attempt, visit.left) is False else None, blamed, shown)


def _is_served(attempt: Attempt, flow: Flow) -> bool | None:
    """A router may translate it again. None if its destination may lie beyond what was surveyed."""
    if owners := attempt.network.owners(flow.dst):
        return any(each.namespace.listens_to(flow) or each.namespace.forwards(flow.dst) for each in owners)
    return None if attempt.network.is_open and not attempt.is_astray else False


@compares(Rank.DETOUR)
def with_who_listens(attempt: Attempt) -> Iterator[Contrast]:
    """A firewall that drops what would have found no listener is seldom the mistake."""
    end = attempt.end
    if attempt.cause.startswith("firewall") and not attempt.is_reply and not end.carried:
        translations = ((visit, each) for visit in attempt.way for each in visit.rewrites)
        for visit, change in (each for each in translations if _kind_of(each[1]) == "dnat"):
            if _is_served(attempt, end.routed) is False and end.routed.dport:
                says = _NOT_SERVED(place=visit.netns, target=endpoint(end.routed.dst, end.routed.dport))
                yield Contrast(says, lines_of(attempt, visit, change))


def _was_meant_for_another(attempt: Attempt) -> bool:
    """It ended in a namespace that had no use for it."""
    end, config = attempt.end, attempt.config(attempt.end)
    if attempt.is_reply or not config:
        return False
    if attempt.cause.startswith("firewall"):
        return not end.is_origin and not config.listens_to(end.routed)
    return attempt.is_astray or attempt.cause in NOT_TAKEN


@compares(Rank.DETOUR)
def with_the_rules_that_translate(attempt: Attempt) -> Iterator[Contrast]:
    if not _was_meant_for_another(attempt):
        return
    for visit in (each for each in attempt.way if not each.carried):
        walk, kinds = firewall.walk_of(attempt, visit), set(map(_kind_of, visit.rewrites))
        if walk and "dnat" not in kinds and _needs_a_translation(attempt, visit):
            for near in walk.near_misses("dnat")[:1]:
                says = _NEAR_MISS(place=visit.netns, condition=near.condition)
                lines = [firewall.near_miss_line("nat", visit, near), _lacks(visit, "dnat")]
                yield (
                    Contrast(says, lines) if near.score >= firewall.LIKELY else Contrast(None, (), lines[:1])
                )
                return


def _needs_a_translation(attempt: Attempt, visit: Visit) -> bool:
    """It ended at the address that it had, or nobody has that. One beyond a card may just be another host."""
    config, dst = attempt.config(visit), visit.left.dst
    if visit is attempt.end and config and config.link_with(dst):
        return True
    return not attempt.network.owners(dst) and not attempt.network.is_open


@compares(Rank.ABSENCE)
def with_the_rules_that_masquerade(attempt: Attempt) -> Iterator[Contrast]:
    """Whether the next router has a route back cannot be told from here, so nothing is blamed."""
    end = attempt.end
    has_left = attempt.cause == "unanswered" and end.is_forwarded and end.oif and not attempt.is_reply
    if has_left and end.arrived.src == end.left.src and attempt.config(end):
        lines = lacking_source_nat(attempt, [end])
        needs_one = is_private(end.left.src) and not is_private(end.left.dst)
        says = _PRIVATE_SOURCE(address=end.left.src, place=end.netns) if needs_one else None
        yield Contrast(says, (), lines if needs_one or not lines[0].missing else [])


@compares(Rank.DETOUR)
def with_the_virtual_services(attempt: Attempt) -> Iterator[Contrast]:
    end, flow, config = attempt.end, attempt.end.arrived, attempt.config(attempt.end)
    if not config or end.rewrites or not (_was_meant_for_another(attempt) or attempt.cause == "no-backend"):
        return
    if service := next((each for each in config.services if not each.misses(flow)), None):
        lines = [line("ipvs", end, service.line_of(each)) for each in service.servers[:2]]
        lacks = [] if config.link_with(flow.dst) else [missing("address", end, f"no address {flow.dst}")]
        yield Contrast(None, lacks + (lines or [missing("ipvs", end, "no real server", f"for {service}")]))
    elif not _needs_a_translation(attempt, end):
        return
    elif service := next((each for each in config.services if len(each.misses(flow)) == 1), None):
        says = _OTHER_SERVICE(place=end.netns, what=service.misses(flow)[0])
        yield Contrast(says if len(config.services) <= 2 else None, [line("ipvs", end, service)])
    elif end.is_delivered and config.forwards(flow.dst) and not config.listens_to(flow) and flow.dport:
        # IPVS is listed only where its module is loaded.
        absent = missing("ipvs", end, f"no service for {flow.proto.upper()} {endpoint(flow.dst, flow.dport)}")
        yield Contrast(None, (), [_lacks(end, "dnat"), *[absent] * ("ipvs" in config.listings)])
