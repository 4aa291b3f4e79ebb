/* SPDX-License-Identifier: GPL-2.0-only */
/* What stub.S shares with C. dispatch.c asserts every offset. */
#ifndef PKTRACE_STUB_H
#define PKTRACE_STUB_H

#define MAX_TRACERS		4
#define REGISTER_ARGUMENTS	6
#define STACK_ARGUMENTS		10	/* copied for a function whose exit is traced */

/* Functions are aligned to 16 bytes. The stub masks the index by taking its low 16 bits. */
#define SITE_CACHE_SHIFT	4
#define SITE_CACHE_SLOTS	65536

#define SITE_BODY		0
#define SITE_SOLE_PROBE		8
#define PROBE_HINTS		0
#define PROBE_SKB_POSITION	8
#define PROBE_IS_SIMPLE		9

#define FRAME_REGISTERS_SIZE	(8 * REGISTER_ARGUMENTS)
#define FRAME_KEPT_SIZE		(8 * STACK_ARGUMENTS + 4 * MAX_TRACERS + 8)

#ifndef __ASSEMBLY__

#include <linux/types.h>

/* What the entry programs leave for the exit programs. It has no pointer: its call may outlive any tracer. */
struct ticket {
	u32 tokens[MAX_TRACERS];	/* by the tracer's slot */
	u64 newest_serial;		/* a probe with a higher one was attached after the call began */
};

/* The stack as the stub lays it out, from the lowest address. */
struct stub_frame {
	u64 registers[REGISTER_ARGUMENTS];	/* on exit, the first is the return value */

	/* These stay on the stack while the function's body runs. */
	u64 stack_arguments[STACK_ARGUMENTS];
	struct ticket ticket;

	unsigned long body;	/* pushed by the function's call to the stub */
	unsigned long caller;	/* pushed by the call to the function; its stack arguments follow */
};

void pktrace_stub(void);
void pktrace_quick_stub_0(void);
void pktrace_quick_stub_1(void);
void pktrace_quick_stub_2(void);
extern const char pktrace_body_returned[];

struct probe;

void pktrace_enter_simple(u64 first, u64 second, u64 third, u64 fourth, u64 fifth, u64 sixth,
			  const struct probe *probe, const unsigned long *return_slot);
bool pktrace_enter(struct stub_frame *frame);
void pktrace_leave(struct stub_frame *frame);

#endif /* __ASSEMBLY__ */
#endif
