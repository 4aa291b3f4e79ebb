/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * --pid: which processes are watched, and which ports they hold. "Ours" is said of those.
 *
 * A process is known by its pid in the collector's namespace, which every descendant of a visible process has.
 */
#pragma once

#include "addresses.h"
#include "awaited.h"
#include "sockets.h"

#define MAPPED_IPV4 0xffff0000	/* the third word of such an IPv6 address */

struct upid_bytes { u32 number, unused; u64 namespace; };

INLINE u64 pid_struct_of(u64 task)
{
	return GET(task_struct, GET(task_struct, task, group_leader), thread_pid);
}

INLINE u64 upid_at(u64 pid, u64 level)
{
	return ADDRESS(pid, pid, numbers) + level * sizeof(struct upid_bytes);
}

/* Of its process. 0 if the collector cannot see it. */
GLOBAL int visible_pid(u64 task)
{
	if (!SETTING(PROCESSES))
		return 0;
	u64 pid = pid_struct_of(task), upid = upid_at(pid, shared.pid_level);

	if (GET(pid, pid, level) < shared.pid_level || PEEK(u64, upid + offsetof(struct upid_bytes, namespace)) != shared.pid_namespace)
		return 0;
	return PEEK(u32, upid);
}

INLINE enum watching watching_of(u64 task)
{
	u32 pid = visible_pid(task), *found = bpf_map_lookup_elem(&watched, &pid);

	return found ? *found : WATCH_NOTHING;
}

INLINE bool is_watched(u64 task)
{
	return watching_of(task) == WATCH_PROCESS;
}

INLINE u64 home_of(u64 sk)
{
	return cookie_of_namespace(GET(sock, sk, __sk_common.skc_net.net));
}

/* Of the flow in scratch->tuple, or of its reverse. Each namespace has its own loopback addresses. */
GLOBAL long key_of_own_flow(struct scratch *scratch, u32 is_reversed, u64 home)
{
	if (!SETTING(PROCESSES) || !scratch)
		return 0;
	struct tuple *tuple = &scratch->tuple;
	bool stays = is_loopback(tuple->source, tuple->family) || is_loopback(tuple->destination, tuple->family);

	return key_of_flow(scratch, is_reversed) ^ (stays ? home : 0);
}

INLINE void remember_flow(u64 key, u64 home, u64 inode)
{
	struct own_flow flow = { home, inode };

	bpf_map_update_elem(&own_flows, &key, &flow, 0);
}

/* Of the destination in scratch->tuple, or of its port on any address. */
GLOBAL long key_of_port(struct scratch *scratch, u64 home, u32 on_any_address)
{
	if (!SETTING(PROCESSES) || !scratch)
		return 0;
	struct tuple *tuple = &scratch->tuple;
	u64 port = tuple->destination_port;

	return mix(mix(on_any_address ? port : hash_of_end(tuple->destination, port), tuple->family << 8 | tuple->protocol), home);
}

/* The socket may have been freed. If its memory is that of another on the same port, the hook has seen that one. */
INLINE bool is_open(struct held_port *held, struct tuple *tuple)
{
	return held && GET(sock, held->socket, __sk_common.skc_num) == swap16(tuple->destination_port) &&
	       (tuple->protocol != IPPROTO_TCP || GET(sock, held->socket, __sk_common.skc_state) == TCP_LISTEN) &&
	       home_of(held->socket) == held->home;
}

enum holder { HELD_BY_NOBODY, HELD_BY_OTHERS, HELD_BY_US_BEFORE, HELD_BY_US };

GLOBAL int holder_by_key(struct scratch *scratch, u64 key)
{
	if (!SETTING(PROCESSES) || !scratch)
		return HELD_BY_NOBODY;
	struct held_port *ours = bpf_map_lookup_elem(&own_ports, &key);

	if (is_open(ours, &scratch->tuple))
		return HELD_BY_US;
	if (is_open(bpf_map_lookup_elem(&other_ports, &key), &scratch->tuple))
		return HELD_BY_OTHERS;
	return ours ? HELD_BY_US_BEFORE : HELD_BY_NOBODY;
}

/* Of the destination in scratch->tuple. A port stays ours until another takes it: what comes too late is of interest. */
INLINE enum holder holder_of_port(struct scratch *scratch, u64 home)
{
	enum holder exact = holder_by_key(scratch, key_of_port(scratch, home, false));

	if (exact == HELD_BY_US || exact == HELD_BY_OTHERS)
		return exact;
	return holder_by_key(scratch, key_of_port(scratch, home, true)) ?: exact;
}

INLINE u8 *mark_of_port(struct tuple *tuple)
{
	return &shared.own_port_marks[opaque(tuple->destination_port) & 0xffff];
}

GLOBAL int hold_by_key(struct scratch *scratch, u64 key, u64 sk, u32 is_ours)
{
	if (!SETTING(PROCESSES) || !scratch)
		return 0;
	struct held_port held = { sk, home_of(sk) };

	if (is_ours) {
		*mark_of_port(&scratch->tuple) = true;
		bpf_map_update_elem(&own_ports, &key, &held, 0);
		return 0;
	}
	struct held_port *ours = bpf_map_lookup_elem(&own_ports, &key);

	if (ours && (ours->socket == sk || !is_open(ours, &scratch->tuple)))
		bpf_map_delete_elem(&own_ports, &key);
	bpf_map_update_elem(&other_ports, &key, &held, 0);
	return 0;
}

/* Fills scratch->tuple as for a packet that comes to the socket. False unless it has a port of TCP or UDP. */
GLOBAL int read_socket(struct scratch *scratch, u64 sk)
{
	if (!SETTING(PROCESSES) || !scratch)
		return false;
	struct tuple *tuple = &scratch->tuple;
	u32 family = GET(sock, sk, __sk_common.skc_family), protocol = GET(sock, sk, sk_protocol);

	protocol = protocol == IPPROTO_MPTCP ? IPPROTO_TCP : protocol;
	if ((family != AF_INET && family != AF_INET6) || (protocol != IPPROTO_TCP && protocol != IPPROTO_UDP) ||
	    GET(sock, sk, sk_type) == SOCK_RAW)
		return false;
	*tuple = (struct tuple){ .family = family, .protocol = protocol };
	tuple->source_port = GET(sock, sk, __sk_common.skc_dport);
	tuple->destination_port = swap16(GET(sock, sk, __sk_common.skc_num));
	if (family == AF_INET6 && FIELD_EXISTS(sock, __sk_common.skc_v6_daddr)) {
		copy_from(tuple->source, 16, ADDRESS(sock, sk, __sk_common.skc_v6_daddr));
		copy_from(tuple->destination, 16, ADDRESS(sock, sk, __sk_common.skc_v6_rcv_saddr));
		if (tuple->destination[0] || tuple->destination[1] || tuple->destination[2] != MAPPED_IPV4)
			return tuple->destination_port != 0;
		tuple->family = AF_INET;
		tuple->source[2] = tuple->source[3] = tuple->destination[2] = tuple->destination[3] = 0;
	}
	tuple->source[0] = GET(sock, sk, __sk_common.skc_daddr);
	tuple->destination[0] = GET(sock, sk, __sk_common.skc_rcv_saddr);
	return tuple->destination_port != 0;
}

/* After read_socket. */
INLINE void hold_port(struct scratch *scratch, u64 sk, bool is_ours)
{
	struct tuple *tuple = &scratch->tuple;
	u32 *address = tuple->destination;
	bool on_any_address = !(address[0] | address[1] | address[2] | address[3]);
	u64 home = home_of(sk);

	if (tuple->protocol == IPPROTO_TCP && GET(sock, sk, __sk_common.skc_state) != TCP_LISTEN)
		return;
	hold_by_key(scratch, key_of_port(scratch, home, on_any_address), sk, is_ours);
	if (on_any_address && tuple->family == AF_INET6 && !GET_BITS(sock, sk, __sk_common.skc_ipv6only)) {
		tuple->family = AF_INET;
		hold_by_key(scratch, key_of_port(scratch, home, true), sk, is_ours);
	}
}

/* One that has just got its port, or that was there before the trace. `is_known`: others may know that port. */
GLOBAL int learn_socket(u64 sk, u32 is_ours, u32 is_known)
{
	struct scratch *scratch = claim_scratch();

	if (!scratch)
		return 0;
	if (read_socket(scratch, sk)) {
		u64 home = home_of(sk);

		if (is_ours && scratch->tuple.source_port)
			remember_flow(key_of_own_flow(scratch, true, home), home, inode_of(sk));
		if (is_known && !scratch->tuple.source_port)
			note_addresses(GET(sock, sk, __sk_common.skc_net.net));
		hold_port(scratch, sk, is_ours);
	}
	release_scratch(scratch);
	return 0;
}

INLINE void note_pid_namespace(void)
{
	u64 pid = pid_struct_of(bpf_get_current_task());

	shared.pid_level = GET(pid, pid, level);
	shared.pid_namespace = PEEK(u64, upid_at(pid, shared.pid_level) + offsetof(struct upid_bytes, namespace));
}

/* The child has not run yet. */
INLINE void note_fork(u64 parent, u64 child)
{
	u32 pid = visible_pid(child), watching = WATCH_PROCESS;

	if (!pid || GET(task_struct, child, group_leader) != child)
		return;
	if (!watching_of(parent))
		bpf_map_delete_elem(&watched, &pid);	/* in case the exit of the last to have this pid was missed */
	else if (bpf_map_update_elem(&watched, &pid, &watching, 0))
		COUNT(unwatched, 1);
}

/* Whether it was the last thread of a watched process. */
INLINE bool note_exit(u64 task)
{
	u32 pid = visible_pid(task);

	return !GET(signal_struct, GET(task_struct, task, signal), live.counter) && !bpf_map_delete_elem(&watched, &pid);
}
