"""The skb itself: where its identity begins and ends, and what only handles its buffer."""

from __future__ import annotations

from collections.abc import Sequence

from pktrace.subsystems.framework.case import Case
from pktrace.subsystems.framework.declarations import (
    ANCHORS,
    BUSY,
    HELPERS,
    NO_REASON,
    VALUED,
    Cause,
    Consulted,
    Evidence,
    NameSet,
    implied,
    role,
)
from pktrace.subsystems.framework.rules import not_a_drop

# Frees that no tracepoint reports. A missed one leaves a stale identity, so they avoid kprobes' shared guard.
SILENT_FREES = NameSet("""__kfree_skb kfree_skb_partial __napi_kfree_skb __kfree_skb_defer
    napi_skb_free_stolen_head napi_reuse_skb""")
# They report their return address as the drop's place, and a return probe would replace it.
REPORTING_FREES = NameSet("""kfree_skb kfree_skb_reason sk_skb_reason_drop kfree_skb_list_reason consume_skb
    napi_consume_skb __consume_stateless_skb dev_kfree_skb_any_reason dev_kfree_skb_irq_reason
    __dev_kfree_skb_any __dev_kfree_skb_irq""")
DROPS = Consulted("kfree_skb_reason sk_skb_reason_drop")  # these fire the drop tracepoint
STATED_REASON = Evidence(" ".join(DROPS.exact), stated_reason="reason")  # for when that is skipped
_DROPS_LIST = Consulted("kfree_skb_list_reason")  # as with those, its hop says where a packet was dropped
_CLONES = Consulted("skb_clone __skb_clone")
_SEGMENTS = Consulted("skb_segment skb_segment_list")
_COPIES = Consulted("skb_copy_header")
CONSUME = "consume_skb"  # the tracepoint of a free that is no drop
ESSENTIAL = ("__kfree_skb", "__dev_queue_xmit")  # without these a trace would tell untruths
# These call on the buffer and not the packet, so two paths that have parted still share them.
BUFFER_WORK = NameSet("skb_* pskb_* *kfree_skb* *consume_skb* sk_skb_reason_drop *_rfree *_wfree napi_skb_*")
ORIGINS = NameSet("*local_out* *output* *xmit* *send* *transmit* *push* *connect*")  # of a host's own packet

role("FREE", " ".join(SILENT_FREES.exact) + " skb_attempt_defer_free")
# A second chance if the probe on a free was skipped.
role("FREED", "kfree_skbmem napi_skb_cache_put")
role("COPY", "__copy_skb_header", (1, 0))  # clones, copies and GSO segments
role("SEGMENT", "skb_split", (0, 1))
# Their skb is being built, is the memory of an earlier packet, or is on its way to be freed.
role("PASSIVE", "__build_skb_around build_skb_around __finalize_skb_around __skb_clone skb_morph")
role("PASSIVE", "skb_release_head_state skb_release_data skb_release_all")

ANCHORS.add("__copy_skb_header")
implied("__skb_clone", by="skb_clone")
VALUED["__copy_skb_header"] = "clones, copies and segments are not tied to their parents"
BUSY.add("kfree_skbmem skb_attempt_defer_free")
HELPERS.add("""skb_* pskb_* *_skb_cb *alloc_skb* *build_skb* copy_skb_header *_copy_metadata *_pull *_pull_*
    *_headroom *_may_pull *_set_owner* sk_skb_reason_drop *kfree_skb* consume_skb *_consume_skb* napi_skb_*
    napi_reuse_skb *_wfree *_rfree sock_efree sock_edemux sock_pfree *_destructor *_destruct_skb *_rmem_*
    *_mem_schedule *_getfrag *csum* *checksum* *_send_check *_hash *_hash_* *flow_dissect* *_tstamp*
    *_network_protocol""")

Cause(
    "bad-checksum",
    "for a bad checksum",
    "It was damaged or badly rewritten, or a checksum that was left to offloading was never filled in.",
    "nstat -az | grep Csum",
    reasons="TCP_CSUM UDP_CSUM IP_CSUM ICMP_CSUM SKB_CSUM",
    places="udp_recvmsg udpv6_recvmsg __first_packet_length first_packet_length",
)
Cause(
    "malformed",
    "as malformed",
    "A header is cut short or invalid.",
    reasons="PKT_TOO_SMALL IP_INHDR HDR_TRUNC DEV_HDR INVALID_PROTO IPV6_BAD_EXTHDR VXLAN_INVALID_HDR "
    "MAC_INVALID_SOURCE",
)
Cause(
    "no-memory",
    "for lack of memory",
    "An allocation failed.",
    "host: dmesg; host: cat /proc/meminfo",
    reasons="NOMEM PFMEMALLOC",
)
PURGED = Cause(
    "purged",
    "with the rest of its queue",
    "The usual reason is that the socket or device that held it went away.",
    reasons="QUEUE_PURGE",
    places="tun_queue_purge",
)
OTHER = Cause("other", "", vague=True)
UNSPECIFIED = Cause(
    "unspecified", "", "The kernel gives no reason; the place and the last hops are the clue.", vague=True
)

CLEANUP_REASONS = (NO_REASON, "QUEUE_PURGE", "SOCKET_CLOSE")
FREES_OF_PARTS = ("skb_release_data", "skb_release_all", "kfree_skb_list_reason")


@not_a_drop
def freed_with_the_packet_that_held_it(case: Case) -> bool:
    """The pieces of a packet that is dropped get its reason, and it alone is the drop."""
    if case.place not in FREES_OF_PARTS:
        return False
    is_cleanup = case.reason in CLEANUP_REASONS and case.place != "kfree_skb_list_reason"
    return case.stage in ("reassembly", "gro") or (case.stage is None and is_cleanup)


def kind_of_copy(parents_path: Sequence[str]) -> str:
    """One hook sees clones, copies and GSO segments. What the parent was doing tells them apart."""
    last = parents_path[-1] if parents_path else None
    if last in _CLONES:
        return "clone"
    return "segment" if _SEGMENTS.any_of(parents_path) and last not in _COPIES else "copy"
