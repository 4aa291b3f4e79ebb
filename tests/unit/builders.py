"""Model objects for tests, built without a kernel.

A path is written as text: `"client eth0: ip_output veth_xmit | router left: ip_rcv"`, with `-` for no device.
"""

import os
import shutil
import socket
import struct
import unicodedata

import pytest

from pktrace import typed
from pktrace.filter.parse import parse
from pktrace.model import (
    Call,
    Family,
    Flow,
    Header,
    Headers,
    Hop,
    Leg,
    Link,
    Packet,
    Process,
    Rule,
    Socket,
    Summary,
    Verdict,
)
from pktrace.output.text.narrator import Narrator
from pktrace.packets.totals import Totals
from pktrace.wire import FLAG_LETTERS, Message

START_NS = 1_798_207_327_113_204_118  # 2026-12-25T14:02:07.113204118Z
HOSTILE = "\x1b]0;x\x07\x9b2J\u202e</script><img src=x onerror=alert(1)>&\"'\n\x00\udc80"

WEB = Flow("tcp", "10.0.1.2", 40312, "10.0.2.2", 80)
DNS = Flow("udp", "10.0.1.2", 40400, "10.0.2.2", 53)
ARP = Flow("arp", "10.0.1.2", None, "10.0.1.1", None)
CURL = Process(812, "curl")

_OUT = """ip_finish_output __ip_finish_output ip_finish_output2 __dev_queue_xmit qdisc_pkt_len_init
    netdev_core_pick_tx validate_xmit_skb netif_skb_features passthru_features_check skb_network_protocol
    skb_csum_hwoffload_help validate_xmit_xfrm dev_hard_start_xmit veth_xmit skb_clone_tx_timestamp
    __dev_forward_skb __dev_forward_skb2 skb_scrub_packet eth_type_trans"""
_IN = """__netif_rx netif_rx_internal enqueue_to_backlog __netif_receive_skb __netif_receive_skb_one_core
    ip_rcv ip_rcv_core ip_rcv_finish_core ip_route_input_noref ip_route_input_slow fib_validate_source"""
_FREE = "skb_release_head_state skb_release_data skb_free_head kfree_skbmem"
LEAVING = f"client -: __ip_local_out ip_local_out | client eth0: ip_output {_OUT}"
TO_ROUTER = f"{LEAVING} | router left: {_IN} ip_forward"
DROPPED_PATH = f"{TO_ROUTER} nf_hook_slow nft_do_chain_inet nft_do_chain sk_skb_reason_drop {_FREE}"
ARRIVING = f"""server eth0: {_IN} ip_local_deliver ip_local_deliver_finish ip_protocol_deliver_rcu
    raw_local_deliver tcp_v4_rcv sk_filter_trim_cap security_sock_rcv_skb tcp_v4_fill_cb
    | server -: tcp_v4_do_rcv tcp_rcv_state_process tcp_conn_request consume_skb {_FREE}"""
DELIVERED_PATH = f"{TO_ROUTER} ip_forward_finish | router right: ip_output {_OUT} | {ARRIVING}"

DELIVERED = Verdict(
    "delivered",
    "server",
    "tcp_v4_do_rcv",
    headline="to tcp 10.0.2.2:80, nginx[7]",
    explanation="A socket took it.",
    socket=Socket("tcp", "10.0.2.2", 80, 5150, "listen", Process(7, "nginx")),
)
FIREWALLED = Verdict(
    "dropped",
    "router",
    "nf_hook_slow",
    reason="NETFILTER_DROP",
    cause="firewall-rule",
    explanation="A firewall rule dropped it.",
    headline="by the firewall",
    check="nft -a list chain inet fw web",
    rule=Rule("inet", "fw", "web", 7, "tcp dport 80 drop", jumps=("forward", "web"), hook="forward"),
)
NO_ROUTE = Verdict(
    "dropped",
    "router",
    "ip_error",
    "IP_INNOROUTES",
    "no-route",
    True,
    "No route leads there.",
    "for lack of a route",
)
ROUTINE = Verdict("dropped", "server", "ip6_mc_input", cause="not-subscribed", check="ip maddr", routine=True)
SPLIT = Verdict("split", "client", headline="into its clones")
SENT = Verdict("sent", "client", "veth_xmit", dev="eth0", headline="through eth0")
PENDING = Verdict("pending", "client", "neigh_resolve_output", headline="waiting for the neighbour's address")


def headers(flow=WEB, info=None, *, ip_id=1, seq=1000, payload=0, ttl=64, **more):
    """Headers with a real frame for IPv4 TCP and UDP, cut after the transport header."""
    tcp = flow.proto == "tcp"
    frame = bytes(12) + b"\x08\x00"
    if flow.proto in ("tcp", "udp") and "." in flow.src:
        if tcp:
            transport = struct.pack("!HHIIBBHHH", flow.sport, flow.dport, seq, 0, 0x50, 2, 512, 0, 0)
        else:
            transport = struct.pack("!HHHH", flow.sport, flow.dport, 8 + payload, 0)
        frame += struct.pack("!BxHHxxBBxx", 0x45, 20 + len(transport) + payload, ip_id, ttl, 6 if tcp else 17)
        frame += socket.inet_aton(flow.src) + socket.inet_aton(flow.dst) + transport
    if info is None:
        info = "S" if tcp else ""
    numbers = {"ttl": ttl, "ip_id": ip_id, "tcp_seq": seq if tcp else None, "tcp_ack": 0 if tcp else None}
    numbers["transport_at"] = 34 if len(frame) > 34 else 0
    said = {"tcp_flags": FLAG_LETTERS.index(info)} if tcp else {"message": Message(info) if info else None}
    return Headers(
        flow, frame, False, len(frame) + payload, payload_length=payload, **said, **numbers
    )._replace(**more)


def legs(path):
    built = []
    start = 0
    for part in filter(str.strip, path.split("|")):
        place, _, functions = part.partition(": ")
        netns, dev = (None if name == "-" else name for name in place.split())
        built.append(Leg(netns, dev, start, tuple(functions.split())))
        start += len(built[-1].functions)
    return tuple(built)


def packet(number=1, path=DELIVERED_PATH, verdict=DELIVERED, *, flow=WEB, step_ns=500, **fields):
    """A packet whose hops are `step_ns` apart."""
    built = legs(path) if isinstance(path, str) else path
    places = [(leg, function) for leg in built for function in leg.functions]
    hops = [
        Hop(index * step_ns, function, leg.netns, 4026532201, leg.dev, 0, len=60)
        for index, (leg, function) in enumerate(places)
    ]
    fields.setdefault("headers", headers(flow) if flow else None)
    defaults = {
        "host": "node1",
        "time_ns": START_NS,
        "matched": True,
        "complete": True,
        "hops": hops,
        "offsets_ns": [hop.offset_ns for hop in hops],
        "last_headers": fields["headers"],
    }
    return Packet(id=number, verdict=verdict, legs=built, **{**defaults, **fields})


def family(*arguments, waiting=False, **fields):
    """A family of one packet."""
    return Family([packet(*arguments, **fields)], waiting)


def dropped(number=1, **fields):
    return family(number, DROPPED_PATH, FIREWALLED, **fields)


def routine(number=1, **fields):
    return family(number, verdict=ROUTINE, **fields)


def solicitation(number, cause, kind="solicits-for", **fields):
    """With the kind `answers`, the reply to one."""
    return family(
        number, flow=ARP, matched=False, context="solicitation", links=(Link(kind, cause),), **fields
    )


def reply(number, request=WEB, verdict=FIREWALLED, **fields):
    """One that ended before it was translated back."""
    flow = Flow(request.proto, request.dst, request.dport, request.src, request.sport)
    return family(number, verdict=verdict, flow=flow, matched=False, context="reply", **fields)


def call(flow=WEB, *, process=CURL, time_ns=START_NS, **verdict):
    failed = NO_ROUTE._replace(**{"kind": "failed", "reason": None, "check": "ip route", **verdict})
    made_up = headers(flow._replace(src="0.0.0.0", sport=0))
    return Call("node1", time_ns, "connect", "ENETUNREACH", process, made_up, failed)


def hostile_family(number=1):
    """A drop with HOSTILE in every string that the traced host can choose."""
    process = Process(1, HOSTILE)
    verdict = Verdict(
        *("dropped", HOSTILE, HOSTILE, HOSTILE, HOSTILE, True, HOSTILE, HOSTILE, HOSTILE, HOSTILE),
        rule=Rule(HOSTILE, HOSTILE, HOSTILE, 1, HOSTILE, jumps=(HOSTILE,)),
        socket=Socket(HOSTILE, HOSTILE, 1, 1, HOSTILE, process),
    )
    seen = headers()._replace(flow=Flow(HOSTILE, HOSTILE, 1, HOSTILE, 2))
    path = (Leg(HOSTILE, HOSTILE, 0, (HOSTILE,)),)
    built = family(number, path, verdict, headers=seen, sender=process, host=HOSTILE)
    built.packets[0].hops[0].detail = {HOSTILE: HOSTILE, "stack": [HOSTILE]}
    return built


def header(host="node1", **fields):
    fields = {"filter_tree": typed.plain(parse("tcp port 80"), tagged=True), **fields}
    return Header(host, "7.3.4", "tcp port 80", "tracing-multi", 1853, 1716, START_NS, **fields)


def summary(**fields):
    return Summary("tracing-multi", 1853, 1716, **fields)


def trace(*events, **summary_fields):
    """`events` between a header and a summary that counts them."""
    totals = Totals()
    return [each for event in (header(), *events, summary(**summary_fields)) for each in totals.feed(event)]


def play(output, events):
    for event in events:
        output.handle(event)
    return output


def controls(text):
    """The characters in `text`, but for newlines, that a terminal would act on or that cannot be encoded."""
    return {char for char in text if unicodedata.category(char) in ("Cc", "Cf", "Cs")} - {"\n"}


def program(name):
    """The path of a program that checks an output. Without it the test is skipped, except in CI."""
    path = shutil.which(name)
    if path is None:
        (pytest.fail if os.environ.get("PKTRACE_NO_SKIPS") else pytest.skip)(f"{name} is not installed")
    return path


def story(family):
    """One family, told without reference to any other."""
    narrator = Narrator()
    narrator.name_hosts = len({packet.host for packet in family.packets}) > 1
    return narrator.tell(family)
