/* SPDX-License-Identifier: GPL-2.0-only */
/* A packet's connection, and how NAT has changed it. */
#pragma once

#include "headers.h"

#define NFCT_INFO_MASK 7
#define IP_CT_IS_REPLY 3
#define IPS_SRC_NAT 0x10
#define IPS_DST_NAT 0x20
#define IPS_NAT_MASK (IPS_SRC_NAT | IPS_DST_NAT)

/* 0 if the collector does not know where it is. */
INLINE u32 status_of(u64 connection)
{
	return shared.offsets.conn_status ? PEEK(u32, connection + shared.offsets.conn_status) : 0;
}

INLINE u32 translation_of(u64 skb)
{
	return status_of(GET(sk_buff, skb, _nfct) & ~NFCT_INFO_MASK) & IPS_NAT_MASK;
}

INLINE bool is_reply_through(u64 skb, u32 translations)
{
	return (GET(sk_buff, skb, _nfct) & NFCT_INFO_MASK) >= IP_CT_IS_REPLY && translation_of(skb) & translations;
}

/* After parse_layers: gives the view the addresses and ports in scratch->tuple, or those of its reply. */
GLOBAL int rewrite_view(struct scratch *scratch, u32 reply)
{
	if (!scratch)
		return false;
	struct layers *layers = &scratch->layers;
	struct view *view = &scratch->view;
	struct tuple *tuple = &scratch->tuple;

	if (layers->type == ETH_P_IP && tuple->family == AF_INET) {
		RAW(u32, view, layers->network + (reply ? 16 : 12)) = tuple->source[0];
		RAW(u32, view, layers->network + (reply ? 12 : 16)) = tuple->destination[0];
	} else if (layers->type == ETH_P_IPV6 && tuple->family == AF_INET6) {
		bpf_probe_read_kernel(&BYTE(view, layers->network + (reply ? 24 : 8)), 16, tuple->source);
		bpf_probe_read_kernel(&BYTE(view, layers->network + (reply ? 8 : 24)), 16, tuple->destination);
	} else {
		return false;
	}
	/* An ICMP error belongs to its cause's connection, and has no ports to rewrite. */
	if (layers->has_ports) {
		RAW(u16, view, layers->transport + (reply ? 2 : 0)) = tuple->source_port;
		RAW(u16, view, layers->transport + (reply ? 0 : 2)) = tuple->destination_port;
	}
	return true;
}

/* Rewrites the view to the addresses that the packet's connection had before any NAT. */
GLOBAL int untranslate(struct scratch *scratch, u64 skb)
{
	u64 nfct = GET(sk_buff, skb, _nfct), connection = nfct & ~NFCT_INFO_MASK;

	if (!scratch || !connection || !shared.offsets.conn_tuple)
		return false;
	copy_from(&scratch->tuple, sizeof(scratch->tuple), connection + shared.offsets.conn_tuple);
	parse_layers(scratch, 0, ETH_P_TEB);
	return rewrite_view(scratch, (nfct & NFCT_INFO_MASK) >= IP_CT_IS_REPLY);
}
