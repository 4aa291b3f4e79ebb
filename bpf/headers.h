/* SPDX-License-Identifier: GPL-2.0-only */
/* Finds the headers in a frame, so that they can be recorded without the payload. */
#pragma once

#include "awaited.h"
#include "frame.h"
#include "log.h"
#include "payload.h"
#include "streams.h"

#define EXTENSIONS_MAX 6
#define LABELS_MAX 40
#define PORT_VXLAN 4789
#define PORT_VXLAN_LINUX 8472
#define PORT_GENEVE 6081
#define ANY_LENGTH 0xffff

/* In the first two bytes of a tunnel's header. */
#define VXLAN_HAS_VNI 0x0800
#define VXLAN_REMOTE_CHECKSUM 0x0020
#define VXLAN_EXTENSIONS (0x8048 /* group policy */ | 0x0400 /* next protocol */ | VXLAN_REMOTE_CHECKSUM)
#define GENEVE_MUST_BE_ZERO 0xc03f	/* the version, and reserved bits */

#define DNS_HEADER_SIZE 12
#define DNS_LABEL_MAX 63
#define DNS_RESPONSE 0x8000
#define DNS_MUST_BE_ZERO 0x7840		/* the opcode, and a reserved bit */
#define DNS_TRUNCATED 0x0200
#define DNS_RESULT 0x000f
#define DNS_CLASS_IN 1
#define DNS_CLASS_CHAOS 3
#define DNS_CLASS_ANY 255

GLOBAL int skip_ipv6_extension(struct scratch *scratch)
{
	if (!scratch)
		return false;
	struct layers *layers = &scratch->layers;
	struct view *view = &scratch->view;
	u32 at = layers->transport, size;

	if (at + 8 > view->captured)
		return false;
	switch (layers->protocol) {
	case 0: case 43: case 60:
		size = 8 + 8 * BYTE(view, at + 1);
		break;
	case 44:
		size = 8;
		layers->fragmented = BIG16(view, at + 2) & 0xfff8 ? 2 : 1;
		break;
	default:
		return false;
	}
	layers->protocol = BYTE(view, at);
	layers->transport = at + size;
	return layers->fragmented != 2;
}

/* A port is only a hint, so what it suggests is left outside `end`. */
GLOBAL int parse_transport(struct scratch *scratch)
{
	if (!scratch)
		return 0;
	struct layers *layers = &scratch->layers;
	struct view *view = &scratch->view;
	u32 at = layers->transport, size = 0, tunnel = 0, inner_type = 0, first = BYTE(view, at), port = BIG16(view, at + 2);

	switch (layers->protocol) {
	case IPPROTO_TCP:
		size = BYTE(view, at + 12) >> 4 << 2;
		layers->has_ports = true;
		break;
	case IPPROTO_SCTP:
		size = 12;
		layers->has_ports = true;
		break;
	case IPPROTO_UDP:
		size = 8;
		layers->has_ports = true;
		if (port == PORT_VXLAN || port == PORT_VXLAN_LINUX) {
			tunnel = 8;
			inner_type = ETH_P_TEB;
		} else if (port == PORT_GENEVE) {
			tunnel = 8 + 4 * (BYTE(view, at + 8) & 63);
			inner_type = BIG16(view, at + 10);
		}
		break;
	case IPPROTO_ICMP:	/* an error quotes the headers of its cause */
		size = first == 3 || first == 4 || first == 5 || first == 11 || first == 12 ? 8 + 28 : 8;
		break;
	case IPPROTO_ICMPV6:	/* and neighbour discovery names a target */
		size = first < 128 ? 8 + 48 : first == 135 || first == 136 ? 24 : 8;
		break;
	case IPPROTO_GRE:
		size = 4 + 4 * ((first >> 7 & 1) + (first >> 5 & 1) + (first >> 4 & 1));
		inner_type = port;
		break;
	case IPPROTO_IPIP:
		inner_type = ETH_P_IP;
		break;
	case IPPROTO_IPV6:
		inner_type = ETH_P_IPV6;
		break;
	case IPPROTO_ESP:
		size = 8;
		break;
	}
	layers->end = at + size;
	if (inner_type) {
		layers->inner = at + size + tunnel;
		layers->inner_type = inner_type;
	}
	return 0;
}

/* Fills scratch->layers for what starts at frame[at] and has that Ethernet type. */
GLOBAL int parse_layers(struct scratch *scratch, u32 at, u32 type)
{
	if (!scratch)
		return 0;
	struct layers *layers = &scratch->layers;
	struct view *view = &scratch->view;

	if (type == ETH_P_TEB) {
		type = BIG16(view, at + 12);
		at += ETH_HLEN;
	}
	for (int tags = 0; tags < 2 && is_vlan(swap16(type)); tags++) {
		type = BIG16(view, at + 2);
		at += 4;
	}
	*layers = (struct layers){ .network = at, .transport = at, .end = at, .type = type };
	if (type == ETH_P_IP) {
		u32 fragment = BIG16(view, at + 6);

		layers->protocol = BYTE(view, at + 9);
		layers->transport = at + 4 * (BYTE(view, at) & 15);
		layers->fragmented = fragment & 0x1fff ? 2 : fragment >> 13 & 1;
	} else if (type == ETH_P_IPV6) {
		layers->protocol = BYTE(view, at + 6);
		layers->transport = at + 40;
#pragma nounroll
		for (int extensions = 0; extensions < EXTENSIONS_MAX && skip_ipv6_extension(scratch); extensions++)
			;
	} else {
		layers->end += type == ETH_P_ARP ? 28 : 0;
		return 0;
	}
	layers->end = layers->transport;
	if (layers->fragmented != 2 && layers->transport + 4 <= view->captured)
		parse_transport(scratch);
	return 0;
}

/* Whether the flags and the reserved bits of a datagram to a tunnel's port are those of that tunnel. */
GLOBAL int has_tunnel_header(struct scratch *scratch)
{
	if (!scratch)
		return false;
	struct view *view = &scratch->view;
	u32 udp = scratch->layers.transport, flags = BIG16(view, udp + 8), last = BYTE(view, udp + 15);

	if (BIG16(view, udp + 2) == PORT_GENEVE)
		return !(flags & GENEVE_MUST_BE_ZERO) && !last;
	return (flags & ~VXLAN_EXTENSIONS) == VXLAN_HAS_VNI && (!last || flags & VXLAN_REMOTE_CHECKSUM);
}

/* After parse_layers of a packet inside another. Whether it begins as its type says, and fits `room` bytes. */
GLOBAL int is_of_its_type(struct scratch *scratch, u32 room)
{
	if (!scratch)
		return false;
	struct view *view = &scratch->view;
	u32 at = scratch->layers.network, type = scratch->layers.type, first = BYTE(view, at);

	if (at + 8 > view->captured)
		return false;
	if (type == ETH_P_IP)
		return first >= 0x45 && first <= 0x4f && BIG16(view, at + 2) <= room;
	if (type == ETH_P_IPV6)
		return first >> 4 == 6 && BIG16(view, at + 4) <= room;
	if (type == ETH_P_ARP)
		return BIG16(view, at + 2) == ETH_P_IP && BIG16(view, at + 4) == 0x0604;
	if (type < ETH_P_802_3_MIN)	/* a length, and then LLC */
		return type <= room && first && first == BYTE(view, at + 1) && BYTE(view, at + 2) == 3;
	return type >= 0x8800 && type <= 0x89ff;	/* LACP, MPLS, PPPoE, EAPOL, LLDP, PTP, FCoE */
}

/* A plain query, or an answer to one, by its flags and its numbers of records. */
GLOBAL int has_dns_header(struct scratch *scratch)
{
	if (!scratch)
		return false;
	struct view *view = &scratch->view;
	u32 at = scratch->layers.transport + 8, flags = BIG16(view, at + 2), questions = BIG16(view, at + 4);
	u32 answers = BIG16(view, at + 6), servers = BIG16(view, at + 8), others = BIG16(view, at + 10);

	if (at + DNS_HEADER_SIZE > view->captured || flags & DNS_MUST_BE_ZERO)
		return false;
	if (!(flags & DNS_RESPONSE))
		return questions == 1 && !(flags & DNS_RESULT) && !answers && servers <= 1 && others <= 2;
	if (!questions)	/* a refusal need not repeat the question */
		return flags & (DNS_RESULT | DNS_TRUNCATED) && !answers && !servers && others <= 2;
	return questions == 1 && (servers | others) < 256;
}

/* Where the label at frame[at] ends. The same place if the name ends there, or nothing more is to be seen. */
GLOBAL int skip_dns_label(struct scratch *scratch, u32 at)
{
	if (!scratch || at >= scratch->view.captured)
		return at;
	u32 size = BYTE(&scratch->view, at);

	return size && size <= DNS_LABEL_MAX ? at + 1 + size : at;
}

/* Where the question's type ends, or as much of a long name as was seen. 0 if it is no question. */
GLOBAL int end_of_dns_question(struct scratch *scratch, u32 at)
{
	if (!scratch)
		return 0;
	struct view *view = &scratch->view;

#pragma nounroll
	for (int labels = 0; labels < LABELS_MAX; labels++) {
		u32 next = skip_dns_label(scratch, at);

		if (next == at)
			break;
		at = next;
	}
	if (at + 5 > view->length)
		return 0;
	if (at >= view->captured)
		return at;
	if (BYTE(view, at))
		return BYTE(view, at) <= DNS_LABEL_MAX ? at : 0;
	u32 class = at + 5 > view->captured ? DNS_CLASS_IN : BIG16(view, at + 3);

	return class == DNS_CLASS_IN || class == DNS_CLASS_CHAOS || class == DNS_CLASS_ANY ? at + 3 : 0;
}

/* Of its payload only the question is recorded: answers stay out. */
INLINE u32 end_of_datagram(struct scratch *scratch, u32 udp)
{
	struct view *view = &scratch->view;
	u32 header_end = udp + 8 + DNS_HEADER_SIZE;

	scratch->layers.transport = udp;
	if ((BIG16(view, udp) != PORT_DNS && BIG16(view, udp + 2) != PORT_DNS) || !has_dns_header(scratch))
		return udp + 8;
	u32 end = BIG16(view, udp + 8 + 4) ? end_of_dns_question(scratch, header_end) : header_end;

	return !end ? udp + 8 : SETTING(PAYLOAD) ? end : header_end;
}

INLINE bool is_icmp_error(struct layers *layers)
{
	return is_icmp(layers->protocol) && layers->end > layers->transport + 24;
}

/* Of the quoted packet too only the headers, which may be shorter than the eight bytes that every error has. */
INLINE u32 end_of_icmp_error(struct scratch *scratch)
{
	struct layers *layers = &scratch->layers;
	u32 quote = layers->transport + 8, end = layers->end;

	parse_layers(scratch, quote, layers->protocol == IPPROTO_ICMP ? ETH_P_IP : ETH_P_IPV6);
	if (!is_of_its_type(scratch, ANY_LENGTH))
		return quote;
	/* The quote may end before TCP's header says how long it is. */
	return min(layers->protocol == IPPROTO_TCP && layers->has_ports ? layers->transport + 8 : layers->end, end);
}

/*
 * After parse_layers, whose result it overwrites: how much of the frame may be recorded. Any program can use any
 * port, so bytes count as a header only if they have its form.
 */
INLINE u32 end_of_headers(struct scratch *scratch)
{
	struct layers *layers = &scratch->layers;
	u32 udp = layers->transport;

	if (layers->inner && layers->protocol != IPPROTO_UDP) {
		parse_layers(scratch, layers->inner, layers->inner_type);
		if (!is_of_its_type(scratch, ANY_LENGTH))
			return layers->network;
	} else if (layers->inner) {
		/* A first fragment is shorter than its datagram, and an offloaded one may be longer than it can say. */
		u32 stated = BIG16(&scratch->view, udp + 4), present = scratch->view.length - udp;

		if (!has_tunnel_header(scratch))
			return end_of_datagram(scratch, udp);
		parse_layers(scratch, layers->inner, layers->inner_type);
		if (!is_of_its_type(scratch, stated > present ? stated : present))
			return end_of_datagram(scratch, udp);
	}
	if (layers->has_ports && layers->protocol == IPPROTO_UDP)
		return end_of_datagram(scratch, layers->transport);
	return is_icmp_error(layers) ? end_of_icmp_error(scratch) : layers->end;
}

/* Changes when the flow does, when the packet is cut up or put together, and when a VLAN tag comes or goes. */
INLINE u64 fingerprint(struct scratch *scratch)
{
	struct layers *layers = &scratch->layers;
	struct view *view = &scratch->view;
	u8 *network = &BYTE(view, layers->network);
	u64 hash = mix(layers->network, layers->type | layers->protocol << 16 | layers->fragmented << 24);

	if (layers->type == ETH_P_IP)
		hash = mix(hash, *(u64 *)(network + 12));
	else if (layers->type == ETH_P_IPV6)
		for (int word = 1; word < 5; word++)
			hash = mix(hash, ((u64 *)network)[word]);
	if (layers->has_ports)
		hash = mix(hash, RAW(u32, view, layers->transport));
	return hash & ~1ULL;
}

/* Notes the headers in the scratch's view, if they are new. The first link header counts as new. */
GLOBAL int note_view(struct log *log, struct scratch *scratch)
{
	if (!log || !scratch)
		return 0;
	struct view *view = &scratch->view;

	parse_layers(scratch, 0, ETH_P_TEB);
	u64 hash = fingerprint(scratch);
	log->is_tagged = scratch->layers.network != ETH_HLEN;
	if (log->fingerprint == (hash | 1) || (log->fingerprint == hash && !view->has_link))
		return 0;
	if (log->fingerprint != hash && log->slot != NO_SLOT && (SETTING(HAS_FILTER) || log->waiter))
		note_flow(log, scratch);

	u32 end = end_of_headers(scratch);
	u64 captured = at_most(min(end, view->captured), HEADERS_MAX);
	u64 size = (offsetof(struct headers_note, frame) + captured + 7) & ~7;
	if (log->event.headers_size > HEADERS_SIZE - sizeof(struct headers_note))
		send_part(log);
	u64 used = at_most(log->event.headers_size, HEADERS_SIZE - sizeof(struct headers_note));
	struct headers_note *note = (void *)log->body + HEADERS_AT + used;

	*(u64 *)((void *)note + at_most(size - 8, sizeof(*note) - 8)) = 0;	/* the padding held another packet */
	note->note = (struct note){ NOTE_HEADERS, size / 8, hops_so_far(log) };
	note->length = view->length;
	note->captured = captured;
	note->has_link = view->has_link;
	note->outbound = view->outbound;
	bpf_probe_read_kernel(note->frame, captured, view->frame);
	log->event.headers_size = used + size;
	log->fingerprint = hash | view->has_link;
	return true;
}

INLINE void send_frame(struct scratch *scratch, struct log *log)
{
	u64 size = at_most(min(scratch->view.captured, SETTING(SNAPLEN)), FRAME_MAX);

	bpf_probe_read_kernel(scratch->detail.data, size, scratch->view.frame);
	send_detail(scratch, log, DETAIL_FRAME, size);
}

/* For headers of another flow than the packet had before: its first, or those from inside a tunnel. */
INLINE void look_at_transport(struct log *log, struct scratch *scratch, u64 skb, bool is_first)
{
	struct layers *layers = &scratch->layers;
	struct stream *stream = NULL;
	bool has_news = log->event.parent;	/* the reader counts families */

	parse_layers(scratch, 0, ETH_P_TEB);
	if (SETTING(COUNTS) && log->is_ordinary && payload_size(scratch) < log->payload)
		unmark(log);
	if (!layers->has_ports || layers->fragmented || layers->end > scratch->view.captured)
		return;
	if (layers->protocol == IPPROTO_TCP) {
		log->is_in_stream = true;
		stream = enter_stream(log, scratch, skb, &has_news);
	}
	u32 notes_size = log->event.notes_size;

	if (SETTING(PAYLOAD))
		note_code(log, scratch, skb, log->starts_a_turn);
	has_news |= log->event.notes_size != notes_size;
	if (SETTING(COUNTS) && stream)
		sort_segment(log, scratch, stream, has_news);
	else if (SETTING(COUNTS) && is_first && !log->event.parent && layers->protocol == IPPROTO_UDP)
		sort_datagram(log, scratch, has_news);
}

GLOBAL int note_headers(struct log *log, u64 skb, u32 where)
{
	struct scratch *scratch = log ? claim_scratch() : NULL;

	if (!scratch)
		return 0;
	u32 reach = SETTING(SNAPLEN) > HEADERS_MAX ? SETTING(SNAPLEN) : HEADERS_MAX;
	u64 before = log->fingerprint | 1;

	if (fill_view(scratch, skb, where, reach | WITH_LINK | WITH_VLAN) && note_view(log, scratch)) {
		/* Nobody has asked for a handshake's keys. */
		if (SETTING(SNAPLEN) && (!log->waiter || log->event.flags & PACKET_MATCHED))
			send_frame(scratch, log);
		if (!SETTING(DROPS_ONLY) && !log->is_in_stream && (log->fingerprint | 1) != before)
			look_at_transport(log, scratch, skb, before == 1);
	}
	release_scratch(scratch);
	return 0;
}

/*
 * Most packets keep their headers all the way, so only the addresses and ports are compared at first.
 * That is not enough for a packet with a VLAN tag, or one that may just have got its link header.
 */
GLOBAL int headers_may_differ(struct log *log, u64 skb, u32 where)
{
	if (!log)
		return false;
	struct sk_buff *opened = OPEN(sk_buff, skb);
	u64 network = where == AT_RECEIVE ? READ(opened, data) : READ(opened, head) + READ(opened, network_header);
	struct words *words = OPEN(words, network);
	u64 first = READ(words, word[0]), second = READ(words, word[1]), third = READ(words, word[2]), quick_hash = 0;

	if ((first & 0xff) == 0x45) {
		/* Of the header: the fragment's place, the protocol, the addresses. Then the ports. */
		quick_hash = mix(mix(first >> 48, second & 0xffffffff0000ff00), third);
	} else if ((first & 0xf0) == 0x60 && ((u8)(first >> 48) == IPPROTO_TCP || (u8)(first >> 48) == IPPROTO_UDP)) {
		quick_hash = mix(mix(mix(second, third), READ(words, word[3])), READ(words, word[4]));
		quick_hash = mix(quick_hash, READ(words, word[5]) << 32 | (first >> 48 & 0xff));
	}
	if (quick_hash && where != AT_FRAME && quick_hash == log->quick_hash &&
	    (log->fingerprint & 1 || where < AT_TRANSMIT) && !has_vlan_tag(skb) && !log->is_tagged)
		return false;
	log->quick_hash = quick_hash;
	return true;
}

INLINE void check_headers(struct log *log, u64 skb, enum where where)
{
	if (headers_may_differ(log, skb, where))
		note_headers(log, skb, where);
}
