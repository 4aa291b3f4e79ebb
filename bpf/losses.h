/* SPDX-License-Identifier: GPL-2.0-only */
/* The latest dropped packets, so that a socket's failure can be put down to one. */
#pragma once

#include "failure_kinds.h"
#include "gate.h"

MAP(losses, BPF_MAP_TYPE_ARRAY, LOSS_SLOTS, 0, u32, struct loss);

INLINE struct loss *loss_slot(u32 number)
{
	u32 slot = (number ^ number >> 16) % LOSS_SLOTS;

	return bpf_map_lookup_elem(&losses, &slot);
}

INLINE u32 number_of_datagram(u16 source_port, u16 length)
{
	return source_port << 16 | length;
}

INLINE void keep_loss(struct loss *loss, u32 number, bool is_acknowledgement)
{
	struct loss *slot = loss_slot(number);

	if (slot) {
		u64 first = slot->number == number && slot->location == loss->location ? slot->first : loss->time;

		*slot = *loss;
		slot->first = first;
		slot->number = number;
		slot->is_acknowledgement = is_acknowledgement;
	}
}

/* For the packet in the view, whose layers have been parsed. It may leave another there. */
GLOBAL int remember_loss(struct scratch *scratch, struct drop_kind *kind, u64 net, u64 now)
{
	if (!scratch || !kind)
		return 0;
	struct layers *layers = &scratch->layers;
	struct view *view = &scratch->view;
	struct loss loss = { now, now, kind->location, kind->netns_cookie, 0, kind->reason, GET(net, net, ns.inum),
			     kind->protocol, kind->message, 0, 0 };

	if (layers->inner && unwrap(scratch))
		parse_layers(scratch, 0, ETH_P_TEB);
	u32 at = layers->transport;

	if (!layers->has_ports)
		return 0;
	if (layers->protocol == IPPROTO_UDP) {
		keep_loss(&loss, number_of_datagram(BIG16(view, at), BIG16(view, at + 4)), false);
	} else if (layers->protocol == IPPROTO_TCP && !(BYTE(view, at + 13) & TCP_FLAG_RST)) {
		keep_loss(&loss, __builtin_bswap32(RAW(u32, view, at + 4)), false);
		if (BYTE(view, at + 13) & TCP_FLAG_ACK)
			keep_loss(&loss, __builtin_bswap32(RAW(u32, view, at + 8)), true);
	}
	return 0;
}
