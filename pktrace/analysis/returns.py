"""Return values in the kernel's own words, by the function's type and by what it is known to return."""

from __future__ import annotations

import errno
import fnmatch
import re
from collections.abc import Mapping
from functools import lru_cache

_NETFILTER = dict(enumerate(("NF_DROP", "NF_ACCEPT", "NF_STOLEN", "NF_QUEUE", "NF_REPEAT", "NF_STOP")))
_TC_NAMES = "UNSPEC OK RECLASSIFY SHOT PIPE STOLEN QUEUED REPEAT REDIRECT TRAP CONSUMED"
_TC = {value: f"TC_ACT_{name}" for value, name in enumerate(_TC_NAMES.split(), -1)}
_XDP = dict(enumerate(("XDP_ABORTED", "XDP_DROP", "XDP_PASS", "XDP_TX", "XDP_REDIRECT")))
_TRANSMIT = dict(enumerate(("NET_XMIT_SUCCESS", "NET_XMIT_DROP", "NET_XMIT_CN")))
_RECEIVE = dict(enumerate(("NET_RX_SUCCESS", "NET_RX_DROP")))

# These are declared as plain integers. The mask leaves out the flags and the errno that ride above the code.
_BY_FUNCTION: tuple[tuple[str, Mapping[int, str], int], ...] = (
    (
        "nft_do_chain* ipt_do_table ip6t_do_table arpt_do_table ebt_do_table nf_conntrack_in nf_confirm "
        "*_conntrack_in *_conntrack_local *_conntrack_defrag ipv6_defrag nf_nat_ipv[46]_* nf_nat_inet_fn "
        "nf_nat_packet nf_nat_manip_pkt ip_vs_*_hook *table_*_hook nf_route_table_hook* "
        "__nf_conntrack_confirm "
        "br_nf_pre_routing br_nf_forward* br_nf_post_routing selinux_ip_* apparmor_ip_postroute",
        _NETFILTER,
        0xFF,
    ),
    (
        "tcf_classify __tcf_classify tc_run tcf_action_exec tcf_*_act cls_*_classify fl_classify "
        "u32_classify mall_classify",
        _TC,
        -1,
    ),
    ("bpf_prog_run_generic_xdp do_xdp_generic", _XDP, -1),
    (
        "__dev_queue_xmit dev_qdisc_enqueue *fifo_enqueue *fifo_*_enqueue tbf_enqueue htb_enqueue "
        "fq*_enqueue "
        "netem_enqueue prio_enqueue sfq_enqueue cake_enqueue ip_output ip6_output ip_local_out ip6_local_out "
        "*ip_finish_output* *ip6_finish_output* neigh_*_output",
        _TRANSMIT,
        0x0F,
    ),
    (
        "*netif_rx netif_rx_internal enqueue_to_backlog *netif_receive_skb* ip_rcv ipv6_rcv arp_rcv",
        _RECEIVE,
        -1,
    ),
)
_MAX_ERRNO = 4095


@lru_cache(maxsize=4096)
def _codes_of(function: str) -> tuple[Mapping[int, str], int] | None:
    for globs, names, mask in _BY_FUNCTION:
        if re.match("|".join(map(fnmatch.translate, globs.split())), function):
            return names, mask
    return None


def _signed(value: int, bits: int) -> int:
    value &= (1 << bits) - 1
    return value - (1 << bits) if value >> bits - 1 else value


def _errno_name(value: int) -> str | None:
    return f"-{errno.errorcode[-value]}" if -value in errno.errorcode else None


def program_result(kind: str, raw: int) -> str:
    value = _signed(raw, 32)
    return (_XDP if kind == "xdp" else _TC).get(value) or str(value)


def decode(
    function: str, kind: str, raw: int, enums: Mapping[str, Mapping[int, str]]
) -> tuple[int | None, str | None]:
    """The value and its name. `raw` is the whole register, whose unused part is arbitrary."""
    if kind == "bool":
        return (1, "true") if raw & 0xFF else (0, "false")
    if kind == "pointer":
        value = _signed(raw, 64)
        return (
            (value, _errno_name(value)) if -_MAX_ERRNO <= value < 0 else (raw, f"{raw:#x}" if raw else "NULL")
        )
    if kind.startswith("enum "):
        return _signed(raw, 32), enums.get(kind[5:], {}).get(raw & 0xFFFFFFFF)
    if kind not in ("s8", "u8", "s16", "u16", "s32", "u32", "s64", "u64"):
        return None, None
    bits = int(kind[1:])
    value = _signed(raw, bits) if kind[0] == "s" else raw & (1 << bits) - 1
    names, mask = _codes_of(function) or ({}, -1)
    if value < 0:
        return value, names.get(value) or _errno_name(value)
    return value, names.get(value & mask)
