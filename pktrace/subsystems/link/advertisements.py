"""Why a host took no default route from a router advertisement. The kernel frees it as if all were well."""

from __future__ import annotations

from types import SimpleNamespace

from pktrace.model import Headers, Verdict
from pktrace.subsystems.framework.case import Case
from pktrace.subsystems.framework.declarations import Evidence
from pktrace.subsystems.framework.rules import describes
from pktrace.subsystems.ip.routing import is_link_local
from pktrace.subsystems.link.ndisc import ndisc_standing
from pktrace.subsystems.link.neighbour import Reason, ignored
from pktrace.wire import Message

_OF_DEVICE = "skb.dev.ip6_ptr.cnf"
SETTINGS = Evidence(
    "ndisc_rcv",
    forwarding=f"{_OF_DEVICE}.forwarding",
    accept_ra=f"{_OF_DEVICE}.accept_ra",
    accept_ra_defrtr=f"{_OF_DEVICE}.accept_ra_defrtr",
    accept_ra_from_local=f"{_OF_DEVICE}.accept_ra_from_local",
    accept_ra_min_lft=f"{_OF_DEVICE}.accept_ra_min_lft?",
)


def _by_setting(subcause: str, why: str, setting: str, value: int) -> Reason:
    name = f"net.ipv6.conf.{{dev_setting}}.{setting}"
    return Reason(subcause, f"{why} To change that: `sysctl -w {name}={value}`.", f"sysctl {name}")


FORWARDS = _by_setting(
    "ra-forwarding",
    "While {dev} forwards, it takes advertisements only with accept_ra=2, and has {level}.",
    "accept_ra",
    2,
)
OFF = _by_setting(
    "ra-off",
    "accept_ra is 0 on {dev}, which leaves advertisements to a network manager, if any.",
    "accept_ra",
    2,
)
NO_DEFAULT = _by_setting(
    "ra-no-default", "accept_ra_defrtr is 0 on {dev}, so it takes no default route.", "accept_ra_defrtr", 1
)
SHORT_LIVED = _by_setting(
    "ra-short-lifetime",
    "The router lifetime of {lifetime} s is below accept_ra_min_lft, which is {least} on {dev}.",
    "accept_ra_min_lft",
    0,
)
FROM_ITSELF = _by_setting(
    "ra-own-source", "The source {src} is also an address of {dev}.", "accept_ra_from_local", 1
)
NOT_LINK_LOCAL = Reason(
    "ra-not-link-local",
    "The source {src} is not link-local, as that of an advertisement must be.",
    "ip -6 route show",
)
# After these the kernel does not look at the prefixes either.
IGNORED_WHOLE = (FORWARDS.subcause, OFF.subcause, NOT_LINK_LOCAL.subcause)


def router_lifetime(headers: Headers) -> int:
    """In seconds. A router that does not want to be a default router gives 0."""
    return int.from_bytes(headers.frame[headers.transport_at + 6 : headers.transport_at + 8], "big")


def _reason(case: Case, seen: SimpleNamespace, lifetime: int) -> Reason | None:
    """In the kernel's order."""
    if not is_link_local(case.flow.src):
        return NOT_LINK_LOCAL
    if not seen.accept_ra:
        return OFF
    if seen.forwarding and seen.accept_ra != 2:
        return FORWARDS
    if not lifetime:
        return None
    if not seen.accept_ra_defrtr:
        return NO_DEFAULT
    if lifetime < (seen.accept_ra_min_lft or 0):
        return SHORT_LIVED
    standing = None if seen.accept_ra_from_local else case.ask(ndisc_standing, case.dev, case.flow.src)
    return FROM_ITSELF if standing and case.dev in standing.owners else None


@describes(near="ndisc_rcv")
def why_it_gave_no_route(case: Case, verdict: Verdict) -> Verdict | None:
    headers = case.headers
    if verdict.cause != "kernel" or not headers or headers.message is not Message.ROUTER_ADVERTISEMENT:
        return None
    lifetime = router_lifetime(headers)
    if not (seen := case.last(SETTINGS)) or not (reason := _reason(case, seen, lifetime)):
        return None
    words = {"level": seen.accept_ra, "lifetime": lifetime, "least": seen.accept_ra_min_lft}
    found = ignored(case, verdict, reason, words)
    is_whole = reason.subcause in IGNORED_WHOLE
    return (
        found if is_whole else found._replace(headline="to the kernel, which took no default route from it")
    )
