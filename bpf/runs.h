/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Counts ordinary packets instead of sending them up. streams.h says which are ordinary as they begin.
 *
 * Of those that have ended alike, the log of the latest is held back, and its run_note counts the others. Held logs
 * are sent before any other packet of their connection, when their shelf is full, and when the collector asks.
 * Nobody waits for a shelf: a packet that finds it taken is sent as it is.
 */
#pragma once

#include "ring.h"
#include "table.h"

#define SHORTEST_WAIT_NS 50000000	/* as in detectors/queues.py */
#define HELD 1				/* in shared.skbs: the slot is taken, and by no skb */
#define NO_SHELF MAX_SHELVES

GLOBAL int send_log(struct log *log);

INLINE struct run_note *run_of(struct log *log)
{
	return __builtin_assume_aligned(log->body + NOTES_AT + (opaque(log->run_at) & RUN_AT_MASK), 8);
}

INLINE struct shelf *shelf_at(u32 number)
{
	return bpf_map_lookup_elem(&shelves, &number);
}

INLINE bool take_shelf(struct shelf *shelf)
{
	return !__sync_lock_test_and_set(&shelf->is_taken, 1);
}

INLINE void leave_shelf(struct shelf *shelf)
{
	STORE_IN_ORDER(shelf->is_taken, 0);
}

INLINE void send_held(struct shelf *shelf)
{
#pragma nounroll
	for (u64 place = 0; place < SHELF_PLACES && place < shelf->used; place++) {
		struct log *log = log_at(shelf->slots[opaque(place) & (SHELF_PLACES - 1)]);

		if (!log)
			continue;
		u64 packets = 1 + run_of(log)->packets;

		if (!send_log(log))
			COUNT(ring_full, packets);
		free_slot(log->slot);
	}
	shelf->used = 0;
}

/* False if the shelf is taken. */
GLOBAL int clear_shelf(u32 number)
{
	struct shelf *shelf = SETTING(COUNTS) ? shelf_at(number) : NULL;

	if (!shelf || !ONCE(shelf->used))
		return true;
	if (!take_shelf(shelf))
		return false;
	send_held(shelf);
	leave_shelf(shelf);
	return true;
}

INLINE bool has_ended_plainly(struct log *log)
{
	struct hop *last = (struct hop *)log->body + (opaque(log->event.hops - 1) & (MAX_HOPS - 1));

	return log->event.flags == PACKET_MATCHED && !log->event.children && !log->may_lack_hops &&
	       log->event.ending != END_REUSED && last->time < SHORTEST_WAIT_NS;
}

/* Equal for packets of one run that went the same way. */
INLINE u64 likeness(struct log *log)
{
	struct run_note *run = run_of(log);
	u64 end = log->event.ending | log->driver << 8 | !log->payload << 16 | (u64)run->since << 32;

	return mix(mix(mix(log->path, log->stream), log->fingerprint ^ log->socket), end);
}

/* Returns the slot of the later one, which now stands for both. */
INLINE u32 keep_the_later(struct log *one, struct log *other)
{
	struct log *later = one->event.id > other->event.id ? one : other, *earlier = later == one ? other : one;
	struct run_note *kept = run_of(later), *spare = run_of(earlier);

	kept->packets += spare->packets + 1;
	kept->bytes += spare->bytes + earlier->payload;
	free_slot(earlier->slot);
	return later->slot;
}

/* For an ordinary packet whose end would not interest --drops. True if its slot has been taken care of. */
GLOBAL int count_packet(struct log *log)
{
	struct shelf *shelf = SETTING(COUNTS) && log && has_ended_plainly(log) ? shelf_at(log->shelf) : NULL;

	if (!shelf || !take_shelf(shelf))
		return false;
	u64 key = likeness(log), place = 0;

	shared.skbs[SLOT(log->slot)] = HELD;
#pragma nounroll
	while (place < SHELF_PLACES && place < shelf->used && shelf->keys[opaque(place) & (SHELF_PLACES - 1)] != key)
		place++;
	place = opaque(place) & (SHELF_PLACES - 1);
	struct log *held = place < shelf->used && shelf->keys[place] == key ? log_at(shelf->slots[place]) : NULL;

	if (held) {
		shelf->slots[place] = keep_the_later(held, log);
	} else {
		if (shelf->used >= SHELF_PLACES)
			send_held(shelf);
		place = opaque(shelf->used++) & (SHELF_PLACES - 1);
		shelf->keys[place] = key;
		shelf->slots[place] = log->slot;
		wake_collector();
	}
	leave_shelf(shelf);
	return true;
}

static long clear_next_shelf(u64 number, u32 *taken)
{
	*taken += !clear_shelf(number);
	return 0;
}

/* Returns how many were taken. */
INLINE u32 clear_shelves(void)
{
	u32 taken = 0;

	bpf_loop(SETTING(SHELF_MASK) + 1, clear_next_shelf, &taken, 0);
	return taken;
}
