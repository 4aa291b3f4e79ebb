"""The protocols' own numbers and messages, as the analysis decides on them."""

from __future__ import annotations

from enum import Enum

FIN, SYN, RST, PSH, ACK = 1, 2, 4, 8, 16  # TCP's flags
CONTROL = FIN | SYN | RST | ACK  # those that say what a segment is for. ECN's and PSH come and go
FLAG_LETTERS = [
    "".join(flag for bit, flag in enumerate("FSRPAUEC") if byte >> bit & 1) for byte in range(256)
]
DHCP_CLIENT_PORT = 68


class Message(Enum):
    """Of ARP, ICMP or ICMPv6. The values are the words that the outputs use."""

    ARP_REQUEST = "who-has"
    ARP_REPLY = "is-at"
    ECHO_REQUEST = "echo-request"
    ECHO_REPLY = "echo-reply"
    TIMESTAMP_REQUEST = "timestamp-request"
    TIMESTAMP_REPLY = "timestamp-reply"
    REDIRECT = "redirect"
    MLD_QUERY = "mld-query"
    MLD_REPORT = "mld-report"
    MLD_DONE = "mld-done"
    ROUTER_SOLICITATION = "router-solicitation"
    ROUTER_ADVERTISEMENT = "router-advertisement"
    NEIGHBOUR_SOLICITATION = "neighbour-solicitation"
    NEIGHBOUR_ADVERTISEMENT = "neighbour-advertisement"
    # Errors, which quote a packet:
    UNREACHABLE = "dest-unreach"
    NETWORK_UNREACHABLE = "network-unreachable"
    HOST_UNREACHABLE = "host-unreachable"
    PROTOCOL_UNREACHABLE = "protocol-unreachable"
    PORT_UNREACHABLE = "port-unreachable"
    NETWORK_PROHIBITED = "network-prohibited"
    HOST_PROHIBITED = "host-prohibited"
    PROHIBITED = "communication-prohibited"
    FRAGMENTATION_NEEDED = "fragmentation-needed"
    PACKET_TOO_BIG = "packet-too-big"
    TIME_EXCEEDED = "time-exceeded"
    PARAMETER_PROBLEM = "parameter-problem"
    # Shown by their type's number:
    MULTICAST_ROUTER_DISCOVERY = "multicast-router-discovery"
    OTHER = "other"

    __hash__ = object.__hash__  # an Enum's own runs Python code

    @property
    def is_error(self) -> bool:
        return self in _ERRORS


_ALL = list(Message)
_ERRORS = frozenset(_ALL[_ALL.index(Message.UNREACHABLE) : _ALL.index(Message.PARAMETER_PROBLEM) + 1])
PINGS = (Message.ECHO_REQUEST, Message.ECHO_REPLY)
SOLICITATIONS = (Message.ARP_REQUEST, Message.NEIGHBOUR_SOLICITATION)
TOO_BIG = (Message.FRAGMENTATION_NEEDED, Message.PACKET_TOO_BIG)
UNNAMED = (Message.MULTICAST_ROUTER_DISCOVERY, Message.OTHER)
