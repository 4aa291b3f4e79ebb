"""From a request to the load-time constants of bpf/settings.h and the sizes of the maps."""

from __future__ import annotations

import os
import time

from pktrace import abi
from pktrace.collect.load.memory import Shared
from pktrace.collect.request import MAX_SNAPLEN, Request
from pktrace.errors import UsageError
from pktrace.filter.ebpf import sieve
from pktrace.filter.ebpf.compile import CompiledFilter
from pktrace.kernel.btf import STRUCT, Btf
from pktrace.kernel.fields import Field, resolve_field

ADDRESSES_REACH = 62  # to the end of an IPv6 header behind two VLAN tags, or of the ports without them
OWNERSHIP_REACH = 128  # to the ports that an ICMPv6 error quotes
_WATCHED_MAPS = ("watched", "own_flows", "own_ports", "other_ports", "homes")
_WATCHED = 1 << 16  # entries in each
TUNNEL_REACH = 160  # the outer headers, for --inner
_COARSE_CLOCK = 6  # CLOCK_MONOTONIC_COARSE, which moves once a jiffy
_DETAILS = {
    "stack": abi.DETAIL_STACK,
    "caller": abi.DETAIL_STACK,
    "meta": abi.DETAIL_META,
    "skb": abi.DETAIL_SKB,
    "shared-info": abi.DETAIL_SHARED_INFO,
    "cb": abi.DETAIL_CB,
    "conntrack": abi.DETAIL_CONNTRACK,
}


def shown_fields(request: Request, btf: Btf) -> dict[str, Field]:
    fields = {}
    for path in request.show:
        if not path.startswith(("skb.", "skb->")):
            raise UsageError(f"--show takes a field of the skb, such as skb.sk.sk_state, not {path!r}.")
        fields[path] = field = resolve_field(btf, path)
        if field.offset > 0xFFFF or max(field.pointers, default=0) >= abi.POINTER_HAS_FLAGS:
            raise UsageError(f"{path} lies too far into its struct for --show to reach.")
    return fields


def _shelves(request: Request) -> int:
    """The logs on them take a quarter of the table at most."""
    if not request.counts or request.drops_only:
        return 0
    return min(request.max_packets // (4 * abi.SHELF_PLACES), abi.MAX_SHELVES)


def map_sizes(request: Request) -> dict[str, int]:
    # Each CPU keeps up to 128 free entries of an LRU map to itself.
    remembered = dict.fromkeys(
        ("owners", "announced", "calls", "rule_chains", "throttlings"), max(4096, 256 * (os.cpu_count() or 1))
    )
    invocations = dict.fromkeys(("threads", "call_sites"), 8 * remembered["calls"]) if request.uprobes else {}
    watched = _WATCHED_MAPS if request.watches_processes else ()
    return {
        "logs": request.max_packets,
        "shelves": _shelves(request) or 1,
        "ring": request.ring_mib << 20,
        **dict.fromkeys(("awaited", "streams"), 4 * remembered["calls"]),
        **remembered,
        **invocations,
        **dict.fromkeys(watched, max(_WATCHED, 4 * remembered["calls"])),
    }


def unused_templates(request: Request) -> list[str]:
    needs = {
        "before_socket": request.fault,
        "before_invocation": request.uprobes,
        "after_invocation": request.uprobes,
        "send_counts": _shelves(request),
        **dict.fromkeys(
            ("take_pid_namespace", "on_fork", "on_exit", "after_taking_port", "at_open_file"),
            request.watches_processes,
        ),
    }
    return [name for name, is_needed in needs.items() if not is_needed]


def constants(request: Request, compiled: CompiledFilter, btf: Btf) -> dict[str, int]:
    details = {_DETAILS[name] for name in request.details} | {abi.DETAIL_FIELDS for _ in request.show}
    skb, shared_info = (btf.find(name, STRUCT) for name in ("sk_buff", "skb_shared_info"))
    exhaustive = request.exhaustive or compiled.needs.exhaustive
    second_look = request.inner or request.conntrack
    watches = request.watches_processes
    reach = max(compiled.reach, OWNERSHIP_REACH if watches else ADDRESSES_REACH)
    return {
        "HAS_FILTER": request.filter is not None or watches,
        "REACH": min(reach + TUNNEL_REACH * second_look, MAX_SNAPLEN),
        "SIMPLE_FILTER": not (
            any(compiled.needs) or exhaustive or second_look or request.non_skb_functions or watches
        ),
        "NEEDS_VLAN": compiled.needs.vlan,
        "NEEDS_LINK": compiled.needs.link,
        "NEEDS_PLACE": compiled.needs.place,
        "NEEDS_SENDER": compiled.needs.sender,
        "EXHAUSTIVE": exhaustive,
        "INNER": request.inner,
        "CONNTRACK": request.conntrack,
        "DESTINATIONS": bool(compiled.needs.destinations),
        "PROCESSES": watches,
        "MARKS_OWNED": watches and request.marks_owned,
        "SLOT_MASK": request.max_packets - 1,
        "RING_EIGHTH": request.ring_mib << 17,
        "SAMPLE": request.sample,
        "DROPS_ONLY": request.drops_only,
        "LIGHT": request.light,
        "COUNTS": bool(_shelves(request)),
        "SHELF_MASK": max(_shelves(request) - 1, 0),
        "EVERY_HOP": request.exhaustive or request.returns or bool(details),  # those belong to a hop
        "SNAPLEN": request.snaplen,
        "PAYLOAD": request.payload,
        "JIFFY_NS": round(1e9 * time.clock_getres(_COARSE_CLOCK)),
        "RETURNS": request.returns,
        "DETAILS": sum(1 << detail for detail in details),
        "SHOWN_FIELDS": len(request.show),
        "KEEP_CURRENT_SKB": bool(request.non_skb_functions),
        "FAULT": bool(request.fault),
        "UPROBES": bool(request.uprobes),
        "SKB_TYPE": skb.id if skb else 0,
        "SHARED_INFO_TYPE": shared_info.id if shared_info else 0,
    }


def share_sieve(request: Request, shared: Shared) -> dict[str, int]:
    """Returns the constants that go with its patterns."""
    ipv4, ipv6 = (sieve.patterns(request.filter, family) for family in (sieve.IPV4, sieve.IPV6))
    for name, patterns in (("ipv4_patterns", ipv4), ("ipv6_patterns", ipv6)):
        for index, pattern in enumerate(patterns):
            shared.set_item(
                name, index, b"".join(each.to_bytes(8 * abi.SIEVE_WORDS, "little") for each in pattern)
            )
    return {
        "SIEVE": ipv4 != sieve.ANY or ipv6 != sieve.ANY,
        "FINE_SIEVE": sieve.is_fine(ipv4 + ipv6),
        "IPV4_PATTERNS": len(ipv4),
        "IPV6_PATTERNS": len(ipv6),
    }
