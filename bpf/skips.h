/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Whether the kernel may be skipping a packet's probes.
 *
 * It skips a program that is already running on this CPU, under an interrupt or in a task that was preempted.
 * For kprobes, any one that is running blocks them all. Either shows in a per-CPU flag. Every stretch of a
 * packet's way begins or ends where it is admitted, passes a device, is read or is freed, so the flags
 * are read there.
 *
 * A task may be preempted between a skip and that look, and come back to find the flag down. So one that is
 * preempted while probes are being skipped becomes a suspect, until its next look or until it sleeps.
 */
#pragma once

#include "machine.h"
#include "table.h"

#define FLAGS_AT_ONCE 4

struct flag_search { u64 cpu_offset, first, found; };

/* Several in a round, which halves the loop's cost. An unused place has the address 0. */
static long read_flags(u64 round, struct flag_search *search)
{
	u64 first = (search->first + FLAGS_AT_ONCE * round) & (2 * MAX_BUSY_FLAGS - FLAGS_AT_ONCE);

#pragma unroll
	for (u64 each = 0; each < FLAGS_AT_ONCE; each++) {
		u64 flag = shared.busy_flags[first + each];

		if (!flag)
			return 1;
		if (unlikely(PEEK(u32, flag + search->cpu_offset)) && first + each - SETTING(OWN_FLAG) >= SETTING(OWN_FLAGS)) {
			search->found = first + each + 1;
			return 1;
		}
	}
	return 0;
}

/* The number of the first flag that is up, plus 1, or 0. The running program's own does not count. */
GLOBAL int first_busy(u32 first)
{
	struct flag_search search = { cpu_offset(), first, 0 };

	bpf_loop(MAX_BUSY_FLAGS / FLAGS_AT_ONCE, read_flags, &search, 0);
	return search.found;
}

INLINE u64 *place_of_suspect(u64 task)
{
	return &shared.suspects[task * 0x9e3779b97f4a7c15ULL >> (64 - SUSPECT_BITS)];
}

/* An interrupt's packets have nothing to do with the task beneath it. */
GLOBAL int take_suspicion(void)
{
	u64 task = bpf_get_current_task(), *place = place_of_suspect(task);

	if (ONCE(*place) != task || in_interrupt())
		return false;
	ONCE(*place) = 0;
	return true;
}

INLINE u64 *place_of_drop(u64 skb)
{
	struct cpu *cpu = this_cpu();

	return cpu ? &cpu->seen_drops[opaque(BUCKET(skb)) % SEEN_DROPS] : NULL;
}

INLINE void mark_drop_seen(u64 skb)
{
	u64 *place = place_of_drop(skb);

	if (place)
		ONCE(*place) = skb;
}

/*
 * Whether the first program on the drop tracepoint has missed this skb. It would have ended a followed one.
 * For any other, neither sign is enough: a task that is preempted between the two programs may find the flag
 * raised by another, or its mark overwritten.
 */
INLINE bool was_drop_skipped(u64 skb)
{
	u64 *place = place_of_drop(skb), flag = shared.busy_flags[MAX_BUSY_FLAGS];
	bool is_marked = place && ONCE(*place) == skb;

	if (is_marked)
		ONCE(*place) = 0;
	return slot_of(skb) != NO_SLOT || (!is_marked && flag && PEEK(u32, flag + cpu_offset()));
}

struct miss_sum { u64 cpu_offset, total; };

static long add_misses(u64 index, struct miss_sum *sum)
{
	u64 counter = shared.miss_counters[index & (2 * MAX_BUSY_FLAGS - 1)];

	if (!counter)
		return 1;
	sum->total += PEEK(u64, counter + sum->cpu_offset);
	return 0;
}

/* A flag alone may be the task's own, with nothing skipped. */
INLINE void leave_cpu(bool is_preempted)
{
	u64 task = bpf_get_current_task(), *place = place_of_suspect(task);

	if (!is_preempted) {
		if (ONCE(*place) == task)
			ONCE(*place) = 0;
		return;
	}
	struct miss_sum sum = { cpu_offset(), 0 };
	struct cpu *cpu = this_cpu();

	bpf_loop(2 * MAX_BUSY_FLAGS, add_misses, &sum, 0);
	if (!cpu || cpu->misses == sum.total)
		return;
	cpu->misses = sum.total;
	if (first_busy(0) || first_busy(MAX_BUSY_FLAGS))
		ONCE(*place) = task;
}
