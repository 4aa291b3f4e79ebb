/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * --pid: whether a packet is of a watched process.
 *
 * What such a process sends enters its flow into `own_flows`, and so does a SYN to one of its listeners. That flow is
 * then ours in both directions and in every namespace, until another socket uses it. NAT is left to awaited.h.
 */
#pragma once

#include "headers.h"
#include "processes.h"

INLINE bool is_same_address(const u32 *one, const u32 *other)
{
	return !((one[0] ^ other[0]) | (one[1] ^ other[1]) | (one[2] ^ other[2]) | (one[3] ^ other[3]));
}

INLINE bool has_address(u64 dev, struct tuple *tuple)
{
	struct address_walk walk = addresses_of(dev, tuple->family);

#pragma nounroll
	for (int count = 0; count < ADDRESSES_READ && next_address(&walk); count++)
		if (is_same_address(walk.address, tuple->destination))
			return true;
	return false;
}

/* Whether the destination in scratch->tuple is the namespace that the packet is in. Until it is routed, its device tells. */
GLOBAL int has_arrived(struct scratch *scratch, u64 skb, u64 dev)
{
	if (!SETTING(PROCESSES) || !scratch)
		return false;
	struct tuple *tuple = &scratch->tuple;
	u64 route = route_of(skb);
	u32 type = scratch->view.pkt_type;

	if (GET(net_device, GET(dst_entry, route, dev), type) == ARPHRD_LOOPBACK && !GET(dst_entry, route, error))
		return true;
	if (scratch->view.outbound)
		return false;
	if (type == PACKET_BROADCAST || type == PACKET_MULTICAST || type == PACKET_LOOPBACK)
		return true;
	return has_address(dev, tuple);
}

/* `seeks_port`: it is a datagram or a SYN, which go to whoever has the port now. */
GLOBAL int is_sent_to_us(struct scratch *scratch, u64 skb, u64 dev, u64 here, u32 seeks_port)
{
	if (!SETTING(PROCESSES) || !scratch)
		return false;
	u64 key = key_of_own_flow(scratch, true, here);
	struct own_flow *flow = bpf_map_lookup_elem(&own_flows, &key);
	u64 home = flow ? flow->home : 0;

	if (!home && !(seeks_port && *mark_of_port(&scratch->tuple)))
		return false;
	bool is_known = home;

	if (home != here && has_arrived(scratch, skb, dev))
		home = here, is_known = false;
	if (!seeks_port)
		return is_known;
	home = home ?: home_of_address(&scratch->tuple);
	enum holder holder = home ? holder_of_port(scratch, home) : HELD_BY_NOBODY;

	if (scratch->tuple.protocol == IPPROTO_UDP)
		return holder >= HELD_BY_US_BEFORE || (is_known && holder != HELD_BY_OTHERS);
	if (holder >= HELD_BY_US_BEFORE && !is_known)
		remember_flow(key, home, 0);
	else if (holder < HELD_BY_US_BEFORE && is_known)
		bpf_map_delete_elem(&own_flows, &key);
	return holder >= HELD_BY_US_BEFORE;
}

enum maker { MADE_BY_UNKNOWN, MADE_BY_US, MADE_BY_OTHERS };

/*
 * The task that runs has made the packet only at the first gates: a queue is emptied by whoever comes by.
 * One that is exiting is watched no more, and still closes its sockets.
 */
GLOBAL int maker_of(u64 skb, u32 where)
{
	if (!SETTING(PROCESSES))
		return MADE_BY_UNKNOWN;
	u64 sk = GET(sk_buff, skb, sk), task = bpf_get_current_task();

	if (!sk || GET(sk_buff, skb, skb_iif))
		return MADE_BY_UNKNOWN;
	if (GET(sock, sk, __sk_common.skc_family) == AF_PACKET ? where != AT_TRANSMIT : where != AT_LOCAL_OUT && where != AT_NETWORK)
		return MADE_BY_UNKNOWN;
	if (!inode_of(sk) || GET(task_struct, task, flags) & (PF_KTHREAD | PF_EXITING) || in_interrupt() || answers_by_itself(sk))
		return MADE_BY_UNKNOWN;
	return is_watched(task) ? MADE_BY_US : MADE_BY_OTHERS;
}

/* Of the flow in scratch->tuple, and keeps `own_flows` up to date. `sk` is the socket that sends it, or 0. */
GLOBAL int is_sent_by_us(struct scratch *scratch, u64 sk, u64 here, u32 maker)
{
	if (!SETTING(PROCESSES) || !scratch)
		return false;
	u64 key = key_of_own_flow(scratch, false, here);
	struct own_flow *flow = bpf_map_lookup_elem(&own_flows, &key);

	if (maker == MADE_BY_US) {
		if (!flow || flow->inode != inode_of(sk)) {
			remember_flow(key, home_of(sk), inode_of(sk));
			if (read_socket(scratch, sk))	/* it may have come from another process */
				hold_port(scratch, sk, true);
		}
		return true;
	}
	if (!flow || (sk && home_of(sk) != flow->home))
		return false;
	if (maker == MADE_BY_UNKNOWN || flow->inode == inode_of(sk))
		return true;
	bpf_map_delete_elem(&own_flows, &key);
	key = key_of_flow(scratch, false);
	bpf_map_delete_elem(&awaited, &key);
	return false;
}

/* Of the packet in the view. An XDP frame has a device and no skb. An ICMP error goes by the packet that it quotes. */
GLOBAL int is_owned(struct scratch *scratch, u64 skb, u64 dev, u32 where)
{
	if (!SETTING(PROCESSES) || !scratch)
		return false;
	struct layers *layers = &scratch->layers;
	u32 maker = maker_of(skb, where);
	u64 sk = scratch->view.outbound && !GET(sk_buff, skb, skb_iif) ? GET(sk_buff, skb, sk) : 0;
	u64 here = cookie_of_namespace(namespace_of_device(dev ?: GET(dst_entry, route_of(skb), dev))) ?: home_of(sk);

	parse_layers(scratch, 0, ETH_P_TEB);
	bool is_quoted = is_icmp_error(layers);

	if (is_quoted)
		parse_layers(scratch, layers->transport + 8, layers->type);
	if ((is_quoted && maker == MADE_BY_US) || !read_tuple(scratch))
		return maker == MADE_BY_US;
	if (is_sent_by_us(scratch, is_quoted ? 0 : sk, here, is_quoted ? MADE_BY_UNKNOWN : maker))
		return true;
	u32 flags = BYTE(&scratch->view, layers->transport + 13) & (TCP_FLAG_SYN | TCP_FLAG_ACK);
	bool seeks_port = layers->protocol == IPPROTO_UDP || (layers->protocol == IPPROTO_TCP && flags == TCP_FLAG_SYN);

	return is_sent_to_us(scratch, is_quoted ? 0 : skb, is_quoted ? 0 : dev, here, seeks_port && !is_quoted);
}
