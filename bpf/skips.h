/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Whether the kernel may be skipping a packet's probes.
 *
 * It skips a program that is already running on this CPU, under an interrupt or in a task that was preempted.
 * For kprobes, any one that is running blocks them all. Either shows in a per-CPU flag. Every stretch of a
 * packet's way begins or ends where it is admitted, passes a device or is freed, so the flags are read there.
 */
#pragma once

#include "kernel.h"
#include "state.h"

struct flag_search { u64 cpu_offset, first, found; };

static long read_flag(u64 index, struct flag_search *search)
{
	u64 number = (search->first + index) & (2 * MAX_BUSY_FLAGS - 1);

	if (!PEEK(u32, shared.busy_flags[number] + search->cpu_offset) || number - SETTING(OWN_FLAG) < SETTING(OWN_FLAGS))
		return 0;
	search->found = number + 1;
	return 1;
}

/* The number of the first flag that is up, plus 1, or 0. The running program's own does not count. */
GLOBAL int first_busy(u32 first, u32 count)
{
	struct flag_search search = { PEEK(u64, shared.per_cpu_offsets + 8 * bpf_get_smp_processor_id()), first, 0 };

	bpf_loop(count, read_flag, &search, 0);
	return search.found;
}
