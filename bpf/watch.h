/* SPDX-License-Identifier: GPL-2.0-only */
/* Counts drops by kind, and sends the log of the first of each. */
#pragma once

#include "drop.h"
#include "kinds.h"

#define BPF_NOEXIST 1
#define TCP_FLAG_SYN 2
#define FIRST_EPHEMERAL_PORT 32768
#define KIND_REACH 128

MAP(kinds, BPF_MAP_TYPE_HASH, MAX_KINDS, 0, struct drop_kind, struct drop_tally);
/* The widest kinds, apart, so that a drop is counted for its place even when `kinds` is full. */
MAP(places, BPF_MAP_TYPE_HASH, MAX_PLACES, 0, struct drop_kind, struct drop_tally);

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

/* A scan must not fill the table, so a kind that has many new ones below it takes in the rest. */
INLINE struct drop_tally *tally_of(struct drop_kind *kind)
{
	struct drop_tally *tally = bpf_map_lookup_elem(&kinds, kind);

	if (tally)
		return tally;
	struct drop_kind wide = *kind;

	widen(&wide, BREADTH_ADDRESS);
	struct drop_tally *address = bpf_map_lookup_elem(&kinds, &wide);
	if (!address) {
		widen(&wide, BREADTH_PLACE);
		struct drop_tally *place = bpf_map_lookup_elem(&places, &wide) ?: add_kind(&places, &wide);

		if (!place || place->narrower >= MAX_ADDRESSES)
			return place;
		__sync_fetch_and_add(&place->narrower, 1);
		wide = *kind;
		widen(&wide, BREADTH_ADDRESS);
		if (!(address = add_kind(&kinds, &wide)))
			return place;
	}
	if (address->narrower >= MAX_PORTS)
		return address;
	__sync_fetch_and_add(&address->narrower, 1);
	return add_kind(&kinds, kind) ?: address;
}

/* Returns true if the scratch's log has been opened for a sample. */
GLOBAL int count_drop(struct scratch *scratch, u64 skb, u64 location, u32 reason)
{
	struct drop_kind kind = { .location = location, .reason = reason };
	u64 dev = GET(sk_buff, skb, dev), net = namespace_of_device(dev);

	if (!scratch || !describe_packet(scratch, &kind, skb))
		return false;
	kind.ifindex = net ? GET(net_device, dev, ifindex) : 0;
	kind.netns_cookie = GET(net, net ?: namespace_of_sender(skb), net_cookie);

	struct drop_tally *tally = tally_of(&kind);
	if (!tally) {
		COUNT(table_full, 1);
		return false;
	}
	__sync_fetch_and_add(&tally->drops, 1);
	if (tally->sample || !ring_has(ROOM_ADMIT))
		return false;
	return !__sync_val_compare_and_swap(&tally->sample, 0, open_log(&scratch->log, NO_SLOT, PACKET_MATCHED | PACKET_INCOMPLETE));
}

INLINE void watch_drop(u64 skb, u64 location, u32 reason, u64 function)
{
	bool is_on_a_card = may_have_been_sent(skb, reason);

	if (is_on_a_card && bpf_map_lookup_elem(&completions, &location))
		return;
	struct scratch *scratch = claim_scratch();
	if (!scratch)
		return;
	if (match_skb(scratch, skb, ANYWHERE) && count_drop(scratch, skb, location, reason)) {
		struct log *log = &scratch->log;
		u64 event = EVENT_WAKE;

		record_hop(log, skb, function);
		note_headers(log, skb, ANYWHERE);
		note_drop(log, skb, location, reason);
		if (is_on_a_card)
			note_if_room(log, NOTE_DRIVER, DRIVER_UNSEEN);
		send_last_part(log, END_DROPPED);
		tell_collector(&event, sizeof(event));
	}
	release_scratch(scratch);
}
