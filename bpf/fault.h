/* SPDX-License-Identifier: GPL-2.0-only */
/* `pktrace fault`: the one place that changes a packet's fate. */
#pragma once

#include "gate.h"

#define PF_EXITING 4
#define TASK_IS_STOPPED 4

/* The finalizer of SplitMix64. */
INLINE u64 scramble(u64 number)
{
	number = (number ^ number >> 30) * 0xbf58476d1ce4e5b9;
	number = (number ^ number >> 27) * 0x94d049bb133111eb;
	return number ^ number >> 31;
}

INLINE bool is_to_be_dropped(u64 turn)
{
	return turn < shared.fault.first || scramble(shared.fault.seed + turn * 0x9e3779b97f4a7c15) >> 32 < shared.fault.share;
}

/* A killed process may take a minute to close all its probes, and one that Ctrl-Z has stopped cannot end the fault. */
INLINE bool is_collector_running(void)
{
	u64 task = shared.fault.collector;

	return shared.admitting && task && !(GET(task_struct, task, flags) & PF_EXITING) &&
	       !(GET(task_struct, task, __state) & TASK_IS_STOPPED);
}

/* The process that times --duration may be stopped, or on another host. */
INLINE bool is_time_up(void)
{
	u64 deadline = shared.fault_deadline;

	return deadline && bpf_ktime_get_ns() >= deadline;
}

/* The filter runs anew, on the packet as it is now: only so is the carrying connection sure to be left out. */
INLINE bool inject_fault(u64 sk, u64 skb)
{
	u32 family = GET(sock, sk, __sk_common.skc_family);
	struct cpu *cpu = this_cpu();

	if (unlikely(!shared.admitting))
		shared.counters.hook_was_called = true;
	if (!cpu || (family != AF_INET && family != AF_INET6) || !is_collector_running() || is_time_up())
		return false;
	struct scratch *scratch = claim_scratch();
	if (!scratch)
		return false;
	bool matches = match_skb(scratch, skb, ANYWHERE) & PACKET_MATCHED;

	release_scratch(scratch);
	if (!matches || !is_to_be_dropped(COUNT(at_sockets, 1)))
		return false;
	COUNT(injected, 1);
	cpu->injected = skb;
	return true;
}
