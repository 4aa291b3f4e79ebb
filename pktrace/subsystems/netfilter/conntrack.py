"""Connection tracking."""

from __future__ import annotations

from typing import NamedTuple

from pktrace.kernel.host import net_sysctl
from pktrace.model import Headers, Rule
from pktrace.subsystems.framework.case import Case
from pktrace.subsystems.framework.declarations import (
    HELPERS,
    Cause,
    Consulted,
    Diagnosis,
    Evidence,
    implied,
    question,
    return_codes,
)
from pktrace.subsystems.framework.rules import explains
from pktrace.subsystems.netfilter.netfilter import HOOK_REASONS, VERDICTS, circumstance, hook_user, ran_last
from pktrace.wire import ACK, CONTROL, FIN, RST, SYN

SEEN_REPLY, SOURCE_NAT, ANY_NAT = 0x2, 0x10, 0x30  # in a connection's status
_REPLY_DIRECTION = 1

LOOKUP = Consulted("nf_conntrack_in")
_LOOKING_UP = Consulted(
    "nf_conntrack_in nf_ct_get_tuple* *_pkt_to_tuple *get_l4proto resolve_normal_ct init_conntrack"
)
NEW_ENTRY = Consulted("tcp_new __nf_conntrack_confirm")  # the second only if the hooks let it pass
TRACKED = Consulted("""nf_conntrack_tcp_packet nf_conntrack_udp_packet nf_conntrack_icmp_packet
    nf_conntrack_icmpv6_packet nf_conntrack_sctp_packet""")
_AFTER_LOOKUP = Consulted("nf_conntrack_*_packet nf_conntrack_icmp*_error")  # so that it has not run last
_CONFIRMING = Consulted("__nf_conntrack_confirm nf_ct_resolve_clash* __nf_ct_resolve_clash")
CLASH = Evidence(
    "nf_ct_resolve_clash",
    status="skb._nfct(nf_conn).status",
    direction="h.tuple.dst.dir",
    other_status="h(nf_conn@tuplehash[1]).status",  # only if it clashes in the reply direction
)
# It is called whether or not anything is logged. The newest kernels pass it a `log`. Most pass it a format
# and the action, which it does not take if the namespace or the connection is liberal.
OUT_OF_WINDOW = Evidence(
    "nf_tcp_log_invalid",
    nat=f"ct.status & {ANY_NAT}",
    check="log.type | fmt as string?",
    action="ret?",
    liberal="state.net.ct.nf_ct_proto.tcp.tcp_be_liberal?",
    liberal_connection="sender.flags & 0x8?",
)
_ONLY_IGNORED = ("NF_TCP_LOG_OVERSHOT", "NF_TCP_LOG_SEQ_UNDER", "NF_TCP_LOG_ACK_UNDER", "NFCT_TCP_IGNORE")
_ACK_TOO_HIGH = ("NF_TCP_LOG_ACK_OVER", "ACK is over")
_BEYOND_THE_DATA, _BEYOND_THE_WINDOW = "it acknowledges data that was not seen", "it is out of the window"
# The answers of `why_invalid` for which nf_conntrack_tcp_be_liberal helps.
PASS_IF_LIBERAL = (_BEYOND_THE_DATA, _BEYOND_THE_WINDOW)
_FAULTS_FOR_ITS_CONNECTION = Consulted("nf_ct_l4proto_log_invalid")  # the window's test may be inlined
_FAULTS_BY_ITSELF = Consulted("nf_l4proto_log_invalid")
LOG_INVALID = "net.netfilter.nf_conntrack_log_invalid=255 logs which"
_URG = 0x20
_TESTED_FLAGS = FIN | SYN | RST | ACK | _URG
_VALID_FLAGS = (SYN, SYN | _URG, SYN | ACK, RST, RST | ACK, FIN | ACK, FIN | ACK | _URG, ACK, ACK | _URG)

return_codes("nf_confirm *_conntrack_in *_conntrack_local *_conntrack_defrag ipv6_defrag", VERDICTS, 0xFF)
return_codes("__nf_conntrack_confirm", VERDICTS, 0xFF)
implied("nf_ct_get_tuple* *_pkt_to_tuple *get_l4proto resolve_normal_ct", by="nf_conntrack_in")
implied("*_conntrack_local ipv4_conntrack_in ipv6_conntrack_in", by="nf_conntrack_in")
HELPERS.add("""nf_conntrack_* nf_ct_* nf_confirm *_conntrack_in *_conntrack_local *_conntrack_defrag
    ipv6_defrag *_pkt_to_tuple *get_l4proto resolve_normal_ct init_conntrack
    tcp_in_window tcp_error tcp_new udp_error""")

FULL = Cause(
    "conntrack-full",
    "because the connection tracking table is full",
    "No entry could be made for its connection.",
    "sysctl net.netfilter.nf_conntrack_count net.netfilter.nf_conntrack_max",
)
CONNTRACK = Cause(
    "conntrack",
    "by connection tracking",
    "Its connection could not be entered or translated.",
    "conntrack -S",
)
NO_ENTRY = CONNTRACK.variant(
    "no-entry",
    "No entry could be made for its connection. A moment later the table held {count} of {limit}, so "
    "either memory was short, or the table was full and has been emptied or enlarged.",
    FULL.check,
)
NO_FREE_PORT = CONNTRACK.variant(
    "no-free-port",
    "NAT found no free source port on {src} for {dst} {port}, so its entry clashed with that of an older "
    "connection (insert_failed). Give the NAT rule more ports or addresses; in a large range, --random-fully "
    "helps to find a free one.",
    headline="because NAT has no free source port",
)
SAME_PORT = CONNTRACK.variant(
    "port-clash",
    "NAT gave it a source port on {src} that another new connection has, so its entry clashed "
    "(insert_failed). Either both chose it at once, which --random-fully makes rare, or no other was free.",
    headline="because NAT gave two connections the same port",
)
RACE = CONNTRACK.variant(
    "clash",
    "Another packet made an entry with the same addresses and ports while this one was on its way through "
    "the hooks (insert_failed).",
    headline="because its connection's entry clashed with another",
)


class Usage(NamedTuple):
    entries: int
    limit: int


@question(Usage)
def conntrack_usage() -> Usage | None:
    try:
        return Usage(net_sysctl("netfilter/nf_conntrack_count"), net_sysctl("netfilter/nf_conntrack_max"))
    except ValueError:
        return None


@explains(near="nf_conntrack_in", reasons=HOOK_REASONS, needs=[LOOKUP, TRACKED], rank=-2)
def for_want_of_an_entry(case: Case) -> Diagnosis | None:
    """The lookup's only drop is that of a failed allocation."""
    if not ran_last(case, _LOOKING_UP):
        return None
    if not (usage := case.ask(conntrack_usage)):
        return FULL(more="The table's size is not known, and a lack of memory would look the same.")
    if usage.entries < 0.8 * usage.limit:  # the kernel evicts entries as soon as the table is full
        return NO_ENTRY(count=usage.entries, limit=usage.limit)
    return FULL(more=f"The table holds {usage.entries}, and its limit is {usage.limit}.")


@explains(reasons=HOOK_REASONS, rank=-2)
def untracked_beside_a_full_table(case: Case) -> Diagnosis | None:
    """For a drop without a path. The lookup comes before the route, or before the device."""
    sampled = case.trail.sampled
    if not sampled or sampled.state != "invalid" or not hook_user(case):
        return None
    is_early = not sampled.route_dev if sampled.iif else not case.dev
    if is_early and (usage := case.ask(conntrack_usage)) and usage.entries >= usage.limit > 0:
        return FULL(more=f"The table holds {usage.entries}, and its limit is {usage.limit}.")
    return None


@explains(near="nf_ct_resolve_clash", reasons=HOOK_REASONS, needs=[CLASH], rank=-3)
def by_a_clash(case: Case) -> Diagnosis | None:
    if not ran_last(case, _CONFIRMING) or not (seen := case.last(CLASH)):
        return None
    if seen.direction != _REPLY_DIRECTION or not seen.status & SOURCE_NAT:
        return RACE()
    # An entry that has been answered was there before NAT chose, and a used port is NAT's last resort.
    return NO_FREE_PORT() if seen.other_status & SEEN_REPLY else SAME_PORT()


@explains(rank=-2)
def by_connection_tracking(case: Case) -> Diagnosis | None:
    return CONNTRACK() if ran_last(case, _CONFIRMING) or ran_last(case, TRACKED) else None


def why_invalid(case: Case, since: int, until: int | None = None) -> str | None:
    """What connection tracking had against a packet between those hops, if it said."""
    if seen := case.last(OUT_OF_WINDOW, since, until):
        if seen.liberal or seen.liberal_connection or {seen.check, seen.action} & set(_ONLY_IGNORED):
            return None
        return _BEYOND_THE_DATA if str(seen.check).startswith(_ACK_TOO_HIGH) else _BEYOND_THE_WINDOW
    path = case.functions[since : None if until is None else until + 1]
    if _FAULTS_FOR_ITS_CONNECTION.any_of(path):
        return "its flags or its sequence numbers do not fit the connection"
    return fault_in(case.headers) if _FAULTS_BY_ITSELF.any_of(path) else None


def fault_in(headers: Headers | None) -> str:
    """TCP and UDP are tested for their length and their checksum, and TCP then for its flags."""
    if not headers or headers.flow.proto not in ("tcp", "udp"):
        return f"it failed a check of its header ({LOG_INVALID})"
    if headers.flow.proto == "udp":
        return "its checksum or its UDP length is wrong"
    at = headers.transport_at
    if headers.tcp_seq is None or not 20 <= 4 * (headers.frame[at + 12] >> 4) <= headers.length - at:
        return "its TCP header is cut short"
    if headers.tcp_flags & _TESTED_FLAGS not in _VALID_FLAGS:
        return f"its flags ({headers.info or 'none'}) are not a valid combination"
    return "its checksum is wrong"


@circumstance
def was_invalid(case: Case, rule: Rule) -> str | None:
    if "invalid" not in (rule.text or "").lower():
        return None
    if why := why_invalid(case, case.netns_hop):
        return f"Connection tracking took it for INVALID, because {why}."
    is_unknown = case.flow.proto == "tcp" and case.latest(NEW_ENTRY, case.netns_hop) is not None
    if is_unknown and case.headers and case.headers.tcp_flags & CONTROL != SYN:
        return "It is no SYN, and connection tracking had no entry for its connection."
    return None
