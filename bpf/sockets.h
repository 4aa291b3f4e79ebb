/* SPDX-License-Identifier: GPL-2.0-only */
/* Who sent a packet, which socket got it, and who read it. */
#pragma once

#include "application.h"
#include "kernel.h"
#include "log.h"
#include "machine.h"
#include "samples.h"

/* struct sockaddr_in and struct sockaddr_in6. */
struct endpoint { u16 family, port; u32 ipv4, ipv6[4]; };

INLINE bool is_mapped(const struct endpoint *to)
{
	return to->family == AF_INET6 && !to->ipv6[0] && !to->ipv6[1] && to->ipv6[2] == 0xffff0000;
}

/* 0 for the kernel's own sockets, and for a connection that nobody has accepted. */
INLINE u32 inode_of(u64 sk)
{
	u32 state = GET(sock, sk, __sk_common.skc_state);

	if (!sk || state == TCP_TIME_WAIT || state == TCP_NEW_SYN_RECV)	/* these have only the common part */
		return 0;
	return GET(inode, GET(file, GET(socket, GET(sock, sk, sk_socket), file), f_inode), i_ino);
}

GLOBAL int current_process(struct owner *owner)
{
	u64 task = bpf_get_current_task();

	if (!owner || in_interrupt() || GET(task_struct, task, flags) & PF_KTHREAD)
		return false;
	owner->pid = bpf_get_current_pid_tgid() >> 32;
	copy_name(&owner->comm, ADDRESS(task_struct, GET(task_struct, task, group_leader), comm));
	return true;
}

/*
 * A task that writes to a tun device, or busy-polls, runs the receive path itself, with soft interrupts off.
 * A connection answers from there only while no process holds it.
 */
INLINE bool answers_by_itself(u64 sk)
{
	u32 type = GET(sock, sk, sk_type);

	return (type == SOCK_STREAM || type == SOCK_SEQPACKET) && !GET(sock, sk, sk_lock.owned) &&
	       preempt_count() & SOFT_INTERRUPTS_OFF;
}

enum sender { NO_SENDER, CURRENT_SENDER, EARLIER_SENDER };

/* TCP sends much from interrupts. Then the sender is whoever last used the socket. Returns an enum sender. */
GLOBAL int find_sender(struct owner *owner, u64 skb)
{
	u64 sk = GET(sk_buff, skb, sk);
	u32 inode = inode_of(sk);

	if (!owner || !inode)
		return NO_SENDER;
	struct owner *known = bpf_map_lookup_elem(&owners, &inode);
	if (!answers_by_itself(sk) && current_process(owner)) {
		struct owner on_stack = *owner;	/* 6.1 takes a map's value from nowhere else */

		if (!known || known->pid != owner->pid)
			bpf_map_update_elem(&owners, &inode, &on_stack, 0);
		return CURRENT_SENDER;
	}
	if (!known || !known->pid)
		return NO_SENDER;
	*owner = *known;
	return EARLIER_SENDER;
}

GLOBAL int note_process(struct log *log, u32 kind, struct owner *owner)
{
	if (log && owner)
		*(struct owner *)&ADD_NOTE(log, process_note, kind)->pid = *owner;
	return 0;
}

INLINE void note_sender(struct log *log, u64 skb)
{
	struct owner owner = {};
	enum sender sender = find_sender(&owner, skb);

	if (sender)
		note_process(log, NOTE_SENDER, &owner);
	if (SETTING(UPROBES) && sender == CURRENT_SENDER)
		note_within(log);
}

GLOBAL int note_reader(struct log *log)
{
	struct owner owner = {};

	if (log && !log->has_reader && current_process(&owner)) {
		log->has_reader = true;
		note_process(log, NOTE_READER, &owner);
		if (log->starts_a_turn)
			remember_throttling(log->socket);
	}
	return 0;
}

GLOBAL int note_socket(struct log *log, u64 sk)
{
	if (!log || !sk || log->socket == sk)
		return 0;
	struct socket_note *note = ADD_NOTE(log, socket_note, NOTE_SOCKET);
	struct sock *opened = OPEN(sock, sk);

	log->socket = sk;
	note->family = READ(opened, __sk_common.skc_family);
	note->port = READ(opened, __sk_common.skc_num);
	note->state = READ(opened, __sk_common.skc_state);
	if (note->family == AF_INET6 && FIELD_EXISTS(sock, __sk_common.skc_v6_rcv_saddr))
		copy_from(note->address, 16, ADDRESS(sock, sk, __sk_common.skc_v6_rcv_saddr));
	else if (note->family == AF_INET)
		*(u32 *)note->address = READ(opened, __sk_common.skc_rcv_saddr);
	if (note->state == TCP_TIME_WAIT || note->state == TCP_NEW_SYN_RECV) {
		note->type = 1;
		note->protocol = IPPROTO_TCP;
		return 0;
	}
	note->type = READ(opened, sk_type);
	note->protocol = READ(opened, sk_protocol);
	note->accept_queue_full = note->state == TCP_LISTEN && READ(opened, sk_ack_backlog) > READ(opened, sk_max_ack_backlog);
	log->listener_is_full = note->accept_queue_full;

	struct socket_event event = { .kind = EVENT_SOCKET, .inode = inode_of(sk) };
	struct owner *known = bpf_map_lookup_elem(&owners, &event.inode), nobody = {};

	note->inode = event.inode;
	if (known)
		*(struct owner *)&note->pid = *known;
	else if (event.inode && send(&event, sizeof(event), ROOM_ALL))
		bpf_map_update_elem(&owners, &event.inode, &nobody, 0);
	return 0;
}
