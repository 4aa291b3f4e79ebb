/* SPDX-License-Identifier: GPL-2.0-only */
/* What differs between x86-64 and arm64. One object serves both: the loader fills in pktrace/kernel/machines.py. */
#pragma once

#include "kernel.h"
#include "state.h"

/* Of preempt_count. Where the counts of hard interrupts and NMIs lie in the high half depends on the kernel. */
#define IN_HARD_INTERRUPT 0x7fff0000
#define IN_SOFT_INTERRUPT 0x100
#define SOFT_INTERRUPTS_OFF 0xff00

/* From a kprobe's context, where the verifier wants a constant offset. The loader turns the two into one load. */
#define REGISTER(ctx, name) ({ \
	u64 register_; \
	asm volatile("%0 = %2; %0 = *(u64 *)(%1 + 0)" : "=&r"(register_) : "r"(ctx), "i"(REGISTER_##name)); \
	register_; \
})

INLINE u64 register_argument(void *ctx, u64 position)
{
	if (position < 3)
		return position == 0 ? REGISTER(ctx, 0) : position == 1 ? REGISTER(ctx, 1) : REGISTER(ctx, 2);
	if (position < 6)
		return position == 3 ? REGISTER(ctx, 3) : position == 4 ? REGISTER(ctx, 4) : REGISTER(ctx, 5);
	if (position < SETTING(ARGUMENT_REGISTERS))
		return position == 6 ? REGISTER(ctx, 6) : REGISTER(ctx, 7);
	return PEEK(u64, REGISTER(ctx, STACK) + SETTING(CALL_PUSHES) + 8 * (position - SETTING(ARGUMENT_REGISTERS)));
}

/* The same at a call's entry and at its return. */
INLINE u64 call_frame(void *ctx, bool has_returned)
{
	return REGISTER(ctx, STACK) - SETTING(CALL_PUSHES) * has_returned;
}

/* 0 if the collector could not find the kernel's memory layout. */
INLINE u64 page_address(u64 page)
{
	return shared.page_array ? shared.page_memory + ((s64)(page - shared.page_array) >> SETTING(PAGE_STRUCT_SHIFT) << SETTING(PAGE_SHIFT)) : 0;
}

/* What turns a per-CPU address into this CPU's. The kernel's own table of these may have no symbol. */
INLINE u64 cpu_offset(void)
{
	struct cpu *cpu = this_cpu();

	if (!cpu)
		return 0;
	ONCE(cpu->self) = (u64)cpu;	/* it comes back as a plain number */
	return ONCE(cpu->self) - shared.per_cpu.own;
}

/* Every bit is set if it cannot be read. */
GLOBAL int preempt_count(void)
{
	u64 task = bpf_get_current_task();
	u32 count = ~0;

	if (FIELD_EXISTS(task_struct, thread_info.preempt_count))
		count = GET(task_struct, task, thread_info.preempt_count);
	else if (shared.per_cpu.preempt_count)
		count = PEEK(u32, shared.per_cpu.preempt_count + cpu_offset());
	if (FIELD_EXISTS(task_struct, softirq_disable_cnt))	/* PREEMPT_RT */
		count |= GET(task_struct, task, softirq_disable_cnt);
	return count;
}

INLINE bool in_interrupt(void)
{
	return preempt_count() & (IN_HARD_INTERRUPT | IN_SOFT_INTERRUPT);
}

/* Other CPUs see all earlier stores before these. Only an atomic whose result is used is a barrier on arm64. */
#define ADD_IN_ORDER(place, amount) \
	(SETTING(WEAK_ORDER) ? (void)opaque(__sync_fetch_and_add(&(place), amount)) : (void)__sync_fetch_and_add(&(place), amount))
#define STORE_IN_ORDER(place, value) ({ \
	barrier(); \
	if (SETTING(WEAK_ORDER)) \
		__sync_lock_test_and_set(&(place), value); \
	else \
		ONCE(place) = (value); \
})
