// SPDX-License-Identifier: GPL-2.0-only
/* The entries: a thin one for each way of being called. All are templates, as settings.h explains. */
#include "body.h"
#include "calls.h"
#include "described.h"
#include "drop.h"
#include "fault.h"
#include "machine.h"
#include "programs.h"
#include "query.h"

char LICENSE[] SEC("license") = "GPL";

/* Most functions are only a hop. These know the skb's position, so that the usual answer costs one load. */
static __attribute__((noinline)) int hop_at_position(void *ctx)
{
	u64 skb;

	if (bpf_get_func_arg(ctx, SETTING(POSITION), &skb))
		return 0;
	u32 hint = hint_of(skb);

	if (hint)
		hop_by_hint(skb, hint, cookie_of(ctx));
	return 0;
}

TEMPLATE int tracing_fast(void *ctx)
{
	if (!is_idle())
		hop_at_position(ctx);
	return 0;
}

static __attribute__((noinline)) int hop_in_kprobe(void *ctx, u64 skb, u32 hint)
{
	hop_by_hint(skb, hint, bpf_get_attach_cookie(ctx));
	return 0;
}

#define KPROBE_FAST(position) \
	TEMPLATE int kprobe_fast_##position(void *ctx) \
	{ \
		u64 skb = REGISTER(ctx, position); \
		u32 hint = hint_of(skb); \
		if (unlikely(hint)) \
			hop_in_kprobe(ctx, skb, hint); \
		return 0; \
	}

KPROBE_FAST(0)
KPROBE_FAST(1)
KPROBE_FAST(2)

TEMPLATE int tracing_plain(void *ctx)
{
	return probe_plain(ctx, TRACING);
}

TEMPLATE int kprobe_plain(void *ctx)
{
	return probe_plain(ctx, KPROBE);
}

TEMPLATE int tracing_small(void *ctx)
{
	return probe_any(ctx, TRACING_SMALL);
}

TEMPLATE int tracing_middle(void *ctx)
{
	return probe_any(ctx, TRACING_MIDDLE);
}

TEMPLATE int tracing_any(void *ctx)
{
	return probe_any(ctx, TRACING);
}

/* Apart from the others, since a program that is interrupted misses its calls in that interrupt. */
TEMPLATE int tracing_free(void *ctx)
{
	if (is_idle() && !SETTING(EXHAUSTIVE))
		return 0;
	u64 cookie = cookie_of(ctx), skb = argument(ctx, TRACING, POSITION_OF(cookie));

	if (hint_of(skb) || SETTING(EXHAUSTIVE)) {
		hop_if_followed(skb, cookie);
		forget(skb, END_FREED, ROLE_OF(cookie) == ROLE_FREE);
	}
	return 0;
}

TEMPLATE int kprobe_small(void *ctx)
{
	return probe_any(ctx, KPROBE_SMALL);
}

TEMPLATE int kprobe_any(void *ctx)
{
	return probe_any(ctx, KPROBE);
}

/* The module has made the first test itself. */
TEMPLATE int module_fast(struct pktrace_context *ctx)
{
	hop_by_hint(ctx->skb, hint_of(ctx->skb), ctx->cookie);
	return 0;
}

/* The module keeps only 32 bits for the return, too few for a token. */
TEMPLATE int module_entry(struct pktrace_context *ctx)
{
	u64 token = enter(ctx, MODULE, ctx->cookie);

	if (!token)
		return 0;
	struct call call = { (u32)COUNT(calls, 1) | 1U << 31, 0 };
	bpf_map_update_elem(&calls, &call, &token, 0);
	return call.place;
}

TEMPLATE int module_return(struct pktrace_context *ctx)
{
	struct call call = { (u32)ctx->token, 0 };

	leave_call(&call, ctx->cookie, ctx->result);
	return 0;
}

/* The tracepoints where a packet is handed to a device or taken from one. */
INLINE int pass_device(u64 skb, u64 cookie)
{
	u64 where = ROLE_OF(cookie);

	if (where == ROLE_GATE_FRAGS) {
		forget(skb, END_REUSED, false);	/* the driver fills one skb again and again */
		where = AT_RECEIVE;
	} else if (!hint_of(skb) && is_surely_rejected(skb, where)) {
		return 0;
	}
	u32 slot = slot_of(skb);
	bool is_new = slot == NO_SLOT;

	if (is_new && (slot = pass_gate(skb, where)) == NO_SLOT)
		return 0;
	struct log *log = log_at(slot);
	if (log) {
		if (!is_new)
			note_skips(log);
		/* On the way in, a function has mostly recorded the hop already, unless few are attached or some are skipped. */
		if (is_new || where == AT_TRANSMIT || SETTING(LIGHT) || log->may_lack_hops || !hops_so_far(log) ||
		    log->dev != GET(sk_buff, skb, dev))
			record_hop(log, skb, FUNCTION_OF(cookie));
		log->reassembling = log->at_risk = false;
		if (where == AT_TRANSMIT)
			offer_to_driver(log, GET(sk_buff, skb, dev));
		else
			log->driver = DRIVER_NONE;
		match_again(log, skb, where);
		check_headers(log, skb, where);
		if (SETTING(PAYLOAD) && where == AT_TRANSMIT)
			note_checksum(log, skb);
	}
	return 0;
}

TEMPLATE int at_device(u64 *ctx)
{
	return pass_device(ctx[0], cookie_of(ctx));
}

TEMPLATE int after_driver(u64 *ctx)
{
	if (unlikely(hint_of(ctx[0])))
		return_from_driver(log_of(ctx[0]), ctx[1]);
	return 0;
}

/* Attached twice: the second stands in while the kernel skips the first. */
INLINE int see_drop(u64 *ctx, u64 location, u32 reason, u64 cookie)
{
	if (cookie & DROP_STANDS_IN && !was_drop_skipped(ctx[0]))
		return 0;
	record_drop(ctx, ctx[0], location, reason, FUNCTION_OF(cookie));
	if (!(cookie & DROP_STANDS_IN))
		mark_drop_seen(ctx[0]);
	return 0;
}

TEMPLATE int on_drop(u64 *ctx)
{
	return see_drop(ctx, ctx[1], ctx[2], SETTING(COOKIE));
}

MAP(relayed, BPF_MAP_TYPE_PROG_ARRAY, 1, 0, u32, u32);

/*
 * Both of those in one, where tracepoints have cookies: most of their code is the same, and is slow to verify.
 * The drops reach it through two relays. The kernel skips only the program that is attached, so each of the three
 * still runs while another is interrupted.
 */
TEMPLATE int at_device_or_drop(u64 *ctx)
{
	u64 cookie = bpf_get_attach_cookie(ctx);

	if (ROLE_OF(cookie) != ROLE_PLAIN)
		return pass_device(ctx[0], cookie);
	/*
	 * This never happens, and the slot does not exist. But a program without a tail call may get one
	 * stack for each CPU, which a run would share with the run that it has interrupted.
	 */
	if (!cookie)
		bpf_tail_call(ctx, &relayed, 1);
	u64 arguments[3];	/* a load of one that a device's tracepoint lacks would keep it from being attached there */

	bpf_probe_read_kernel(arguments, sizeof(arguments), ctx);
	return see_drop(ctx, arguments[1], arguments[2], cookie);
}

TEMPLATE int relay(void *ctx)
{
	bpf_tail_call(ctx, &relayed, 0);
	return 0;
}

TEMPLATE int on_consume(u64 *ctx)
{
	if (SETTING(LIGHT) && hint_of(ctx[0]))	/* in place of a probe on the function, which is busy */
		hop_if_followed(ctx[0], SETTING(COOKIE));
	if (hint_of(ctx[0]) || SETTING(EXHAUSTIVE))
		forget(ctx[0], END_CONSUMED, true);
	return 0;
}

TEMPLATE int on_switch(u64 *ctx)
{
	leave_cpu(ctx[0]);
	return 0;
}

TEMPLATE int on_change(void)
{
	u64 event = EVENT_RESCAN;

	tell_collector(&event, sizeof(event));
	return 0;
}

TEMPLATE int after_call(void *ctx)
{
	s32 result = return_value(ctx, TRACING);

	if (unlikely(result < 0)) {
		struct roots roots = {};

		for (u64 position = 0; position < 4; position++)
			bpf_get_func_arg(ctx, position, &roots.value[position]);
		report_call(&roots, cookie_of(ctx), -result);
	}
	return 0;
}

TEMPLATE int take_pid_namespace(void)
{
	note_pid_namespace();
	return 0;
}

TEMPLATE int on_fork(u64 *ctx)
{
	note_fork(ctx[0], ctx[1]);
	return 0;
}

TEMPLATE int on_exit(u64 *ctx)
{
	u64 event = EVENT_WAKE;

	if (note_exit(ctx[0]) && shared.asleep)
		tell_collector(&event, sizeof(event));
	return 0;
}

TEMPLATE int after_taking_port(void *ctx)
{
	u64 sk = argument(ctx, TRACING, 0);
	bool has_chosen_it = GET(sock, sk, sk_protocol) != IPPROTO_UDP || (u16)argument(ctx, TRACING, 1);

	if (!(s32)return_value(ctx, TRACING))
		learn_socket(sk, is_watched(bpf_get_current_task()), has_chosen_it);
	return 0;
}

/* The cookie says whose sockets are wanted: those of the watched processes, or of the others. */
TEMPLATE int at_open_file(void *ctx)
{
	struct { u64 meta, task, descriptor, file; } open;

	bpf_probe_read_kernel(&open, sizeof(open), ctx);	/* as plain numbers */
	u64 socket = GET(file, open.file, private_data);

	if (open.file && GET(socket, socket, file) == open.file && is_watched(open.task) == SETTING(COOKIE))
		learn_socket(GET(socket, socket, sk), SETTING(COOKIE), true);
	return 0;
}

TEMPLATE int before_socket(void *ctx)
{
	return inject_fault(argument(ctx, TRACING, 0), argument(ctx, TRACING, 1)) ? -1 /* EPERM */ : 0;
}

TEMPLATE int before_invocation(void *ctx)
{
	begin_invocation(ctx, bpf_get_attach_cookie(ctx));
	return 0;
}

TEMPLATE int after_invocation(void *ctx)
{
	end_invocation(ctx, bpf_get_attach_cookie(ctx));
	return 0;
}

TEMPLATE int after_tc_program(void *ctx)
{
	u64 skb = argument(ctx, TRACING, 0);

	if (hint_of(skb))
		note_program(log_of(skb), skb, FUNCTION_OF(SETTING(COOKIE)), return_value(ctx, TRACING));
	return 0;
}

TEMPLATE int before_xdp_program(void *ctx)
{
	before_xdp(argument(ctx, TRACING, 0));
	return 0;
}

TEMPLATE int after_xdp_program(void *ctx)
{
	after_xdp(argument(ctx, TRACING, 0), FUNCTION_OF(SETTING(COOKIE)), return_value(ctx, TRACING));
	return 0;
}

TEMPLATE int check_rule(struct rule_query *ctx)
{
	ctx->position = rule_position(ctx->digest, ctx->handle);
	return 0;
}

TEMPLATE int send_counts(u32 *taken)
{
	*taken = clear_shelves();
	return 0;
}
