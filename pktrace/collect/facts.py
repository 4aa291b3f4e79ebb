"""What the programs and the analysis must know of a module's types, or of vmlinux's."""

from __future__ import annotations

from pktrace.collect.memory import Shared
from pktrace.kernel.btf import Btf

# The reasons of a subsystem have its number in their high half, and are in an enum of its own.
_REASON_ENUMS = ("skb_drop_reason", "qdisc_drop_reason", "ovs_drop_reason", "mac80211_drop_reason")
_REASON_PREFIXES = ("SKB_DROP_REASON_", "SKB_")
# vmlinux, for kernels that have them built in.
MODULES_WITH_FACTS = ("vmlinux", "nf_tables", "nf_conntrack", "x_tables", "openvswitch", "mac80211")

_OFFSETS = {
    "chain_blobs": ("nft_chain", "blob_gen_0"),
    "chain_table": ("nft_chain", "table"),
    "table_name": ("nft_table", "name"),
    "table_family": ("nft_table", "family"),
    "pktinfo_state": ("nft_pktinfo", "state"),
    "xtable_private": ("xt_table", "private"),
    "xtable_size": ("xt_table_info", "size"),
    "xtable_number": ("xt_table_info", "number"),
    "xtable_entries": ("xt_table_info", "entries"),
    "conn_status": ("nf_conn", "status"),
    "chain_name": ("nft_chain", "name"),
}


def drop_reasons(btf: Btf) -> dict[int, str]:
    names: dict[int, str] = {}
    for enum in _REASON_ENUMS:
        for name, value in btf.enum(enum).items():
            if not name.startswith("_") and not name.endswith(("_MAX", "_MASK")):
                prefix = next((prefix for prefix in _REASON_PREFIXES if name.startswith(prefix)), "")
                names.setdefault(value, name[len(prefix) :])
    return names


def share_offsets(btf: Btf, shared: Shared) -> None:
    chain, policy = btf.offset("nft_base_chain", "chain"), btf.offset("nft_base_chain", "policy")
    if chain is not None and policy is not None:
        shared.set_offset("chain_policy", chain - policy)  # backwards from the chain
    hashes, first = btf.offset("nf_conn", "tuplehash"), btf.offset("nf_conntrack_tuple_hash", "tuple")
    if hashes is not None and first is not None:
        shared.set_offset("conn_tuple", hashes + first)
    for name, place in _OFFSETS.items():
        if (found := btf.offset(*place)) is not None:
            shared.set_offset(name, found)
