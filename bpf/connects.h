/* SPDX-License-Identifier: GPL-2.0-only */
/* The latest connects, which is all that a watch notes of a healthy connection. A later one may take any slot. */
#pragma once

#include "failure_kinds.h"
#include "gate.h"

struct connect { u64 task, sk; struct endpoint called; };
struct caller { u64 sk; struct owner owner; u16 port; u8 is_ipv6; };

MAP(connects, BPF_MAP_TYPE_ARRAY, CONNECT_SLOTS, 0, u32, struct connect);	/* by task, until the call returns */
MAP(callers, BPF_MAP_TYPE_ARRAY, CONNECT_SLOTS, 0, u32, struct caller);		/* by socket */
MAP(attempts, BPF_MAP_TYPE_ARRAY, CONNECT_SLOTS, 0, u32, struct attempt);	/* by process, port and IP version */

INLINE void *connect_slot(void *map, u64 key)
{
	u32 slot = key % CONNECT_SLOTS;

	return bpf_map_lookup_elem(map, &slot);
}

INLINE struct caller *caller_slot(u64 sk)
{
	return connect_slot(&callers, sk >> 6 ^ sk >> 18);
}

INLINE struct attempt *attempt_slot(const struct caller *caller)
{
	return connect_slot(&attempts, 2 * (CONNECT_STRIDE * (u64)caller->owner.pid + caller->port) + caller->is_ipv6);
}

INLINE void remember_connect(u64 sk, u64 address)
{
	u64 task = bpf_get_current_pid_tgid();
	struct connect *connect = connect_slot(&connects, (u32)task);
	struct caller *caller = caller_slot(sk);

	if (!connect || !caller)
		return;
	struct endpoint *called = &connect->called;

	copy_from(called, sizeof(*called), address);
	connect->task = 0;
	if (is_mapped(called))
		return;		/* the call for IPv4 follows */
	connect->task = task, connect->sk = sk;
	caller->sk = current_process(&caller->owner) ? sk : 0;
	caller->port = swap16(called->port), caller->is_ipv6 = called->family == AF_INET6;

	struct attempt *attempt = attempt_slot(caller);

	/* A resolver connects UDP sockets only to sort addresses. */
	if (attempt && caller->sk && GET(sock, sk, sk_protocol) == IPPROTO_TCP)
		*attempt = (struct attempt){ bpf_ktime_get_ns(), caller->owner.pid, caller->port, 0, 0 };
}

/* The connect that this task is returning from, once. */
INLINE struct connect *take_connect(void)
{
	u64 task = bpf_get_current_pid_tgid();
	struct connect *connect = connect_slot(&connects, (u32)task);

	if (!connect || connect->task != task)
		return NULL;
	connect->task = 0;
	return connect;
}

/* Only while it connects: later, its memory may be another socket's. */
INLINE struct caller *caller_of(struct failure_event *event, u64 sk)
{
	struct caller *caller = event->shape & SHAPE_CONNECTING ? caller_slot(sk) : NULL;

	return caller && caller->sk == sk && caller->port == event->peer_port ? caller : NULL;
}

INLINE void note_failed_attempt(struct failure_event *event, u64 sk)
{
	struct caller *caller = caller_of(event, sk);
	struct attempt *attempt = caller ? attempt_slot(caller) : NULL;

	if (attempt && attempt->pid == caller->owner.pid && attempt->port == caller->port)
		attempt->failure = event->what;
}
