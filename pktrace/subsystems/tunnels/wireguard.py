"""WireGuard. It frees what it refuses as if all were well, so the last step tells which check failed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from pktrace.kernel.host import run_tool
from pktrace.model import Packet, Verdict, spoken
from pktrace.subsystems.framework.case import Case
from pktrace.subsystems.framework.declarations import (
    CUTS,
    MILESTONES,
    NO_REASON,
    UNWRAPS,
    WRAPS,
    Cause,
    Consulted,
    Diagnosis,
    Evidence,
    only_with,
    question,
    role,
    stage,
)
from pktrace.subsystems.framework.rules import Memory, Need, describes, explains, reviews
from pktrace.words import endpoint

# A filter for what is inside the tunnel has to see the packet before WireGuard can refuse its source.
role("GATE_NETWORK", "wg_allowedips_lookup_src")
role("GATE_HANDSHAKE", "wg_socket_send_skb_to_peer")
role("RESOLVE", "wg_socket_set_peer_endpoint_from_skb")
stage("network", "wg_receive")
stage("kernel", "wg_receive_handshake_packet wg_socket_set_peer_endpoint_from_skb")  # clang inlines the first
WRAPS.add("wg_xmit")
UNWRAPS.add("wg_packet_receive wg_receive")
MILESTONES.add("wg_xmit")

_FINDS_PEER = Consulted("wg_allowedips_lookup_dst")
_ENCRYPTS = Consulted("encrypt_packet wg_prev_queue_enqueue")
_QUEUES = Consulted("wg_prev_queue_enqueue")
_DECRYPTS = Consulted("decrypt_packet")
_READS_CIPHERTEXT = Consulted("skb_to_sgvec")
_TRIMS_TAG = Consulted("skb_push")  # after a good decryption, to get at the whole packet
only_with("skb_to_sgvec skb_push", loaded="wg_packet_receive")
_IS_AUTHENTIC = Consulted("wg_socket_endpoint_from_skb")
_TAKES_HANDSHAKE = Consulted("wg_socket_set_peer_endpoint_from_skb")
_ANSWERS_WITH_COOKIE = Consulted("wg_packet_send_handshake_cookie")
_INITIATION, _RESPONSE, _DATA = 1, 2, 4
_HANDSHAKE_SIZES = {_INITIATION: 148, _RESPONSE: 92, 3: 64}
_KEEPALIVE_SIZE = 32
_AF_INET6 = 10
AWAITING = "awaiting-handshake"

SENDS = Evidence("wg_xmit", silent=True, device="dev.name")
SENDS_MESSAGE = Evidence(
    "wg_socket_send_skb_to_peer",
    device="peer.device.dev.name",
    endpoint_family="peer.endpoint.addr4.sin_family",
    endpoint_ipv4="peer.endpoint.addr4.sin_addr as ipv4",
    endpoint_ipv6="peer.endpoint.addr6.sin6_addr as ipv6",
    endpoint_port="peer.endpoint.addr4.sin_port",
    socket_netns="peer.device.creating_net.ns.inum",
)
# The data still begin with the UDP header, so the message's type lies where a data message has its counter.
ARRIVES = Evidence(
    "wg_packet_receive",
    silent=True,
    device="wg.dev.name",
    # Only the four bytes after the UDP header. A path has no offsets, but this struct has a field there.
    type="skb.data(nlmsghdr).nlmsg_seq",
)
SOURCE = Evidence("wg_allowedips_lookup_src", silent=True, device="skb.dev.name")
HANDSHAKE_MAC = Evidence("wg_cookie_validate_packet", mac_state="return")

WIREGUARD = Cause(
    "wireguard",
    "by WireGuard",
    "No peer allows its address, or the peer has no endpoint or no key yet.",
    "wg show",
    places="wg_xmit",
)


def _refusal(subcause: str, explanation: str, check: str = "wg show {dev}") -> Cause:
    return WIREGUARD.variant(subcause, explanation, check, headline="by WireGuard on {dev}")


_ALLOWED = "wg show {dev} allowed-ips"
NO_PEER = _refusal("no-peer", "{dst} is not in the AllowedIPs of any peer of {dev}.", _ALLOWED)
NO_ENDPOINT = _refusal(
    "no-endpoint", "The peer for {dst}, {peer}, has no Endpoint, and has not been heard from."
)
NOT_IP = _refusal("not-ip", "It is not a whole IPv4 or IPv6 packet, and the tunnel carries nothing else.")
NO_ROUTE = _refusal(
    "endpoint-unreachable",
    "No route leads to the peer's endpoint{endpoint}.",
    "wg show {dev} endpoints; ip route show table all; ip -6 route show table all",
)
NO_HANDSHAKE = _refusal(
    "no-handshake",
    "It waited for a handshake with its peer until WireGuard gave up, or its peer or device was removed.",
)
TOO_MANY_WAITING = _refusal(
    "handshake-queue-full",
    "No handshake with its peer has completed, and newer packets pushed it out of the 128 that may wait.",
)
WRONG_SOURCE = _refusal(
    "source-not-allowed", "Its source, {src}, is not in the AllowedIPs of the peer that sent it.", _ALLOWED
)
NOT_WIREGUARD = _refusal("not-wireguard", "It came to the port of {dev}, but is no WireGuard message.")
UNKNOWN_SESSION = _refusal(
    "unknown-session",
    "It belongs to no session that {dev} has, as after a restart. The sender shakes hands again within 15 s.",
)
EXPIRED = _refusal("key-expired", "Its session's key has expired, and no newer handshake has completed.")
FORGED = _refusal("decryption-failed", "It failed authentication: it was changed on the way, or forged.")
REPLAYED = _refusal("replay", "Its counter was seen before or is too old: it is a duplicate, or very late.")
WRONG_KEY = _refusal(
    "wrong-public-key",
    "This handshake is not meant for the public key of {dev}: {src} has another one for this peer.",
    "wg show {dev} public-key",
)
UNKNOWN_PEER = _refusal(
    "unknown-peer",
    "The public key of {src} is not that of any peer of {dev}, or its clock has gone back.",
    "wg show {dev} peers",
)
BAD_RESPONSE = _refusal(
    "bad-response",
    "This response fits no handshake that {dev} has begun: the preshared keys differ, or two crossed.",
)


class Peer(NamedTuple):
    key: str  # empty if there is no such peer
    has_endpoint: bool


@question(Peer)
def wireguard_peer(device: str, address: str) -> Peer | None:
    """The one whose AllowedIPs hold the address. Other listings than these two have secret keys."""
    from ipaddress import ip_address, ip_network

    allowed, endpoints = (run_tool("wg", "show", device, what) for what in ("allowed-ips", "endpoints"))
    if allowed is None or endpoints is None or device in ("all", "interfaces"):
        return None
    try:
        ranges = [
            (ip_network(word), words[0])
            for words in map(str.split, allowed.splitlines())
            for word in words[1:]
            if "/" in word
        ]
        fitting = [(network.prefixlen, key) for network, key in ranges if ip_address(address) in network]
    except ValueError:
        return None
    key = max(fitting)[1] if fitting else ""
    return Peer(key, f"{key}\t(none)" not in endpoints)


def _waits_for_a_key(case: Case) -> bool:
    """Even if hops were skipped: one that is still there, and has not been seen to leave, is not sent."""
    if not _FINDS_PEER.any_of(case.tail) or CUTS.any_of(case.tail):
        return False
    return not _ENCRYPTS.any_of(case.tail) if case.alive else case.lacks(_ENCRYPTS)


@explains(
    near="wg_xmit", reasons=f"{NO_REASON} QUEUE_PURGE", needs=[SENDS, _FINDS_PEER, _ENCRYPTS], silent=True
)
def on_its_way_out(case: Case) -> Diagnosis | None:
    if case.alive or not (seen := case.last(SENDS)):
        return None
    if not case.drop:
        return TOO_MANY_WAITING(dev=seen.device) if _waits_for_a_key(case) else None
    if case.place == "wg_packet_purge_staged_packets":
        return NO_HANDSHAKE(dev=seen.device)
    if case.place != "wg_xmit":
        return None
    if case.lacks(_FINDS_PEER):
        return NOT_IP(dev=seen.device)
    peer = case.ask(wireguard_peer, seen.device, case.flow.dst)
    if peer and not peer.key:
        return NO_PEER(dev=seen.device)
    return NO_ENDPOINT(dev=seen.device, peer=peer.key) if peer and not peer.has_endpoint else None


@explains(near="wg_xmit wg_socket_send_skb_to_peer", reasons=NO_REASON)
def for_its_endpoint(case: Case) -> Diagnosis | None:
    """An older recording does not have the endpoint."""
    if case.place not in ("send4", "send6"):
        return None
    if not (seen := case.last(SENDS_MESSAGE)):
        return NO_ROUTE(dev=sent.device, endpoint="") if (sent := case.last(SENDS)) else None
    address = seen.endpoint_ipv6 if seen.endpoint_family == _AF_INET6 else seen.endpoint_ipv4
    is_moved = case.trail.places[-1].netns_inode not in (None, seen.socket_netns)
    more = "The device's socket, and so that route, is in the namespace where the device was made."
    return NO_ROUTE(dev=seen.device, endpoint=f", {address}", more=more * is_moved)


@explains(near="wg_packet_purge_staged_packets", rank=1)
def as_a_segment_that_waited(case: Case) -> Diagnosis:
    return NO_HANDSHAKE()


@describes(near="wg_xmit")
def as_waiting_for_a_handshake(case: Case, verdict: Verdict) -> Verdict | None:
    if not case.alive or not case.last(SENDS) or not _waits_for_a_key(case):
        return None
    case.consulted.clear()
    return verdict._replace(
        kind="pending",
        cause=AWAITING,
        headline=case.say("waiting for a WireGuard handshake on {dev}"),
        explanation="WireGuard tries one every five seconds. "
        "If none completes, the endpoint is out of reach or a key is wrong.",
        check=case.command("wg show {dev}"),
    )


@explains(near="wg_allowedips_lookup_src", reasons=NO_REASON, needs=[SOURCE], silent=True)
def for_its_source(case: Case) -> Diagnosis | None:
    """A packet that passes this last check is given to GRO, where its next stage begins."""
    if case.alive or not (seen := case.last(SOURCE)):
        return None
    case.require_complete()
    return WRONG_SOURCE(dev=seen.device)


_DATA_STEPS: list[Need] = [ARRIVES, SOURCE, _QUEUES, _READS_CIPHERTEXT, _TRIMS_TAG, _IS_AUTHENTIC]


@explains(near="wg_packet_receive", reasons=NO_REASON, needs=_DATA_STEPS, silent=True)
def on_its_way_in(case: Case) -> Diagnosis | None:
    if case.alive or not case.lacks(SOURCE.functions) or not (seen := case.last(ARRIVES)) or not case.headers:
        return None
    size = case.headers.payload_length
    if case.lacks(_QUEUES):
        if _HANDSHAKE_SIZES.get(seen.type) == size:
            return None
        is_data = seen.type == _DATA and size >= _KEEPALIVE_SIZE
        return (UNKNOWN_SESSION if is_data else NOT_WIREGUARD)(dev=seen.device)
    if not case.lacks(_IS_AUTHENTIC):
        return NOT_IP(dev=seen.device) if size > _KEEPALIVE_SIZE else None
    if (read_at := case.latest(_READS_CIPHERTEXT, seen.at)) is None:
        return None
    return (FORGED if case.lacks(_TRIMS_TAG, read_at) else REPLAYED)(dev=seen.device)


@explains(near="wg_prev_queue_enqueue", reasons=NO_REASON, needs=[*_DATA_STEPS, _DECRYPTS], silent=True)
def for_its_key(case: Case) -> Diagnosis | None:
    """Decryption gives up on an expired key before it reads anything."""
    if case.alive or not (seen := case.last(ARRIVES)) or case.lacks(_DECRYPTS):
        return None
    return EXPIRED(dev=seen.device) if case.lacks(_READS_CIPHERTEXT, seen.at) else None


@explains(
    near="wg_cookie_validate_packet",
    reasons=NO_REASON,
    needs=[ARRIVES, HANDSHAKE_MAC, _TAKES_HANDSHAKE, _ANSWERS_WITH_COOKIE],
    silent=True,
)
def as_a_handshake(case: Case) -> Diagnosis | None:
    if case.alive or not case.lacks(_TAKES_HANDSHAKE) or not case.lacks(_ANSWERS_WITH_COOKIE):
        return None
    if not (seen := case.last(ARRIVES, since=0)) or not (mac := case.last(HANDSHAKE_MAC)):
        return None
    if mac.mac_state == 0:
        return WRONG_KEY(dev=seen.device)
    if mac.mac_state != 1:  # it has a cookie, so the device is under load
        return None
    return (UNKNOWN_PEER if seen.type == _INITIATION else BAD_RESPONSE)(dev=seen.device)


@describes(
    near="wg_socket_endpoint_from_skb wg_receive_handshake_packet wg_socket_set_peer_endpoint_from_skb"
)
def as_its_own_message(case: Case, verdict: Verdict) -> Verdict | None:
    if verdict.cause == "kernel":
        return verdict._replace(headline="to WireGuard, as a handshake")
    if verdict.cause == "freed" and case.headers and case.headers.payload_length == _KEEPALIVE_SIZE:
        return verdict._replace(kind="delivered", cause="kernel", headline="to WireGuard, as a keepalive")
    return None


def waiter_of(handshake: Packet) -> int | None:
    """The id of the oldest packet that waited for it."""
    return next((link.id for link in handshake.links if link.kind == "shakes-hands-for"), None)


def far_end_of(handshake: Packet) -> tuple[str | None, int | None, bool]:
    """The peer's address and port, and whether it comes from there. Without a route it has no headers."""
    if headers := handshake.headers:
        flow, is_response = headers.flow, headers.payload_length != _HANDSHAKE_SIZES[_INITIATION]
        return (flow.src, flow.sport, True) if is_response else (flow.dst, flow.dport, False)
    facts = {fact.name: fact.value for fact in handshake.verdict.evidence}
    address = facts.get("endpoint_ipv6" if facts.get("endpoint_family") == _AF_INET6 else "endpoint_ipv4")
    return (str(address), int(facts["endpoint_port"]), False) if address else (None, None, False)


class _Account(NamedTuple):
    time_ns: int
    text: str


_SILENT = "WireGuard ignores a key that it does not know, so the keys, the endpoint or the path is wrong."


@reviews
def tell_what_became_of_the_handshake(packets: Sequence[Packet], memory: Memory) -> None:
    if waiter := waiter_of(first := packets[0]):
        _tell_of_a_loop(packets)
        # A drop is reported late, and a response may end before its initiation does.
        earlier = memory.recall(key := ("handshake for", waiter))
        if not isinstance(earlier, _Account) or earlier.time_ns <= first.time_ns:
            memory.keep(key, _Account(first.time_ns, _fate_of(packets)))
    for packet in packets:
        verdict = packet.verdict
        if verdict.cause == AWAITING and not verdict.subcause:
            lead = ""
        elif verdict.subcause in (NO_HANDSHAKE.subcause, TOO_MANY_WAITING.subcause):
            lead = f"{verdict.explanation} "
        else:
            continue
        if isinstance(account := memory.recall(("handshake for", packet.id)), _Account) and account.text:
            packet.verdict = verdict._replace(explanation=lead + account.text)


def _tell_of_a_loop(handshake: Sequence[Packet]) -> None:
    """Its first device is the one that made it."""
    origin = next(((leg.netns, leg.dev) for leg in handshake[0].legs if leg.dev), None)
    for packet in handshake:
        verdict = packet.verdict
        if verdict.cause == AWAITING and (verdict.netns, verdict.dev) == origin and packet.last_headers:
            address, dev = packet.last_headers.flow.dst, verdict.dev
            packet.verdict = verdict._replace(
                subcause="endpoint-in-tunnel",
                headline=f"in its own tunnel, {dev}",
                explanation=f"The route to the peer's endpoint, {address}, leads into {dev} itself.",
            )


def _fate_of(handshake: Sequence[Packet]) -> str:
    """Empty if it has not failed, as far as is known."""
    address, port, is_response = far_end_of(handshake[0])
    name = f"{'The response to its' if is_response else 'Its'} handshake with {endpoint(address, port)}"
    for verdict in (packet.verdict for packet in handshake):
        netns, socket = spoken(verdict.netns), verdict.socket
        if verdict.kind == "dropped" and not verdict.routine:
            return f"{name} was dropped in {netns} {verdict.headline}".strip() + "."
        if verdict.kind == "sent" and is_response:
            return f"{name} left {netns} through {verdict.dev}, and was not seen to arrive."
        if verdict.kind == "sent":
            return f"{name} left {netns} through {verdict.dev}, and no response was seen. {_SILENT}"
        if verdict.cause in ("socket", "unread") and socket and socket.proto == "udp":
            reader = socket.process.comm if socket.process else "a program"
            return f"{name} reached {reader} in {netns}, not a WireGuard device of the kernel."
    return ""
