/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Whether the kernel may be skipping a packet's probes.
 *
 * It skips a program that is already running on this CPU, under an interrupt or in a task that was preempted.
 * For kprobes, any one that is running blocks them all. Either shows in a per-CPU flag. Every stretch of a
 * packet's way begins or ends where it is admitted, passes a device, is read or is freed, so the flags
 * are read there.
 */
#pragma once

#include "machine.h"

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
