/* SPDX-License-Identifier: GPL-2.0-only */
/* One direction of a TCP connection, as its segments begin. Only here are they in their true order. */
#pragma once

#include "frame.h"
#include "samples.h"

#define SAMPLE_PERIOD_NS 100000000
#define SHORT_LIVED_NS 20000000	/* the socket counts in jiffies, and says nothing of less */

/* Where a segment's first headers were noted, with scratch->layers parsed. Inline, for calls may nest no deeper. */
INLINE void enter_stream(struct log *log, struct scratch *scratch, u64 skb)
{
	struct view *view = &scratch->view;
	u32 at = scratch->layers.transport, flags = BYTE(view, at + 13), ack = RAW(u32, view, at + 8);
	u64 key = (log->fingerprint | 1) ^ log->net, now = log->event.time;
	struct stream *stream = bpf_map_lookup_elem(&streams, &key);

	if (!stream) {
		bpf_map_update_elem(&streams, &key, &shared.blank_stream, 0);
		if (!(stream = bpf_map_lookup_elem(&streams, &key)))
			return;
	}
	if (flags & TCP_FLAG_SYN) {
		*stream = (struct stream){ .sampled = now };
		return;
	}
	if (view->length > scratch->layers.end) {
		log->starts_a_turn = !stream->has_data || ack != stream->data_ack;
		stream->has_data = true;
		stream->data_ack = ack;
	}
	u64 sk = GET(sk_buff, skb, skb_iif) ? 0 : full_tcp_socket(GET(sk_buff, skb, sk));
	if (!sk || !view->outbound)
		return;
	bool ends = flags & (TCP_FLAG_FIN | TCP_FLAG_RST);

	if (now - stream->sampled >= (ends ? SHORT_LIVED_NS : SAMPLE_PERIOD_NS)) {
		stream->sampled = now;
		send_sample(log, scratch, sk);
	}
	if (ends)
		note_if_exiting(log, sk);
	else if (log->starts_a_turn)
		note_if_throttled(log, sk);
}
