/* SPDX-License-Identifier: GPL-2.0-only */
/* What a socket that has failed knows of its connection. Nothing was recorded while that was healthy. */
#pragma once

#include "connects.h"

#define TCP_ESTABLISHED 1
#define STATES_AFTER_ITS_FIN (1 << 4 | 1 << 5 | 1 << 9 | 1 << 11)	/* FIN_WAIT1, FIN_WAIT2, LAST_ACK, CLOSING */
#define SOCK_DEAD 1
#define SOCK_DONE 2	/* the peer's FIN has come */
#define SHUTDOWN_MASK 3
#define MS 1000000ULL
/* As the detectors of a trace have them. */
#define SLOW_NS (750 * MS)
#define IDLE_NS (2000 * MS)
#define SHORTEST_IDLE_NS (200 * MS)
#define SMALL_TURN 64
#define FULL_SIZE 1200

/* False unless it has a peer. */
GLOBAL int read_ends(struct failure_event *event, u64 sk)
{
	if (!event)
		return false;
	struct sock *opened = OPEN(sock, sk);
	u32 *peer = (u32 *)event->peer_address;

	event->protocol = READ(opened, sk_protocol);
	event->family = READ(opened, __sk_common.skc_family);
	event->peer_port = swap16(READ(opened, __sk_common.skc_dport));
	event->port = swap16(GET(inet_sock, sk, inet_sport));	/* skc_num is gone once it is closed */
	event->netns_cookie = GET(net, READ(opened, __sk_common.skc_net.net), net_cookie);
	if (event->family == AF_INET6 && FIELD_EXISTS(sock, __sk_common.skc_v6_daddr)) {
		copy_from(peer, 16, ADDRESS(sock, sk, __sk_common.skc_v6_daddr));
		if (peer[0] || peer[1] || peer[2] != 0xffff0000) {
			copy_from(event->address, 16, ADDRESS(sock, sk, __sk_common.skc_v6_rcv_saddr));
			return event->peer_port != 0;
		}
		peer[2] = peer[3] = 0;
		event->family = AF_INET;
	}
	peer[0] = READ(opened, __sk_common.skc_daddr);
	*(u32 *)event->address = READ(opened, __sk_common.skc_rcv_saddr);
	return event->family == AF_INET && event->peer_port;
}

INLINE u64 since(u32 now, u32 jiffies)
{
	return (s32)(now - jiffies) > 0 ? (u64)(now - jiffies) * SETTING(JIFFY_NS) : 0;
}

/*
 * A request and its reply often fall into one jiffy. Then the peer's latest segment tells: snd_wl1 is its sequence
 * number, which is that of the next byte only if it had no data.
 */
INLINE bool spoke_last(struct failure_event *event, u64 sk, bool has_fin)
{
	if (!event->sent || !event->received)
		return event->sent;
	if (event->since_sent != event->since_received)
		return event->since_sent < event->since_received;
	return event->unacknowledged || (!has_fin && (u32)GET(tcp_sock, sk, snd_wl1) == event->expected);
}

/* The kernel has often set the state to CLOSE by now, so little is taken from that. */
GLOBAL int read_connection(struct failure_event *event, u64 sk)
{
	if (!event)
		return 0;
	struct tcp_sock *tcp = OPEN(tcp_sock, sk);
	struct sock *opened = OPEN(sock, sk);
	u64 acknowledged = READ(tcp, bytes_acked), flags = READ(opened, __sk_common.skc_flags);
	u32 now = bpf_jiffies64(), state = READ(opened, __sk_common.skc_state) & 15;
	bool got_fin = flags & SOCK_DONE;

	event->oldest = READ(tcp, snd_una);
	event->next = READ(tcp, snd_nxt);
	event->expected = READ(tcp, rcv_nxt);
	event->sent = READ(tcp, bytes_sent) - READ(tcp, bytes_retrans);
	event->received = READ(tcp, bytes_received) - got_fin;
	event->since_sent = since(now, READ(tcp, lsndtime));
	event->since_received = since(now, GET(inet_connection_sock, sk, icsk_ack.lrcvtime));
	event->since_heard = since(now, READ(tcp, rcv_tstamp));

	/* Sequence numbers without data: a client's SYN, and a FIN. A listener's child inherits its backlog. */
	u32 in_flight = event->next - event->oldest, controls = acknowledged + in_flight - event->sent;
	bool is_server = READ(opened, sk_max_ack_backlog) || (!controls && event->sent + event->received);
	bool is_connecting = !is_server && !acknowledged;
	bool sent_fin = 1 << state & STATES_AFTER_ITS_FIN || controls == 2 - is_server;
	s32 unacknowledged = READ(tcp, write_seq) - event->oldest - sent_fin - is_connecting;
	s32 unread = event->expected - READ(tcp, copied_seq) - got_fin;
	u64 quiet = min(event->since_sent, event->since_received);

	if (is_connecting) {
		event->shape |= SHAPE_CONNECTING;
		return 0;
	}
	event->unacknowledged = unacknowledged > 0 ? unacknowledged : 0;
	event->unread = unread > 0 ? unread : 0;
	u32 shape = is_server * SHAPE_SERVER | sent_fin * SHAPE_SENT_FIN | got_fin * SHAPE_GOT_FIN;

	shape |= (event->sent ? SHAPE_HAS_SENT : 0) | (event->received ? SHAPE_HAS_RECEIVED : 0);
	shape |= spoke_last(event, sk, got_fin) ? SHAPE_SPOKE_LAST : 0;
	shape |= (unacknowledged > 0 ? SHAPE_UNACKNOWLEDGED : 0) | (unread > 0 ? SHAPE_UNREAD : 0);
	shape |= (quiet >= SLOW_NS ? SHAPE_SLOW : 0) | (quiet >= IDLE_NS ? SHAPE_IDLE : 0);
	shape |= flags & SOCK_DEAD || READ(opened, sk_shutdown) == SHUTDOWN_MASK ? SHAPE_ABANDONED : 0;
	if (unacknowledged > 0) {
		shape |= READ(tcp, snd_wnd) ? 0 : SHAPE_WINDOW_CLOSED;
		if (in_flight >= FULL_SIZE && acknowledged < FULL_SIZE && READ(tcp, mss_cache) >= FULL_SIZE)
			shape |= SHAPE_FULL_SIZE;
		if (got_fin && unacknowledged >= SMALL_TURN && event->since_received >= event->since_heard + SHORTEST_IDLE_NS)
			shape |= SHAPE_REUSED;
	} else if (GET(inet_connection_sock, sk, icsk_probes_out)) {
		shape |= SHAPE_KEEPALIVE;
	}
	event->shape |= shape;
	return 0;
}

/* The process that is in a call on this socket, or that has told it to connect. */
INLINE void read_process(struct failure_event *event, u64 sk)
{
	u64 task = sending_task(sk);
	struct owner *owner = (struct owner *)&event->pid;

	if (!task && event->what != FAILURE_NO_ROUTE) {
		struct caller *caller = caller_of(event, sk);

		if (caller)
			*owner = caller->owner;
	} else if (current_process(owner) && GET(task_struct, task, flags) & PF_EXITING) {
		event->is_exiting = true;
		event->exit_status = GET(task_struct, task, exit_code);
	}
}

/* What is only shown, and so read only for an event that is sent. */
GLOBAL int read_details(struct failure_event *event, u64 sk)
{
	if (!event)
		return 0;
	event->netns = GET(net, GET(sock, sk, __sk_common.skc_net.net), ns.inum);
	event->mark = GET(sock, sk, sk_mark);
	event->inode = inode_of(sk);
	copy_name(&event->dev, ADDRESS(net_device, GET(dst_entry, GET(sock, sk, sk_dst_cache), dev), name));
	if (event->protocol == IPPROTO_TCP) {
		event->retransmitted = GET(tcp_sock, sk, total_retrans);
		event->rtt_us = GET(tcp_sock, sk, srtt_us) >> 3;
		event->mss = GET(tcp_sock, sk, mss_cache);
	}
	read_process(event, sk);
	announce_namespace(event->netns, event->netns_cookie);
	return 0;
}

/* Puts a packet that it sends, or one that it receives, into the view. */
GLOBAL int imagine_segment(struct scratch *scratch, struct failure_event *event, u32 is_outbound)
{
	if (!scratch || !event)
		return 0;
	struct view *view = &scratch->view;
	u8 *ip = view->frame + ETH_HLEN, *transport = ip + 20;
	u8 *source = is_outbound ? event->address : event->peer_address;
	u8 *destination = is_outbound ? event->peer_address : event->address;
	u32 length = event->protocol == IPPROTO_TCP ? 40 : 28;

	copy_from(view->frame, ETH_HLEN + 60, 0);	/* zeros */
	if (event->family == AF_INET) {
		*(u16 *)(ip - 2) = swap16(ETH_P_IP);
		ip[0] = 0x45, ip[9] = event->protocol;
		bpf_probe_read_kernel(ip + 12, 4, source);
		bpf_probe_read_kernel(ip + 16, 4, destination);
	} else {
		*(u16 *)(ip - 2) = swap16(ETH_P_IPV6);
		ip[0] = 0x60, ip[6] = event->protocol;
		bpf_probe_read_kernel(ip + 8, 16, source);
		bpf_probe_read_kernel(ip + 24, 16, destination);
		transport += 20, length += 20;
	}
	*(u16 *)transport = swap16(is_outbound ? event->port : event->peer_port);
	*(u16 *)(transport + 2) = swap16(is_outbound ? event->peer_port : event->port);
	transport[12] = 0x50;
	transport[13] = event->shape & SHAPE_CONNECTING && is_outbound ? TCP_FLAG_SYN : TCP_FLAG_ACK;
	if (event->what == (is_outbound ? FAILURE_RESET_SENT : FAILURE_RESET_RECEIVED))
		transport[13] |= TCP_FLAG_RST;
	set_ip_length(view, ETH_HLEN, *(u16 *)(ip - 2), length);
	view->skb = view->has_link = 0;
	view->length = view->captured = ETH_HLEN + length;
	view->outbound = is_outbound;
	view->pkt_type = is_outbound ? PACKET_OUTGOING : 0;
	return 0;
}

/* Whether the filter picks its packets in either direction. */
GLOBAL int socket_matches(struct scratch *scratch, struct failure_event *event, u64 sk)
{
	if (!scratch || !event)
		return false;
	if (SETTING(NEEDS_PLACE))
		fill_place(scratch, GET(dst_entry, GET(sock, sk, sk_dst_cache), dev), 0, GET(sock, sk, __sk_common.skc_net.net));
	if (SETTING(NEEDS_SENDER)) {
		read_process(event, sk);
		scratch->view.pid = event->pid;
		__builtin_memcpy(scratch->view.comm, event->comm, sizeof(event->comm));
	}
	imagine_segment(scratch, event, true);
	if (filter(&scratch->view))
		return true;
	imagine_segment(scratch, event, false);
	return filter(&scratch->view);
}
