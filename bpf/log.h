/* SPDX-License-Identifier: GPL-2.0-only */
/* A packet's log: its beginning, its hops and notes, and its end. */
#pragma once

#include "driver.h"
#include "kernel.h"
#include "machine.h"
#include "ring.h"
#include "runs.h"
#include "skips.h"
#include "table.h"

#define MAX_PATH_HOPS 0xff00
#define NO_PLACE (~0ULL)

INLINE u32 hops_so_far(struct log *log)
{
	return log->event.first_hop + log->event.hops;
}

/* Closes the gaps between the three parts of the body, and sends it. */
GLOBAL int send_log(struct log *log)
{
	if (!log)
		return false;
	u64 hops = at_most(log->event.hops, MAX_HOPS) * sizeof(struct hop);
	u64 notes = at_most(log->event.notes_size, NOTES_SIZE);
	u64 headers = at_most(log->event.headers_size, HEADERS_SIZE);

	ONCE(log->packing) = true;
	bpf_probe_read_kernel(log->body + hops, notes, log->body + NOTES_AT);
	bpf_probe_read_kernel(log->body + hops + notes, headers, log->body + HEADERS_AT);
	return send(&log->event, sizeof(log->event) + hops + notes + headers,
		    log->event.ending == END_DROPPED || log->event.ending == END_XDP ? ROOM_ALL : ROOM_ORDINARY);
}

GLOBAL int send_part(struct log *log)
{
	if (!log)
		return 0;
	log->event.flags |= PACKET_PART;
	bool is_sent = hops_so_far(log) < MAX_PATH_HOPS && send_log(log);

	log->event.flags &= ~PACKET_PART;
	if (is_sent) {
		log->event.first_hop += log->event.hops;
	} else {
		log->event.flags |= PACKET_INCOMPLETE;
		log->context = NO_PLACE;
		log->fingerprint = log->quick_hash = 0;
		COUNT(events, log->event.hops);
	}
	log->event.hops = log->event.notes_size = log->event.headers_size = 0;
	ONCE(log->packing) = false;
	return 0;
}

/* Zeroed, because the reader recognises a log that it has seen before by its bytes. */
#define ADD_NOTE(log, type, note_kind) ({ \
	if ((log)->event.notes_size > NOTES_SIZE - sizeof(struct type)) \
		send_part(log); \
	u64 used_ = at_most((log)->event.notes_size, NOTES_SIZE - sizeof(struct type)); \
	struct type *note_ = __builtin_assume_aligned((log)->body + NOTES_AT + used_, 8); \
	__builtin_memset(note_, 0, sizeof(*note_)); \
	note_->note = (struct note){ note_kind, sizeof(*note_) / 8, hops_so_far(log) }; \
	(log)->event.notes_size = used_ + sizeof(*note_); \
	note_; \
})

GLOBAL int note_link(struct log *log, u32 kind, u64 id)
{
	if (log)
		ADD_NOTE(log, link_note, kind)->id = id;
	return 0;
}

/* It never sends a part to make room: that would nest too deep at a packet's end. */
GLOBAL int note_if_room(struct log *log, u32 kind, u32 id)
{
	if (!log)
		return 0;
	u64 used = opaque(log->event.notes_size);

	if (used > NOTES_SIZE - sizeof(struct link_note)) {
		log->event.flags |= PACKET_INCOMPLETE;
		return 0;
	}
	struct link_note *note = __builtin_assume_aligned(log->body + NOTES_AT + used, 8);

	*note = (struct link_note){ { kind, sizeof(*note) / 8, hops_so_far(log) }, 0, id };
	log->event.notes_size = used + sizeof(*note);
	return 0;
}

GLOBAL int send_detail(struct scratch *scratch, struct log *log, u32 detail, u64 size)
{
	if (!scratch || !log)
		return 0;
	scratch->detail.kind = EVENT_DETAIL;
	scratch->detail.detail = detail;
	scratch->detail.hop = hops_so_far(log) - 1;
	scratch->detail.id = log->event.id;
	if (!send(&scratch->detail, offsetof(struct detail_event, data) + at_most(size, DETAIL_MAX), ROOM_ORDINARY)) {
		log->event.flags |= PACKET_INCOMPLETE;
		COUNT(events, 1);
	}
	return 0;
}

INLINE void mark_skipped(struct log *log, bool may_be_dropped)
{
	log->may_lack_hops = true;
	note_if_room(log, NOTE_SKIPPED, may_be_dropped);
}

INLINE void note_skips_before_a_preemption(struct log *log)
{
	if (SETTING(SWITCHES) && take_suspicion() && !log->may_lack_hops)
		mark_skipped(log, false);
}

INLINE void note_skips(struct log *log)
{
	if (shared.busy_flags[0] && !log->may_lack_hops && first_busy(0))
		mark_skipped(log, false);
	note_skips_before_a_preemption(log);
}

/* A packet that was freed without a word may have passed an earlier free unseen. The drop's flag is the first. */
INLINE void note_skips_at_the_end(struct log *log, u32 ending)
{
	u32 busy = ending == END_FREED ? first_busy(MAX_BUSY_FLAGS) : 0;

	if (busy)
		mark_skipped(log, busy == MAX_BUSY_FLAGS + 1);
	if (ending == END_FREED && SETTING(SWITCHES) && take_suspicion())
		mark_skipped(log, true);
	note_skips(log);
}

/* If the probe on its free is skipped, a packet that was read may be left to another CPU, which sees no flag. */
INLINE void note_skips_at_a_read(struct log *log)
{
	if (shared.busy_flags[MAX_BUSY_FLAGS] && !log->may_lack_hops && first_busy(MAX_BUSY_FLAGS))
		mark_skipped(log, false);
	note_skips_before_a_preemption(log);
}

/* Before it has a device, a packet is where its route or its socket is. */
INLINE u64 namespace_of_sender(u64 skb)
{
	return namespace_of_device(GET(dst_entry, route_of(skb), dev)) ?:
	       GET(sock, GET(sk_buff, skb, sk), __sk_common.skc_net.net);
}

GLOBAL int note_place(struct log *log, u64 skb, u64 dev, u64 context)
{
	if (!log)
		return 0;
	struct place_note *note = ADD_NOTE(log, place_note, NOTE_PLACE);
	u64 net = namespace_of_device(dev);

	if (SETTING(COUNTS) && net && dev != log->dev)	/* a socket's queue keeps other things in that field */
		log->path = mix(log->path, dev);
	if (net)
		copy_name(&note->dev, ADDRESS(net_device, dev, name));
	else
		net = log->net ?: namespace_of_sender(skb);
	note->netns = GET(net, net, ns.inum);
	note->netns_cookie = GET(net, net, net_cookie);
	*(u64 *)&note->mark = context;
	if (net != log->net)
		announce_namespace(note->netns, note->netns_cookie);
	log->net = net;
	log->dev = dev;
	log->context = context;
	return 0;
}

INLINE void extend_path(struct log *log, u16 function)
{
	if (SETTING(COUNTS))
		log->path = (log->path + function) * 0x2545f491;
}

INLINE void add_hop(struct log *log, u64 skb, u64 dev, u64 length, u64 mark, u64 function)
{
	u64 context = mark | bpf_get_smp_processor_id() << 32 | length >> 16 << 48;
	u64 hop = function | (length & 0xffff) << 16;
	u64 now = bpf_ktime_get_ns();

	if (unlikely(log->event.hops >= MAX_HOPS || (now - log->event.time) >> 32)) {
		/* A large ruleset would add hops by the thousand. */
		if (!SETTING(EVERY_HOP) && function & FOR_EACH_RULE && hops_so_far(log) >= LONG_PATH)
			return;
		if (log->event.hops)
			send_part(log);
		log->event.time = now;
	}
	hop |= (now - log->event.time) << 32;
	if (unlikely(dev != log->dev || context != log->context))
		note_place(log, skb, dev, context);
	u64 index = opaque(log->event.hops) & (MAX_HOPS - 1);
	((u64 *)log->body)[index] = hop;
	log->event.hops = index + 1;
	extend_path(log, function);
}

INLINE void add_skb_hop(struct log *log, u64 skb, u64 function)
{
	struct sk_buff *opened = OPEN(sk_buff, skb);

	add_hop(log, skb, READ(opened, dev), READ(opened, len), READ(opened, mark), function);
	if (SETTING(KEEP_CURRENT_SKB)) {
		struct cpu *cpu = this_cpu();

		if (cpu) {
			cpu->current_skb = skb;
			cpu->task = bpf_get_current_task() | in_interrupt();
		}
	}
}

GLOBAL int record_any_hop(struct log *log, u64 skb, u64 function)
{
	if (log)
		add_skb_hop(log, skb, function);
	return 0;
}

/* Most hops are in the same place as the one before, and are most of what a followed packet costs. */
INLINE void record_hop(struct log *log, u64 skb, u64 function)
{
	struct sk_buff *opened = OPEN(sk_buff, skb);
	u32 *context = (u32 *)&log->context, length = READ(opened, len);

	if (!SETTING(KEEP_CURRENT_SKB) && READ(opened, dev) == log->dev && (u32)READ(opened, mark) == context[0] &&
	    (bpf_get_smp_processor_id() | (length & 0xffff0000)) == context[1]) {
		u64 time = bpf_ktime_get_ns() - log->event.time, index = opaque(log->event.hops);

		if (index < MAX_HOPS && !(time >> 32)) {
			struct hop *hop = (struct hop *)log->body + index;

			ONCE(hop->function) = function;
			ONCE(hop->length) = length;
			ONCE(hop->time) = time;
			ONCE(log->event.hops) = index + 1;
			extend_path(log, function);
			return;
		}
	}
	record_any_hop(log, skb, (u16)function);
}

INLINE u64 open_log(struct log *log, u32 slot, u8 flags)
{
	u64 id = COUNT(serial, 1) + 1;

	log->dev = log->net = log->fingerprint = log->quick_hash = log->socket = log->waiter = log->flow = 0;
	log->context = NO_PLACE;
	log->slot = slot;
	log->path = log->is_ordinary = 0;
	log->shelf = NO_SHELF;
	log->at_risk = log->is_bound = log->is_owned = log->may_lack_hops = log->driver = log->is_in_stream = log->starts_a_turn = 0;
	log->packing = log->reassembling = log->has_reader = log->chain_depth = log->listener_is_full = log->is_answer = 0;
	/* A time long past makes the first hop set it. */
	log->event = (struct packet_event){ .kind = EVENT_PACKET, .flags = flags, .id = id, .root = id, .time = 1ULL << 63 };
	return id;
}

/* Returns the slot. A packet that gets none is refused and counted. */
GLOBAL int follow(u64 skb, u32 flags)
{
	u32 slot = take_slot(skb);
	struct log *log = log_at(slot);

	if (!log) {
		COUNT(table_full, 1);
		refuse(skb, REFUSED_TABLE_FULL);
		wake_collector();
		return NO_SLOT;
	}
	log->skb = skb;
	publish_slot(skb, slot, open_log(log, slot, flags));
	wake_collector();
	return slot;
}

/* The reader forgets earlier parts only when it sees the last. */
INLINE bool may_be_a_drop(struct log *log, u32 ending)
{
	return ending == END_DROPPED || ending >= END_XDP || log->listener_is_full || log->at_risk ||
	       log->event.first_hop || log->event.flags & (PACKET_ASKS | PACKET_SOLICITATION);
}

GLOBAL int send_last_part(struct log *log, u32 ending)
{
	if (!log)
		return 0;
	log->event.ending = ending;
	bool wanted = !SETTING(DROPS_ONLY) || may_be_a_drop(log, ending);

	if (wanted && !send_log(log))
		COUNT(ring_full, 1);
	else if (wanted && log->may_lack_hops)
		COUNT(skipped, 1);
	return 0;
}

/* A rate limit may keep the answer from being sent, so the wait also ends with the packet. */
INLINE void stop_awaiting_answer(struct log *log)
{
	if (unlikely(log->answer_due) && __sync_lock_test_and_set(&log->answer_due, ANSWER_NONE))
		__sync_fetch_and_add(&shared.answers_due, -1);
}

GLOBAL int end_log(struct log *log, u64 skb, u32 ending)
{
	if (log && withdraw_slot(skb, log->slot)) {
		stop_awaiting_answer(log);
		if (ending != END_REUSED)
			note_skips_at_the_end(log, ending);
		if (unlikely(log->driver) && ending != END_REUSED) {
			leave_driver(log);
			if (log->driver != DRIVER_SENT)
				note_if_room(log, NOTE_DRIVER, log->driver);
		}
		if (SETTING(COUNTS)) {
			log->event.ending = ending;
			if (log->is_ordinary && !may_be_a_drop(log, ending) && count_packet(log))
				return 0;
			clear_shelf(log->shelf);
		}
		send_last_part(log, ending);
		free_slot(log->slot);
	}
	return 0;
}
