"""What an attempt and the answers of its path show, and no more than that."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from pktrace.model import Conclusion, Finding
from pktrace.why.attempt import TIMED_OUT, Step
from pktrace.why.path import FAILING_ROUTES, Path, Route
from pktrace.why.sockets import ANSWERED, CONNECTED, ERROR, EXPIRED, REFUSED, SILENT
from pktrace.words import endpoint

# What a trace says where it has seen a packet leave, and no more.
_FROM_AFAR = {"unanswered", "icmp-error", "stalled", "full-size-stall", "unseen-loss", "refused", "reset"}
_OF_THE_PATH = {
    TIMED_OUT,
    "unreachable",
    "ECONNREFUSED",
    "ECONNRESET",
    "EHOSTUNREACH",
    "ENETUNREACH",
    "EACCES",
}
_FAILED = {
    "name": "The name {} could not be resolved",
    "connect": "The connection to {} failed",
    "ping": "The ping to {} failed",
    "tls": "TLS with {} failed",
    "request": "The request {} failed",
}


class Insight(NamedTuple):
    text: str
    root_cause: str | None = None


def may_lie_beyond(last: Step, conclusion: Conclusion) -> bool:
    """Whether the path is worth asking: its packets left this host, and no finding has a fault here."""
    if not last.address or not (last.ok or last.error in _OF_THE_PATH):
        return False
    address = last.address.partition("%")[0]
    its_own = [each for each in conclusion.conversations if each.flow.dst == address and not each.dns]
    has_left = any(way.direction == "there" and way.fate == "sent" for each in its_own for way in each.ways)
    finding = _finding_of(last, conclusion)
    return has_left and (not finding or finding.cause in _FROM_AFAR)


def _finding_of(step: Step, conclusion: Conclusion) -> Finding | None:
    """The first about that step's address, and not about a lookup or an address that was tried before."""
    if step.step == "name" or not step.address:
        return next(iter(conclusion.findings), None)
    address = step.address.partition("%")[0]
    about_it = (each for each in conclusion.findings if any(flow.dst == address for flow in each.flows))
    return next(about_it, None)


def _last_router(route: Route) -> str | None:
    answered = [(ttl, each.sender) for ttl, each in enumerate(route.hops, 1) if each.kind == EXPIRED]
    return f"{answered[-1][1]} (hop {answered[-1][0]})" if answered else None


def _how_far(routes: Sequence[Route], what: str) -> str:
    if error := next((each.end for each in routes if each.end.kind == ERROR and each.end.sender), None):
        return f"{what} get as far as {error.sender}, which answers: {error.text.lower()}."
    routers = [each.sender for each in routes[0].hops if each.kind == EXPIRED]
    if routers and routers.count(routers[-1]) > 2:
        loop = dict.fromkeys(routers[routers.index(routers[-1]) :])
        return f"{what} go round in a loop, through {' and '.join(map(str, loop))}."
    if not (last := [*dict.fromkeys(filter(None, map(_last_router, routes)))]):
        return (
            f"No router answers {what[0].lower()}{what[1:]} with a low TTL, so how far they get is not known."
        )
    return f"{what} reach {' or '.join(last)}, and nothing further answers."


def _of_ports(path: Path) -> Insight | None:
    worked = sum(each.kind == CONNECTED for each in path.attempts)
    failing = [each for each in path.routes if each.end.kind != CONNECTED]
    if worked in (0, len(path.attempts)):
        return None
    tried = f"Of {len(path.attempts)} fresh attempts, each from another source port, {worked} connected."
    if len(path.routes) <= min(len(path.attempts) - worked, FAILING_ROUTES):  # time ran out
        return Insight(tried)
    if len(failing) < min(len(path.attempts) - worked, FAILING_ROUTES):
        return Insight(
            f"{tried} A port that had failed worked when tried again, so packets are lost now and then."
        )
    good = next((each for each in path.routes if each.end.kind == CONNECTED), None)
    ways = [[hop.sender for hop in each.hops if hop.sender] for each in (good, *failing) if each]
    others = [each for each in ways[0] if not any(each in way for way in ways[1:])] if good else []
    text = f"{tried} The same ports fail again, so one of several equal paths or servers is broken. "
    text += _how_far(failing, "The SYNs that fail") if failing[0].end.kind != REFUSED else "It refuses them."
    return Insight(text + (f" Those that work go through {others[0]}." if others else ""), "one-path-broken")


def _of_a_refusal(path: Path, route: Route) -> Insight | None:
    ping, hop = path.ping_at_the_reset, len(route.hops)
    if ping and ping.kind == EXPIRED:
        return Insight(
            f"The reset comes from hop {hop}, where a ping finds {ping.sender} and not yet "
            f"{path.address}. So something on the path refuses it in that name.",
            "refused-on-the-way",
        )
    if ping and ping.kind == ANSWERED:
        return Insight(f"The reset comes from hop {hop}, which is where {path.address} answers a ping.")
    return None


def _of_silence(path: Path) -> Insight | None:
    failing = [each for each in path.routes if each.end.kind not in (CONNECTED, ANSWERED)]
    if not failing:
        return None
    if failing[0].end.kind == REFUSED:
        return _of_a_refusal(path, failing[0])
    text = _how_far(failing, "The SYNs" if path.port else "The pings")
    is_silent = failing[0].end.kind == SILENT
    if path.port and path.ping and path.ping.kind == ANSWERED:
        up = f"{path.address} answers a ping, so it is up, and port {path.port} is filtered"
        return Insight(f"{up}{' or its queue is full' * is_silent}. {text}", "port-filtered")
    if path.port and is_silent:
        text += (
            " Nor does a ping get an answer." if path.ping else " No ping could be sent: try it with sudo."
        )
    doubt = (
        " The fault may be further on, or on the return path."
        if is_silent and _last_router(failing[0])
        else ""
    )
    return Insight(text + doubt)


def _of_sizes(path: Path, last: Step) -> Insight | None:
    sizes = path.sizes
    if not sizes or not sizes.smallest_lost or last.ok:
        return None
    if sizes.error:
        return Insight(f"{sizes.error.sender} says that the MTU after it is {sizes.error.mtu}.")
    return Insight(
        f"Pings of {sizes.largest} bytes are answered, and those of {sizes.smallest_lost} or more vanish "
        f"without an ICMP error. Lower the MTU to {sizes.largest}, or clamp the MSS.",
        "path-mtu" if last.error == TIMED_OUT and last.step != "connect" else None,
    )


def insight_of(path: Path, last: Step) -> Insight | None:
    if found := _of_ports(path) or _of_silence(path) or _of_sizes(path, last):
        return found
    if path.attempts and all(each.kind == CONNECTED for each in path.attempts) and last.step == "connect":
        return None if last.ok else Insight(f"Then {len(path.attempts)} fresh attempts all connected.")
    return None


def with_attempt(
    conclusion: Conclusion, last: Step, path: Path | None, host: str, time_ns: int
) -> Conclusion:
    """What failed is never left without a finding, and the path's answer joins the one that it is about."""
    insight, known = path and insight_of(path, last), _finding_of(last, conclusion)
    if known and (insight or not last.ok):
        finding = known
    elif not last.ok:
        headline = f"{_FAILED[last.step].format(last.subject)}: {last.text}"
        doubt = "" if insight else "The packets show no fault."
        finding = Finding("attempt-failed", None, headline, doubt, subcause=last.step)
    elif insight and path:
        headline = f"Some connections to {endpoint(path.address, path.port)} fail"
        finding = Finding("attempt-failed", None, headline, subcause="some")
    else:
        return conclusion
    if finding is not known:
        number = max((each.id for each in (*conclusion.findings, *conclusion.notes)), default=0) + 1
        finding = replace(finding, id=number, host=host, time_ns=time_ns, last_time_ns=time_ns)
    if insight:
        details = f"{finding.details} {insight.text}".strip()
        finding = replace(finding, details=details, root_cause=insight.root_cause or finding.root_cause)
    return replace(
        conclusion, findings=[finding, *(each for each in conclusion.findings if each is not known)]
    )
