/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Open vSwitch copies a packet to its daemon, which may send it back as a new skb. That one is followed whatever
 * the filter, so that its absence means something. pktrace/packets/upcalls.py pairs the two.
 */
#pragma once

#include "gate.h"

#define UPCALL_PATIENCE_NS 10000000000ULL

/* Without ports it is the same in both directions, since the daemon turns some ARP and echo requests into replies. */
GLOBAL long upcall_key(struct scratch *scratch)
{
	if (!scratch)
		return 0;
	struct layers *layers = &scratch->layers;

	parse_layers(scratch, 0, ETH_P_TEB);
	u8 *network = &BYTE(&scratch->view, layers->network);
	u64 *words = (u64 *)network, addresses = 0;

	if (layers->has_ports)
		return fingerprint(scratch);
	if (layers->type == ETH_P_IP)
		addresses = *(u32 *)(network + 12) ^ *(u32 *)(network + 16);
	else if (layers->type == ETH_P_IPV6)
		addresses = words[1] ^ words[2] ^ words[3] ^ words[4];
	else if (layers->type == ETH_P_ARP)
		addresses = *(u32 *)(network + 14) ^ *(u32 *)(network + 24);
	return mix(layers->type, addresses);
}

/* The headers are noted even if the flow is the same, because the pairing compares more than that. */
GLOBAL int note_upcall(struct log *log, u64 skb, u32 is_back)
{
	if (!log)
		return 0;
	log->fingerprint = log->quick_hash = 0;
	note_headers(log, skb, is_back ? AT_FRAME : AT_TRANSMIT);

	struct scratch *scratch = is_back ? NULL : claim_scratch();
	if (!scratch)
		return 0;
	if (fill_view(scratch, skb, AT_TRANSMIT, HEADERS_MAX | WITH_VLAN)) {
		u64 key = upcall_key(scratch), now = bpf_ktime_get_ns();
		u64 value = now << 8 | (log->event.flags & CONTEXT_FLAGS);

		bpf_map_update_elem(&upcalls, &key, &value, 0);
		shared.counters.last_upcall = now;
	}
	release_scratch(scratch);
	return 0;
}

/* With drops only, a healthy packet's log is never sent. A log of one hop says that it has come back. */
INLINE void send_receipt(struct scratch *scratch, u64 skb, u64 function)
{
	struct log *log = &scratch->log;

	open_log(log, NO_SLOT, PACKET_RETURNED | PACKET_INHERITED);
	record_hop(log, skb, function);
	note_view(log, scratch);
	log->at_risk = true;
	send_last_part(log, END_CONSUMED);
}

GLOBAL int admit_returned(u64 skb, u64 function)
{
	struct scratch *scratch = shared.admitting ? claim_scratch() : NULL;

	if (!scratch)
		return NO_SLOT;
	bool is_frame = fill_view(scratch, skb, AT_FRAME, HEADERS_MAX | WITH_VLAN);
	u64 key = upcall_key(scratch), *found = bpf_map_lookup_elem(&upcalls, &key), upcall = found ? *found : 0;
	bool is_awaited = is_frame && upcall && (bpf_ktime_get_ns() << 8) - (upcall & ~0xffULL) < UPCALL_PATIENCE_NS << 8;

	if (is_awaited && SETTING(DROPS_ONLY))
		send_receipt(scratch, skb, function);
	release_scratch(scratch);
	if (!is_awaited)
		return NO_SLOT;
	clear_refusal(skb);
	return follow(skb, PACKET_RETURNED | (upcall & CONTEXT_FLAGS));
}
