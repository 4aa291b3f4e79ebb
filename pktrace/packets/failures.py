"""A socket's failure, as `pktrace watch` records it, with names."""

from __future__ import annotations

import socket

from pktrace import abi
from pktrace.forms import text
from pktrace.model import Flow, Process, SocketFailure
from pktrace.packets.headers import icmp_message
from pktrace.packets.logs import checked_time
from pktrace.packets.tables import Tables


def failure_of(event: abi.FailureEvent, host: str, clock_offset: int, tables: Tables) -> SocketFailure:
    is_ipv4, is_icmp = event.family == socket.AF_INET, event.what == abi.FAILURE_ICMP

    def address(raw: bytes) -> str:
        return socket.inet_ntoa(raw[:4]) if is_ipv4 else socket.inet_ntop(socket.AF_INET6, raw)

    proto = "tcp" if event.protocol == socket.IPPROTO_TCP else "udp"
    icmp = socket.IPPROTO_ICMP if is_ipv4 else socket.IPPROTO_ICMPV6
    return SocketFailure(
        host=host,
        time_ns=checked_time(event.time + clock_offset),
        netns=tables.namespace(event.netns, event.netns_cookie),
        dev=text(event.dev) or None,
        flow=Flow(proto, address(event.address), event.port, address(event.peer_address), event.peer_port),
        process=Process(event.pid, text(event.comm)) if event.pid else None,
        router=address(event.router) if is_icmp else None,
        message=icmp_message(event.icmp_type, event.icmp_code, icmp) if is_icmp else None,
        answerer=tables.namespace(event.answerer, event.answerer_cookie) if event.answerer else None,
        socket=event,
    )
