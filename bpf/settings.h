/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Load-time constants. Each program in the object is a template: pktrace/collect/templates.py loads it as
 * often as needed, each time replacing these marked numbers. The verifier then removes what is switched off.
 */
#pragma once

#define SETTING_MARK 0x5e770000
#define SETTING(name) ({ u64 setting_; asm volatile("%0 = %1" : "=r"(setting_) : "i"(SETTING_MARK + SET_##name)); setting_; })

enum setting {
	/* Of one program. */
	SET_POSITION,	/* of the skb, in the fast templates */
	SET_COOKIE,	/* for a program with one target; 0 takes the attach cookie */
	SET_ROLES,	/* bit N: some target has role N */
	SET_PRECHECK,	/* stop unless one of the first five arguments may be followed */
	SET_PHASE,	/* enum phase */

	/* Of the filter. */
	SET_REACH,
	SET_SIMPLE_FILTER,	/* it reads only the frame from its type on, and its length */
	SET_NEEDS_VLAN,
	SET_NEEDS_LINK,
	SET_NEEDS_PLACE,
	SET_NEEDS_SENDER,
	SET_EXHAUSTIVE,
	SET_INNER,
	SET_CONNTRACK,

	/* Of the trace. */
	SET_SLOT_MASK,
	SET_RING_EIGHTH,
	SET_SAMPLE,
	SET_DROPS_ONLY,
	SET_SNAPLEN,
	SET_RETURNS,
	SET_DETAILS,	/* bit N: enum detail N */
	SET_SHOWN_FIELDS,
	SET_IN_HAND,	/* remember the last packet of each CPU, for functions without an skb */

	/* Of the kernel. */
	SET_RAW_TYPE,	/* the BTF id that direct loads cast to */
	SET_SKB_TYPE,
	SET_SHARED_INFO_TYPE,
	SET_HAS_PREEMPT_COUNT,
	SET_PREEMPT_COUNT_OFFSET,
};

enum phase {
	PHASE_ENTRY,	/* nobody waits for the return */
	PHASE_SESSION,	/* runs at entry and at return, and the kernel keeps a word in between */
	PHASE_BEFORE,	/* the entry of a pair of programs */
	PHASE_AFTER,	/* the return of that pair */
};

/* Calls that the loader turns into kfuncs, and the variable that it turns into the kernel's. */
enum placeholder {
	KFUNC_bpf_rdonly_cast = 0x5e780000,
	KFUNC_bpf_session_is_return,
	KFUNC_bpf_session_cookie,
	VARIABLE_preempt_count,
};

HELPER(KFUNC_bpf_rdonly_cast, void *, bpf_rdonly_cast, u64 address, u64 type);
HELPER(KFUNC_bpf_session_is_return, u64, bpf_session_is_return, void *ctx);
HELPER(KFUNC_bpf_session_cookie, u64 *, bpf_session_cookie, void *ctx);

/* What a function does for tracking, beyond being a hop. pktrace/collect/roles.py hands these out. */
enum role {
	ROLE_PLAIN,
	ROLE_PASSIVE,		/* no identity starts here, even when exhaustive */
	ROLE_GATE_LOCAL_OUT,	/* the IP header lacks its length */
	ROLE_GATE_NETWORK,
	ROLE_GATE_TRANSMIT,
	ROLE_GATE_RECEIVE,
	ROLE_GATE_FRAGS,	/* the whole frame is in the first page fragment */
	ROLE_HEADERS,		/* a rewrite would show by now */
	ROLE_FREE,
	ROLE_FREED,		/* the last step of freeing */
	ROLE_COPY,		/* the other skb is born of this one */
	ROLE_FRAGMENT,
	ROLE_SEGMENT,
	ROLE_REASSEMBLE,
	ROLE_COALESCE,		/* this skb may be merged into the other */
	ROLE_GRO,
	ROLE_ANSWER,
	ROLE_SOCKET,		/* argument 0 is the receiving socket */
	ROLE_READ,
	ROLE_NFT_CHAIN,
	ROLE_NFT_EXPRESSION,
	ROLE_XTABLES,
	ROLE_XDP,		/* about to run an XDP program on it */
	ROLE_IN_HAND,		/* takes no skb */
	ROLE_RESCAN,		/* takes no skb, and tells the collector that the host has changed */
};

/* The recorded metadata of a function, as its attach cookie. */
#define COOKIE_FUNCTION(cookie) ((cookie) & 0xffff)
#define COOKIE_POSITION(cookie) ((cookie) >> 16 & 15)
#define COOKIE_ROLE(cookie) ((cookie) >> 20 & 31)
#define COOKIE_OTHER(cookie) ((cookie) >> 25 & 7)	/* a second skb's position plus 1, or 0 */
#define COOKIE_INDIRECT (1 << 28)			/* the argument points to the skb's address */
#define COOKIE_RETURN (1 << 29)				/* its return is probed */
#define COOKIE_ALWAYS (1 << 30)				/* a hint of 0 for that argument does not settle it */

#define HAS_ROLES(mask) (SETTING(ROLES) & (mask))
#define ROLE_BIT(name) (1 << ROLE_##name)
