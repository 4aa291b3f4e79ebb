/* SPDX-License-Identifier: GPL-2.0-only */
/* All that the programs know of x86-64. */
#pragma once

#include "kernel.h"
#include "state.h"

/* The start of struct pt_regs, which is a kprobe's context. */
struct registers { u64 r15, r14, r13, r12, bp, bx, r11, r10, r9, r8, ax, cx, dx, si, di, orig_ax, ip, cs, flags, sp; };

#define ARGUMENT_0 di
#define ARGUMENT_1 si
#define ARGUMENT_2 dx
#define ARGUMENT_3 cx
#define ARGUMENT_4 r8
#define RETURN_VALUE ax
#define IN_INTERRUPT_MASK 0xff0100	/* of preempt_count: an NMI, a hard interrupt, or serving a soft one */

INLINE u64 register_argument(struct registers *registers, u64 position)
{
	u64 first = LOAD(registers->di), second = LOAD(registers->si), third = LOAD(registers->dx);

	if (position < 3)
		return position == 0 ? first : position == 1 ? second : third;
	if (position > 5)
		return PEEK(u64, LOAD(registers->sp) + 8 * (position - 5));
	first = LOAD(registers->cx), second = LOAD(registers->r8), third = LOAD(registers->r9);
	return position == 3 ? first : position == 4 ? second : third;
}

/* The same at a call's entry and at its return, which has popped the return address. */
INLINE u64 call_frame(struct registers *registers, bool has_returned)
{
	return registers->sp - 8 * has_returned;
}

/* 0 if the collector could not find the kernel's memory layout. */
INLINE u64 page_address(u64 page)
{
	return shared.page_array ? shared.page_memory + ((page - shared.page_array) / TYPE_SIZE(page) << 12) : 0;
}

/* True in interrupt context, or if preempt_count is unreadable. */
INLINE bool in_interrupt(void)
{
	void *variable;
	u32 count;

	if (!SETTING(HAS_PREEMPT_COUNT))
		return true;
	asm volatile("%0 = %1 ll" : "=r"(variable) : "i"(VARIABLE_preempt_count));
	bpf_probe_read_kernel(&count, sizeof(count), bpf_this_cpu_ptr(variable) + SETTING(PREEMPT_COUNT_OFFSET));
	return count & IN_INTERRUPT_MASK;
}
