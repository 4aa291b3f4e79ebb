// SPDX-License-Identifier: GPL-2.0-only
/* The entries: a thin one for each way of being called. All are templates, as settings.h explains. */
#include "helpers.h"
#include "settings.h"
#include "kernel.h"
#include "records.h"
#include "view.h"
#include "state.h"
#include "table.h"
#include "ring.h"
#include "log.h"
#include "frame.h"
#include "headers.h"
#include "sockets.h"
#include "gate.h"
#include "lineage.h"
#include "firewall.h"
#include "drop.h"
#include "details.h"
#include "programs.h"
#include "body.h"

#define TEMPLATE SEC("template")

char LICENSE[] SEC("license") = "GPL";

/* Most functions are only a hop. These know the skb's position, so that the usual answer costs one load. */
TEMPLATE int tracing_fast(void *ctx)
{
	u64 skb;

	if (!bpf_get_func_arg(ctx, SETTING(POSITION), &skb) && unlikely(hint_of(skb)))
		hop_if_followed(skb, bpf_get_attach_cookie(ctx));
	return 0;
}

#define KPROBE_FAST(position, name) \
	TEMPLATE int kprobe_fast_##position(struct x86_registers *ctx) \
	{ \
		if (unlikely(hint_of(ctx->name))) { \
			u64 cookie = bpf_get_attach_cookie(ctx); \
			hop_if_followed(ctx->name, cookie); \
		} \
		return 0; \
	}

KPROBE_FAST(0, di)
KPROBE_FAST(1, si)
KPROBE_FAST(2, dx)

TEMPLATE int tracing_plain(void *ctx)
{
	return probe_plain(ctx, TRACING);
}

TEMPLATE int kprobe_plain(void *ctx)
{
	return probe_plain(ctx, KPROBE);
}

TEMPLATE int tracing_light(void *ctx)
{
	return probe_any(ctx, TRACING_LIGHT);
}

TEMPLATE int tracing_any(void *ctx)
{
	return probe_any(ctx, TRACING);
}

/* Apart from the others, since a program that is interrupted misses its calls in that interrupt. */
TEMPLATE int tracing_free(void *ctx)
{
	u64 cookie = cookie_of(ctx), skb = argument(ctx, TRACING, COOKIE_POSITION(cookie));

	if (hint_of(skb) || SETTING(EXHAUSTIVE)) {
		hop_if_followed(skb, cookie);
		forget(skb, END_FREED, true);
	}
	return 0;
}

TEMPLATE int kprobe_any(void *ctx)
{
	return probe_any(ctx, KPROBE);
}

/* The module has made the first test itself. */
TEMPLATE int module_fast(struct module_call *ctx)
{
	hop_if_followed(ctx->value, ctx->cookie);
	return 0;
}

/* The module keeps only 32 bits for the return, too few for a token. */
TEMPLATE int module_entry(struct module_call *ctx)
{
	u64 token = enter(ctx, MODULE, ctx->cookie);

	if (!token)
		return 0;
	struct call call = { (u32)COUNT(calls, 1) | 1U << 31, 0 };
	bpf_map_update_elem(&calls, &call, &token, 0);
	return call.place;
}

TEMPLATE int module_return(struct module_call *ctx)
{
	struct call call = { (u32)ctx->address, 0 };

	leave_call(&call, ctx->value);
	return 0;
}

/* The tracepoints where a packet is handed to a device or taken from one. */
TEMPLATE int at_device(u64 *ctx)
{
	u64 skb = ctx[0], cookie = cookie_of(ctx), where = COOKIE_ROLE(cookie);

	if (where == AT_FRAGS)
		forget(skb, END_REUSED, false);	/* the driver fills one skb again and again */
	else if (!hint_of(skb) && is_surely_rejected(skb, where))
		return 0;
	u32 slot = slot_of(skb);
	bool is_new = slot == NO_SLOT;

	if (is_new && (slot = pass_gate(skb, where)) == NO_SLOT)
		return 0;
	struct log *log = log_at(slot);
	if (log) {
		/* On the way in, a function has mostly recorded the hop already. */
		if (is_new || where == AT_TRANSMIT || !hops_so_far(log) || log->dev != GET(sk_buff, skb, dev))
			record_hop(log, skb, COOKIE_FUNCTION(cookie));
		log->reassembling = false;
		check_headers(log, skb, where);
	}
	return 0;
}

TEMPLATE int on_drop(u64 *ctx)
{
	record_drop(ctx[0], ctx[1], ctx[2], COOKIE_FUNCTION(SETTING(COOKIE)));
	return 0;
}

TEMPLATE int on_consume(u64 *ctx)
{
	if (hint_of(ctx[0]) || SETTING(EXHAUSTIVE))
		forget(ctx[0], END_CONSUMED, true);
	return 0;
}

TEMPLATE int on_change(void)
{
	u64 event = EVENT_RESCAN;

	tell_collector(&event, sizeof(event));
	return 0;
}

TEMPLATE int after_tc_program(void *ctx)
{
	u64 skb = argument(ctx, TRACING, 0);

	if (hint_of(skb))
		note_program(log_of(skb), skb, COOKIE_FUNCTION(SETTING(COOKIE)), return_value(ctx, TRACING));
	return 0;
}

TEMPLATE int before_xdp_program(void *ctx)
{
	before_xdp(argument(ctx, TRACING, 0));
	return 0;
}

TEMPLATE int after_xdp_program(void *ctx)
{
	after_xdp(argument(ctx, TRACING, 0), COOKIE_FUNCTION(SETTING(COOKIE)), return_value(ctx, TRACING));
	return 0;
}

struct query { u64 address, words[2]; char name[64]; };

/* Run by the collector: reads the memory at an address, or at a symbol. */
TEMPLATE int read_kernel(struct query *ctx)
{
	struct query query = *ctx;

	if (query.name[0])
		bpf_kallsyms_lookup_name(query.name, sizeof(query.name), 0, &query.address);
	copy_from(query.words, sizeof(query.words), query.address);
	*ctx = query;
	return 0;
}

/* Brings into the object's BTF what only Python and the tests read there. */
const struct {
	enum setting setting;
	enum placeholder placeholder;
	enum phase phase;
	enum log_section log_section;
	enum role role;
	enum event event;
	enum ending ending;
	enum relation relation;
	enum packet_flag packet_flag;
	enum note_kind note_kind;
	enum detail detail;
	struct hop hop;
	struct place_note place;
	struct process_note process;
	struct link_note link;
	struct program_note program;
	struct xtables_note xtables;
	struct headers_note headers;
	struct socket_note socket;
	struct drop_note drop;
	struct return_event returned;
	struct meta_detail meta;
	struct conntrack_detail conntrack;
	struct namespace_event netns;
	struct socket_event socket_event;
	struct symbol_event symbol;
} *const described = NULL;
