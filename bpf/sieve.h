/* SPDX-License-Identifier: GPL-2.0-only */
/* Turns most packets away at a gate by their first words. pktrace/filter/ebpf/sieve.py makes the patterns. */
#pragma once

#include "conntrack.h"
#include "frame.h"

INLINE void read_words(u64 *words, u64 start, const int from, const int to)
{
#if DIRECT_LOADS
	struct words *opened = OPEN(words, start);

#pragma unroll
	for (int word = from; word < to; word++)
		words[word] = READ(opened, word[word]);
#else
	copy_from(words + from, 8 * (to - from), start + 8 * from);
#endif
}

/* The last word comes first: it has the ports, and so differs most often. */
INLINE bool fits_any(const struct pattern *patterns, u64 count, const u64 *words, const int first, const int size)
{
#pragma unroll
	for (u64 index = 0; index < SIEVE_PATTERNS; index++) {
		bool fits = index < count;

#pragma unroll
		for (int word = size - 1; word >= first; word--)
			fits = fits && (words[word] & patterns[index].mask[word]) == patterns[index].value[word];
		if (fits)
			return true;
	}
	return false;
}

enum sifting { NOT_PLAIN, FITS, AWAITED, REJECTED };

/*
 * The protocol takes another load, which is spared unless the ports could be an ICMP type and code. An IPv4 reply
 * is looked for only where it is sent or arrives.
 */
INLINE enum sifting reject_ipv4(u64 start, u64 target, u32 where)
{
	if (unlikely(!(target >> 32 & 0xf0f0)) && PEEK(u8, start + 9) == IPPROTO_ICMP)
		return icmp_may_be_awaited(IPPROTO_ICMP, target) ? AWAITED : REJECTED;
	if (!shared.awaits_replies || where == AT_NETWORK || where == AT_TRANSMIT)
		return REJECTED;
	return has_hint(target) ? AWAITED : REJECTED;
}

/* A plain packet is IP, with those words in one piece. */
GLOBAL int sift(u64 skb, u32 where)
{
	struct sk_buff *opened = OPEN(sk_buff, skb);
	u64 head = READ(opened, head), words[SIEVE_WORDS];
	u64 start = where == AT_RECEIVE ? READ(opened, data) : head + READ(opened, network_header);
	s64 linear = head + READ(opened, tail) - start;
	u32 type = where == AT_LOCAL_OUT ? swap16(ETH_P_IP) : READ(opened, protocol);

	/* A packet socket may send any bytes under any protocol. */
	if (where == AT_TRANSMIT && (READ(opened, data) != start - ETH_HLEN || PEEK(u16, start - 2) != type))
		return NOT_PLAIN;
	/* A reply keeps the back end's address until the last hook. */
	if (linear < 8 * SIEVE_IPV4_WORDS || (where == AT_NETWORK && is_reply_through(skb, IPS_DST_NAT)))
		return NOT_PLAIN;
#if DIRECT_LOADS	/* each costs, and the middle one can mostly be spared */
	struct words *header = OPEN(words, start);

	words[0] = READ(header, word[0]), words[2] = READ(header, word[2]);
#else
	read_words(words, start, 0, SIEVE_IPV4_WORDS);
#endif
	if ((u8)words[0] == 0x45 && opaque(type) == swap16(ETH_P_IP)) {
		struct pattern *patterns = (void *)opaque((u64)shared.ipv4_patterns);

		if (DIRECT_LOADS && !fits_any(patterns, SETTING(IPV4_PATTERNS), words, SIEVE_IPV4_WORDS - 1, SIEVE_IPV4_WORDS))
			return reject_ipv4(start, words[2], where);
		if (DIRECT_LOADS)
			read_words(words, start, 1, 2);
		return fits_any(patterns, SETTING(IPV4_PATTERNS), words, 0, SIEVE_IPV4_WORDS) ? FITS : reject_ipv4(start, words[2], where);
	}
	u8 next = words[0] >> 48;
	if ((words[0] & 0xf0) != 0x60 || (where != AT_LOCAL_OUT && type != swap16(ETH_P_IPV6)) || linear < 8 * SIEVE_WORDS ||
	    (next != IPPROTO_TCP && next != IPPROTO_UDP && next != IPPROTO_ICMPV6))
		return NOT_PLAIN;
	read_words(words, start, 1, SIEVE_WORDS);
	if (fits_any(shared.ipv6_patterns, SETTING(IPV6_PATTERNS), words, 0, SIEVE_WORDS))
		return FITS;
	return may_be_awaited(next, words[4] >> 32 | words[5] << 32) ? AWAITED : REJECTED;
}
