/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Which nftables rule dropped a packet.
 *
 * A chain's rules are compiled into a blob, and the expression that gives a verdict lies inside it. The log
 * keeps the chains that were jumped to. Returns are not seen, so the stack is cut back to the chain whose
 * blob holds the expression.
 */
#pragma once

#include "kernel.h"
#include "log.h"

#define NF_DROP 0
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

GLOBAL int enter_chain(struct log *log, u64 pktinfo, u64 chain)
{
	if (!log)
		return 0;
	u64 state = PEEK(u64, pktinfo + shared.offsets.pktinfo_state);

	log->chains[0] = chain;
	log->chain_depth = 1;
	log->dropping_expression = log->registers = log->accepted = 0;
	log->hook = GET(nf_hook_state, state, hook);
	return 0;
}

GLOBAL int leave_expression(struct log *log)
{
	struct nft_verdict_view verdict;

	if (!log || !log->registers)
		return 0;
	copy_from(&verdict, sizeof(verdict), log->registers);
	log->registers = 0;
	bool jumps = verdict.code == NFT_JUMP || verdict.code == NFT_GOTO;
	if (verdict.code < 0 && !jumps)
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
	}
	return 0;
}

struct walk { u64 rule, expression, handle; };

/* A rule begins with is_last:1, dlen:12 and handle:42. */
static long step_to_rule(u64 index __attribute__((unused)), struct walk *walk)
{
	u64 word = PEEK(u64, walk->rule);

	walk->rule += 8 + (word >> 1 & 0xfff);
	if (walk->rule <= walk->expression)
		return 0;
	walk->handle = word >> 13 & ((1ULL << 42) - 1);
	return 1;
}

INLINE u32 ruleset_generation(u64 net)
{
	if (FIELD_EXISTS(net, nft.base_seq))
		return GET(net, net, nft.base_seq);
	if (!shared.offsets.nft_net_id)
		return 0;
	return PEEK(u32, PEEK(u64, GET(net, net, gen) + 8 * shared.offsets.nft_net_id) + shared.offsets.nft_generation);
}

GLOBAL int append_name(struct scratch *scratch, u64 used, u64 name)
{
	if (!scratch || used > DETAIL_MAX - NAME_MAX)
		return used;
	long size = bpf_probe_read_kernel_str(scratch->rule.names + used, NAME_MAX, (void *)name);
	return used + (size > 0 ? size : 1);
}

/* At a drop the chains are still alive: the hook's RCU section has not ended. */
GLOBAL int send_rule(struct log *log)
{
	if (!log || !log->chain_depth || !shared.offsets.chain_name)
		return 0;
	u64 expression = log->dropping_expression;
	if (!expression && (log->accepted || PEEK(u8, log->chains[0] - shared.offsets.chain_policy) != NF_DROP))
		return 0;
	struct scratch *scratch = claim_scratch();
	if (!scratch)
		return 0;

	u32 depth = expression ? log->chain_depth : 1;
	u64 chain = log->chains[opaque(depth - 1) % MAX_CHAINS], table = PEEK(u64, chain + shared.offsets.chain_table);
	struct rule_event *event = &scratch->rule.event;

	*event = (struct rule_event){ .kind = EVENT_RULE, .hook = log->hook, .policy = !expression, .id = log->event.id };
	event->family = PEEK(u8, table + shared.offsets.table_family) & 63;
	event->netns_cookie = GET(net, log->net, net_cookie);
	if (expression) {
		/* Each commit raises the generation, from 1, and switches blobs. A rule in the other blob is older. */
		u32 generation = ruleset_generation(log->net);
		u64 blob = blob_of(chain, generation + 1);

		if (blob_holds(blob, expression))
			event->generation = generation;
		else
			blob = blob_of(chain, generation);
		struct walk walk = { blob + 8, expression, 0 };
		if (blob_holds(blob, expression))
			bpf_loop(RULES_MAX, step_to_rule, &walk, 0);
		event->handle = walk.handle;
	}
	u64 used = append_name(scratch, 0, PEEK(u64, table + shared.offsets.table_name));
#pragma nounroll
	for (u32 index = 0; index < MAX_CHAINS && index < depth; index++)
		used = append_name(scratch, used, PEEK(u64, log->chains[opaque(index) % MAX_CHAINS] + shared.offsets.chain_name));

	struct seen seen = { EVENT_RULE | (u64)event->generation << 32, event->netns_cookie, chain, event->handle };
	u64 size = sizeof(*event) + at_most(used, DETAIL_MAX);
	if (event->generation && event->handle && !was_announced(&seen)) {
		event->kind = EVENT_NEW_RULE;
		announce(&seen, event, size);
	} else if (!send(event, size, ROOM_ALL)) {
		COUNT(events, 1);
	}
	release_scratch(scratch);
	return 0;
}
