/* SPDX-License-Identifier: GPL-2.0-only */
/* The kfree_skb tracepoint: the end of a followed packet, and the last gate for any other. */
#pragma once

#include "details.h"
#include "evidence.h"
#include "firewall.h"
#include "gate.h"
#include "lineage.h"

/* This CPU, if `pktrace fault` has just refused the packet on it. */
INLINE struct cpu *injector_of(u64 skb)
{
	struct cpu *cpu = SETTING(FAULT) ? this_cpu() : NULL;

	return cpu && cpu->injected == skb ? cpu : NULL;
}

/* With what the kernel's reason leaves open: the route's error, the MTU, and whether forwarding is on. */
GLOBAL int note_drop(struct log *log, u64 skb, u64 location, u32 reason)
{
	if (!log)
		return 0;
	struct drop_note *note = ADD_NOTE(log, drop_note, NOTE_DROP);
	u64 route = route_of(skb), dev = GET(sk_buff, skb, dev);

	log->event.flags |= PACKET_ASKS;
	note->reason = reason;
	note->location = location;
	note->route_error = GET(dst_entry, route, error);
	note->mtu = PEEK(u32, (GET(dst_entry, route, _metrics) & ~3ULL) + 4 * (RTAX_MTU - 1));
	if (!note->mtu)
		note->mtu = GET(net_device, route ? GET(dst_entry, route, dev) : dev, mtu);
	note->forwarding = GET(in_device, GET(net_device, dev, ip_ptr), cnf.data[0]) != 0;
	if (FIELD_EXISTS(net, ipv6) && GET(ipv6_devconf, GET(net, log->net, ipv6.devconf_all), forwarding))
		note->forwarding |= 2;
	if (FIELD_EXISTS(ipv6_devconf, force_forwarding) && GET(inet6_dev, GET(net_device, dev, ip6_ptr), cnf.force_forwarding))
		note->forwarding |= 2;
	announce_symbol(location);
	if (injector_of(skb))
		note_if_room(log, NOTE_INJECTED, 0);

	struct roots roots = { .value[MAX_EVIDENCE_ARGUMENTS] = skb };
	record_evidence(log, &roots, shared.drop_evidence);
	return 0;
}

/* It needs no slot, so a drop is reported even when the table is full. */
GLOBAL int report_unfollowed_drop(u64 skb, u64 location, u32 reason, u64 function)
{
	enum refusal refusal = refusal_of(skb);

	if (refusal == REFUSED_UNSAMPLED || !shared.admitting)
		return 0;
	struct scratch *scratch = claim_scratch();
	if (!scratch)
		return 0;
	bool refused = refusal && refusal != REFUSED_DYING;
	u32 flags = refused ? PACKET_MATCHED | PACKET_INCOMPLETE : match_skb(scratch, skb, ANYWHERE);
	if (refused || (flags && !is_unsampled())) {
		struct log *log = &scratch->log;

		open_log(log, NO_SLOT, flags);
		note_if_bound(log, flags);
		note_if_owned(log, flags);
		note_skips(log);
		record_any_hop(log, skb, function);
		note_headers(log, skb, ANYWHERE);
		note_drop(log, skb, location, reason);
		if (may_have_been_sent(skb, reason))
			note_if_room(log, NOTE_DRIVER, DRIVER_UNSEEN);
		send_last_part(log, END_DROPPED);
		/* It is shown after all, though its path is lost. */
		if (refusal == REFUSED_RING_FULL)
			COUNT(ring_full, -1);
		else if (refusal == REFUSED_TABLE_FULL)
			COUNT(table_full, -1);
		if (refused)
			COUNT(events, 1);
	}
	release_scratch(scratch);
	return 0;
}

INLINE void record_drop(void *ctx, u64 skb, u64 location, u32 reason, u64 function)
{
	struct log *log = log_of(skb);

	if (log && unlikely(log->driver) && was_sent(log, skb, reason)) {
		forget(skb, END_CONSUMED, true);
		return;
	}
	if (log) {
		if (!hops_so_far(log))
			record_any_hop(log, skb, function);
		log->fingerprint &= ~1ULL;	/* its link addresses may have changed since they were noted */
		note_headers(log, skb, ANYWHERE);
		note_drop(log, skb, location, reason);
		send_dropping_rule(log);
		match_again(log, skb, ANYWHERE);
		if (SETTING(RETURNS))
			send_drop_stack(ctx, log);
	} else {
		report_unfollowed_drop(skb, location, reason, function);
	}
	forget(skb, END_DROPPED, true);
	struct cpu *cpu = injector_of(skb);
	if (cpu)
		cpu->injected = 0;
}
