/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Which iptables-legacy rules a packet met. Its matching calls nothing, but each rule that matches counts the
 * packet on this CPU, so the counters are compared before and after the table.
 */
#pragma once

#include "firewall.h"

#define NFPROTO_IPV6 10
/* In struct ipt_entry and struct ip6t_entry, which are part of the kernel's interface. */
#define NEXT_OFFSET_AT(family) ((family) == NFPROTO_IPV6 ? 142 : 90)
#define COUNTER_AT(family) ((family) == NFPROTO_IPV6 ? 152 : 96)

struct xtable_snapshot { u64 packet, info; u32 family, unused; u8 counts[MAX_XTABLE_ENTRIES]; };

/* The second is for the error that a REJECT sends while its own packet is still in the table. */
MAP(xtable_snapshots, BPF_MAP_TYPE_PERCPU_ARRAY, 2, 0, u32, struct xtable_snapshot);

struct entry_walk { u64 entry, cpu_offset; struct xtable_snapshot *snapshot; struct entries_note *note; };

INLINE u8 count_and_step(struct entry_walk *walk)
{
	u64 counter = walk->entry + COUNTER_AT(walk->snapshot->family);

	walk->entry += PEEK(u16, walk->entry + NEXT_OFFSET_AT(walk->snapshot->family));
	return PEEK(u8, shared.has_one_cpu ? counter : PEEK(u64, counter) + walk->cpu_offset);
}

static long keep_count(u64 index, struct entry_walk *walk)
{
	walk->snapshot->counts[opaque(index) % MAX_XTABLE_ENTRIES] = count_and_step(walk);
	return 0;
}

static long compare_count(u64 index, struct entry_walk *walk)
{
	if (walk->snapshot->counts[opaque(index) % MAX_XTABLE_ENTRIES] == count_and_step(walk))
		return 0;
	walk->note->hits[at_most(walk->note->hit_count, MAX_HITS - 1)] = index;
	return ++walk->note->hit_count > MAX_HITS;
}

INLINE struct xtable_snapshot *snapshot_for(struct log *log)
{
	u32 level = log->is_answer;

	return bpf_map_lookup_elem(&xtable_snapshots, &level);
}

INLINE struct entry_walk start_walk(struct xtable_snapshot *snapshot, struct entries_note *note)
{
	return (struct entry_walk){ snapshot->info + shared.offsets.xtable_entries, cpu_offset(), snapshot, note };
}

GLOBAL int enter_xtable(struct log *log, u64 skb, u64 table, u64 state)
{
	struct xtable_snapshot *snapshot = log ? snapshot_for(log) : NULL;

	if (!snapshot)
		return 0;
	snapshot->info = PEEK(u64, table + shared.offsets.xtable_private);
	snapshot->family = GET(nf_hook_state, state, pf);
	log->translation = translation_of(skb);

	u32 entries = PEEK(u32, snapshot->info + shared.offsets.xtable_number);
	struct entry_walk walk = start_walk(snapshot, NULL);

	snapshot->packet = entries <= MAX_XTABLE_ENTRIES ? log->event.id : 0;
	if (snapshot->packet)
		bpf_loop(entries, keep_count, &walk, 0);
	return 0;
}

GLOBAL int leave_xtable(struct log *log, u32 verdict)
{
	struct xtable_snapshot *snapshot = log ? snapshot_for(log) : NULL;

	if (!snapshot || snapshot->packet != log->event.id)
		return 0;
	bool translated = translation_of(shared.skbs[SLOT(log->slot)]) & ~log->translation;

	snapshot->packet = 0;
	if ((verdict & NF_VERDICT_MASK) == NF_ACCEPT && !translated)
		return 0;
	struct entries_note *note = ADD_NOTE(log, entries_note, NOTE_ENTRIES);
	struct entry_walk walk = start_walk(snapshot, note);

	log->event.flags |= PACKET_ASKS;
	note->translated = translated;
	note->entries = PEEK(u32, snapshot->info + shared.offsets.xtable_number);
	note->size = PEEK(u32, snapshot->info + shared.offsets.xtable_size);
	bpf_loop(min(note->entries, MAX_XTABLE_ENTRIES), compare_count, &walk, 0);
	return 0;
}
