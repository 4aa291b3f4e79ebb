"""What is read of a payload before it is cut off: the same as bpf/payload.h and bpf/headers.h read."""

from __future__ import annotations

import re

from pktrace.model import Code, Headers
from pktrace.packets.codes import DHCP, HTTP_STATUS, TLS_ALERT
from pktrace.packets.headers import inner, quoted, tcp_header_size
from pktrace.wire import Message

_STATUS = re.compile(rb"HTTP/1\.[01] ([1-5][0-9][0-9])[ \r]")
# TLS 1.3 may put a dummy record before it, for middleboxes.
_FATAL_ALERT = re.compile(rb"(?:\x14\x03[\0-\4]\0\x01.)?\x15\x03[\0-\4]\0\x02\x02(.)", re.DOTALL)
_DHCP_PORTS, _DHCP_COOKIE_AT, _DHCP_COOKIE = (67, 68), 236, bytes((99, 130, 83, 99))
_DHCP_PAD, _DHCP_TYPE, _DHCP_END = 0, 53, 255
_DNS_HEADER_SIZE, _ARP_SIZE, _LINK_SIZE = 12, 28, 14
_WITH_A_TARGET = (Message.NEIGHBOUR_SOLICITATION, Message.NEIGHBOUR_ADVERTISEMENT)
_SIZES = {"udp": 8, "udplite": 8, "icmp": 8, "icmpv6": 8, "esp": 8, "igmp": 8, "sctp": 12, "tcp": 8, "gre": 4}


def end_of_headers(headers: Headers) -> int:
    """Where the payload begins in the frame. A DNS question and an error's quoted headers come before it."""
    at, frame = headers.transport_at, headers.frame
    if headers.tcp_seq is not None:
        return at + max(tcp_header_size(headers), 20)
    if not at:
        return _LINK_SIZE + 4 * (headers.vlan is not None) + _ARP_SIZE * (headers.flow.proto == "arp")
    if headers.fragment_at:
        return at
    if headers.inner:
        return end_of_headers(inner(headers))
    if headers.dns:
        at += 8 + _DNS_HEADER_SIZE
        while headers.dns.name and at < len(frame) and 0 < frame[at] < 64:
            at += 1 + frame[at]
        return at + 3 * bool(headers.dns.name)
    if headers.message and (about := quoted(headers)):
        return min(end_of_headers(about._replace(message=None)), headers.length)
    return at + (24 if headers.message in _WITH_A_TARGET else _SIZES.get(headers.flow.proto, 0))


def code_in(headers: Headers, end: int, *, starts_a_turn: bool) -> Code | None:
    """`headers` are those inside any tunnel. Only the start of a turn can be that of a response."""
    flow, payload = headers.flow, headers.frame[end : end + headers.payload_length]
    if headers.tcp_seq is not None:
        if starts_a_turn and (status := _STATUS.match(payload)):
            return Code(HTTP_STATUS, int(status[1]))
        alert = _FATAL_ALERT.fullmatch(payload) if len(payload) == headers.payload_length else None
        return Code(TLS_ALERT, alert[1][0]) if alert else None
    if flow.proto == "udp" and flow.sport in _DHCP_PORTS and flow.dport in _DHCP_PORTS:
        return _dhcp_type(payload)
    return None


def _dhcp_type(message: bytes) -> Code | None:
    at = _DHCP_COOKIE_AT + len(_DHCP_COOKIE)
    if message[_DHCP_COOKIE_AT:at] != _DHCP_COOKIE or message[0] not in (1, 2):
        return None
    while at + 3 <= len(message) and message[at] != _DHCP_END:
        if message[at] == _DHCP_TYPE:
            return Code(DHCP, message[at + 2]) if message[at + 1] == 1 else None
        at += 1 if message[at] == _DHCP_PAD else 2 + message[at + 1]
    return None
