/* SPDX-License-Identifier: GPL-2.0-only */
/* What a TCP socket knows of its time and its limits, and what holds up or ends the process that uses it. */
#pragma once

#include "kernel.h"
#include "log.h"
#include "machine.h"

#define CGROUP_LEVELS 4	/* a container's limit may be its pod's, or its slice's */

/* The others have only the common part, or are the kernel's own for its resets. */
INLINE u64 full_tcp_socket(u64 sk)
{
	u32 state = GET(sock, sk, __sk_common.skc_state);

	if (!sk || state == TCP_TIME_WAIT || state == TCP_NEW_SYN_RECV || state == TCP_LISTEN)
		return 0;
	return GET(sock, sk, sk_protocol) == IPPROTO_TCP && GET(sock, sk, sk_type) == SOCK_STREAM ? sk : 0;
}

/* Apart from the log, whose bytes the reader knows a path by. */
GLOBAL int send_sample(struct log *log, struct scratch *scratch, u64 sk)
{
	if (!log || !scratch)
		return 0;
	struct tcp_detail *sample = (void *)scratch->detail.data;
	struct tcp_sock *tcp = OPEN(tcp_sock, sk);
	struct sock *opened = OPEN(sock, sk);
	u64 net = READ(opened, __sk_common.skc_net.net);
	u32 running = GET_BITS(tcp_sock, sk, chrono_type), lately = bpf_jiffies64() - READ(tcp, chrono_start);

	sample->sending = READ(tcp, chrono_stat[0]) + (running == 1 ? lately : 0);
	sample->window_limited = READ(tcp, chrono_stat[1]) + (running == 2 ? lately : 0);
	sample->buffer_limited = READ(tcp, chrono_stat[2]) + (running == 3 ? lately : 0);
	sample->jiffy_ns = SETTING(JIFFY_NS);
	sample->max_pacing_rate = READ(opened, sk_max_pacing_rate);
	sample->rtt_us = READ(tcp, srtt_us) >> 3;
	sample->min_rtt_us = READ(tcp, rtt_min.s[0].v);
	sample->mss = READ(tcp, mss_cache);
	sample->congestion_window = READ(tcp, snd_cwnd);
	sample->congestion_clamp = READ(tcp, snd_cwnd_clamp);
	sample->window_clamp = READ(tcp, window_clamp);
	sample->send_buffer = READ(opened, sk_sndbuf);
	sample->receive_buffer = READ(opened, sk_rcvbuf);
	sample->most_send_buffer = GET(net, net, ipv4.sysctl_tcp_wmem[2]);
	sample->most_receive_buffer = GET(net, net, ipv4.sysctl_tcp_rmem[2]);
	sample->route_window = PEEK(u32, (GET(dst_entry, READ(opened, sk_dst_cache), _metrics) & ~3ULL) + 4 * (RTAX_WINDOW - 1));
	sample->send_scale = GET_BITS(tcp_sock, sk, rx_opt.snd_wscale);
	sample->receive_scale = GET_BITS(tcp_sock, sk, rx_opt.rcv_wscale);
	sample->locks = GET_BITS(sock, sk, sk_userlocks);
	sample->nagle = GET_BITS(tcp_sock, sk, nonagle);
	sample->may_scale = GET(net, net, ipv4.sysctl_tcp_window_scaling);
	sample->tunes_receive_buffer = GET(net, net, ipv4.sysctl_tcp_moderate_rcvbuf);
	sample->unused = 0;
	sample->queued = READ(opened, sk_wmem_queued);
	return send_detail(scratch, log, DETAIL_TCP, sizeof(*sample));
}

/* The task that is sending on this socket now, or 0 if TCP does so by itself. */
INLINE u64 sending_task(u64 sk)
{
	return !in_interrupt() && GET(sock, sk, sk_lock.owned) ? bpf_get_current_task() : 0;
}

/* A process closes its sockets late in its exit, when its status is known. */
GLOBAL int note_if_exiting(struct log *log, u64 sk)
{
	u64 task = sending_task(sk);

	if (task && GET(task_struct, task, flags) & PF_EXITING)
		note_if_room(log, NOTE_EXITING, GET(task_struct, task, exit_code));
	return 0;
}

/* The innermost cgroup of the task that has ever used up its CPU time, or 0. */
INLINE u64 throttled_group(u64 task)
{
	if (!FIELD_EXISTS(task_struct, sched_task_group) || !FIELD_EXISTS(task_group, cfs_bandwidth.nr_throttled))
		return 0;
	u64 group = GET(task_struct, task, sched_task_group);

	for (int level = 0; level < CGROUP_LEVELS && group; level++) {
		if (GET(task_group, group, cfs_bandwidth.nr_throttled))
			return group;
		group = GET(task_group, group, parent);
	}
	return 0;
}

/* A process has read the beginning of a request. */
GLOBAL int remember_throttling(u64 sk)
{
	u64 group = throttled_group(bpf_get_current_task());

	if (group) {
		u32 periods = GET(task_group, group, cfs_bandwidth.nr_throttled);

		bpf_map_update_elem(&throttlings, &sk, &periods, 0);
	}
	return 0;
}

/* It begins its reply. */
GLOBAL int note_if_throttled(struct log *log, u64 sk)
{
	u64 group = throttled_group(sending_task(sk));

	if (!log || !group)
		return 0;
	u32 *before = bpf_map_lookup_elem(&throttlings, &sk);
	u32 periods = GET(task_group, group, cfs_bandwidth.nr_throttled) - (before ? *before : 0);

	if (periods) {
		struct throttled_note *note = ADD_NOTE(log, throttled_note, NOTE_THROTTLED);

		note->periods = periods;
		note->quota_us = GET(task_group, group, cfs_bandwidth.quota) / 1000;
		note->period_us = GET(task_group, group, cfs_bandwidth.period) / 1000;
	}
	return 0;
}
