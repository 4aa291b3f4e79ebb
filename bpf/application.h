/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * --uprobe: within which call of an application a packet is sent.
 *
 * Each thread has a stack of the probed calls that it is in. A function whose return must not be probed is
 * remembered by its return address instead, which is looked for among the sender's frames. That also holds
 * when its stack has moved, or has gone on in another thread.
 */
#pragma once

#include "log.h"

#define MAX_NESTING 8
#define MAX_FRAMES 64
#define X86_CALL 0xe8
#define ARM64_BL 0x25

struct invocation { u64 id, function, stack, time; };	/* `id` is 0 until it has sent a packet */
struct thread { u64 life, depth; struct invocation calls[MAX_NESTING]; };
struct call_site { u64 life, return_address; };
struct callee { struct invocation call; u64 start, size; };	/* with where its code is */

MAP(threads, BPF_MAP_TYPE_LRU_HASH, 1, 0, u64, struct thread);
MAP(call_sites, BPF_MAP_TYPE_LRU_HASH, 1, 0, struct call_site, struct callee);

#define PEEK_USER(address) ({ u64 word_; bpf_probe_read_user(&word_, 8, (void *)(address)); word_; })

/* Changes when an id is used again, or the program is replaced. */
INLINE u64 life_of(u64 task)
{
	return GET(task_struct, task, start_time) + (GET(task_struct, task, self_exec_id) << 56);
}

INLINE u64 life_of_process(void)
{
	return life_of(GET(task_struct, bpf_get_current_task(), group_leader));
}

INLINE struct thread *this_thread(void)
{
	u64 id = bpf_get_current_pid_tgid();
	struct thread *thread = bpf_map_lookup_elem(&threads, &id);

	return thread && thread->life == life_of(bpf_get_current_task()) ? thread : NULL;
}

INLINE u64 user_register(u64 offset)
{
	u64 pointer = bpf_task_pt_regs(bpf_get_current_task_btf()), registers;

	bpf_probe_read_kernel(&registers, sizeof(registers), &pointer);	/* as a plain number */
	return PEEK(u64, registers + offset);
}

struct climb { u64 stack, frame, return_address; };

static long climb_to_stack(u64 index __attribute__((unused)), struct climb *climb)
{
	if (!climb->frame || climb->frame >= climb->stack)
		return 1;
	climb->return_address = PEEK_USER(climb->frame + 8);
	climb->frame = PEEK_USER(climb->frame);
	return 0;
}

/* Where the call that was made at `stack` will return to, or 0. On arm64 only the chain of frames leads there. */
GLOBAL u64 return_address_at(u64 stack)
{
	if (SETTING(CALL_PUSHES))
		return PEEK_USER(stack);
	struct climb climb = { stack, user_register(SETTING(FRAME_AT)), user_register(SETTING(FRAME_AT) + 8) };

	bpf_loop(MAX_FRAMES, climb_to_stack, &climb, 0);
	return climb.frame >= stack ? climb.return_address : 0;
}

/* A probed call returns to the start of a page. Where the stack has anything else, a later call has taken its place. */
INLINE bool was_left(struct invocation *call)
{
	return return_address_at(call->stack) & 0xfff;
}

/* The innermost call that is still on a stack whose top is at `stack`. A longjmp leaves others behind. */
INLINE struct invocation *innermost(struct thread *thread, u64 stack, bool is_returning)
{
#pragma nounroll
	for (u32 round = 0; round < MAX_NESTING && thread->depth; round++) {
		struct invocation *call = &thread->calls[opaque(thread->depth - 1) % MAX_NESTING];

		if (call->stack >= stack && (is_returning || !was_left(call)))
			return call;
		thread->depth--;
	}
	return NULL;
}

/* Any other call may lead to another function each time. */
INLINE bool follows_direct_call(u64 return_address)
{
	return SETTING(CALL_PUSHES) ? (u8)PEEK_USER(return_address - 5) == X86_CALL : (u32)PEEK_USER(return_address - 4) >> 26 == ARM64_BL;
}

INLINE void begin_invocation(void *ctx, u64 cookie)
{
	struct invocation call = { 0, FUNCTION_OF(cookie), REGISTER(ctx, STACK), bpf_ktime_get_ns() };

	if (!HAS_FLAG(cookie, RETURN)) {
		struct call_site site = { life_of_process(), SETTING(CALL_PUSHES) ? PEEK_USER(call.stack) : REGISTER(ctx, LINK) };
		struct callee callee = { call, 0, ~0ULL };

		if (!follows_direct_call(site.return_address)) {
			callee.start = REGISTER(ctx, INSTRUCTION);
			callee.size = cookie >> COOKIE_EVIDENCE;
		}
		bpf_map_update_elem(&call_sites, &site, &callee, 0);
		return;
	}
	struct thread *thread = this_thread();
	if (!thread) {
		struct thread fresh = { .life = life_of(bpf_get_current_task()) };
		u64 id = bpf_get_current_pid_tgid();

		bpf_map_update_elem(&threads, &id, &fresh, 0);
		if (!(thread = this_thread()))
			return;
	}
	struct invocation *outer = innermost(thread, call.stack, false);
	if (outer && outer->stack == call.stack && outer->function == call.function)
		thread->depth--;	/* it never returned */
	if (thread->depth < MAX_NESTING)
		thread->calls[opaque(thread->depth++) % MAX_NESTING] = call;
}

INLINE void end_invocation(void *ctx, u64 cookie)
{
	struct thread *thread = this_thread();
	u64 stack = call_frame(ctx, true);
	struct invocation *call = thread ? innermost(thread, stack, true) : NULL;

	if (!call || call->stack != stack || call->function != FUNCTION_OF(cookie))
		return;
	thread->depth--;
	if (call->id) {
		u64 now = bpf_ktime_get_ns();
		struct invocation_event event = { EVENT_INVOCATION, {}, call->id, REGISTER(ctx, RESULT), now - call->time, now };

		if (!send(&event, sizeof(event), ROOM_ALL))
			COUNT(events, 1);
	}
}

INLINE void note_invocation(struct log *log, struct invocation *call)
{
	struct within_note *note = ADD_NOTE(log, within_note, NOTE_WITHIN);

	note->id = call->id = call->id ?: log->event.id;
	note->function = call->function;
}

struct frame_walk { struct call_site site; u64 frame, is_found; };

static long look_at_frame(u64 index __attribute__((unused)), struct frame_walk *walk)
{
	struct call_site site = { walk->site.life, PEEK_USER(walk->frame + 8) };
	struct callee *callee = bpf_map_lookup_elem(&call_sites, &site);

	/* The frame before it returns into the function that was called here. */
	walk->is_found = callee && walk->site.return_address - callee->start <= callee->size;
	walk->site.return_address = site.return_address;
	walk->frame = PEEK_USER(walk->frame);
	return walk->is_found || !walk->frame;
}

/* For a packet that the current thread is sending. */
GLOBAL int note_within(struct log *log)
{
	struct thread *thread = this_thread();
	struct invocation *call = thread ? innermost(thread, user_register(SETTING(STACK_AT)), false) : NULL;

	if (!call) {
		struct frame_walk walk = { .site.life = life_of_process(), .frame = user_register(SETTING(FRAME_AT)) };

		bpf_loop(MAX_FRAMES, look_at_frame, &walk, 0);
		struct callee *callee = walk.is_found ? bpf_map_lookup_elem(&call_sites, &walk.site) : NULL;

		call = callee ? &callee->call : NULL;
	}
	if (log && call)
		note_invocation(log, call);
	return 0;
}
