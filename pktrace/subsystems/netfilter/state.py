"""Those that keep an entry for each flow, and forget it when the flow is idle for long."""

from __future__ import annotations

import socket
import struct
from typing import NamedTuple

from pktrace.kernel.host import net_sysctl
from pktrace.subsystems.framework.declarations import Consulted, Question, question
from pktrace.subsystems.netfilter import conntrack

_IP_VS_SO_GET_TIMEOUT = 1158
_IPVS_TIMEOUTS = struct.Struct("3i")  # TCP, TCP after a FIN, UDP


class Timeout(NamedTuple):
    """`key` names it in the answer of its keeper's question. `change` is a command with {seconds}."""

    key: str
    name: str
    change: str = ""  # a sysctl needs none


class Keeper(NamedTuple):
    name: str
    looks_up: Consulted
    uses_an_entry: Consulted
    makes_an_entry: Consulted
    question: Question[dict[str, int]]
    timeouts: dict[str, Timeout]  # by the flow's state: tcp, half-closed, udp, udp-stream
    check: str

    def lacked_an_entry(self, functions: list[str]) -> bool:
        """For a packet of a flow that had one. `functions` are all its hops in one namespace."""
        if self.makes_an_entry.any_of(functions):
            return True
        return self.looks_up.any_of(functions) and not self.uses_an_entry.any_of(functions)


# A question is put only once, so these take the minute that they are for.


@question(dict[str, int])
def ipvs_timeouts(_minute: int) -> dict[str, int]:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        answer = handle.getsockopt(socket.IPPROTO_IP, _IP_VS_SO_GET_TIMEOUT, _IPVS_TIMEOUTS.size)
    tcp, _, udp = _IPVS_TIMEOUTS.unpack(answer)
    return {"tcp": tcp, "udp": udp}


@question(dict[str, int])
def conntrack_timeouts(_minute: int) -> dict[str, int] | None:
    try:
        return {each.key: net_sysctl(f"netfilter/{each.key}") for each in CONNTRACK.timeouts.values()}
    except ValueError:
        return None


def _sysctl(suffix: str) -> Timeout:
    name = f"nf_conntrack_{suffix}"
    return Timeout(name, name)


_IPVS_UDP = Timeout("udp", "the UDP timeout of IPVS", "ipvsadm --set 0 0 {seconds}")
IPVS = Keeper(
    "IPVS",
    looks_up=Consulted("ip_vs_conn_in_get_proto ip_vs_conn_out_get_proto"),
    uses_an_entry=Consulted("ip_vs_*_xmit ip_vs_*_xmit_v6 *_snat_handler"),
    makes_an_entry=Consulted("ip_vs_schedule"),
    question=ipvs_timeouts,
    timeouts={
        "tcp": Timeout("tcp", "the TCP timeout of IPVS", "ipvsadm --set {seconds} 0 0"),
        "udp": _IPVS_UDP,
        "udp-stream": _IPVS_UDP,
    },
    check="ipvsadm -L --timeout",
)
CONNTRACK = Keeper(
    "conntrack",
    looks_up=conntrack.TRACKED,
    uses_an_entry=conntrack.TRACKED,
    makes_an_entry=conntrack.NEW_ENTRY,
    question=conntrack_timeouts,
    timeouts={
        "tcp": _sysctl("tcp_timeout_established"),
        "half-closed": _sysctl("tcp_timeout_close_wait"),
        "udp": _sysctl("udp_timeout"),
        "udp-stream": _sysctl("udp_timeout_stream"),
    },
    check="sysctl -a -r 'nf_conntrack_(tcp|udp)_timeout'",
)
KEEPERS = (IPVS, CONNTRACK)  # an IPVS entry takes its conntrack entry with it
