/* SPDX-License-Identifier: GPL-2.0-only */
/* How an identity is passed on, and how it ends. */
#pragma once

#include "gate.h"
#include "log.h"
#include "table.h"

GLOBAL int forget(u64 skb, u32 ending, u32 still_dying)
{
	end_log(log_of(skb), skb, ending);
	clear_refusal(skb);
	/* The rest of the free path would match the filter again. */
	if (SETTING(EXHAUSTIVE) && still_dying && !(hint_of(skb) & HINT_REFUSED && (shared.refusals[BUCKET(skb)] & REFUSAL_MASK) != REFUSED_DYING))
		refuse(skb, REFUSED_DYING);
	return 0;
}

/* With drops only, the parent is likely never sent, so the child takes its log along. */
INLINE void inherit_log(struct log *child, struct log *parent)
{
	u64 hops = at_most(parent->event.hops, MAX_HOPS);

	bpf_probe_read_kernel(child->body, hops * sizeof(struct hop), parent->body);
	child->event.hops = hops;
	child->event.time = parent->event.time;
	child->event.flags = parent->event.flags | PACKET_INHERITED;
	child->may_lack_hops = parent->may_lack_hops;
	if (parent->event.first_hop) {
		child->event.hops = 0;
		child->event.flags |= PACKET_INCOMPLETE;
		return;
	}
	child->event.notes_size = parent->event.notes_size;
	child->event.headers_size = parent->event.headers_size;
	bpf_probe_read_kernel(child->body + NOTES_AT, NOTES_SIZE + HEADERS_SIZE, parent->body + NOTES_AT);
}

/* `born` may be memory that nobody has written yet, so none of it is read here. */
GLOBAL int record_birth(u64 skb, u64 born, u32 relation)
{
	struct log *parent = log_of(skb), *earlier = log_of(born);

	/* Reassembly swaps the contents of two skbs through a clone. The last fragment goes on as the whole. */
	if ((parent && parent->reassembling) || (earlier && earlier->reassembling))
		return 0;
	forget(born, END_REUSED, false);
	if (!parent) {
		enum refusal refusal = refusal_of(skb);

		if (refusal && refusal != REFUSED_DYING)
			refuse(born, refusal == REFUSED_UNSAMPLED ? refusal : REFUSED_RELATIVE);
		return 0;
	}
	struct log *child = log_at(follow(born, parent->event.flags & CONTEXT_FLAGS));
	if (!child) {
		parent->event.flags |= PACKET_INCOMPLETE;
		return 0;
	}
	child->net = parent->net;
	child->waiter = parent->waiter;
	child->flow = parent->flow;
	child->origin = parent->origin;
	child->transport_size = parent->transport_size;
	child->is_request = parent->is_request;
	child->is_in_stream = parent->is_in_stream;
	child->starts_a_turn = parent->starts_a_turn;
	if (SETTING(DESTINATIONS))
		child->is_bound = parent->is_bound && !(parent->event.flags & PACKET_MATCHED);
	if (SETTING(DROPS_ONLY)) {
		inherit_log(child, parent);
	} else {
		child->event.root = parent->event.root;
		child->event.parent = parent->event.id;
		child->event.parent_hop = hops_so_far(parent);
		child->event.relation = relation;
		parent->event.children++;
		if (child->waiter)
			note_link(child, NOTE_SOLICITS, child->waiter);
	}
	struct cpu *cpu = this_cpu();
	if (cpu)
		cpu->last_born = born;
	return 0;
}

/* Only the attempt is seen. The analysis knows that it worked when nothing else happens to the skb. */
GLOBAL int record_merge(struct log *log, u64 into, u32 adopt)
{
	struct log *target = log_of(into);

	if (!target && adopt && !refusal_of(into))
		target = log_at(follow(into, 0));
	return note_link(log, NOTE_MERGE, target ? target->event.id : 0);
}
