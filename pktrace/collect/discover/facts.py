"""What the programs and the analysis must know of a module's types, or of vmlinux's."""

from __future__ import annotations

from typing import Callable, NamedTuple

from pktrace.collect.discover.discovery import Function
from pktrace.collect.load.memory import Shared
from pktrace.kernel.btf import FUNC, Btf
from pktrace.subsystems.framework.declarations import ROLES
from pktrace.subsystems.netfilter import conntrack, nftables, xtables
from pktrace.subsystems.tunnels import wireguard

# The reasons of a subsystem have its number in their high half, and are in an enum of its own.
_REASON_ENUMS = ("skb_drop_reason", "qdisc_drop_reason", "ovs_drop_reason", "mac80211_drop_reason")
_REASON_PREFIXES = ("SKB_DROP_REASON_", "SKB_")
# vmlinux, for kernels that have them built in.
MODULES_WITH_FACTS = (
    "vmlinux",
    "nf_tables",
    "nf_conntrack",
    "x_tables",
    "openvswitch",
    "mac80211",
    "wireguard",
)


class Structs(NamedTuple):
    """Structs that the programs read together, and only if all of this is so. Paths are struct.member."""

    function: str  # a kernel that has it has them
    roles: tuple[str, ...]  # those that read them
    loss: str
    offsets: dict[str, tuple[str, int]]  # by name in struct offsets: a path and its bits, or 0 for any number
    fixed: dict[str, tuple[int, int]]  # what the C takes for granted: by path, its first bit and its bits


_NFTABLES = Structs(
    min(nftables.CHAIN),
    ("NFT_CHAIN", "NFT_EXPRESSION"),
    "rules of nftables and iptables-nft are not named",
    {
        "chain_blobs": ("nft_chain.blob_gen_0", 64),
        "chain_table": ("nft_chain.table", 64),
        "chain_name": ("nft_chain.name", 64),
        "chain_policy": ("nft_base_chain.policy", 8),
        "table_name": ("nft_table.name", 64),
        "table_family": ("nft_table.family", 6),
        "pktinfo_state": ("nft_pktinfo.state", 64),
    },
    {
        "nft_rule_blob.size": (0, 64),
        "nft_rule_blob.data": (64, 0),
        "nft_rule_dp.is_last": (0, 1),
        "nft_rule_dp.dlen": (1, 12),
        "nft_rule_dp.handle": (13, 42),
        "nft_rule_dp.data": (64, 0),
        "nft_regs.verdict.code": (0, 32),
        "nft_regs.verdict.chain": (64, 64),
    },
)
_XTABLES = Structs(
    min(xtables.XTABLES),
    ("XTABLES",),
    "rules of iptables-legacy are not named",
    {
        "xtable_private": ("xt_table.private", 64),
        "xtable_size": ("xt_table_info.size", 32),
        "xtable_number": ("xt_table_info.number", 32),
        "xtable_entries": ("xt_table_info.entries", 0),
    },
    {},
)
_CONNTRACK = Structs(
    min(conntrack.LOOKUP),
    (),
    "NAT's rules are not named, and --conntrack does not match translated packets",
    {"conn_tuple": ("nf_conn.tuplehash.tuple", 0), "conn_status": ("nf_conn.status", 64)},
    {
        "nf_conntrack_tuple.src.u3": (0, 128),
        "nf_conntrack_tuple.src.u": (128, 16),
        "nf_conntrack_tuple.src.l3num": (144, 16),
        "nf_conntrack_tuple.dst.u3": (160, 128),
        "nf_conntrack_tuple.dst.u": (288, 16),
    },
)
_WIREGUARD = Structs(
    min(wireguard.SENDS_MESSAGE.functions),
    ("GATE_HANDSHAKE",),
    "a WireGuard handshake is followed only if it matches the filter",
    {
        "peer_queue": ("wg_peer.staged_packet_queue", 0),
        "peer_device": ("wg_peer.device", 64),
        "tunnel_device": ("wg_device.dev", 64),
    },
    {},
)


def drop_reasons(btf: Btf) -> dict[int, str]:
    names: dict[int, str] = {}
    for enum in _REASON_ENUMS:
        for name, value in btf.enum(enum).items():
            if not name.startswith("_") and not name.endswith(("_MAX", "_MASK")):
                prefix = next((prefix for prefix in _REASON_PREFIXES if name.startswith(prefix)), "")
                names.setdefault(value, name[len(prefix) :])
    return names


def _offsets(btf: Btf, structs: Structs) -> dict[str, int] | None:
    """None unless this BTF has them as the programs expect."""
    offsets = {}
    for name, (path, bits) in structs.offsets.items():
        found = btf.place(path)
        if not found or found[0] % 8 or bits not in (0, found[1]):
            return None
        offsets[name] = found[0] // 8
    if any(btf.place(path) != place for path, place in structs.fixed.items()):
        return None
    if structs is _NFTABLES:
        chain = btf.offset("nft_base_chain", "chain")
        if chain is None or btf.offset("nft_chain", "blob_gen_1") != offsets["chain_blobs"] + 8:
            return None
        offsets["chain_policy"] = chain - offsets["chain_policy"]  # backwards from the chain
        stats, packets = btf.offset("nft_base_chain", "stats"), btf.offset("nft_stats", "pkts")
        if stats is not None and packets is not None:  # without them, a policy is as one without a counter
            offsets |= {"chain_stats": chain - stats, "stats_packets": packets}
    return offsets if min(offsets.values()) >= 0 else None


class Offsets:
    """Gives the programs the offsets in modules' structs, and keeps them from those that it does not know."""

    def __init__(self, shared: Shared, notify: Callable[[str], None]) -> None:
        self._shared, self._notify = shared, notify
        self._unknown = [_NFTABLES, _XTABLES, _CONNTRACK, _WIREGUARD]
        self._told: set[str] = set()

    def learn(self, btf: Btf) -> None:
        for structs in list(self._unknown):
            if offsets := _offsets(btf, structs):
                self._unknown.remove(structs)
                for name, offset in offsets.items():
                    self._shared.set_offset(name, offset)
            elif btf.find(structs.function, FUNC):
                self._tell(structs)

    def vetted(self, function: Function) -> Function:
        role = ROLES.get(function.name)
        for structs in self._unknown if role else ():
            if role and role.name in structs.roles:
                self._tell(structs)
                return function._replace(is_understood=False)
        return function

    def _tell(self, structs: Structs) -> None:
        if structs.loss not in self._told:
            self._told.add(structs.loss)
            self._notify(f"pktrace does not know how this kernel lays out its structs, so {structs.loss}.")
