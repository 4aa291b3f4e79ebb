/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Which nftables rule dropped, queued or translated a packet.
 *
 * A chain's rules are compiled into a blob, and the expression that gives a verdict lies inside it. The log
 * keeps the chains that were jumped to. Returns are not seen, so the stack is cut back to the chain whose
 * blob holds the expression.
 */
#pragma once

#include "conntrack.h"
#include "log.h"

#define NF_DROP 0
#define NF_ACCEPT 1
#define NF_QUEUE 3
#define NF_VERDICT_MASK 0xff
#define NFT_JUMP -3
#define NFT_GOTO -4
#define RULES_MAX (1 << 20)
#define NAME_MAX 256

struct nft_verdict_view { s32 code; u64 chain; };

INLINE u64 blob_of(u64 chain, u32 generation)
{
	return PEEK(u64, chain + shared.offsets.chain_blobs + 8 * (generation & 1));
}

INLINE bool blob_holds(u64 blob, u64 expression)
{
	return expression - blob - 8 < PEEK(u64, blob);
}

GLOBAL int chain_holds(u64 chain, u64 expression)
{
	return blob_holds(blob_of(chain, 0), expression) || blob_holds(blob_of(chain, 1), expression);
}

/* This CPU's count of the packets that reached a base chain's policy. iptables-nft asks for one, nft does not. */
INLINE u64 policy_counter_of(u64 chain)
{
	u64 stats = shared.offsets.chain_stats ? PEEK(u64, chain - shared.offsets.chain_stats) : 0;

	return stats ? stats + cpu_offset() + shared.offsets.stats_packets : 0;
}

GLOBAL int enter_chain(struct log *log, u64 skb, u64 pktinfo, u64 chain)
{
	if (!log)
		return 0;
	u64 state = PEEK(u64, pktinfo + shared.offsets.pktinfo_state);

	log->chains[0] = chain;
	log->chain_depth = 1;
	log->dropping_expression = log->registers = log->accepted = 0;
	log->policy_counter = policy_counter_of(chain);
	if (log->policy_counter)
		log->policy_count = PEEK(u64, log->policy_counter);
	log->hook = GET(nf_hook_state, state, hook);
	log->translation = translation_of(skb);
	return 0;
}

/* Looks for the rule that holds `expression`, or that has `handle`. */
struct walk { u64 rule, end, expression, handle, digest; };

/* A rule begins with is_last:1, dlen:12 and handle:42. */
static long step_to_rule(u64 index __attribute__((unused)), struct walk *walk)
{
	u64 word = PEEK(u64, walk->rule), handle = word >> 13 & ((1ULL << 42) - 1);

	walk->end = walk->rule + 8 + (word >> 1 & 0xfff);
	if (word & 1 || (walk->expression ? walk->end > walk->expression : handle == walk->handle)) {
		walk->handle = word & 1 ? 0 : handle;
		return 1;
	}
	walk->rule = walk->end;
	return 0;
}

static long digest_word(u64 index, struct walk *walk)
{
	if (walk->rule + 8 + 8 * index >= walk->end)
		return 1;
	walk->digest = mix(walk->digest, PEEK(u64, walk->rule + 8 + 8 * index));
	return 0;
}

/* The digest of the rule's place, handle and compiled bytes. It outlasts changes to other rules. */
INLINE u32 find_rule(struct walk *walk, u64 chain, u64 blob)
{
	walk->rule = blob + 8;
	bpf_loop(RULES_MAX, step_to_rule, walk, 0);
	walk->digest = mix(chain, walk->handle);
	bpf_loop(512, digest_word, walk, 0);
	return walk->handle ? walk->digest | 1 : 0;
}

/* For the collector: the rule's number in its chain, or 0 if it is no longer the rule that the packet met. */
INLINE u32 rule_position(u32 digest, u64 handle)
{
	struct rule_home *home = bpf_map_lookup_elem(&rule_chains, &digest);
	struct walk walk = { .handle = handle };

	if (!home || !FIELD_EXISTS(net, nft))
		return 0;
	u64 blob = blob_of(home->chain, GET(net, home->net, nft.gencursor));

	if (find_rule(&walk, home->chain, blob) != digest)
		return 0;
	walk.rule = blob + 8;
	return bpf_loop(RULES_MAX, step_to_rule, &walk, 0);
}

GLOBAL int append_name(struct scratch *scratch, u64 used, u64 name)
{
	if (!scratch || used > DETAIL_MAX - NAME_MAX)
		return used;
	long size = bpf_probe_read_kernel_str(scratch->rule.names + used, NAME_MAX, (void *)name);
	return used + (size > 0 ? size : 1);
}

/* The counter is another if the task has moved to another CPU, or the chain's counters were reset. */
GLOBAL int policy_of(struct log *log)
{
	if (!log || !log->policy_counter || log->policy_counter != policy_counter_of(log->chains[0]))
		return POLICY_WITHOUT_COUNTER;
	return PEEK(u64, log->policy_counter) == log->policy_count ? POLICY_NOT_REACHED : POLICY_COUNTED;
}

/*
 * Without an expression, the base chain. Returns the event's id: the packet's for a drop, and otherwise
 * one that is the same for each packet that comes to this rule by the same way.
 */
GLOBAL long send_rule(struct log *log, u64 expression, u32 is_drop)
{
	struct scratch *scratch = log ? claim_scratch() : NULL;

	if (!scratch)
		return 0;
	u32 depth = expression ? log->chain_depth : 1;
	u64 chain = log->chains[opaque(depth - 1) % MAX_CHAINS], table = PEEK(u64, chain + shared.offsets.chain_table);
	struct rule_event *event = &scratch->rule.event;

	*event = (struct rule_event){ .kind = EVENT_RULE, .hook = log->hook };
	event->policy = expression ? POLICY_NONE : policy_of(log);
	event->family = PEEK(u8, table + shared.offsets.table_family) & 63;
	event->netns_cookie = GET(net, log->net, net_cookie);

	u64 blob = blob_holds(blob_of(chain, 0), expression) ? blob_of(chain, 0) : blob_of(chain, 1);
	if (blob_holds(blob, expression)) {
		struct walk walk = { .expression = expression };

		event->generation = find_rule(&walk, chain, blob);
		event->handle = walk.handle;
	}
	u64 used = append_name(scratch, 0, PEEK(u64, table + shared.offsets.table_name));
	event->id = event->generation;
#pragma nounroll
	for (u32 index = 0; index < MAX_CHAINS && index < depth; index++) {
		u64 jumped_to = log->chains[opaque(index) % MAX_CHAINS];

		used = append_name(scratch, used, PEEK(u64, jumped_to + shared.offsets.chain_name));
		event->id = mix(event->id, jumped_to);
	}
	u64 id = event->id = is_drop ? log->event.id : event->id | 1ULL << 63;
	u64 size = sizeof(*event) + at_most(used, DETAIL_MAX);
	u32 digest = event->generation;
	struct rule_home home = { log->net, chain }, *known = bpf_map_lookup_elem(&rule_chains, &digest);

	if (digest && (!known || known->chain != chain || known->net != home.net)) {
		bpf_map_update_elem(&rule_chains, &digest, &home, 0);
		event->kind = EVENT_NEW_RULE;
	}
	if (!(event->kind == EVENT_NEW_RULE ? tell_collector(event, size) : send(event, size, ROOM_ALL)))
		COUNT(events, 1);
	release_scratch(scratch);
	return id;
}

GLOBAL int leave_expression(struct log *log)
{
	struct nft_verdict_view verdict;

	if (!log || !log->registers)
		return 0;
	copy_from(&verdict, sizeof(verdict), log->registers);
	log->registers = 0;
	bool jumps = verdict.code == NFT_JUMP || verdict.code == NFT_GOTO;
	bool queues = (verdict.code & NF_VERDICT_MASK) == NF_QUEUE;
	if (verdict.code < 0 && !jumps && !queues)
		return 0;
#pragma nounroll
	for (int returns = 0; returns < MAX_CHAINS && log->chain_depth > 1; returns++) {
		if (chain_holds(log->chains[opaque(log->chain_depth - 1) % MAX_CHAINS], log->expression))
			break;
		log->chain_depth--;
	}
	if (jumps) {
		u64 top = at_most(log->chain_depth, MAX_CHAINS - 1);

		log->chains[top] = verdict.chain;
		log->chain_depth = top + 1;
	} else if ((verdict.code & NF_VERDICT_MASK) == NF_DROP) {
		log->dropping_expression = log->expression;
	} else {
		log->accepted = true;
		if (log->chain_depth && (queues || translation_of(shared.skbs[SLOT(log->slot)]) & ~log->translation)) {
			log->event.flags |= PACKET_ASKS;
			note_link(log, NOTE_RULE, send_rule(log, log->expression, false));
		}
	}
	return 0;
}

/* At a drop in the hook the chains are still alive: its RCU section has not ended. */
INLINE void send_dropping_rule(struct log *log)
{
	if (!log->chain_depth || !shared.offsets.chain_name)
		return;
	bool drops_the_rest = PEEK(u8, log->chains[0] - shared.offsets.chain_policy) == NF_DROP;

	if (log->dropping_expression || (!log->accepted && (drops_the_rest || policy_of(log) == POLICY_NOT_REACHED)))
		send_rule(log, log->dropping_expression, true);
}
