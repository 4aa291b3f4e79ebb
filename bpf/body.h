/* SPDX-License-Identifier: GPL-2.0-only */
/* The one body behind every back end: what happens when a probed function is entered and when it returns. */
#pragma once

#include "details.h"
#include "evidence.h"
#include "firewall.h"
#include "gate.h"
#include "handshake.h"
#include "lineage.h"
#include "machine.h"
#include "sockets.h"
#include "upcall.h"
#include "xtables.h"

#define GATE_ROLES (ROLE_BIT(GATE_LOCAL_OUT) | ROLE_BIT(GATE_NETWORK) | ROLE_BIT(GATE_TRANSMIT))
#define ADMITTING_ROLES (GATE_ROLES | ROLE_BIT(GATE_RETURNED) | ROLE_BIT(GATE_HANDSHAKE))
#define FREE_ROLES (ROLE_BIT(FREE) | ROLE_BIT(FREED))
#define BIRTH_ROLES (ROLE_BIT(COPY) | ROLE_BIT(FRAGMENT) | ROLE_BIT(SEGMENT))
#define MERGE_ROLES (ROLE_BIT(COALESCE) | ROLE_BIT(GRO))
#define UPCALL_ROLES (ROLE_BIT(UPCALL) | ROLE_BIT(GATE_RETURNED))
#define IS_KPROBE (backend == KPROBE || backend == KPROBE_SMALL)
#define IS_SMALL (backend == TRACING_SMALL || backend == KPROBE_SMALL)
#define IS_WHOLE (!IS_SMALL && backend != TRACING_MIDDLE)
#define BUILT_ROLES (IS_SMALL ? SMALL_ROLES : IS_WHOLE ? ~0 : MIDDLE_ROLES)
/* Whether `role` is one of these. Only the last test is left for run time: a program holds only its targets' code. */
#define IS(roles) ((roles) & BUILT_ROLES && HAS_ROLES(roles) && 1U << role & (roles))
#define IS_EXHAUSTIVE (IS_WHOLE && SETTING(EXHAUSTIVE))

/* A call whose return is awaited: the packet's id, its slot, and the number of hops so far. */
#define TOKEN(log) ((log)->event.id << 32 | (u64)(log)->slot << 16 | hops_so_far(log))

enum backend { TRACING, TRACING_MIDDLE, TRACING_SMALL, KPROBE, KPROBE_SMALL, MODULE };

INLINE u64 argument(void *ctx, const enum backend backend, u64 position)
{
	struct pktrace_context *call = ctx;
	u64 value = 0;

	if (!IS_KPROBE && backend != MODULE) {
		bpf_get_func_arg(ctx, position, &value);
	} else if (backend == MODULE) {
		for (u64 index = 0; index < 7; index++) {
			u64 candidate = LOAD(call->arguments[index]);

			value = index == position ? candidate : value;
		}
	} else {
		value = register_argument(ctx, position);
	}
	return value;
}

INLINE u64 cookie_of(void *ctx)
{
	return SETTING(COOKIE) ? SETTING(COOKIE) | SETTING(EVIDENCE) << COOKIE_EVIDENCE : bpf_get_attach_cookie(ctx);
}

GLOBAL int hop_if_followed(u64 skb, u64 cookie)
{
	struct log *log = log_of(skb);

	if (log)
		add_skb_hop(log, skb, FUNCTION_OF(cookie));
	return 0;
}

/* The same in fewer instructions, for an skb that is alone in the bucket that has this hint. */
INLINE void hop_by_hint(u64 skb, u32 hint, u64 cookie)
{
	struct log *log = (hint & HINT_COUNT) == HINT_ONE ? log_at(hint >> HINT_SLOT_SHIFT) : NULL;

	if (log && log->skb == skb)
		record_hop(log, skb, cookie);
	else
		hop_if_followed(skb, cookie);
}

/* A function without an skb is tied to the last packet of this CPU, if the same task still runs. */
INLINE u64 current_skb(void)
{
	struct cpu *cpu = this_cpu();

	return cpu && cpu->current_skb && cpu->task == (bpf_get_current_task() | in_interrupt()) ? cpu->current_skb : 0;
}

INLINE void look_at_headers(const enum backend backend, struct log *log, u64 skb, u32 role)
{
	log->reassembling = false;
	if (IS(GATE_ROLES))
		match_again(log, skb, role);
	check_headers(log, skb, role == ROLE_HEADERS ? AT_NETWORK : role);
}

/* After the hop. `first` and `second` are the function's first two arguments. */
INLINE void act_on_role(const enum backend backend, struct log *log, u64 skb, u32 role, u64 first, u64 second)
{
	if (IS(ROLE_BIT(SOCKET))) {
		note_socket(log, first);
	} else if (IS(ROLE_BIT(READ))) {
		note_reader(log);
		note_skips_at_a_read(log);
	} else if (IS(MERGE_ROLES)) {
		record_merge(log, first, role == ROLE_GRO);
	} else if (IS(ROLE_BIT(REASSEMBLE))) {
		log->reassembling = true;
	} else if (IS(ROLE_BIT(ANSWER))) {
		expect_answer(log, ANSWER_ERROR);
	} else if (IS(ROLE_BIT(SOLICIT))) {
		expect_answer(log, ANSWER_SOLICITATION);
	} else if (IS(ROLE_BIT(RESOLVE))) {
		if (log->waiter)
			await_response(first, log->waiter);
		else if (log->event.flags & PACKET_SOLICITATION)
			expect_answer(log, ANSWER_ADVERTISEMENT);
	} else if (IS(ROLE_BIT(NFT_CHAIN))) {
		enter_chain(log, skb, first, second);
	} else if (IS(ROLE_BIT(NFT_EXPRESSION))) {
		log->expression = first;
		log->registers = second;
	} else if (IS(UPCALL_ROLES)) {
		note_upcall(log, skb, role == ROLE_GATE_RETURNED);
	} else if (IS(ROLE_BIT(DRIVER_FREE))) {
		leave_driver(log);
	} else if (IS(ROLE_BIT(XDP))) {
		struct cpu *cpu = this_cpu();

		if (cpu)
			cpu->current_skb = skb;
	}
}

INLINE void read_evidence(void *ctx, const enum backend backend, struct log *log, u64 skb, u32 number)
{
	struct roots roots;

	for (u64 position = 0; position < MAX_EVIDENCE_ARGUMENTS; position++)
		roots.value[position] = argument(ctx, backend, position);
	roots.value[MAX_EVIDENCE_ARGUMENTS] = skb;
	record_evidence(log, &roots, number);
}

/* Out of line, or `roots` would lie on the stack below the filter, which Linux 6.1 has no room for. */
#define EVIDENCE_READER(name, backend) \
	static __attribute__((noinline)) void name(void *ctx, struct log *log, u64 skb, u32 number) \
	{ \
		read_evidence(ctx, backend, log, skb, number); \
	}

EVIDENCE_READER(read_tracing_evidence, TRACING)
EVIDENCE_READER(read_kprobe_evidence, KPROBE)
EVIDENCE_READER(read_module_evidence, MODULE)

/* `skb` is the recorded argument. Returns a token if the function's return is wanted. */
INLINE u64 visit(void *ctx, const enum backend backend, u64 cookie, u64 skb)
{
	u32 role = ROLE_OF(cookie);
	u64 other = 0, token = 0;

	if (IS(ROLE_BIT(RESCAN))) {
		u64 event = EVENT_RESCAN;

		tell_collector(&event, sizeof(event));
		return 0;
	}
	if (IS(ROLE_BIT(NO_SKB)))
		skb = current_skb();
	if (HAS_FLAG(cookie, INDIRECT))
		skb = PEEK(u64, skb);
	if (OTHER_OF(cookie))
		other = argument(ctx, backend, OTHER_OF(cookie) - 1);

	u32 slot = NO_SLOT;
	if (hint_of(skb))
		slot = slot_of(skb);
	else if (!other && !IS(ADMITTING_ROLES) && !IS_EXHAUSTIVE)
		return 0;
	if (slot == NO_SLOT && skb) {
		if (IS(GATE_ROLES))
			slot = pass_gate(skb, role);
		else if (IS(ROLE_BIT(GATE_RETURNED)))
			slot = admit_returned(skb, FUNCTION_OF(cookie));
		else if (IS(ROLE_BIT(GATE_HANDSHAKE)))
			slot = admit_handshake(skb, argument(ctx, backend, 0));
		else if (IS_EXHAUSTIVE && role != ROLE_PASSIVE && !IS(FREE_ROLES | ROLE_BIT(NO_SKB)))
			slot = pass_gate(skb, ANYWHERE);
	}
	if (slot != NO_SLOT) {
		struct log *log = log_at(slot);

		if (!log)
			return 0;
		record_hop(log, skb, FUNCTION_OF(cookie));
		token = TOKEN(log);
		if (IS(GATE_ROLES))
			log->at_risk = false;
		if (HAS_ROLES(ROLE_BIT(EVIDENCE)) && cookie >> COOKIE_EVIDENCE) {
			if (IS_KPROBE)
				read_kprobe_evidence(ctx, log, skb, cookie >> COOKIE_EVIDENCE);
			else if (backend == MODULE)
				read_module_evidence(ctx, log, skb, cookie >> COOKIE_EVIDENCE);
			else
				read_tracing_evidence(ctx, log, skb, cookie >> COOKIE_EVIDENCE);
		}
		if (IS_WHOLE && SETTING(DETAILS))
			send_details(ctx, IS_KPROBE, log, skb);
		if (IS_EXHAUSTIVE && !log->fingerprint && !log->event.parent)
			note_headers(log, skb, IS(GATE_ROLES) ? role : ANYWHERE);
		if (IS(ROLE_BIT(XTABLES)))
			enter_xtable(log, skb, argument(ctx, backend, 0), argument(ctx, backend, 2));
		else if (IS(GATE_ROLES | ROLE_BIT(HEADERS)))
			look_at_headers(backend, log, skb, role);
		else if (role != ROLE_PLAIN)
			act_on_role(backend, log, skb, role, argument(ctx, backend, 0), argument(ctx, backend, 1));
	}
	if (IS(FREE_ROLES))
		forget(skb, END_FREED, role == ROLE_FREE);
	else if (IS(BIRTH_ROLES) && (hint_of(skb) || hint_of(other)))
		record_birth(skb, other, RELATION_COPY + role - ROLE_COPY);
	else if (other && hint_of(other))
		hop_if_followed(other, cookie);
	return HAS_FLAG(cookie, RETURN) ? token : 0;
}

/* Out of line, so that the usual call does not pay for saving their registers. */
#define VISITOR(backend) \
	static __attribute__((noinline)) u64 visit_##backend(void *ctx, u64 cookie, u64 skb) \
	{ \
		return visit(ctx, backend, cookie, skb); \
	}

VISITOR(TRACING)
VISITOR(TRACING_MIDDLE)
VISITOR(TRACING_SMALL)
VISITOR(KPROBE)
VISITOR(KPROBE_SMALL)
VISITOR(MODULE)

INLINE u64 enter(void *ctx, const enum backend backend, u64 cookie)
{
	u64 skb = backend == MODULE ? ((struct pktrace_context *)ctx)->skb : argument(ctx, backend, POSITION_OF(cookie));

	if (!hint_of(skb)) {
		u32 role = ROLE_OF(cookie);

		if (!HAS_FLAG(cookie, ALWAYS) || (IS(GATE_ROLES) && is_surely_rejected(skb, role)))
			return 0;
	}
	if (IS_KPROBE)
		return IS_SMALL ? visit_KPROBE_SMALL(ctx, cookie, skb) : visit_KPROBE(ctx, cookie, skb);
	if (backend == MODULE)
		return visit_MODULE(ctx, cookie, skb);
	if (IS_WHOLE)
		return visit_TRACING(ctx, cookie, skb);
	return IS_SMALL ? visit_TRACING_SMALL(ctx, cookie, skb) : visit_TRACING_MIDDLE(ctx, cookie, skb);
}

/* For functions that are only a hop, wherever their skb is. */
INLINE int probe_plain(void *ctx, const enum backend backend)
{
	if (is_idle())
		return 0;
	u64 cookie = cookie_of(ctx), skb = argument(ctx, backend, POSITION_OF(cookie));

	if (HAS_FLAG(cookie, INDIRECT))
		skb = PEEK(u64, skb);
	if (hint_of(skb))
		hop_by_hint(skb, hint_of(skb), cookie);
	if (OTHER_OF(cookie))
		hop_if_followed(argument(ctx, backend, OTHER_OF(cookie) - 1), cookie);
	return 0;
}

/* The skb may be gone by now, so only the token is used. */
GLOBAL int leave(u64 token, u64 cookie, u64 value)
{
	struct log *log = log_at(token >> 16 & 0xffff);

	if (log && (u32)shared.ids[SLOT(token >> 16)] != token >> 32)
		log = NULL;
	if (HAS_ROLES(ROLE_BIT(NFT_EXPRESSION)) && ROLE_OF(cookie) == ROLE_NFT_EXPRESSION)
		leave_expression(log);
	if (HAS_ROLES(ROLE_BIT(XTABLES)) && ROLE_OF(cookie) == ROLE_XTABLES)
		leave_xtable(log, value);
	if (HAS_ROLES(ROLE_BIT(EVIDENCE)) && HAS_FLAG(cookie, RESULT))
		note_result(log, (u16)(token - 1), value);
	if (SETTING(RETURNS)) {
		struct return_event event = { EVENT_RETURN, 0, token - 1, token >> 32, value, bpf_ktime_get_ns() };

		if (!send(&event, sizeof(event), ROOM_ORDINARY)) {
			COUNT(events, 1);
			if (log)
				log->event.flags |= PACKET_INCOMPLETE;
		}
	}
	return 0;
}

INLINE void leave_call(struct call *call, u64 cookie, u64 value)
{
	u64 *stored = bpf_map_lookup_elem(&calls, call);

	if (stored) {
		u64 token = *stored;

		bpf_map_delete_elem(&calls, call);
		leave(token, cookie, value);
	}
}

INLINE u64 return_value(void *ctx, const enum backend backend)
{
	u64 value = 0;

	if (IS_KPROBE)
		return REGISTER(ctx, RESULT);
	bpf_get_func_ret(ctx, &value);
	return value;
}

INLINE bool any_argument_is_hinted(void *ctx)
{
	return hint_of(REGISTER(ctx, 0)) | hint_of(REGISTER(ctx, 1)) | hint_of(REGISTER(ctx, 2)) |
	       hint_of(REGISTER(ctx, 3)) | hint_of(REGISTER(ctx, 4));
}

/* For trampolines and kprobes. A kprobe session probes the return only if this gives 0. */
INLINE int probe_any(void *ctx, const enum backend backend)
{
	u64 *session = NULL;

	if (SETTING(PHASE) == PHASE_SESSION) {
		session = bpf_session_cookie(ctx);
		if (bpf_session_is_return(ctx) & 1) {
			if (session && *session)
				leave(*session, cookie_of(ctx), return_value(ctx, backend));
			return 0;
		}
	}
	if (IS_KPROBE && SETTING(PHASE) == PHASE_AFTER) {
		struct call call = { call_frame(ctx, true), cookie_of(ctx) };

		leave_call(&call, call.cookie, return_value(ctx, backend));
		return 0;
	}
	if (!HAS_ROLES(ADMITTING_ROLES | ROLE_BIT(RESCAN)) && !SETTING(EXHAUSTIVE) && is_idle()) {
		if (SETTING(PHASE) == PHASE_SESSION && session)
			*session = 0;
		return IS_KPROBE && SETTING(PHASE) == PHASE_SESSION;
	}
	/* Finding the cookie is a search under kprobe_multi, and costs more than these five loads. */
	if (IS_KPROBE && SETTING(PRECHECK) && !any_argument_is_hinted(ctx))
		return SETTING(PHASE) == PHASE_SESSION;

	u64 cookie = cookie_of(ctx), token = enter(ctx, backend, cookie);
	if (SETTING(PHASE) == PHASE_SESSION && session) {
		*session = token;
		return IS_KPROBE && !token;
	}
	if (IS_KPROBE && SETTING(PHASE) == PHASE_BEFORE && token) {
		struct call call = { call_frame(ctx, false), cookie };

		bpf_map_update_elem(&calls, &call, &token, 0);
	}
	return 0;
}
