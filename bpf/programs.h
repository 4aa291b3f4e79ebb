/* SPDX-License-Identifier: GPL-2.0-only */
/* tc and XDP programs as hops. An XDP frame may have no skb, and then is a packet of its own. */
#pragma once

#include "frame.h"
#include "gate.h"
#include "headers.h"
#include "log.h"

INLINE struct log *log_behind_frame(u64 skb, u64 frame)
{
	return skb && GET(sk_buff, skb, head) == frame ? log_of(skb) : NULL;
}

/* The filter and the headers get the frame as it came, before the program changes it. */
GLOBAL int before_xdp(u64 xdp)
{
	struct cpu *cpu = this_cpu();
	u64 frame = GET(xdp_buff, xdp, data_hard_start), data = GET(xdp_buff, xdp, data);
	u64 length = GET(xdp_buff, xdp, data_end) - data;

	if (!cpu)
		return 0;
	cpu->frame_matched = cpu->passed_frame = 0;
	if (!shared.admitting || log_behind_frame(cpu->current_skb, frame) || log_behind_frame(cpu->last_born, frame))
		return 0;
	struct scratch *scratch = claim_scratch();
	if (!scratch)
		return 0;

	struct view *view = &scratch->view;
	u64 dev = GET(xdp_rxq_info, GET(xdp_buff, xdp, rxq), dev);
	u64 captured = at_most(min(length, SETTING(REACH) + 4), FRAME_MAX);

	__builtin_memset(view, 0, offsetof(struct view, frame));
	view->has_link = true;
	view->length = length;
	view->captured = captured;
	copy_from(view->frame, captured, data);
	if (!SETTING(NEEDS_VLAN) && is_vlan(RAW(u16, view, 12)) && captured > 16) {
		copy_from(view->frame + 12, captured - 16, data + 16);
		view->length -= 4;
		view->captured -= 4;
	}
	if (SETTING(NEEDS_PLACE))
		fill_place(scratch, dev, 0, 0);
	u32 owned = SETTING(PROCESSES) && is_owned(scratch, 0, dev, AT_RECEIVE) ? IS_OWNED : 0;

	if (is_eligible(owned) && view_matches(scratch)) {
		view->has_link = true;
		view->length = length;
		view->captured = captured = at_most(length, HEADERS_MAX);
		copy_from(view->frame, captured, data);
		open_log(&cpu->frame, NO_SLOT, PACKET_MATCHED);
		note_if_owned(&cpu->frame, owned);
		note_view(&cpu->frame, scratch);
		cpu->frame_matched = true;
	}
	release_scratch(scratch);
	return 0;
}

GLOBAL int after_xdp(u64 xdp, u64 function, u32 result)
{
	struct cpu *cpu = this_cpu();
	u64 frame = GET(xdp_buff, xdp, data_hard_start);

	if (!cpu)
		return 0;
	u64 skb = log_behind_frame(cpu->current_skb, frame) ? cpu->current_skb : cpu->last_born;
	struct log *log = log_behind_frame(skb, frame);
	if (log)
		return note_program(log, skb, function, result);
	if (result == XDP_PASS) {
		cpu->passed_frame = frame;
		cpu->passed_program = function;
	} else if (cpu->frame_matched && !is_unsampled()) {
		log = &cpu->frame;
		add_hop(log, 0, GET(xdp_rxq_info, GET(xdp_buff, xdp, rxq), dev),
			GET(xdp_buff, xdp, data_end) - GET(xdp_buff, xdp, data), 0, function);
		ADD_NOTE(log, program_note, NOTE_PROGRAM)->result = result;
		send_last_part(log, END_XDP);
	}
	return 0;
}
