/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * What followed packets make us await, whatever the filter: an ICMP error that quotes one, the reply to one that
 * NAT has translated, and the response to a handshake.
 *
 * The map `awaited` has each flow that a followed packet has had, and the flow of each such reply. A gate asks it
 * only for an ICMP error, and for a packet whose destination address and ports have a hint.
 */
#pragma once

#include "frame.h"

#define ICMP_ECHO_REPLY 0
#define ICMP_ECHO 8
#define ICMP_ERRORS (1 << 3 | 1 << 11 | 1 << 12)
#define ICMPV6_ECHO 128
#define ICMPV6_ECHO_REPLY 129
#define ICMPV6_ERRORS (1 << 1 | 1 << 2 | 1 << 3 | 1 << 4)

/* In ticks of about a second. */
#define FLOW_LIFE 120
#define HANDSHAKE_LIFE 6	/* a new one is sent after five seconds */

#define AS_REPLY 1	/* in a key */

INLINE u32 ticks(void)
{
	return bpf_ktime_get_ns() >> 30;
}

INLINE bool is_icmp(u32 protocol)
{
	return protocol == IPPROTO_ICMP || protocol == IPPROTO_ICMPV6;
}

/* Not a redirect, whose packet goes on. */
INLINE bool reports_a_loss(u32 protocol, u8 type)
{
	return type < 16 && (protocol == IPPROTO_ICMP ? ICMP_ERRORS : ICMPV6_ERRORS) >> type & 1;
}

/* A packet's `target` is the last four bytes of its IP header and the first four after it. A ping has no ports. */
INLINE u64 hash_of_target(u64 target)
{
	return target * 0x9e3779b97f4a7c15ULL;
}

INLINE struct reply_hint *reply_hint(u64 hash)
{
	return &shared.reply_hints[hash >> (64 - REPLY_HINT_BITS)];
}

INLINE u32 tag_of(u64 hash)
{
	return hash >> (32 - REPLY_HINT_BITS);
}

INLINE bool has_hint(u64 target)
{
	return reply_hint(hash_of_target(target))->tag == tag_of(hash_of_target(target));
}

GLOBAL int icmp_may_be_awaited(u32 protocol, u64 target)
{
	u8 type = target >> 32;

	if (type == (protocol == IPPROTO_ICMP ? ICMP_ECHO_REPLY : ICMPV6_ECHO_REPLY))
		return has_hint((u32)target);
	return SETTING(HAS_FILTER) && reports_a_loss(protocol, type);
}

INLINE bool may_be_awaited(u32 protocol, u64 target)
{
	if (unlikely(is_icmp(protocol)))
		return icmp_may_be_awaited(protocol, target);
	return unlikely(shared.awaits_replies) && has_hint(target);
}

INLINE bool view_may_be_awaited(struct view *view)
{
	u8 *network = view->frame + ETH_HLEN;
	u32 type = *(u16 *)(network - 2);

	if (type == swap16(ETH_P_IP))
		return may_be_awaited(network[9], *(u64 *)(network + 16));
	return type == swap16(ETH_P_IPV6) && may_be_awaited(network[6], *(u64 *)(network + 36));
}

/* After parse_layers: fills scratch->tuple. A ping's id stands for both ports. False for what nothing answers. */
GLOBAL int read_tuple(struct scratch *scratch)
{
	if (!scratch)
		return false;
	struct layers *layers = &scratch->layers;
	struct view *view = &scratch->view;
	struct tuple *tuple = &scratch->tuple;
	u8 *network = &BYTE(view, layers->network), *transport = &BYTE(view, layers->transport);

	if (layers->fragmented == 2 || layers->transport + 8 > view->captured)
		return false;
	*tuple = (struct tuple){ .protocol = layers->protocol };
	if (layers->type == ETH_P_IP) {
		tuple->family = AF_INET;
		tuple->source[0] = *(u32 *)(network + 12);
		tuple->destination[0] = *(u32 *)(network + 16);
	} else if (layers->type == ETH_P_IPV6) {
		tuple->family = AF_INET6;
		for (int word = 0; word < 4; word++) {
			tuple->source[word] = ((u32 *)network)[2 + word];
			tuple->destination[word] = ((u32 *)network)[6 + word];
		}
	} else {
		return false;
	}
	if (layers->has_ports) {
		tuple->source_port = *(u16 *)transport;
		tuple->destination_port = *(u16 *)(transport + 2);
	} else if (is_icmp(layers->protocol)) {
		tuple->source_port = tuple->destination_port = *(u16 *)(transport + 4);
		if (layers->protocol == IPPROTO_ICMP)
			return *transport == ICMP_ECHO || *transport == ICMP_ECHO_REPLY;
		return *transport == ICMPV6_ECHO || *transport == ICMPV6_ECHO_REPLY;
	}
	return true;
}

INLINE u64 hash_of_end(const u32 *address, u64 port)
{
	return mix(mix(port << 32 | address[0], (u64)address[1] << 32 | address[2]), address[3]);
}

/* Of the flow in scratch->tuple, or of its reverse. */
GLOBAL long key_of_flow(struct scratch *scratch, u32 is_reversed)
{
	if (!scratch)
		return 0;
	struct tuple *tuple = &scratch->tuple;
	u64 from = hash_of_end(tuple->source, tuple->source_port), to = hash_of_end(tuple->destination, tuple->destination_port);

	return mix(mix(is_reversed ? to : from, tuple->protocol), is_reversed ? from : to) & ~AS_REPLY;
}

INLINE u64 target_of(const struct tuple *tuple, const u32 *address, u64 first_port, u64 second_port)
{
	u64 ports = is_icmp(tuple->protocol) ? 0 : first_port | second_port << 16;

	return ports << 32 | (tuple->family == AF_INET ? address[0] : address[3]);
}

INLINE struct awaited *find_entry(u64 key, u32 now)
{
	struct awaited *entry = bpf_map_lookup_elem(&awaited, &key);

	return entry && entry->until >= now ? entry : NULL;
}

INLINE struct awaited *make_entry(u64 key)
{
	bpf_map_update_elem(&awaited, &key, &shared.blank_entry, 0);
	return bpf_map_lookup_elem(&awaited, &key);
}

/* To the flow in scratch->tuple, whose packet has that log. */
GLOBAL int await_reply(struct scratch *scratch, struct log *log, u32 now)
{
	if (!scratch || !log)
		return 0;
	struct tuple *tuple = &scratch->tuple;
	u32 until = now + (log->waiter ? HANDSHAKE_LIFE : FLOW_LIFE);
	u64 key = key_of_flow(scratch, true) | AS_REPLY;
	struct awaited *entry = find_entry(key, now) ?: make_entry(key);

	if (!entry)
		return 0;
	entry->origin = log->origin;
	entry->waiter = log->waiter;
	entry->until = until;

	u64 hash = hash_of_target(target_of(tuple, tuple->source, tuple->destination_port, tuple->source_port));
	*reply_hint(hash) = (struct reply_hint){ tag_of(hash), until };
	if (!shared.awaits_replies)
		shared.awaits_replies = true;
	if (log->waiter)
		shared.awaits_handshakes = true;
	return 0;
}

/* Of the flow in scratch->tuple. Returns whether it was followed before its reverse was. */
GLOBAL int await_errors(struct scratch *scratch, u64 key, u32 now)
{
	if (!scratch)
		return false;
	struct awaited *entry = find_entry(key, now);

	if (!entry) {
		struct awaited *reverse = find_entry(key_of_flow(scratch, true), now);
		bool is_first = !reverse || !reverse->is_first;

		if (!(entry = make_entry(key)))
			return false;
		entry->is_first = is_first;
	}
	if (entry->until != now + FLOW_LIFE)	/* other CPUs read it too */
		entry->until = now + FLOW_LIFE;
	return entry->is_first;
}

/* After parse_layers of a followed packet's new headers. NAT leaves its size as it is, and a tunnel does not. */
GLOBAL int note_flow(struct log *log, struct scratch *scratch)
{
	if (!log || !scratch || !read_tuple(scratch))
		return 0;
	struct tuple *tuple = &scratch->tuple;
	u32 size = scratch->view.length - scratch->layers.transport;
	bool is_alike = log->flow && size == log->transport_size && tuple->protocol == log->origin.protocol &&
			tuple->family == log->origin.family;
	u64 key = key_of_flow(scratch, false);

	log->transport_size = size;
	if (key == log->flow)
		return 0;
	u32 now = ticks();
	bool is_first = SETTING(HAS_FILTER) && await_errors(scratch, key, now);

	log->flow = key;
	if (!is_alike) {
		log->origin = *tuple;
		log->is_request = is_first;
	}
	if (log->waiter || (is_alike && log->is_request))
		await_reply(scratch, log, now);
	return 0;
}
