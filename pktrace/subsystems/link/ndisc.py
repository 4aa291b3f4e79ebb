"""Why a host did not answer an IPv6 neighbour solicitation."""

from __future__ import annotations

import socket
from typing import NamedTuple

from pktrace.kernel.host import net_sysctl, read_text
from pktrace.model import Verdict
from pktrace.subsystems.framework.case import Case
from pktrace.subsystems.framework.declarations import NO_REASON, Evidence, question
from pktrace.subsystems.framework.rules import describes, not_a_drop
from pktrace.subsystems.link.bridge_flood import left_out
from pktrace.subsystems.link.links import rows_of
from pktrace.subsystems.link.neighbour import OTHER_ADDRESS, Reason, ignored, target_of, went_unanswered

RECEIVE = Evidence("ndisc_rcv", asks=True, received_on="skb.dev.name")
_TENTATIVE, _DUPLICATE = 0x40, 0x08

_SHOW = "ip -6 address show to {target}"
NOT_ITS_OWN = Reason(OTHER_ADDRESS, "", "ip -6 address")
OTHER_DEVICE = Reason(
    "other-device",
    "{target} is an address of {owner}, and IPv6 answers only for those of {dev} itself.",
    _SHOW,
)
TENTATIVE = Reason(
    "tentative", "{target} is still tentative: duplicate address detection has not ended.", _SHOW
)
DUPLICATE = Reason("duplicate", "{target} is not in use, because duplicate address detection failed.", _SHOW)
NO_REPLY = Reason(
    "no-reply",
    "{target} is an address of {dev}. pktrace would not see a reply that the firewall drops on output.",
    "nft list ruleset",
)
PROXY_OFF = Reason(
    "proxy-off",
    "{dev} has a proxy entry for {target}, but {setting} is off.",
    "sysctl net.ipv6.conf.{dev_setting}.{setting}",
)
NO_PROXY_ENTRY = Reason(
    "proxy-no-entry",
    "proxy_ndp answers only for listed addresses. To list it: `ip -6 neigh add proxy {target} dev {dev}`.",
    "ip -6 neigh show proxy",
)


class Standing(NamedTuple):
    owners: dict[str, int]  # the address's flags on each device that has it
    forwarding: bool
    proxy_ndp: bool


@question(Standing)
def ndisc_standing(dev: str, target: str) -> Standing | None:
    def is_on(scope: str, name: str) -> bool:
        return bool(net_sysctl(f"ipv6/conf/{scope}/{name}"))

    digits = socket.inet_pton(socket.AF_INET6, target).hex()
    rows = (line.split() for line in read_text("/proc/thread-self/net/if_inet6").splitlines())
    try:
        return Standing(
            owners={row[5]: int(row[4], 16) for row in rows if len(row) == 6 and row[0] == digits},
            forwarding=is_on(dev, "forwarding"),
            proxy_ndp=is_on(dev, "proxy_ndp") or is_on("all", "proxy_ndp"),
        )
    except ValueError:  # the device is gone
        return None


@question(bool)
def has_proxy_entry(dev: str, target: str) -> bool | None:
    rows = rows_of("ip", "-6", "neigh", "show", "proxy", "dev", dev)
    return None if rows is None else any(row.get("dst") == target for row in rows)


@not_a_drop
def not_meant_for_this_host(case: Case) -> bool:
    """A solicitation goes to a group, so bystanders get it too."""
    is_unwanted = case.reason == "IPV6_NDISC_NS_OTHERHOST" or (
        case.reason == NO_REASON and case.place == "ip6_mc_input"
    )
    return case.is_solicitation and is_unwanted and target_of(case.headers) is not None


@describes(near="ndisc_rcv ip6_mc_input")
def why_it_was_ignored(case: Case, verdict: Verdict) -> Verdict | None:
    if not case.is_solicitation or verdict.cause not in ("kernel", "freed") or not case.dev:
        return None
    if not (target := target_of(case.headers)) or not went_unanswered(case):
        return None
    if not (standing := case.ask(ndisc_standing, case.dev, target)):
        return (
            ignored(case, verdict, NOT_ITS_OWN, {}) if case.drop and not_meant_for_this_host(case) else None
        )
    words = {"target": target, "owner": min(standing.owners, default="")}
    if (flags := standing.owners.get(case.dev)) is not None:
        reason = DUPLICATE if flags & _DUPLICATE else TENTATIVE if flags & _TENTATIVE else NO_REPLY
        return ignored(case, verdict, reason, words)
    # An entry joins the group, so that the solicitation gets this far.
    may_be_proxy = standing.proxy_ndp or case.last(RECEIVE) is not None
    is_proxy = case.ask(has_proxy_entry, case.dev, target) if may_be_proxy else None
    if is_proxy and standing.proxy_ndp and standing.forwarding:
        return None  # a copy is answered after a delay
    if is_proxy:
        return ignored(
            case,
            verdict,
            PROXY_OFF,
            {**words, "setting": "forwarding" if standing.proxy_ndp else "proxy_ndp"},
        )
    if standing.proxy_ndp and is_proxy is False:
        return ignored(case, verdict, NO_PROXY_ENTRY, words)
    if standing.owners:
        return ignored(case, verdict, OTHER_DEVICE, words)
    return ignored(case, verdict, NOT_ITS_OWN, words, more=left_out(case))
