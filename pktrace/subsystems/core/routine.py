"""Drops that healthy networks make all day, and that lose nothing.

Each packet is first judged alone, which is all that --drops allows. A review then corrects that in the light
of the other copies, where the family has them.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import takewhile

from pktrace.model import INJECTED, Headers, Packet, Program, Verdict, path_of
from pktrace.subsystems.core.skb import CLEANUP_REASONS
from pktrace.subsystems.framework.case import Case
from pktrace.subsystems.framework.declarations import (
    NO_REASON,
    STAGES,
    Cause,
    Consulted,
    Diagnosis,
    Evidence,
    NameSet,
)
from pktrace.subsystems.framework.rules import Memory, explains, reviews, routine
from pktrace.subsystems.ip.groups import is_multicast
from pktrace.subsystems.link.bridge_flood import OWN_COPY
from pktrace.subsystems.link.programs import DROPPING_RESULTS
from pktrace.subsystems.transport.handshake import REPEATED_SYN
from pktrace.subsystems.transport.tcp import DUPLICATE, OLD_IN_TIME_WAIT
from pktrace.wire import FIN, RST, SOLICITATIONS, SYN, Message

# Housekeeping is sent to whoever may care, and again and again.

_LINK_GROUPS = (bytes.fromhex("0180c20000"), bytes.fromhex("01000ccccc"))  # IEEE's reserved ones, and Cisco's
_REPORTS = (
    Message.MLD_REPORT,
    Message.MLD_DONE,
    Message.ROUTER_SOLICITATION,
    Message.MULTICAST_ROUTER_DISCOVERY,
)
_ANNOUNCEMENTS = (Message.MLD_QUERY, Message.ROUTER_ADVERTISEMENT, Message.NEIGHBOUR_ADVERTISEMENT)
_NO_ADDRESS = ("0.0.0.0", "::")
_FILTERED = NameSet("NETFILTER_DROP TC_INGRESS TC_EGRESS XDP BPF_CGROUP_EGRESS")
_UNHEALTHY = NameSet("bad-checksum malformed no-memory backlog-full neighbour-table-full conntrack-full")
# A bridge frees the query that it has begun to build if it has no link-local address yet.
_BUILDS_QUERY = NameSet("*br_multicast_send_query* br_*multicast_alloc_query*")


def is_to_group(headers: Headers) -> bool:
    return is_multicast(headers.flow.dst)


def _asks_for_neighbour(headers: Headers) -> bool:
    return headers.message in SOLICITATIONS


def is_report(headers: Headers) -> bool:
    """Housekeeping without which neighbours still find each other."""
    flow = headers.flow
    if flow.proto == "llc":
        return headers.frame.startswith(_LINK_GROUPS)
    if _asks_for_neighbour(headers):
        return flow.src in _NO_ADDRESS  # a probe for a duplicate address
    return flow.proto in ("igmp", "lldp") or headers.message in _REPORTS


def _is_announcement(headers: Headers) -> bool:
    """Housekeeping that neighbour discovery relies on."""
    flow = headers.flow
    if flow.proto == "arp":
        return flow.src == flow.dst
    return headers.message in _ANNOUNCEMENTS and is_to_group(headers)


def _is_housekeeping(headers: Headers) -> bool:
    return is_report(headers) or _is_announcement(headers)


def _is_by_program(program: Program | None) -> bool:
    return bool(program and program.result in DROPPING_RESULTS)


def is_filtered(reason: str | None, cause: str | None, program: Program | None) -> bool:
    return reason in _FILTERED or (cause or "").startswith("firewall") or _is_by_program(program)


@routine
def is_unheard_housekeeping(case: Case, diagnosis: Diagnosis) -> bool:
    if case.place in _BUILDS_QUERY:
        return True
    headers = case.headers
    if case.error or not headers or diagnosis.cause.name in _UNHEALTHY:
        return False
    if is_filtered(case.reason, diagnosis.cause.name, case.program):
        # A policy or a program drops all that it does not know. A rule may be the very mistake.
        return is_report(headers) and (
            bool(diagnosis.rule and diagnosis.rule.policy) or _is_by_program(case.program)
        )
    return _is_housekeeping(headers)


# Copies for everybody, of what one host wants.

_FLOODS = Consulted("br_flood* br_multicast_flood* macvlan_broadcast* ovs_execute_actions")
_LOOPS_BACK = Consulted("dev_loopback_xmit")
_UNWANTED = NameSet("OTHERHOST NO_SOCKET IPV6DISABLED IP_INADDRERRORS UNHANDLED_PROTO")
_NOT_A_MEMBER = NameSet("""ip6_mc_input ip_rcv_finish* *udp*_mcast_deliver* __udp*_lib_rcv udp_rcv udpv6_rcv
    br_pass_frame_up""")


def is_unwanted(reason: str | None, place: str | None) -> bool:
    """It came to a host that has no use for it."""
    return reason in _UNWANTED or (reason in (NO_REASON, None) and place in _NOT_A_MEMBER)


def _is_one_of_several(functions: Sequence[str]) -> bool:
    """Whether it was flooded to more than one place."""
    if not _FLOODS.any_of(functions):
        return False
    floods = (at for at, function in enumerate(functions) if function in _FLOODS)
    return any(
        "skb_clone" in takewhile(lambda name: name not in STAGES, functions[at + 1 :]) for at in floods
    )


@routine
def is_a_solicitation_for_somebody_else(case: Case, diagnosis: Diagnosis) -> bool:
    headers = case.headers
    if not headers or not _asks_for_neighbour(headers) or diagnosis.cause.name in _UNHEALTHY:
        return False
    if is_to_group(headers) and is_unwanted(case.reason, case.place):
        return True
    return _is_one_of_several(case.functions) and not is_filtered(
        case.reason, diagnosis.cause.name, case.program
    )


@routine
def is_a_flooded_copy_for_another_host(case: Case, _: Diagnosis) -> bool:
    return case.reason == "OTHERHOST" and _is_one_of_several(case.functions)


@routine
def is_the_senders_copy_of_its_broadcast(case: Case, _: Diagnosis) -> bool:
    """Multicast is looped back only if the host has joined the group, so somebody there wants that."""
    is_looped = _LOOPS_BACK.any_of(case.functions) and is_unwanted(case.reason, case.place)
    return bool(is_looped and case.headers and not is_to_group(case.headers))


def _is_unwanted_copy(packet: Packet) -> bool:
    return is_unwanted(packet.verdict.reason, packet.verdict.function)


@lru_cache(maxsize=256)  # outputs know a repeated verdict by its identity
def _marked(verdict: Verdict, is_routine: bool) -> Verdict:
    return verdict._replace(routine=is_routine and verdict.cause != INJECTED)


@reviews
def by_the_fate_of_the_other_copies(packets: Sequence[Packet], _: Memory) -> None:
    drops = [packet for packet in packets if packet.verdict.kind == "dropped"]
    if not drops or not (headers := drops[0].last_headers) or _is_housekeeping(headers):
        return
    if len(packets) == 1 and "skb_clone" in path_of(packets[0]):  # under --drops it comes without the others
        return
    is_flooded = any(_is_one_of_several(path_of(packet)) for packet in packets)
    if _asks_for_neighbour(headers):
        harmless = _spare_solicitations(packets, drops, is_flooded)
    elif is_flooded:
        harmless = _spare_copies(packets, drops, headers)
    else:
        return
    numbers = {packet.id for packet in harmless}
    for packet in drops:
        packet.verdict = _marked(packet.verdict, packet.id in numbers)


def _may_yet_arrive(packets: Sequence[Packet]) -> bool:
    return any(packet.verdict.kind in ("sent", "pending") or not packet.complete for packet in packets)


def _spare_solicitations(packets: Sequence[Packet], drops: list[Packet], is_flooded: bool) -> list[Packet]:
    if any(link.kind == "answered-by" for packet in packets for link in packet.links):
        return drops
    if packets[0].context == "solicitation" and not _may_yet_arrive(packets):
        # The bystanders are to blame only if no copy was lost on the way.
        unwanted = list(filter(_is_unwanted_copy, drops))
        if len(unwanted) < len(drops):
            return unwanted
        # Each bridge on its way drops a copy of its own, and only the last is where it ended.
        return [each for each in drops[:-1] if each.verdict.subcause == OWN_COPY.subcause]
    return [
        packet
        for packet in drops
        if packet.verdict.routine
        or (
            is_flooded
            and not is_filtered(packet.verdict.reason, packet.verdict.cause, packet.verdict.program)
        )
    ]


def _spare_copies(packets: Sequence[Packet], drops: list[Packet], headers: Headers) -> list[Packet]:
    verdicts = (packet.verdict for packet in packets)
    arrived = any(each.kind in ("delivered", "merged") and each.cause != "packet-socket" for each in verdicts)
    if is_to_group(headers) or (headers.has_link and headers.frame[0] & 1):  # several may have wanted it
        return [each for each in drops if each.verdict.routine or (arrived and _is_unwanted_copy(each))]
    # One piece that arrives says nothing of the others.
    if arrived and not any(packet.relation in ("segment", "fragment") for packet in packets):
        return drops
    misdirected = [each for each in drops if each.verdict.routine or each.verdict.reason == "OTHERHOST"]
    return misdirected if arrived or len(misdirected) < len(drops) or _may_yet_arrive(packets) else []


# A host that has no address yet asks through a packet socket, and reads the reply there.

_SENDS_IP = Consulted("__ip_local_out ip_output ip_mc_output __ip6_local_out ip6_output")


def has_no_source_address(packet: Packet) -> bool:
    return bool(packet.headers and packet.headers.flow.src in _NO_ADDRESS and packet.headers.flow.sport)


@reviews
def as_a_reply_that_bypasses_ip(packets: Sequence[Packet], memory: Memory) -> None:
    first = packets[0]
    if first.headers and first.sender and first.legs and has_no_source_address(first):
        flow, leg = first.headers.flow, first.legs[0]
        bypassed_ip = first.complete and not _SENDS_IP.any_of(leg.functions)
        memory.keep(("bypass", leg.netns, flow.proto, flow.sport), bypassed_ip)
        return
    taken = {each.verdict.netns for each in packets if each.verdict.cause == "packet-socket"}
    for packet in packets if taken else ():
        verdict, headers = packet.verdict, packet.last_headers
        if verdict.kind != "dropped" or verdict.netns not in taken or not headers:
            continue
        if memory.recall(("bypass", verdict.netns, headers.flow.proto, headers.flow.dport)):
            packet.verdict = _marked(verdict, True)


# TCP asks for an ACK by sending what the other end must discard.

DUPLICATE_ACK = Evidence("tcp_send_dupack", seq="skb.cb(tcp_skb_cb).seq", expected="sk(tcp_sock).rcv_nxt")
PROBE = Cause(
    "tcp-duplicate",
    "as a keepalive or window probe",
    "It repeats a sequence number on purpose, so that the other end answers with an ACK.",
    subcause="probe",
)
_OUT_OF_SEQUENCE = "TCP_OLD_SEQUENCE TCP_INVALID_SEQUENCE"  # older kernels have only the second


def is_bare_ack(headers: Headers | None, payload_length: int = 0) -> bool:
    if not headers or headers.flow.proto != "tcp":
        return False
    return headers.payload_length == payload_length and not headers.tcp_flags & (SYN | FIN | RST)


@explains(near="tcp_send_dupack", reasons=_OUT_OF_SEQUENCE, needs=[DUPLICATE_ACK], rank=-1)
def as_a_probe_or_a_duplicate(case: Case) -> Diagnosis | None:
    behind = (seen.expected - seen.seq) % (1 << 32) if (seen := case.last(DUPLICATE_ACK)) else 0
    if behind == 1 and is_bare_ack(case.headers):
        return PROBE()
    return DUPLICATE() if 0 < behind < 1 << 31 else None


@routine
def is_a_probe(case: Case, diagnosis: Diagnosis) -> bool:
    if case.reason in ("TCP_OLD_DATA", "TCP_ZEROWINDOW"):
        return is_bare_ack(case.headers, 1)  # other systems probe with one byte
    return diagnosis.cause is PROBE or (case.reason == "TCP_OLD_SEQUENCE" and is_bare_ack(case.headers))


@reviews
def as_the_same_probe_again(packets: Sequence[Packet], memory: Memory) -> None:
    """TCP answers two probes a second at most, and the others leave no evidence."""
    for packet in packets:
        verdict, headers = packet.verdict, packet.last_headers
        if verdict.reason and verdict.reason in _OUT_OF_SEQUENCE.split() and headers and is_bare_ack(headers):
            key, seq = ("probe", verdict.netns, headers.flow), headers.tcp_seq or 0
            if verdict.subcause == PROBE.subcause:
                memory.keep(key, (seq, verdict._replace(evidence=())))
            elif not verdict.evidence and isinstance(earlier := memory.recall(key), tuple):
                # The window may have opened a little in between.
                packet.verdict = earlier[1] if (seq - earlier[0]) % (1 << 32) < 1 << 20 else verdict


# A segment that is handled on another CPU, or takes another queue, may overtake an ACK.

_ACKNOWLEDGED = Evidence(
    "tcp_send_dupack", ack="skb.cb(tcp_skb_cb).ack_seq", unacknowledged="sk(tcp_sock).snd_una"
)
LATE_ACK = Cause(
    "tcp-duplicate",
    "as a late ACK",
    "A later segment has overtaken it, so it says nothing new.",
    subcause="late-ack",
    reasons="TCP_RFC7323_PAWS_ACK",
)


@explains(near="tcp_send_dupack", reasons="TCP_RFC7323_PAWS", needs=[DUPLICATE_ACK, _ACKNOWLEDGED], rank=-1)
def as_a_late_ack(case: Case) -> Diagnosis | None:
    """Newer kernels have a reason of its own for one that data overtook, but not for one that an ACK did."""
    if not is_bare_ack(case.headers):
        return None
    sent, seen = case.last(DUPLICATE_ACK), case.last(_ACKNOWLEDGED)
    if not sent or not seen:
        return None
    behind = ((sent.expected - sent.seq) % (1 << 32), (seen.unacknowledged - seen.ack) % (1 << 32))
    return LATE_ACK() if 0 < max(behind) < 1 << 31 else None


@explains(near="tcp_send_dupack", reasons="TCP_RFC7323_PAWS", needs=[DUPLICATE_ACK], rank=-1)
def as_overtaken_by_its_retransmission(case: Case) -> Diagnosis | None:
    """TCP tests the timestamp first, so that is the reason also for data that it has already."""
    if not (headers := case.headers) or not (seen := case.last(DUPLICATE_ACK)):
        return None
    size = headers.payload_length + bool(headers.tcp_flags & FIN)
    return DUPLICATE() if 0 < size <= (seen.expected - seen.seq) % (1 << 32) < 1 << 31 else None


@routine
def was_overtaken(case: Case, diagnosis: Diagnosis) -> bool:
    """In TIME-WAIT, nothing is left to acknowledge."""
    return diagnosis.cause is LATE_ACK or (case.reason == OLD_IN_TIME_WAIT and is_bare_ack(case.headers))


# TCP sends a segment again if its ACK is slow to come, as it is from a busy host.

_RECEIVED = Evidence(
    "tcp_drop_reason tcp_send_dupack",  # a kernel may have inlined the first
    seq="skb.cb(tcp_skb_cb).seq",
    end_seq="skb.cb(tcp_skb_cb).end_seq",
    expected="sk(tcp_sock).rcv_nxt",
    received="sk(tcp_sock).bytes_received",
)
_ALL_PRESENT = NameSet("TCP_OLD_DATA TCP_OFOMERGE TCP_OFO_DROP")  # TCP has compared it with what it holds


def _had_arrived(case: Case) -> bool:
    """To TCP, half of all sequence numbers are old. Only those from the peer's SYN on have arrived."""
    if not case.headers or case.headers.tcp_flags & RST or not (seen := case.last(_RECEIVED)):
        return False
    start, end = ((seen.expected - each) % (1 << 32) for each in (seen.seq, seen.end_seq))
    if case.headers.tcp_flags & SYN:
        return bool(end < start == seen.received + 1)
    return bool(end <= start <= min(seen.received, 1 << 31))


@explains(near="tcp_drop_reason", reasons="TCP_INVALID_SYN", needs=[_RECEIVED])
def as_the_connections_own_syn_again(case: Case) -> Diagnosis | None:
    return DUPLICATE() if _had_arrived(case) else None


@routine
def repeats_what_has_arrived(case: Case, diagnosis: Diagnosis) -> bool:
    if diagnosis.cause is REPEATED_SYN:
        return bool(case.headers and not case.headers.payload_length)
    if diagnosis.cause is DUPLICATE or case.reason == "TCP_CLOSE":
        return case.reason in _ALL_PRESENT or _had_arrived(case)
    return False


def was_resent_in_vain(packet: Packet) -> bool:
    """Each such drop is routine, but many are a finding, and they belong in the story of a real loss."""
    verdict, headers = packet.verdict, packet.last_headers
    if verdict.cause != DUPLICATE.name or verdict.subcause not in (None, REPEATED_SYN.subcause):
        return False
    return not is_bare_ack(headers) and not is_bare_ack(headers, 1)  # those are probes


# Error queues.

# These free an entry if the queue is full.
_QUEUES_ERROR = NameSet("*_icmp_error *_local_error *_tx_timestamp* *tstamp_tx*")


@routine
def lay_in_an_error_queue(case: Case, _: Diagnosis) -> bool:
    """An ICMP error or a timestamp that the process did not read before it closed its socket."""
    is_purged = case.reason in CLEANUP_REASONS and "sock_queue_err_skb" in case.tail
    return (is_purged and case.place not in _QUEUES_ERROR) or case.place == "skb_errqueue_purge"
