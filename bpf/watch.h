/* SPDX-License-Identifier: GPL-2.0-only */
/* Counts drops by kind, and sends the log of the first of each, and of the first after a pause. */
#pragma once

#include "drop.h"
#include "kinds.h"
#include "losses.h"

#define BPF_NOEXIST 1
#define TCP_FLAG_SYN 2
#define FIRST_EPHEMERAL_PORT 32768
#define KIND_REACH 128
#define NS_PER_SECOND 1000000000LL
#define TUPLE_HASH_SIZE 56	/* of struct nf_conntrack_tuple_hash; each tuple says its direction, which confirms it */

MAP(kinds, BPF_MAP_TYPE_HASH, MAX_KINDS, 0, struct drop_kind, struct drop_tally);
/* The widest kinds, apart, so that a drop is counted for its place even when `kinds` is full. */
MAP(places, BPF_MAP_TYPE_HASH, MAX_PLACES, 0, struct drop_kind, struct drop_tally);

MAP(services, BPF_MAP_TYPE_HASH, MAX_SERVICES, 0, struct service_key, u8);
/* The seconds for which a kind must pause before it is sampled again, if not RESAMPLE_SECONDS. */
MAP(pauses, BPF_MAP_TYPE_HASH, MAX_KINDS + MAX_PLACES, 0, struct drop_kind, u32);

/* The places at which the collector has found drivers to free what they have sent. */
MAP(completions, BPF_MAP_TYPE_HASH, MAX_PLACES, 0, u64, u8);

INLINE bool is_reply(struct scratch *scratch, u64 skb, u32 flags)
{
	u64 nfct = GET(sk_buff, skb, _nfct);
	u32 at = scratch->layers.transport;

	if (flags & TCP_FLAG_SYN)
		return flags & TCP_FLAG_ACK;
	if (nfct & ~NFCT_INFO_MASK)
		return (nfct & NFCT_INFO_MASK) >= IP_CT_IS_REPLY;
	return scratch->layers.has_ports && BIG16(&scratch->view, at) < FIRST_EPHEMERAL_PORT &&
	       BIG16(&scratch->view, at + 2) >= FIRST_EPHEMERAL_PORT;
}

/* Returns the port, or 0 where a filter could not find it: in fragments, and behind extension headers. */
INLINE u16 read_service(struct scratch *scratch, u8 *address, bool from_source)
{
	struct layers *layers = &scratch->layers;
	struct view *view = &scratch->view;

	if (layers->type == ETH_P_IP)
		bpf_probe_read_kernel(address, 4, &BYTE(view, layers->network + (from_source ? 12 : 16)));
	else if (layers->type == ETH_P_IPV6)
		bpf_probe_read_kernel(address, 16, &BYTE(view, layers->network + (from_source ? 8 : 24)));
	if (!layers->has_ports || layers->fragmented ||
	    (layers->type == ETH_P_IPV6 && layers->transport != layers->network + 40))
		return 0;
	return BIG16(view, layers->transport + (from_source ? 0 : 2));
}

GLOBAL int describe_packet(struct scratch *scratch, struct drop_kind *kind, u64 skb)
{
	if (!scratch || !kind || !fill_view(scratch, skb, ANYWHERE, KIND_REACH))
		return false;
	struct layers *layers = &scratch->layers;
	struct view *view = &scratch->view;
	u32 flags = 0;

	parse_layers(scratch, 0, ETH_P_TEB);
	kind->type = layers->type < ETH_P_802_3_MIN ? 0 : layers->type;
	kind->protocol = layers->protocol;
	kind->pkt_type = GET_BITS(sk_buff, skb, pkt_type);
	if (layers->type == ETH_P_ARP) {
		kind->message = BYTE(view, layers->network + 7);
	} else if (layers->has_ports && layers->protocol == IPPROTO_TCP) {
		flags = BYTE(view, layers->transport + 13);
		kind->message = flags & (TCP_FLAG_SYN | TCP_FLAG_RST);
		kind->has_payload = view->length > layers->end;
	} else if (layers->fragmented != 2 && (layers->protocol == IPPROTO_ICMP || layers->protocol == IPPROTO_ICMPV6)) {
		kind->message = BYTE(view, layers->transport);
	}
	kind->is_reply = is_reply(scratch, skb, flags);
	kind->port = read_service(scratch, kind->address, kind->is_reply);
	if (translation_of(skb) && untranslate(scratch, skb))
		kind->called_port = read_service(scratch, kind->called_address, kind->is_reply);
	return true;
}

INLINE void widen(struct drop_kind *kind, enum breadth breadth)
{
	kind->breadth = breadth;
	kind->port = kind->called_port = 0;
	if (breadth == BREADTH_PLACE) {
		__builtin_memset(kind->address, 0, sizeof(kind->address));
		__builtin_memset(kind->called_address, 0, sizeof(kind->called_address));
	}
}

INLINE struct drop_tally *add_kind(void *table, struct drop_kind *kind)
{
	struct drop_tally none = {};

	bpf_map_update_elem(table, kind, &none, BPF_NOEXIST);
	return bpf_map_lookup_elem(table, kind);
}

INLINE bool is_real(const struct drop_kind *kind)
{
	struct service_key key = { .port = kind->port, .protocol = kind->protocol };

	__builtin_memcpy(key.address, kind->address, sizeof(key.address));
	if (bpf_map_lookup_elem(&services, &key))
		return true;
	key.port = kind->called_port;
	__builtin_memcpy(key.address, kind->called_address, sizeof(key.address));
	return key.port && bpf_map_lookup_elem(&services, &key);
}

/*
 * A scan must not fill the table, so a kind that has many new ones below it takes in the rest.
 * `kind` becomes the one that is counted.
 */
INLINE struct drop_tally *tally_of(struct drop_kind *kind)
{
	struct drop_tally *tally = bpf_map_lookup_elem(&kinds, kind);

	if (tally || (is_real(kind) && (tally = add_kind(&kinds, kind))))
		return tally;
	struct drop_kind wide = *kind;

	widen(&wide, BREADTH_ADDRESS);
	struct drop_tally *address = bpf_map_lookup_elem(&kinds, &wide);
	if (!address) {
		widen(&wide, BREADTH_PLACE);
		struct drop_tally *place = bpf_map_lookup_elem(&places, &wide) ?: add_kind(&places, &wide);

		if (place && place->narrower < MAX_ADDRESSES) {
			__sync_fetch_and_add(&place->narrower, 1);
			wide = *kind;
			widen(&wide, BREADTH_ADDRESS);
			address = add_kind(&kinds, &wide);
		}
		if (!address) {
			widen(kind, BREADTH_PLACE);
			return place;
		}
	}
	if (address->narrower < MAX_PORTS) {
		__sync_fetch_and_add(&address->narrower, 1);
		if ((tally = add_kind(&kinds, kind)))
			return tally;
	}
	widen(kind, BREADTH_ADDRESS);
	return address;
}

INLINE bool has_paused(struct drop_kind *kind, s64 pause)
{
	if (pause < RESAMPLE_SECONDS * NS_PER_SECOND)
		return false;
	u32 *seconds = bpf_map_lookup_elem(&pauses, kind);

	return !seconds || pause >= *seconds * NS_PER_SECOND;
}

enum sampled { NOT_SAMPLED, SAMPLED, SAMPLED_REPLY };

/* If it is sampled, the scratch's log has been opened for it. */
GLOBAL int count_drop(struct scratch *scratch, u64 skb, u64 location, u32 reason)
{
	struct drop_kind kind = { .location = location, .reason = reason };
	u64 dev = GET(sk_buff, skb, dev), net = namespace_of_device(dev);

	if (!scratch || !describe_packet(scratch, &kind, skb))
		return false;
	kind.ifindex = net ? GET(net_device, dev, ifindex) : 0;
	net = net ?: namespace_of_sender(skb);
	kind.netns_cookie = GET(net, net, net_cookie);

	struct drop_tally *tally = tally_of(&kind);
	if (!tally) {
		COUNT(table_full, 1);
		return false;
	}
	u64 now = bpf_ktime_get_ns(), before = tally->time, sample = tally->sample;

	__sync_fetch_and_add(&tally->drops, 1);
	tally->time = now;
	remember_loss(scratch, &kind, net, now);
	if ((sample && !has_paused(&kind, now - before)) || !ring_has(ROOM_ADMIT))
		return NOT_SAMPLED;
	u64 id = open_log(&scratch->log, NO_SLOT, PACKET_MATCHED | PACKET_INCOMPLETE);

	if (__sync_val_compare_and_swap(&tally->sample, sample, id) != sample)
		return NOT_SAMPLED;
	return kind.is_reply ? SAMPLED_REPLY : SAMPLED;
}

GLOBAL int note_progress(struct scratch *scratch, u64 skb, u32 is_reply)
{
	if (!scratch)
		return 0;
	struct progress_note *note = ADD_NOTE(&scratch->log, progress_note, NOTE_PROGRESS);
	u64 route = route_of(skb), nfct = GET(sk_buff, skb, _nfct);
	u32 direction = (nfct & NFCT_INFO_MASK) >= IP_CT_IS_REPLY;
	struct tuple *tuple = &scratch->tuple;

	note->iif = GET(sk_buff, skb, skb_iif);
	note->is_on_its_input = note->iif == GET(net_device, GET(sk_buff, skb, dev), ifindex);
	note->is_reply = is_reply;
	note->tracking = nfct ? (nfct & NFCT_INFO_MASK) + 1 : 0;
	if (route && !GET(dst_entry, route, error))
		copy_name(&note->route_dev, ADDRESS(net_device, GET(dst_entry, route, dev), name));
	if (!translation_of(skb) || !shared.offsets.conn_tuple)
		return 0;
	copy_from(tuple, sizeof(*tuple), (nfct & ~NFCT_INFO_MASK) + shared.offsets.conn_tuple + direction * TUPLE_HASH_SIZE);
	if (tuple->direction != direction)
		return 0;
	note->family = tuple->family;
	copy_from(note->source, sizeof(note->source), (u64)tuple->source);
	copy_from(note->destination, sizeof(note->destination), (u64)tuple->destination);
	note->source_port = __builtin_bswap16(tuple->source_port);
	note->destination_port = __builtin_bswap16(tuple->destination_port);
	return 0;
}

INLINE void watch_drop(u64 skb, u64 location, u32 reason, u64 function)
{
	bool is_on_a_card = may_have_been_sent(skb, reason);

	if (is_on_a_card && bpf_map_lookup_elem(&completions, &location))
		return;
	struct scratch *scratch = claim_scratch();
	if (!scratch)
		return;
	u32 sampled = match_skb(scratch, skb, ANYWHERE) ? count_drop(scratch, skb, location, reason) : NOT_SAMPLED;

	if (sampled) {
		struct log *log = &scratch->log;
		u64 event = EVENT_WAKE;

		record_hop(log, skb, function);
		note_headers(log, skb, ANYWHERE);
		note_drop(log, skb, location, reason);
		note_progress(scratch, skb, sampled == SAMPLED_REPLY);
		if (is_on_a_card)
			note_if_room(log, NOTE_DRIVER, DRIVER_UNSEEN);
		send_last_part(log, END_DROPPED);
		tell_collector(&event, sizeof(event));
	}
	release_scratch(scratch);
}
