/* SPDX-License-Identifier: GPL-2.0-only */
/* Shows an skb as an Ethernet frame, wherever it is and however its bytes are laid out. */
#pragma once

#include "kernel.h"
#include "state.h"
#include "machine.h"

/* How far the packet's offsets can be trusted. The gates' values are their roles. */
enum where {
	AT_LOCAL_OUT = ROLE_GATE_LOCAL_OUT,
	AT_NETWORK = ROLE_GATE_NETWORK,
	AT_TRANSMIT = ROLE_GATE_TRANSMIT,
	AT_RECEIVE = ROLE_GATE_RECEIVE,
	AT_FRAME = ROLE_GATE_FRAGS,	/* its data begins with an Ethernet header, and nothing else is set */
	ANYWHERE,
};

#define WITH_LINK 0x10000
#define WITH_VLAN 0x20000
#define REACH_MASK 0xffff
#define FRAGMENTS_READ 6

#define BYTE(view, at) ((view)->frame[opaque(at) & (FRAME_MAX - 1)])
#define RAW(type, view, at) (*(type *)&BYTE(view, at))
#define BIG16(view, at) swap16(RAW(u16, view, at))

INLINE u32 *view_flags(struct view *view)
{
	return (u32 *)&view->outbound;
}

INLINE bool is_vlan(u32 type)
{
	return type == swap16(ETH_P_8021Q) || type == swap16(ETH_P_8021AD);
}

/* The paged bytes that are yet to be skipped, and then to be copied to frame[at]. */
struct copying { u64 at, skip, size; };

/* Piece `index` is a page fragment, or after the last of those the first skb of the list. */
GLOBAL int copy_piece(struct scratch *scratch, struct copying *copying, u64 skb, u64 index)
{
	u64 info = shared_info_of(skb), count = GET(skb_shared_info, info, nr_frags), address, length;

	if (!scratch || !copying || index > count)
		return false;
	if (index < count) {
		struct page_fragment fragment;

		copy_from(&fragment, sizeof(fragment), fragments_of(info) + index * sizeof(fragment));
		address = page_address(fragment.page);
		if (fragment.page & 1 || !address)	/* the low bit stands for a device's memory */
			return false;
		address += fragment.offset;
		length = fragment.length;
	} else {
		u64 next = GET(skb_shared_info, info, frag_list);

		address = GET(sk_buff, next, data);
		length = GET(sk_buff, next, len) - GET(sk_buff, next, data_len);
	}
	u64 skipped = opaque(min(copying->skip, length));
	u64 taken = at_most(min(length - skipped, copying->size), FRAME_MAX);

	copy_from(&BYTE(&scratch->view, copying->at), taken, address + skipped);
	copying->skip -= skipped;
	copying->at += taken;
	copying->size -= taken;
	return copying->size != 0;
}

INLINE u64 copy_paged(struct scratch *scratch, u64 skb, u64 at, u64 skip, u64 size)
{
	struct copying copying = { at, skip, size };

#pragma nounroll
	for (u32 index = 0; index < FRAGMENTS_READ && copy_piece(scratch, &copying, skb, index); index++)
		;
	return copying.at - at;
}

/* Copies up to `size` bytes of the packet from `start`, an address in or just past its linear part. */
GLOBAL int copy_packet(struct scratch *scratch, u64 skb, u64 at, u64 start, u64 size)
{
	if (!scratch)
		return 0;
	struct sk_buff *opened = OPEN(sk_buff, skb);
	u64 paged = READ(opened, data_len);
	s64 linear = READ(opened, data) + READ(opened, len) - paged - start;
	u64 copied = linear > 0 ? at_most(min((u64)linear, size), FRAME_MAX) : 0;

	copy_from(&BYTE(&scratch->view, at), copied, start);
	if (copied < size && paged)
		copied += copy_paged(scratch, skb, at + copied, linear < 0 ? -linear : 0, size - copied);
	return copied;
}

INLINE bool has_ethernet_header(u64 dev)
{
	u32 type = GET(net_device, dev, type);

	return type == ARPHRD_ETHER || type == ARPHRD_LOOPBACK;
}

INLINE bool starts_like(u32 type, u64 start)
{
	u32 first = PEEK(u8, start);

	if (type == swap16(ETH_P_IP))
		return first >= 0x45 && first <= 0x4f;
	if (type == swap16(ETH_P_IPV6))
		return first >> 4 == 6;
	return type != swap16(ETH_P_ARP) || first == 0;
}

/* Away from the gates: the address of the network header, or 0 if this is no network packet yet. */
GLOBAL long guess_network_header(u64 skb)
{
	struct sk_buff *opened = OPEN(sk_buff, skb);
	u32 type = READ(opened, protocol), network = READ(opened, network_header), mac = READ(opened, mac_header);
	u64 head = READ(opened, head), data = READ(opened, data), dev = READ(opened, dev);

	if (!type || (s64)head >= 0)
		return 0;
	if (type != swap16(ETH_P_IP) && type != swap16(ETH_P_IPV6)) {
		u32 kind = GET(net_device, dev, type);

		if (!namespace_of_device(dev) || kind == ARPHRD_NETLINK || kind == ARPHRD_VSOCKMON)
			return 0;
	}
	/* On its way up from a driver, the header is not marked yet. */
	if (network && network != HEADER_UNSET && (mac == HEADER_UNSET || network >= mac) && starts_like(type, head + network))
		return network;
	return mac != HEADER_UNSET && starts_like(type, data) ? data - head : 0;
}

/* Away from a device. A veth clears the incoming device, and a forwarded packet keeps its own. */
GLOBAL int is_outbound(u64 skb)
{
	struct sk_buff *opened = OPEN(sk_buff, skb);
	u64 dev = READ(opened, dev), route = route_of(skb);
	u32 incoming = READ(opened, skb_iif);
	bool has_link_pushed = READ(opened, data) < READ(opened, head) + READ(opened, network_header);

	if (!incoming)
		return has_link_pushed || route || READ(opened, mac_header) == HEADER_UNSET;
	return dev && GET(net_device, dev, ifindex) != incoming && (has_link_pushed || GET(dst_entry, route, dev) == dev);
}

/* While a packet is being built, its buffer holds an earlier one's bytes. A finished IP header has the length. */
GLOBAL int is_finished(u64 skb)
{
	struct sk_buff *opened = OPEN(sk_buff, skb);
	u64 network = READ(opened, head) + READ(opened, network_header);
	u64 length = READ(opened, data) + READ(opened, len) - network;

	if (READ(opened, skb_iif))
		return true;
	if (READ(opened, protocol) == swap16(ETH_P_IP))
		return swap16(PEEK(u16, network + 2)) == length;
	return READ(opened, protocol) == swap16(ETH_P_IPV6) && swap16(PEEK(u16, network + 4)) + 40U == length;
}

/* In a frame whose type is a VLAN tag's, moves what follows the tag into its place. */
INLINE void strip_vlan_tag(struct scratch *scratch, u64 skb, u64 start, u64 reach)
{
	scratch->view.captured = 12 + copy_packet(scratch, skb, 12, start + 2, reach - 12);
	scratch->view.length -= 4;
}

/* Fills in the IP length, which the kernel has not set yet at the first gate. */
INLINE void set_ip_length(struct view *view, u64 at, u32 type, u64 length)
{
	if (type == swap16(ETH_P_IP))
		RAW(u16, view, at + 2) = length > 0xffff ? 0 : swap16(length);
	else
		RAW(u16, view, at + 4) = length - 40 > 0xffff ? 0 : swap16(length - 40);
}

/* `wanted` is the reach, WITH_LINK and WITH_VLAN. False if there is no frame to show. */
GLOBAL int fill_view(struct scratch *scratch, u64 skb, u32 where, u32 wanted)
{
	if (!scratch)
		return false;
	struct view *view = &scratch->view;
	struct sk_buff *opened = OPEN(sk_buff, skb);
	u64 head = READ(opened, head), start = READ(opened, data), end = start + READ(opened, len);
	u64 reach = wanted & REACH_MASK, link = 0, at = ETH_HLEN;
	u32 type = READ(opened, protocol);
	bool outbound = true;

	if (where == AT_FRAME) {
		*view_flags(view) = 0;
		view->has_link = true;
		view->skb = skb;
		view->length = end - start;
		view->captured = copy_packet(scratch, skb, 0, start, reach);
		if (!(wanted & WITH_VLAN) && is_vlan(RAW(u16, view, 12)))
			strip_vlan_tag(scratch, skb, start + ETH_HLEN, reach);
		return view->captured >= ETH_HLEN;
	}
	if (where == AT_TRANSMIT) {
		u32 kind = GET(net_device, READ(opened, dev), type);

		if (kind == ARPHRD_ETHER || kind == ARPHRD_LOOPBACK) {
			link = start;
			type = PEEK(u16, start + 12);
			start += ETH_HLEN;
		} else if (kind == ARPHRD_NETLINK || kind == ARPHRD_VSOCKMON) {
			return false;
		} else {
			start = head + READ(opened, network_header);
		}
	} else if (where == AT_LOCAL_OUT) {
		start = head + READ(opened, network_header);
		type = PEEK(u8, start) >> 4 == 6 ? swap16(ETH_P_IPV6) : swap16(ETH_P_IP);
	} else {
		outbound = where != AT_RECEIVE && is_outbound(skb);
		if (where != AT_RECEIVE) {
			u32 network = where == ANYWHERE ? guess_network_header(skb) : READ(opened, network_header);

			if (!network && where == ANYWHERE)
				return false;
			start = head + network;
		}
		/* An 802.3 frame has its length where the skb has a made-up type. */
		if ((wanted & WITH_LINK || swap16(type) < ETH_P_802_3_MIN) && !outbound) {
			u32 mac = READ(opened, mac_header);

			if (mac != HEADER_UNSET && head + mac + ETH_HLEN <= start && has_ethernet_header(READ(opened, dev))) {
				link = head + mac;
				if (swap16(type) < ETH_P_802_3_MIN)
					type = PEEK(u16, link + 12);
			}
		}
	}
	if (start > end)
		return false;

	*view_flags(view) = 0;
	view->skb = skb;
	view->outbound = outbound;
	view->pkt_type = outbound ? PACKET_OUTGOING : GET_BITS(sk_buff, skb, pkt_type);
	if (wanted & WITH_LINK) {
		view->has_link = link != 0;
		RAW(u64, view, 0) = link ? PEEK(u64, link) : 0;
		RAW(u32, view, 8) = link ? PEEK(u32, link + 8) : 0;
	}
	if (wanted & WITH_VLAN && has_vlan_tag(skb)) {
		RAW(u16, view, 12) = GET(sk_buff, skb, vlan_proto);
		RAW(u16, view, 14) = swap16(GET(sk_buff, skb, vlan_tci));
		at += 4;
	}
	RAW(u16, view, at - 2) = type;
	view->length = at + end - start;
	view->captured = at + (reach > at ? copy_packet(scratch, skb, at, start, reach - at) : 0);

	if (unlikely(is_vlan(type)) && !(wanted & WITH_VLAN)) {
		strip_vlan_tag(scratch, skb, start, reach);
		if (is_vlan(RAW(u16, view, 12)))
			strip_vlan_tag(scratch, skb, start + 4, reach);
	}
	if (where == AT_LOCAL_OUT)
		set_ip_length(view, at, type, end - start);
	return true;
}
