"""IPsec's policies and states: against the packet, against each other, and against the far end's."""

from __future__ import annotations

from collections.abc import Iterator

from pktrace.config.namespace import Namespace
from pktrace.config.xfrm import Policy, State
from pktrace.findings.decisions import nat
from pktrace.findings.decisions.attempt import Attempt
from pktrace.findings.decisions.declarations import (
    Contrast,
    Rank,
    Step,
    compares,
    line,
    lists,
    missing,
    unless,
)
from pktrace.findings.decisions.visits import Visit
from pktrace.findings.declarations import Sentence
from pktrace.model import Decision, Flow, reply_to

_FOR_A_TEMPLATE = "src dst proto reqid mode"
_FOR_THE_FAR_END = "src dst proto spi mode"
_PROTOCOLS = ("esp", "ah")

_TAKEN_OUT = Sentence(
    "With its new source it no longer fits the policy, and left in the clear. Exempt what the policy covers "
    "from NAT, as with '-m policy --dir out --pol ipsec -j ACCEPT'.",
    root_cause="nat-before-ipsec",
    headline="{traffic} was taken out of its IPsec policy by NAT in {place}",
    check="in place: ip xfrm policy",
)
_UNPROTECTED = Sentence(
    "It left {place} in the clear, because no policy with 'dir out' there covers it.",
    root_cause="ipsec-mismatch",
)
_SWITCHED_OFF = Sentence(
    "It left {place} in the clear, because IPsec is switched off for that device.",
    root_cause="ipsec-mismatch",
)
_NO_STATE = Sentence("No state in {place} fits the template of the policy.", root_cause="ipsec-mismatch")
_STATES_DIFFER = Sentence(
    "The states of {place} and {there} differ in their {what}.", root_cause="ipsec-mismatch"
)


def _policy(config: Namespace, direction: str, flow: Flow) -> Policy | None:
    fitting = (each for each in config.policies if each.direction == direction and not each.misses(flow))
    return next((each for each in fitting if each.is_plain), None)


def _state_line(place: Namespace, state: State, remark: str | None = None) -> Decision:
    return line("ipsec", place, f"state {state}", remark)


def _fitting(config: Namespace, template: State) -> State | None:
    names = _FOR_A_TEMPLATE if template.mode == "tunnel" else "proto reqid mode"
    return next((each for each in config.states if not each.differences(template, names)), None)


def _nearest(config: Namespace, wanted: State, names: str) -> Decision:
    """The state that differs least, unless that is only the one for the other direction."""
    others = (each for each in config.states if (each.src, each.dst) != (wanted.dst, wanted.src))
    best = min(others, key=lambda each: len(each.differences(wanted, names)), default=None)
    if best and len(differences := best.differences(wanted, names)) < 2:
        return _state_line(config, best, f"another {differences[0]}" if differences else None)
    return missing("ipsec", config, f"no state src {wanted.src} dst {wanted.dst}")


def _almost(config: Namespace, direction: str, flow: Flow) -> Decision:
    """The policy that was meant to cover it."""
    near = [each for each in config.policies if each.direction == direction and len(each.misses(flow)) == 1]
    if near:
        name = near[0].misses(flow)[0]
        return line("ipsec", config, near[0], f"unmatched: {name} {getattr(flow, name)}")
    return missing("ipsec", config, f"no policy dir {direction} from {flow.src} to {flow.dst}")


def outbound_lines(attempt: Attempt, outer: Visit) -> list[Decision]:
    config = attempt.config(outer)
    policy = _policy(config, "out", outer.carried) if config and outer.carried else None
    state = _fitting(config, policy.template) if config and policy and policy.template else None
    return [line("ipsec", outer, policy), _state_line(config, state)] if config and state else []


@lists
def policy(attempt: Attempt, visit: Visit) -> Iterator[Step]:
    if visit.wrapped:
        yield from map(Step, outbound_lines(attempt, visit)[:1])


@compares(Rank.SEEN)
def with_its_policy(attempt: Attempt) -> Iterator[Contrast]:
    """On its way out: a packet that a policy was meant to cover, or that it has no state for."""
    if not attempt.is_astray and not attempt.cause.startswith("ipsec"):
        return
    for visit, config in attempt.configured(attempt.way):
        if not _may_have_been_meant(attempt, visit, config):
            continue
        before, now = (_policy(config, "out", flow) for flow in (visit.routed, visit.left))
        if before and before.template and not now and visit.rewrites:
            rule = nat.lines_of(attempt, visit, visit.rewrites[-1])
            yield Contrast(_TAKEN_OUT(place=visit.netns), rule, [line("ipsec", visit, before)])
        elif now and now.template and not _fitting(config, now.template):
            lines = [line("ipsec", visit, now), _nearest(config, now.template, _FOR_A_TEMPLATE)]
            yield Contrast(unless(attempt.subcause == "no-state", _NO_STATE(place=visit.netns)), lines)
        elif now and now.template and (switch := config.switched_on("disable_xfrm", visit.oif or "")):
            yield Contrast(
                _SWITCHED_OFF(place=visit.netns),
                [line("setting", visit, switch)],
                [line("ipsec", visit, now)],
            )
        elif now and now.selector.get("action") == "block":
            yield Contrast(None, [line("ipsec", visit, now)])
        elif not now and _is_for_ipsec(attempt, config, visit):
            yield Contrast(
                _UNPROTECTED(place=visit.netns) if visit.oif else None, [_almost(config, "out", visit.left)]
            )


def _may_have_been_meant(attempt: Attempt, visit: Visit, config: Namespace) -> bool:
    """It was on its way out in the clear, where there is IPsec, and its flow alone decides on its policy."""
    is_in_a_tunnel = visit.carried or visit.unwrapped or any(each.wrapped is visit for each in attempt.way)
    is_undecided = any(not each.is_plain and not each.misses(visit.left) for each in config.policies)
    return bool(config.policies or config.states) and not (
        is_in_a_tunnel or visit.is_delivered or is_undecided
    )


def _is_for_ipsec(attempt: Attempt, config: Namespace, visit: Visit) -> bool:
    """Its replies would have to be protected here, or it would where it is going."""
    flow = visit.left
    was_to_come_protected = attempt.cause == "ipsec-policy" and not visit.is_origin and _inbound(config, flow)
    if visit is attempt.end and was_to_come_protected:
        return False
    others = (each for each in attempt.network.namespaces.values() if each is not config)
    mirror, demands = (
        _inbound(config, reply_to(flow)),
        filter(None, (_inbound(each, flow) for each in others)),
    )
    gateways = [each.template.src for each in demands if each.template]
    gateways += [mirror.template.dst] if mirror and mirror.template else []
    return any(map(config.link_with, gateways))


def _inbound(config: Namespace, flow: Flow) -> Policy | None:
    return _policy(config, "in" if config.link_with(flow.dst) else "fwd", flow)


@compares(Rank.SEEN)
def with_the_far_end(attempt: Attempt) -> Iterator[Contrast]:
    end = attempt.end
    config, outer = attempt.config(end), next((each for each in reversed(attempt.way) if each.wrapped), None)
    sender = attempt.config(outer) if outer else None
    if not config or not attempt.cause.startswith("ipsec") or end.is_origin or attempt.subcause == "no-state":
        return
    used = _policy(sender, "out", outer.carried) if sender and outer and outer.carried else None
    state = _fitting(sender, used.template) if sender and used and used.template else None
    if end.arrived.proto in _PROTOCOLS and sender and state:
        lines = [_state_line(sender, state), _nearest(config, state, _FOR_THE_FAR_END)]
        twin = next((each for each in config.states if not each.differences(state, "dst proto spi")), None)
        what = "keys" if attempt.subcause == "integrity" else "SPI or addresses" if not twin else ""
        says = _STATES_DIFFER(place=sender.name, there=config.name, what=what)
        yield Contrast(says if what and not lines[1].missing else None, lines)
    elif end.arrived.proto not in _PROTOCOLS:
        direction = "in" if config.link_with(end.routed.dst) else "fwd"
        if not (found := _policy(config, direction, end.routed)):
            yield Contrast(None, [_almost(config, direction, end.routed)] if end.unwrapped else [])
        elif not found.template:
            yield Contrast(None, [line("ipsec", end, found)])
        else:
            twins = [each for each in config.states if state and not each.differences(state, "dst spi")]
            lines = [_state_line(config, each) for each in twins[:1]] + (
                [_state_line(sender, state)] if sender and state else []
            )
            yield Contrast(None, [line("ipsec", end, found), *lines])
