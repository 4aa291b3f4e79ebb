/* SPDX-License-Identifier: GPL-2.0-only */
/* What --show and the --output-* options record at every hop. */
#pragma once

#include "conntrack.h"
#include "evidence.h"
#include "headers.h"

#define STACK_DEPTH 48
#define DROP_STACK_DEPTH 16
#define WANTS(detail) (SETTING(DETAILS) & 1 << DETAIL_##detail)

GLOBAL int dump_struct(struct scratch *scratch, u64 address, u32 type)
{
	struct { u64 address; u32 type, flags; } pointer = { address, type, 0 };

	if (!scratch)
		return 0;
	long size = bpf_snprintf_btf((char *)scratch->detail.data, DETAIL_MAX, &pointer, sizeof(pointer), 0);
	return size > 0 ? size : 0;
}

/* Its last byte says whether every pointer on the way was good. */
GLOBAL int read_field(struct scratch *scratch, u64 skb, u64 index)
{
	if (!scratch || index >= MAX_SHOWN_FIELDS)
		return 0;
	u8 *value = scratch->detail.data + index * SHOWN_FIELD_SIZE;
	void *field = (void *)follow_path(skb, index);

	for (int word = 0; word < SHOWN_FIELD_SIZE / 8; word++)
		((u64 *)value)[word] = 0;
	value[SHOWN_FIELD_SIZE - 1] = !bpf_probe_read_kernel(value, at_most(path_at(index)->size, SHOWN_FIELD_SIZE - 1), field);
	return 0;
}

GLOBAL int send_skb_details(struct scratch *scratch, struct log *log, u64 skb)
{
	if (!scratch)
		return 0;
	void *data = scratch->detail.data;

	if (WANTS(META)) {
		u64 dev = GET(sk_buff, skb, dev);

		dev = namespace_of_device(dev) ? dev : 0;
		*(struct meta_detail *)data = (struct meta_detail){
			GET(net_device, dev, ifindex), GET(net_device, dev, mtu),
			swap16(GET(sk_buff, skb, protocol)), GET_BITS(sk_buff, skb, pkt_type),
		};
		send_detail(scratch, log, DETAIL_META, sizeof(struct meta_detail));
	}
	if (WANTS(SKB))
		send_detail(scratch, log, DETAIL_SKB, dump_struct(scratch, skb, SETTING(SKB_TYPE)));
	if (WANTS(SHARED_INFO))
		send_detail(scratch, log, DETAIL_SHARED_INFO, dump_struct(scratch, shared_info_of(skb), SETTING(SHARED_INFO_TYPE)));
	if (WANTS(CB)) {
		copy_from(data, 48, ADDRESS(sk_buff, skb, cb));
		send_detail(scratch, log, DETAIL_CB, 48);
	}
	if (WANTS(CONNTRACK)) {
		u64 nfct = GET(sk_buff, skb, _nfct), connection = nfct & ~NFCT_INFO_MASK;

		*(struct conntrack_detail *)data = (struct conntrack_detail){
			nfct ? (nfct & NFCT_INFO_MASK) + 1 : 0, status_of(connection),
		};
		send_detail(scratch, log, DETAIL_CONNTRACK, sizeof(struct conntrack_detail));
	}
	if (WANTS(FIELDS)) {
#pragma nounroll
		for (u64 index = 0; index < SETTING(SHOWN_FIELDS); index++)
			read_field(scratch, skb, index);
		send_detail(scratch, log, DETAIL_FIELDS, SETTING(SHOWN_FIELDS) * SHOWN_FIELD_SIZE);
	}
	return 0;
}

GLOBAL int send_stack(struct scratch *scratch, struct log *log, u32 detail, s64 size)
{
	if (!scratch || size <= 0)
		return 0;
#pragma nounroll
	for (s64 at = 0; at < 8 * STACK_DEPTH && at < size; at += 8)
		announce_symbol(*(u64 *)(scratch->detail.data + (opaque(at) & 511)));
	return send_detail(scratch, log, detail, size);
}

/* At a function's entry on arm64 its caller is only in a register, which a kprobe's stack leaves out. */
INLINE long read_stack(void *ctx, bool is_kprobe, u64 *frames)
{
	if (!is_kprobe || SETTING(CALL_PUSHES))
		return bpf_get_stack(ctx, frames, 8 * STACK_DEPTH, 0);
	long size = bpf_get_stack(ctx, frames + 1, 8 * STACK_DEPTH - 8, 0);

	frames[0] = frames[1] + 1;	/* a frame is named by the byte before it */
	frames[1] = REGISTER(ctx, LINK);
	return size > 0 ? size + 8 : size;
}

INLINE void send_details(void *ctx, bool is_kprobe, struct log *log, u64 skb)
{
	struct scratch *scratch = claim_scratch();

	if (!scratch)
		return;
	if (WANTS(STACK))
		send_stack(scratch, log, DETAIL_STACK, read_stack(ctx, is_kprobe, (u64 *)scratch->detail.data));
	send_skb_details(scratch, log, skb);
	release_scratch(scratch);
}

/* After a tail call, the drop's place is the return probe of the caller. The stack has the real one. */
INLINE void send_drop_stack(void *ctx, struct log *log)
{
	struct scratch *scratch = claim_scratch();

	if (!scratch)
		return;
	send_stack(scratch, log, DETAIL_DROP_STACK, bpf_get_stack(ctx, scratch->detail.data, 8 * DROP_STACK_DEPTH, 0));
	release_scratch(scratch);
}
