/* SPDX-License-Identifier: GPL-2.0-only */
/* One direction of a flow, as its packets begin. Only here are they in their true order. */
#pragma once

#include "frame.h"
#include "samples.h"

#define SAMPLE_PERIOD_NS 100000000
#define SHORT_LIVED_NS 20000000	/* the socket counts in jiffies, and says nothing of less */
#define LEAD_IN 24		/* packets that are sent up after a flow's start, and after anything irregular */
#define LONGEST_GAP_NS 5000000
#define LONGEST_RUN (1 << 27)	/* bytes, far from where sequence numbers wrap */
#define TCP_CONTROL_FLAGS 0x37	/* all but PSH and those of ECN */
#define TCP_ONLY_ACK 0x10
#define TCP_ONLY_TIMESTAMPS 0x0a080101
#define PORT_DNS 53

/* A short frame is padded, and an offloaded one may be longer than its header can say. */
INLINE u32 payload_size(struct scratch *scratch)
{
	struct layers *layers = &scratch->layers;
	struct view *view = &scratch->view;
	bool is_ipv4 = layers->type == ETH_P_IP;
	u32 stated = BIG16(view, layers->network + (is_ipv4 ? 2 : 4));
	u32 end = layers->network + stated + (is_ipv4 ? 0 : 40);

	end = stated && end < view->length ? end : view->length;
	return end > layers->end ? end - layers->end : 0;
}

INLINE struct stream *stream_of(struct log *log, struct scratch *scratch)
{
	u64 key = (log->fingerprint | 1) ^ log->net;
	struct stream *stream = bpf_map_lookup_elem(&streams, &key);
	u32 ports = RAW(u32, &scratch->view, scratch->layers.transport);

	log->stream = key;
	log->payload = payload_size(scratch);
	if (SETTING(COUNTS))	/* the same for both directions */
		log->shelf = mix(0, (u16)(ports + (ports >> 16))) >> 32 & SETTING(SHELF_MASK);
	if (stream)
		return stream;
	bpf_map_update_elem(&streams, &key, &shared.blank_stream, 0);
	return bpf_map_lookup_elem(&streams, &key);
}

/* Whether it is past the lead-in, and comes soon after the packet before it. */
INLINE bool keeps_pace(struct stream *stream, u64 now, bool is_regular)
{
	bool is_steady = is_regular && stream->regular >= LEAD_IN && now - stream->last < LONGEST_GAP_NS;

	stream->regular = is_regular ? min(stream->regular + 1, LEAD_IN) : 0;
	stream->last = now;
	return is_steady;
}

/* It never sends a part to make room, and neither is a packet with parts counted. */
INLINE void mark_ordinary(struct log *log, u32 since)
{
	log->run_at = log->event.notes_size;
	if (log->run_at > RUN_AT_MASK)
		return;
	*run_of(log) = (struct run_note){ { NOTE_RUN, sizeof(struct run_note) / 8, hops_so_far(log) }, since, 0, 0, 0 };
	log->event.notes_size += sizeof(struct run_note);
	log->is_ordinary = true;
}

/* Not one with SACK blocks, or with a window of 0. */
INLINE bool has_plain_header(struct scratch *scratch)
{
	struct view *view = &scratch->view;
	u8 *tcp = &BYTE(view, scratch->layers.transport);
	u32 size = scratch->layers.end - scratch->layers.transport;

	return (tcp[13] & TCP_CONTROL_FLAGS) == TCP_ONLY_ACK && *(u16 *)(tcp + 14) &&
	       (size == 20 || (size == 32 && *(u32 *)(tcp + 20) == TCP_ONLY_TIMESTAMPS));
}

/* A run is ordinary segments that follow each other. None of them is a retransmission. */
GLOBAL int sort_segment(struct log *log, struct scratch *scratch, struct stream *stream, u32 has_news)
{
	if (!SETTING(COUNTS) || !log || !scratch || !stream)
		return 0;
	u32 at = scratch->layers.transport, ack = RAW(u32, &scratch->view, at + 8);
	u32 seq = __builtin_bswap32(RAW(u32, &scratch->view, at + 4)), end = seq + log->payload;
	bool is_regular = seq == stream->next && has_plain_header(scratch), is_duplicate = !log->payload && ack == stream->ack;

	if (!stream->last || (s32)(end - stream->next) > 0)
		stream->next = end;
	stream->ack = ack;
	if (keeps_pace(stream, log->event.time, is_regular) && !has_news && !is_duplicate && !log->starts_a_turn &&
	    end - stream->since < LONGEST_RUN)
		mark_ordinary(log, stream->since);
	if (!log->is_ordinary)
		stream->since = stream->next;
	return 0;
}

/* At a datagram's first headers. The packets inside a tunnel and DNS messages each have their own story. */
GLOBAL int sort_datagram(struct log *log, struct scratch *scratch, u32 has_news)
{
	if (!SETTING(COUNTS) || !log || !scratch || scratch->layers.inner)
		return 0;
	u32 at = scratch->layers.transport;

	if (BIG16(&scratch->view, at) == PORT_DNS || BIG16(&scratch->view, at + 2) == PORT_DNS)
		return 0;
	struct stream *stream = stream_of(log, scratch);

	if (stream && keeps_pace(stream, log->event.time, !has_news))
		mark_ordinary(log, 0);
	return 0;
}

/* Takes that back for a datagram that turns out to have been a tunnel's. */
INLINE void unmark(struct log *log)
{
	if (!log->event.first_hop)
		run_of(log)->note.kind = NOTE_VOID;
	log->is_ordinary = false;
}

/*
 * Where a segment's first headers were noted, with scratch->layers parsed. Inline, for calls may nest no deeper.
 * `has_news` is set if it carries a sample.
 */
INLINE struct stream *enter_stream(struct log *log, struct scratch *scratch, u64 skb, bool *has_news)
{
	struct view *view = &scratch->view;
	u32 at = scratch->layers.transport, flags = BYTE(view, at + 13), ack = RAW(u32, view, at + 8);
	u64 now = log->event.time;
	struct stream *stream = stream_of(log, scratch);

	if (!stream)
		return NULL;
	if (flags & TCP_FLAG_SYN) {
		*stream = (struct stream){ .sampled = now };
		return NULL;
	}
	if (log->payload) {
		log->starts_a_turn = !stream->has_data || ack != stream->data_ack;
		stream->has_data = true;
		stream->data_ack = ack;
	}
	bool ends = flags & (TCP_FLAG_FIN | TCP_FLAG_RST);
	bool is_due = now - stream->sampled >= (ends ? SHORT_LIVED_NS : SAMPLE_PERIOD_NS);

	if (!view->outbound || !(is_due || ends || log->starts_a_turn))
		return stream;
	u64 sk = GET(sk_buff, skb, skb_iif) ? 0 : full_tcp_socket(GET(sk_buff, skb, sk));
	if (!sk)
		return stream;
	if (is_due) {
		stream->sampled = now;
		send_sample(log, scratch, sk);
		*has_news = true;
	}
	if (ends)
		note_if_exiting(log, sk);
	else if (log->starts_a_turn)
		note_if_throttled(log, sk);
	return stream;
}
