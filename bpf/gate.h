/* SPDX-License-Identifier: GPL-2.0-only */
/* Where the filter runs, and a packet starts to be followed. */
#pragma once

#include "conntrack.h"
#include "frame.h"
#include "headers.h"
#include "log.h"
#include "ownership.h"
#include "sieve.h"
#include "sockets.h"

#define ICMPV6_SOLICITATION 135
#define ICMPV6_ADVERTISEMENT 136
#define CONTEXT_FLAGS (PACKET_REPLY | PACKET_SOLICITATION | PACKET_RETURNED)
/* Beyond the flags of a packet_event. */
#define BOUND_FOR_CONTAINER 0x100
#define IS_NEEDED 0x200	/* to explain a followed packet, so --sample does not leave it out */
#define IS_OWNED 0x400	/* by a watched process; never the only flag */

enum wireguard_message { WIREGUARD_INITIATION = 1, WIREGUARD_RESPONSE, WIREGUARD_COOKIE };

/* The loader replaces this body with the user's filter. */
GLOBAL int filter(struct view *view)
{
	int matches;

	asm volatile("%0 = 1" : "=r"(matches) : "r"(view) : "memory");
	return matches;
}

/* Without a device or an skb, the place is the namespace `elsewhere`. */
GLOBAL int fill_place(struct scratch *scratch, u64 dev, u64 skb, u64 elsewhere)
{
	if (!scratch)
		return 0;
	struct view *view = &scratch->view;
	u64 net = namespace_of_device(dev);

	/* A packet that has no device yet belongs to the one that it is routed to. */
	if (!net && !dev) {
		dev = GET(dst_entry, route_of(skb), dev);
		net = namespace_of_device(dev);
	}
	view->ifindex = net ? GET(net_device, dev, ifindex) : 0;
	copy_name(&view->dev, net ? ADDRESS(net_device, dev, name) : 0);
	net = net ?: namespace_of_sender(skb) ?: elsewhere;
	view->netns = GET(net, net, ns.inum);

	u32 inode = view->netns, *sets = bpf_map_lookup_elem(&netns_sets, &inode);
	view->netns_sets = sets ? *sets : 0;
	announce_namespace(inode, GET(net, net, net_cookie));
	return 0;
}

/* Rewrites the view to the packet inside its tunnel. */
GLOBAL int unwrap(struct scratch *scratch)
{
	if (!scratch)
		return false;
	struct view *view = &scratch->view;

	parse_layers(scratch, 0, ETH_P_TEB);
	u32 inner = scratch->layers.inner, type = scratch->layers.inner_type;
	if (!inner || inner + ETH_HLEN > view->captured)
		return false;
	if (type == ETH_P_TEB && !SETTING(NEEDS_VLAN) && is_vlan(RAW(u16, view, inner + 12))) {
		type = BIG16(view, inner + 16);
		inner += ETH_HLEN + 4;
	}
	view->has_link = type == ETH_P_TEB;
	if (type != ETH_P_TEB) {
		inner -= ETH_HLEN;
		RAW(u64, view, inner) = 0;
		RAW(u32, view, inner + 8) = 0;
		RAW(u16, view, inner + 12) = swap16(type);
	}
	view->captured -= inner;
	view->length -= inner;
	bpf_probe_read_kernel(view->frame, at_most(view->captured, FRAME_MAX), &BYTE(view, inner));
	return true;
}

INLINE u32 wanted_by_filter(void)
{
	return SETTING(REACH) | (SETTING(NEEDS_LINK) ? WITH_LINK : 0) | (SETTING(NEEDS_VLAN) ? WITH_VLAN : 0);
}

INLINE bool view_matches(struct scratch *scratch)
{
	return filter(&scratch->view) || (SETTING(INNER) && unwrap(scratch) && filter(&scratch->view));
}

/* The filter's containers and pods that have the view's destination address, as bits of netns_sets. */
GLOBAL int containers_at_destination(struct scratch *scratch)
{
	if (!scratch)
		return 0;
	struct view *view = &scratch->view;
	struct address address = { { 0, 0, 0xffff0000 } };

	parse_layers(scratch, 0, ETH_P_TEB);
	u32 network = scratch->layers.network, type = scratch->layers.type;
	if (type == ETH_P_IP && network + 20 <= view->captured)
		address.words[3] = RAW(u32, view, network + 16);
	else if (type == ETH_P_IPV6 && network + 40 <= view->captured)
		bpf_probe_read_kernel(&address, sizeof(address), &BYTE(view, network + 24));
	else
		return 0;
	u32 *sets = bpf_map_lookup_elem(&destinations, &address);
	return sets ? *sets : 0;
}

/* Whether the filter would pick the packet if it were in those containers already. */
GLOBAL int would_match_in(struct scratch *scratch, u32 containers)
{
	if (!scratch || !containers)
		return false;
	u32 sets = scratch->view.netns_sets;

	scratch->view.netns_sets |= containers;
	int matches = filter(&scratch->view);
	scratch->view.netns_sets = sets;
	return matches;
}

INLINE void note_if_bound(struct log *log, u32 flags)
{
	if (SETTING(DESTINATIONS) && flags & BOUND_FOR_CONTAINER) {
		log->is_bound = true;
		note_link(log, NOTE_BOUND, 0);
	}
}

INLINE void note_if_owned(struct log *log, u32 flags)
{
	if (SETTING(MARKS_OWNED) && flags & IS_OWNED && !log->is_owned) {
		log->is_owned = true;
		note_link(log, NOTE_OWNED, 0);
	}
}

/* Whether the filter gets to see a packet or a call. `owned` is IS_OWNED or 0. */
INLINE bool is_eligible(u32 owned)
{
	return !SETTING(PROCESSES) || SETTING(MARKS_OWNED) || owned;
}

INLINE u32 ownership_of(struct scratch *scratch, u64 skb, u32 where)
{
	return SETTING(PROCESSES) && is_owned(scratch, skb, GET(sk_buff, skb, dev), where) ? IS_OWNED : 0;
}

/*
 * The flags of a packet that is awaited, or 0. For a handshake it sets scratch->waiter. With
 * PACKET_REPLY alone it has translated the view back, and the filter is yet to run.
 */
GLOBAL int find_awaited(struct scratch *scratch)
{
	if (!scratch)
		return 0;
	struct layers *layers = &scratch->layers;
	struct tuple *tuple = &scratch->tuple;
	struct view *view = &scratch->view;
	u32 now = ticks();

	parse_layers(scratch, 0, ETH_P_TEB);
	if (is_icmp_error(layers)) {
		/* One that this host sends is followed as an answer, if its cause is followed. */
		if (view->outbound)
			return 0;
		parse_layers(scratch, layers->transport + 8, layers->type);
		return read_tuple(scratch) && find_entry(key_of_flow(scratch, false), now) ? PACKET_REPLY | IS_NEEDED : 0;
	}
	if (!read_tuple(scratch))
		return 0;
	struct awaited *entry = find_entry(key_of_flow(scratch, false) | AS_REPLY, now);
	if (!entry) {
		struct reply_hint *hint = reply_hint(hash_of_target(target_of(tuple, tuple->destination, tuple->source_port, tuple->destination_port)));

		if (hint->until < now)
			hint->tag = 0;
		return 0;
	}
	if (entry->waiter) {
		u32 at = layers->transport + 8, type = at + 4 <= view->captured ? RAW(u32, view, at) : 0;

		scratch->waiter = entry->waiter;
		return type == WIREGUARD_RESPONSE || type == WIREGUARD_COOKIE ? PACKET_HANDSHAKE | IS_NEEDED : 0;
	}
	*tuple = entry->origin;
	return rewrite_view(scratch, true) ? PACKET_REPLY : 0;
}

/* The filter may have left another packet in the view, and too little of it. */
INLINE u32 match_awaited(struct scratch *scratch, u64 skb, u32 where)
{
	u32 wanted = SETTING(REACH) < HEADERS_MAX ? (wanted_by_filter() & ~REACH_MASK) | HEADERS_MAX : wanted_by_filter();
	u32 flags = fill_view(scratch, skb, where, wanted) ? find_awaited(scratch) : 0;

	if (flags != PACKET_REPLY)
		return flags;
	u32 owned = ownership_of(scratch, skb, ANYWHERE);

	return is_eligible(owned) && filter(&scratch->view) ? flags | owned : 0;
}

INLINE bool is_handshake(u32 flags)
{
	return (flags & PACKET_HANDSHAKE) == PACKET_HANDSHAKE;
}

/* PACKET_MATCHED, PACKET_REPLY, BOUND_FOR_CONTAINER or 0. */
INLINE u32 match_view(struct scratch *scratch, u64 skb)
{
	struct view *view = &scratch->view;
	u32 containers = SETTING(DESTINATIONS) ? containers_at_destination(scratch) : 0;
	bool is_bound = SETTING(DESTINATIONS) && would_match_in(scratch, containers);

	if (view_matches(scratch))
		return PACKET_MATCHED;
	if (SETTING(DESTINATIONS) && SETTING(INNER) && !is_bound) {
		containers |= containers_at_destination(scratch);
		is_bound = would_match_in(scratch, containers);
	}
	if ((SETTING(CONNTRACK) || is_reply_through(skb, IPS_NAT_MASK)) && untranslate(scratch, skb) && filter(view))
		return SETTING(CONNTRACK) ? PACKET_MATCHED : PACKET_REPLY;
	/* The rest of the filter may name the published port. */
	if (SETTING(DESTINATIONS) && containers && !is_bound && translation_of(skb) && untranslate(scratch, skb))
		is_bound = would_match_in(scratch, containers);
	return is_bound ? BOUND_FOR_CONTAINER : 0;
}

/* The flags with which it is to be followed, or 0. */
GLOBAL int match_skb(struct scratch *scratch, u64 skb, u32 where)
{
	if (!scratch)
		return 0;
	struct view *view = &scratch->view;

	if (!fill_view(scratch, skb, where, wanted_by_filter()))
		return 0;
	/* Before the filter, which may want only the reply to this packet. */
	u32 owned = ownership_of(scratch, skb, where);

	/* Its addresses are chosen later, and `not ether host ...` must not match before that. */
	if (SETTING(NEEDS_LINK) && !view->has_link && view->outbound && where != AT_TRANSMIT)
		return 0;
	if (SETTING(NEEDS_PLACE))
		fill_place(scratch, GET(sk_buff, skb, dev), skb, 0);
	if (SETTING(NEEDS_SENDER)) {
		struct owner owner = {};

		if (view->outbound)
			find_sender(&owner, skb);
		view->pid = owner.pid;
		__builtin_memcpy(view->comm, owner.comm, sizeof(owner.comm));
	}
	bool is_hinted = view_may_be_awaited(view);
	u32 flags = is_eligible(owned) ? match_view(scratch, skb) : 0;

	flags |= flags ? owned : 0;
	if (!is_hinted || (flags & PACKET_MATCHED && !shared.awaits_handshakes && (owned || !SETTING(MARKS_OWNED))))
		return flags;
	u32 awaited_as = match_awaited(scratch, skb, where);

	/* A handshake that matches is still tied to the packet that waits for it. */
	return flags & PACKET_MATCHED && !is_handshake(awaited_as) ? flags | (awaited_as & IS_OWNED) : flags | awaited_as;
}

/* A packet that is followed for context may come to match by itself, and any may turn out to be for a watched process. */
INLINE void match_again(struct log *log, u64 skb, u32 where)
{
	bool is_context = log->event.flags & CONTEXT_FLAGS || (SETTING(DESTINATIONS) && log->is_bound);

	if ((unlikely(is_context) && !(log->event.flags & PACKET_MATCHED)) || (SETTING(MARKS_OWNED) && !log->is_owned)) {
		struct scratch *scratch = claim_scratch();

		if (scratch) {
			u32 flags = match_skb(scratch, skb, where);

			release_scratch(scratch);
			log->event.flags |= is_context ? flags & PACKET_MATCHED : 0;
			note_if_owned(log, flags);
		}
	}
}

/*
 * The usual gate in few instructions: an IP packet with its headers in one piece, and a filter that reads
 * nothing but them. Anything else, and any match, is left to pass_gate.
 */
GLOBAL int filter_rejects(u64 skb, u32 where)
{
	struct sk_buff *opened = OPEN(sk_buff, skb);
	u64 start = READ(opened, data), end = start + READ(opened, len), linear_end = end - READ(opened, data_len);
	u32 type = READ(opened, protocol), zero = 0;

	if (where == AT_TRANSMIT) {
		/* A packet socket may send any bytes under any protocol. */
		if (READ(opened, head) + READ(opened, network_header) != start + ETH_HLEN || PEEK(u16, start + 12) != type)
			return false;
		start += ETH_HLEN;
	} else if (where != AT_RECEIVE) {
		start = READ(opened, head) + READ(opened, network_header);
		if (where == AT_LOCAL_OUT)
			type = PEEK(u8, start) >> 4 == 6 ? swap16(ETH_P_IPV6) : swap16(ETH_P_IP);
	}
	u64 size = min(end - start, SETTING(REACH) - ETH_HLEN);
	if ((type != swap16(ETH_P_IP) && type != swap16(ETH_P_IPV6)) || start + size > linear_end)
		return false;
	struct scratch *scratch = bpf_map_lookup_elem(&scratches, &zero);
	if (!scratch || __sync_lock_test_and_set(&scratch->busy, 1))
		return false;

	struct view *view = &scratch->view;
	view->length = ETH_HLEN + end - start;
	view->captured = ETH_HLEN + size;
	*(u16 *)&view->frame[12] = type;
	copy_from(view->frame + ETH_HLEN, at_most(size, FRAME_MAX), start);
	if (where == AT_LOCAL_OUT)
		set_ip_length(view, ETH_HLEN, type, end - start);
	/* A reply keeps the back end's address until the last hook. */
	bool matches = view_may_be_awaited(view) || filter(view) ||
		       (where == AT_NETWORK && is_reply_through(skb, IPS_DST_NAT) && untranslate(scratch, skb) && filter(view));
	release_scratch(scratch);
	return !matches;
}

INLINE bool is_surely_rejected(u64 skb, enum where where)
{
	if (!SETTING(SIMPLE_FILTER) || shared.answers_due)
		return false;
	enum sifting sifted = SETTING(SIEVE) ? sift(skb, where) : NOT_PLAIN;

	if (sifted == REJECTED)
		return true;
	return sifted != AWAITED && !(sifted == FITS && SETTING(FINE_SIEVE)) && filter_rejects(skb, where);
}

GLOBAL int expect_answer(struct log *log, u32 answer)
{
	struct cpu *cpu = this_cpu();

	if (!log || !cpu)
		return 0;
	if (!__sync_lock_test_and_set(&log->answer_due, answer))
		__sync_fetch_and_add(&shared.answers_due, 1);
	cpu->cause = log->event.id;
	cpu->cause_slot = log->slot;
	return 0;
}

INLINE bool is_error(struct scratch *scratch)
{
	u32 protocol = scratch->layers.protocol, at = scratch->layers.transport;

	if (protocol == IPPROTO_TCP)
		return BYTE(&scratch->view, at + 13) & TCP_FLAG_RST;
	return is_icmp_error(&scratch->layers);
}

INLINE bool resolves_neighbour(struct scratch *scratch)
{
	u32 type = BYTE(&scratch->view, scratch->layers.transport);

	return scratch->layers.type == ETH_P_ARP ||
	       (scratch->layers.protocol == IPPROTO_ICMPV6 && (type == ICMPV6_SOLICITATION || type == ICMPV6_ADVERTISEMENT));
}

/* The slot of the packet that this one answers. An answer is sent while its cause is still being handled. */
GLOBAL int find_cause(struct scratch *scratch, u64 skb, u32 where)
{
	struct cpu *cpu = this_cpu();

	if (!scratch || !cpu || !cpu->cause)
		return NO_SLOT;
	u32 slot = cpu->cause_slot;
	struct log *cause = log_at(slot);

	if (!cause || shared.ids[SLOT(slot)] != cpu->cause || where == ANYWHERE)
		return NO_SLOT;
	if (!fill_view(scratch, skb, where, HEADERS_MAX) || !scratch->view.outbound)
		return NO_SLOT;
	parse_layers(scratch, 0, ETH_P_TEB);
	if (!cause->answer_due || (cause->answer_due == ANSWER_ERROR ? !is_error(scratch) : !resolves_neighbour(scratch)))
		return NO_SLOT;
	cpu->cause = 0;
	return slot;
}

INLINE bool is_unsampled(void)
{
	if (SETTING(SAMPLE) <= 1 || COUNT(samples, 1) % SETTING(SAMPLE) == 0)
		return false;
	COUNT(unsampled, 1);
	return true;
}

GLOBAL int note_program(struct log *log, u64 skb, u64 function, u32 result)
{
	if (!log)
		return 0;
	add_skb_hop(log, skb, function);
	ADD_NOTE(log, program_note, NOTE_PROGRAM)->result = result;
	return 0;
}

GLOBAL int admit(u64 skb, u32 where, u32 flags, u32 cause_slot, u64 waiter)
{
	struct log *cause = log_at(cause_slot);

	if (!shared.admitting)
		return NO_SLOT;
	if (!cause && !(flags & IS_NEEDED) && is_unsampled()) {
		refuse(skb, REFUSED_UNSAMPLED);
		return NO_SLOT;
	}
	if (!SETTING(DROPS_ONLY) && !ring_has(ROOM_ADMIT)) {
		COUNT(ring_full, 1);
		refuse(skb, REFUSED_RING_FULL);
		return NO_SLOT;
	}
	u32 answer = cause ? cause->answer_due : ANSWER_NONE;
	u32 slot = follow(skb, flags | (answer > ANSWER_ERROR ? PACKET_SOLICITATION : 0));
	struct log *log = log_at(slot);
	if (!log)
		return NO_SLOT;
	note_if_bound(log, flags);
	note_if_owned(log, flags);
	note_skips(log);
	if (waiter) {
		log->waiter = waiter;
		note_link(log, NOTE_SOLICITS, waiter);
	}
	if (cause) {
		stop_awaiting_answer(cause);
		log->is_answer = true;
		if (answer == ANSWER_SOLICITATION) {
			note_link(log, NOTE_SOLICITS, cause->event.root);
		} else {
			note_link(log, NOTE_ANSWERS, cause->event.id);
			note_link(cause, NOTE_ANSWERED, log->event.id);
		}
	}
	struct cpu *cpu = this_cpu();
	if (cpu && cpu->passed_frame && cpu->passed_frame == GET(sk_buff, skb, head)) {
		cpu->passed_frame = 0;
		note_program(log, skb, cpu->passed_program, XDP_PASS);
	}
	if (where != AT_RECEIVE && !GET(sk_buff, skb, skb_iif))
		note_sender(log, skb);
	return slot;
}

/* Decides on an skb that is not followed. Returns its new slot, or NO_SLOT. */
GLOBAL int pass_gate(u64 skb, u32 where)
{
	enum refusal refusal = refusal_of(skb);

	if (unlikely(refusal)) {
		if (refusal != REFUSED_DYING || where == ANYWHERE)
			return NO_SLOT;
		clear_refusal(skb);
	}
	if (SETTING(EXHAUSTIVE) && where == ANYWHERE && !(namespace_of_device(GET(sk_buff, skb, dev)) && is_finished(skb)))
		return NO_SLOT;
	if (SETTING(KEEP_CURRENT_SKB)) {
		struct cpu *cpu = this_cpu();

		if (cpu)
			cpu->current_skb = 0;
	}
	struct scratch *scratch = claim_scratch();
	if (!scratch)
		return NO_SLOT;
	u32 flags = match_skb(scratch, skb, where);
	u64 waiter = is_handshake(flags) ? scratch->waiter : 0;
	u32 cause_slot = unlikely(shared.answers_due) ? find_cause(scratch, skb, where) : NO_SLOT;

	release_scratch(scratch);
	return flags || cause_slot != NO_SLOT ? admit(skb, where, flags, cause_slot, waiter) : NO_SLOT;
}
