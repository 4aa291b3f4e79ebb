"""The bytes inside EVENTS and WAITING records. bpf/records.h is the other side, and a test compares them."""

from __future__ import annotations

from struct import Struct

RING_HEADER = Struct("<II")  # before each event: its length. The next starts at a multiple of 8.

EVENT_PACKET, EVENT_RETURN, EVENT_DETAIL, EVENT_RULE = range(1, 5)
EVENT_NEW_RULE, EVENT_NAMESPACE, EVENT_SOCKET, EVENT_SYMBOL, EVENT_RESCAN, EVENT_WAKE = range(16, 22)
END_NOT_YET, END_CONSUMED, END_DROPPED, END_FREED, END_REUSED, END_XDP = range(6)
RELATION_NONE, RELATION_COPY, RELATION_FRAGMENT, RELATION_SEGMENT = range(4)
PACKET_MATCHED, PACKET_INCOMPLETE, PACKET_INHERITED = 1, 2, 4
NOTE_PLACE, NOTE_HEADERS, NOTE_SENDER, NOTE_READER, NOTE_SOCKET, NOTE_DROP = range(1, 7)
NOTE_MERGE, NOTE_ANSWERS, NOTE_ANSWERED, NOTE_PROGRAM, NOTE_XTABLES = range(7, 12)
DETAIL_STACK, DETAIL_META, DETAIL_SKB, DETAIL_SHARED_INFO = range(4)
DETAIL_CB, DETAIL_CONNTRACK, DETAIL_FIELDS, DETAIL_FRAME = range(4, 8)
FIELD_SIZE = 32

# kind, ending, relation, flags, hops, notes_size, headers_size, first_hop, children, parent_hop, id, root,
# parent, time
PACKET = Struct("<BBBBHHHHHHQQQQ")
HOP = Struct("<HHI")  # function, length, time
NOTE = Struct("<BBH")  # kind, words, hops

# What follows a NOTE.
PLACE = Struct("<IQ16sIHH")  # netns, netns_cookie, dev, mark, cpu, length_high
PROCESS = Struct("<I16s")  # pid, comm
LINK = Struct("<4xQ")  # id
PROGRAM = Struct("<I")  # result
XTABLES = Struct("<BB2x16s")  # family, hook, table
HEADERS = Struct("<IHBB")  # length, captured, has_link, outbound; then the frame
# inode, family, type, protocol, port, address, state, accept_queue_full, pid, comm
SOCKET = Struct("<IHHHH16sBB2xI16s")
DROP = Struct("<IQIhBx")  # reason, location, mtu, route_error, forwarding

RETURN = Struct("<BxHIQQ")  # kind, hop, id, value, time
DETAIL = Struct("<BBHI")  # kind, detail, hop, id; then the data
META = Struct("<IIHH")  # ifindex, mtu, protocol, pkt_type
CONNTRACK = Struct("<II")  # state, status
RULE = Struct("<BBBBIQQQ")  # kind, family, hook, policy, generation, id, netns_cookie, handle; then names
NAMESPACE_EVENT = Struct("<B3xIQ")  # kind, inode, cookie
SOCKET_EVENT = Struct("<B3xI")  # kind, inode
SYMBOL_EVENT = Struct("<B7xQ96s")  # kind, address, name

FAMILIES = {1: "inet", 2: "ip", 3: "arp", 5: "netdev", 7: "bridge", 10: "ip6"}  # netfilter's


def text(raw: bytes) -> str:
    """A C string from the kernel."""
    return raw.partition(b"\0")[0].decode(errors="backslashreplace")


def rule_key(netns_cookie: int, generation: int, family: int, table: str, handle: int) -> str:
    """Where the table `rules` has a rule's text. Within one generation, a handle has one meaning."""
    return f"{netns_cookie} {generation} {family} {handle} {table}"
