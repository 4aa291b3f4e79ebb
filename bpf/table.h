/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Which skbs are followed.
 *
 * Nearly every probe hit is for a packet of no interest, so the first question costs one load: the skb's
 * address picks a hint, and 0 means no. A hint holds the number of followed skbs in its bucket and the sum
 * of their slots, which for one skb is its slot. Only a shared bucket needs a search.
 *
 * A packet that matched and was not taken (sampling, overload) is noted as refused, so that a
 * later gate neither counts it again nor shows half of its path as the whole.
 */
#pragma once

#include "machine.h"
#include "settings.h"
#include "state.h"

#define HINT_REFUSED 1
#define HINT_ONE 2
#define HINT_COUNT 0x1fe
#define HINT_SLOT_SHIFT 9
#define SLOT_ATTEMPTS 32
#define NO_SLOT MAX_SLOTS

enum refusal { NOT_REFUSED, REFUSED_RING_FULL, REFUSED_TABLE_FULL, REFUSED_RELATIVE, REFUSED_UNSAMPLED, REFUSED_DYING, REFUSAL_MASK = 7 };

#define BUCKET(skb) ((skb) >> PKTRACE_HINT_SHIFT & (BUCKETS - 1))
#define SLOT(slot) (opaque(slot) & (MAX_SLOTS - 1))

/* While no packet is followed, a probe need not even find its skb. */
INLINE bool is_idle(void)
{
	return !ONCE(shared.hinted);
}

INLINE u32 hint_of(u64 skb)
{
	return ONCE(shared.hints[BUCKET(skb)]);
}

/* Double hashing. */
INLINE u32 slot_for_attempt(u64 skb, u32 attempt)
{
	u64 hash = skb * 0x9e3779b97f4a7c15ULL;

	return ((hash >> 46) + attempt * (hash >> 28 | 1)) & SETTING(SLOT_MASK);
}

struct search { u64 skb, slot; };

/* The loops are callbacks, because the verifier would follow each round of a plain one. */
static long look_at_slot(u64 attempt, struct search *search)
{
	u64 slot = SLOT(slot_for_attempt(search->skb, attempt));

	if (shared.skbs[slot] != search->skb)
		return 0;
	search->slot = slot;
	return 1;
}

#define TRY_SLOTS(skb, callback) ({ \
	struct search search_ = { skb, NO_SLOT }; \
	bpf_loop(SLOT_ATTEMPTS, callback, &search_, 0); \
	search_.slot; \
})

GLOBAL int search_slot(u64 skb)
{
	return TRY_SLOTS(skb, look_at_slot);
}

INLINE u32 slot_of(u64 skb)
{
	u32 hint = hint_of(skb);

	if (!(hint & HINT_COUNT) || !skb)
		return NO_SLOT;
	if ((hint & HINT_COUNT) != HINT_ONE)
		return search_slot(skb);
	u64 slot = SLOT(hint >> HINT_SLOT_SHIFT);
	return shared.skbs[slot] == skb ? slot : NO_SLOT;
}

INLINE struct log *log_of(u64 skb)
{
	return log_at(slot_of(skb));
}

static long claim_slot(u64 attempt, struct search *search)
{
	u64 slot = SLOT(slot_for_attempt(search->skb, attempt));

	if (__sync_val_compare_and_swap(&shared.skbs[slot], 0, search->skb))
		return 0;
	search->slot = slot;
	return 1;
}

GLOBAL int take_slot(u64 skb)
{
	return TRY_SLOTS(skb, claim_slot);
}

INLINE void publish_slot(u64 skb, u32 slot, u64 id)
{
	shared.ids[SLOT(slot)] = id;
	__sync_fetch_and_add(&shared.hinted, 1);
	ADD_IN_ORDER(shared.hints[BUCKET(skb)], (slot << HINT_SLOT_SHIFT) + HINT_ONE);
}

/* False if another CPU was first. */
INLINE bool withdraw_slot(u64 skb, u32 slot)
{
	if (!__sync_lock_test_and_set(&shared.ids[SLOT(slot)], 0))
		return false;
	ADD_IN_ORDER(shared.hints[BUCKET(skb)], -((slot << HINT_SLOT_SHIFT) + HINT_ONE));
	__sync_fetch_and_add(&shared.hinted, -1);
	return true;
}

INLINE void free_slot(u32 slot)
{
	STORE_IN_ORDER(shared.skbs[SLOT(slot)], 0);
}

INLINE enum refusal refusal_of(u64 skb)
{
	if (!(hint_of(skb) & HINT_REFUSED))
		return NOT_REFUSED;
	u64 refusal = shared.refusals[BUCKET(skb)] ^ skb;
	return refusal <= REFUSAL_MASK ? refusal : NOT_REFUSED;
}

INLINE void refuse(u64 skb, enum refusal refusal)
{
	shared.refusals[BUCKET(skb)] = skb | refusal;
	if (!(__sync_fetch_and_or(&shared.hints[BUCKET(skb)], HINT_REFUSED) & HINT_REFUSED))
		__sync_fetch_and_add(&shared.hinted, 1);
}

INLINE void clear_refusal(u64 skb)
{
	if (refusal_of(skb) && __sync_fetch_and_and(&shared.hints[BUCKET(skb)], ~HINT_REFUSED) & HINT_REFUSED)
		__sync_fetch_and_add(&shared.hinted, -1);
}
