// SPDX-License-Identifier: GPL-2.0-only
/*
 * What runs inside a traced call that the stub could not reject: find the site and run its programs.
 * Any function may be traced, in any context, so nothing here calls one before the guard is taken.
 */
#include "pktrace.h"

#include <linux/bpf.h>
#include <linux/filter.h>
#include <linux/percpu.h>
#include <linux/uaccess.h>

static_assert(offsetof(struct site, body) == SITE_BODY);
static_assert(offsetof(struct site, sole_probe) == SITE_SOLE_PROBE);
static_assert(offsetof(struct probe, hints) == PROBE_HINTS);
static_assert(offsetof(struct probe, skb_position) == PROBE_SKB_POSITION);
static_assert(offsetof(struct probe, is_simple) == PROBE_IS_SIMPLE);
static_assert(offsetof(struct stub_frame, stack_arguments) == FRAME_REGISTERS_SIZE);
static_assert(offsetof(struct stub_frame, body) == FRAME_REGISTERS_SIZE + FRAME_KEPT_SIZE);
static_assert(PKTRACE_NO_SKB % 8 >= REGISTER_ARGUMENTS);	/* so that pktrace_enter_simple() reads it as 0 */
static_assert(SITE_CACHE_SLOTS == 1 << 16 && PKTRACE_HINTS == 1 << 16);

/* The preempt count under which this CPU's innermost program runs, or 0 if none does. */
static DEFINE_PER_CPU(unsigned int, running);
static DEFINE_PER_CPU(u64, misses);

u64 pktrace_misses(void)
{
	u64 total = 0;
	int cpu;

	for_each_possible_cpu(cpu)
		total += READ_ONCE(per_cpu(misses, cpu));
	return total;
}

static __always_inline int context_level(unsigned int count)
{
	if (count & NMI_MASK)
		return 3;
	if (count & HARDIRQ_MASK)
		return 2;
	return !!(count & SOFTIRQ_OFFSET);
}

/*
 * The recursion guard. An interrupt may run a program on top of the one that it interrupted; a call made by
 * a program may not. Preemption is off, which is an RCU read section too; only lockdep wants to be told.
 */
static __always_inline bool guard_take(unsigned int *outer)
{
	unsigned int count = preempt_count() | !IS_ENABLED(CONFIG_PREEMPT_COUNT);	/* never 0 */

	*outer = raw_cpu_read(running);
	if ((unlikely(*outer) && context_level(count) <= context_level(*outer)) ||
	    (TRACEABLE_WITHOUT_RCU && unlikely(!rcu_is_watching()))) {
		this_cpu_inc(misses);
		return false;
	}
	raw_cpu_write(running, count);
	barrier();
	if (IS_ENABLED(CONFIG_DEBUG_LOCK_ALLOC))
		rcu_read_lock();
	return true;
}

static __always_inline void guard_release(unsigned int outer)
{
	if (IS_ENABLED(CONFIG_DEBUG_LOCK_ALLOC))
		rcu_read_unlock();
	barrier();
	raw_cpu_write(running, outer);
}

static noinline struct site *find_uncached(unsigned long body, bool remember)
{
	struct site *site = rhashtable_lookup(&pktrace_site_table, &body, site_table_params);

	if (site && remember)
		WRITE_ONCE(*site_cache_slot(body), site);
	return site;
}

/*
 * Only an entry may `remember`. Unpatching waits for entries, so none can put back a site that is being
 * retired; it does not wait for exits.
 */
static __always_inline struct probe *first_probe(unsigned long body, bool remember)
{
	struct site *site = READ_ONCE(*site_cache_slot(body));

	if (unlikely(!site || site->body != body)) {
		site = find_uncached(body, remember);
		if (!site)
			return NULL;
	}
	return READ_ONCE(site->probes);
}

/* Beyond either end of a stack lies a guard page. */
static __always_inline bool read_stack(const void *address, u64 *value)
{
	__get_kernel_nofault(value, address, u64, fault);
	return true;
fault:
	return false;
}

static __always_inline u64 stack_argument(const unsigned long *return_slot, unsigned int index)
{
	u64 value;

	return read_stack(return_slot + 1 + index, &value) ? value : 0;
}

static __always_inline u64 argument(const u64 *registers, const unsigned long *return_slot,
				    unsigned int position)
{
	if (likely(position < REGISTER_ARGUMENTS))
		return registers[position];
	return stack_argument(return_slot, position - REGISTER_ARGUMENTS);
}

/* After a tail call from a function whose exit is awaited, the return address is the stub's. Look past it. */
static __always_inline unsigned long real_caller(const unsigned long *return_slot)
{
	while (unlikely(*return_slot == (unsigned long)pktrace_body_returned)) {
		const struct stub_frame *outer = (const void *)(return_slot + 1) - FRAME_REGISTERS_SIZE;

		return_slot = &outer->caller;
	}
	return *return_slot;
}

static noinline u32 run_timed(const struct bpf_prog *program, const struct pktrace_context *context)
{
	return bpf_prog_run(program, context);
}

/* bpf_prog_run(), with its statistics out of line, where they take no registers from every call. */
static __always_inline u32 call_program(const struct bpf_prog *program, const struct pktrace_context *context)
{
	if (static_branch_unlikely(&bpf_stats_enabled_key))
		return run_timed(program, context);
	return bpf_dispatcher_nop_func(context, program->insnsi, program->bpf_func);
}

static __always_inline u32 run_program(const struct bpf_prog *program, const struct pktrace_context *context)
{
	/* Where a raw tracepoint program may call bpf_get_attach_cookie(), that reads this unchecked. */
	struct bpf_trace_run_ctx run = { .bpf_cookie = context->cookie };
	struct bpf_run_ctx *outer = bpf_set_run_ctx(&run.run_ctx);
	u32 result = call_program(program, context);

	bpf_reset_run_ctx(outer);
	return result;
}

static __always_inline void clear_arguments(struct pktrace_context *context)
{
	unsigned int i;

	/* Left as a loop, this becomes `rep stos`, which is slow to start. */
#pragma GCC unroll 8
	for (i = 0; i < ARRAY_SIZE(context->arguments); i++)
		WRITE_ONCE(context->arguments[i], 0);
}

/* Returns the program's token, or 0 if the hints reject the call. */
static __always_inline u32 run_entry(const struct probe *probe, const u64 *registers,
				     const unsigned long *return_slot)
{
	struct pktrace_context context;
	unsigned int i, count = probe->argument_count;

	context.skb = 0;
	if (probe->skb_position != PKTRACE_NO_SKB)
		context.skb = argument(registers, return_slot, probe->skb_position);
	if (probe->hints && !READ_ONCE(probe->hints[(context.skb >> PKTRACE_HINT_SHIFT) % PKTRACE_HINTS]))
		return 0;

	context.cookie = probe->cookie;
	context.address = probe->address;
	context.caller = real_caller(return_slot);
	clear_arguments(&context);
#pragma GCC unroll 8
	for (i = 0; i < ARRAY_SIZE(context.arguments); i++) {
		if (i >= count)
			break;
		context.arguments[i] = argument(registers, return_slot, i);
	}
	return run_program(probe->entry, &context);
}

/* Returns whether any probe awaits the exit. Only then is the ticket filled. */
static __always_inline bool run_entries(unsigned long body, const u64 *registers,
					const unsigned long *return_slot, struct ticket *ticket)
{
	const struct probe *probe;
	bool awaited = false;

	for (probe = first_probe(body, true); probe; probe = READ_ONCE(probe->next)) {
		u32 token = run_entry(probe, registers, return_slot);

		if (!token || !probe->exit)
			continue;
		if (!awaited)
			*ticket = (struct ticket){};
		awaited = true;
		ticket->tokens[probe->slot] = token;
		ticket->newest_serial = max(ticket->newest_serial, probe->serial);
	}
	return awaited;
}

static noinline bool prepare_exit(struct stub_frame *frame)
{
	unsigned int i;
	u64 unused;

	/* Each awaited exit deepens the stack, so leave its last page to the kernel. */
	if (!read_stack((void *)frame - PAGE_SIZE, &unused)) {
		this_cpu_inc(misses);
		return false;
	}
	/* The body may sleep for ever. Detaching need not wait for it, but the stub must still be there. */
	if (!try_module_get(THIS_MODULE))
		return false;
	/* All of them, whatever the count: one that is too low (varargs, a clone) must not harm the function. */
	for (i = 0; i < STACK_ARGUMENTS; i++)
		frame->stack_arguments[i] = stack_argument(&frame->caller, i);
	return true;
}

/* Returns true if the stub is to call the body itself, and then pktrace_leave(). */
bool pktrace_enter(struct stub_frame *frame)
{
	bool awaited = false;
	unsigned int outer;

	preempt_disable_notrace();
	if (guard_take(&outer)) {
		awaited = run_entries(frame->body, frame->registers, &frame->caller, &frame->ticket) &&
			  prepare_exit(frame);
		guard_release(outer);
	}
	preempt_enable_notrace();
	return awaited;
}

/* The short way in, for a site's sole probe if that is simple. The stub has tested the hint. */
void pktrace_enter_simple(u64 first, u64 second, u64 third, u64 fourth, u64 fifth, u64 sixth,
			  const struct probe *probe, const unsigned long *return_slot)
{
	const u64 *keep = probe->register_masks;
	struct pktrace_context context;
	unsigned int outer;

	context.arguments[0] = first & keep[0];
	context.arguments[1] = second & keep[1];
	context.arguments[2] = third & keep[2];
	context.arguments[3] = fourth & keep[3];
	context.arguments[4] = fifth & keep[4];
	context.arguments[5] = sixth & keep[5];
	context.arguments[6] = context.arguments[7] = 0;
	context.skb = context.arguments[probe->skb_position % ARRAY_SIZE(context.arguments)];
	context.cookie = probe->cookie;
	context.address = probe->address;
	context.caller = real_caller(return_slot);

	preempt_disable_notrace();
	if (guard_take(&outer)) {
		run_program(probe->entry, &context);
		guard_release(outer);
	}
	preempt_enable_notrace();
}

static __always_inline void run_exits(const struct stub_frame *frame)
{
	struct pktrace_context context;
	const struct probe *probe;

	context.result = frame->registers[0];
	context.caller = real_caller(&frame->caller);
	clear_arguments(&context);
	for (probe = first_probe(frame->body, false); probe; probe = READ_ONCE(probe->next)) {
		context.cookie = probe->cookie;
		context.token = frame->ticket.tokens[probe->slot];
		if (context.token && probe->exit && probe->serial <= frame->ticket.newest_serial)
			run_program(probe->exit, &context);
	}
}

void pktrace_leave(struct stub_frame *frame)
{
	unsigned int outer;

	preempt_disable_notrace();
	if (guard_take(&outer)) {
		run_exits(frame);
		guard_release(outer);
	}
	/* Unloading waits for tasks RCU, which covers the few instructions that are left. */
	module_put(THIS_MODULE);
	preempt_enable_notrace();
}

/* For a site that has no direct call of ours, while it has another user. An exit cannot be seen from here. */
void pktrace_ftrace_callback(unsigned long ip, unsigned long parent_ip, struct ftrace_ops *ops,
			     struct ftrace_regs *fregs)
{
	const struct pt_regs *regs = ftrace_get_regs(fregs);
	struct ticket ticket;
	unsigned int outer;

	preempt_disable_notrace();
	if (regs && guard_take(&outer)) {
		const u64 registers[] = { regs->di, regs->si, regs->dx, regs->cx, regs->r8, regs->r9 };

		if (run_entries(ip + MCOUNT_INSN_SIZE, registers, (const unsigned long *)regs->sp, &ticket))
			this_cpu_inc(misses);
		guard_release(outer);
	}
	preempt_enable_notrace();
}
