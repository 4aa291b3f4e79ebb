/* SPDX-License-Identifier: GPL-2.0-only */
/* WireGuard's handshake is followed whatever the filter, while a followed packet waits for it. */
#pragma once

#include "gate.h"

#define WAITING_MAX 256	/* 128, and the segments of one more */

struct queue_search { u64 head, skb, slot; };

static long look_at_waiting(u64 index __attribute__((unused)), struct queue_search *search)
{
	search->skb = PEEK(u64, search->skb);	/* a queue and an skb both begin with `next` */
	if (!search->skb || search->skb == search->head)
		return 1;
	search->slot = slot_of(search->skb);
	return search->slot != NO_SLOT;
}

/* The slot of the first followed packet that waits for a key for this peer. */
GLOBAL int find_waiter(u64 peer)
{
	u64 head = peer + shared.offsets.peer_queue;
	struct queue_search search = { head, head, NO_SLOT };

	bpf_loop(WAITING_MAX, look_at_waiting, &search, 0);
	return search.slot;
}

/* The peer has accepted a followed handshake. Its response may find no route, and so never get a flow. */
GLOBAL int await_response(u64 peer, u64 waiter)
{
	struct awaited *entry = make_entry(peer);

	if (entry) {
		entry->waiter = waiter;
		entry->until = ticks() + 1;
	}
	return 0;
}

/* Decides on a message that is about to be sent to a peer, and has no headers yet. */
GLOBAL int admit_handshake(u64 skb, u64 peer)
{
	u32 type = PEEK(u32, GET(sk_buff, skb, data));

	if ((type != WIREGUARD_INITIATION && type != WIREGUARD_RESPONSE) || !shared.offsets.peer_queue)
		return NO_SLOT;
	struct log *waiting = log_at(find_waiter(peer));
	u64 waiter = waiting ? waiting->event.id : 0;

	if (!waiting && type == WIREGUARD_RESPONSE) {
		struct awaited *entry = find_entry(peer, ticks());

		waiter = entry ? entry->waiter : 0;
	}
	if (!waiter)
		return NO_SLOT;
	clear_refusal(skb);
	u32 slot = admit(skb, AT_RECEIVE, PACKET_HANDSHAKE | IS_NEEDED, NO_SLOT, waiter);
	struct log *log = log_at(slot);

	/* It has neither a device nor a socket yet. */
	if (log)
		log->net = namespace_of_device(PEEK(u64, PEEK(u64, peer + shared.offsets.peer_device) + shared.offsets.tunnel_device));
	return slot;
}
