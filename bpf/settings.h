/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Load-time constants. Each program in the object is a template: pktrace/collect/load/templates.py loads it as
 * often as needed, each time replacing these marked numbers. The verifier then removes what is switched off.
 */
#pragma once

#include "helpers.h"

enum marker { SETTING_MARKER = 0x5e770000, PLACEHOLDER_MARKER = 0x5e780000 };

#define SETTING(name) ({ u64 setting_; asm volatile("%0 = %1" : "=r"(setting_) : "i"(SETTING_MARKER + SET_##name)); setting_; })

enum setting {
	/* Of one program. */
	SET_POSITION,	/* of the skb, in the fast templates */
	SET_COOKIE,	/* for a program with one target; 0 takes the attach cookie */
	SET_EVIDENCE,	/* the high half of that cookie */
	SET_ROLES,	/* bit N: some target has role N */
	SET_PRECHECK,	/* stop unless one of the first five arguments may be followed */
	SET_PHASE,	/* enum phase */
	SET_OWN_FLAG,	/* the first of shared.busy_flags that is up because this program runs */
	SET_OWN_FLAGS,	/* and how many are */

	/* Of the filter. */
	SET_HAS_FILTER,
	SET_REACH,
	SET_SIMPLE_FILTER,	/* it reads only the frame from its type on, and its length */
	SET_SIEVE,	/* its patterns turn some packets away */
	SET_FINE_SIEVE,	/* most packets that fit them match */
	SET_IPV4_PATTERNS,
	SET_IPV6_PATTERNS,
	SET_NEEDS_VLAN,
	SET_NEEDS_LINK,
	SET_NEEDS_PLACE,
	SET_NEEDS_SENDER,
	SET_EXHAUSTIVE,
	SET_INNER,
	SET_CONNTRACK,
	SET_DESTINATIONS,	/* it names a container, so what is bound for that is followed too */
	SET_PROCESSES,	/* some are watched: see ownership.h */
	SET_MARKS_OWNED,	/* their packets get a note, and the others are not left out */

	/* Of the trace. */
	SET_SLOT_MASK,
	SET_RING_EIGHTH,
	SET_SAMPLE,
	SET_DROPS_ONLY,
	SET_LIGHT,
	SET_COUNTS,	/* ordinary packets stay in the kernel: see runs.h */
	SET_SHELF_MASK,
	SET_EVERY_HOP,	/* even on a long path */
	SET_SNAPLEN,
	SET_PAYLOAD,	/* a DNS question, and the numbers of payload.h */
	SET_RETURNS,
	SET_DETAILS,	/* bit N: enum detail N */
	SET_SHOWN_FIELDS,
	SET_FAULT,
	SET_UPROBES,
	SET_SWITCHES,	/* task switches are watched, for skips.h */
	SET_KEEP_CURRENT_SKB,	/* remember the last packet of each CPU, for functions without an skb */

	/* Of the kernel. */
	SET_RAW_TYPE,	/* the BTF id that direct loads cast to */
	SET_SKB_TYPE,
	SET_SHARED_INFO_TYPE,
	SET_JIFFY_NS,
	SET_NO_REASON,	/* the number of the drop reason NOT_SPECIFIED */

	/* Of the machine. */
	SET_ARGUMENT_REGISTERS,
	SET_CALL_PUSHES,	/* bytes, onto the stack */
	SET_STACK_AT,	/* in struct pt_regs */
	SET_FRAME_AT,
	SET_WEAK_ORDER,
	SET_PAGE_SHIFT,
	SET_PAGE_STRUCT_SHIFT,
};

enum phase {
	PHASE_ENTRY,	/* nobody waits for the return */
	PHASE_SESSION,	/* runs at entry and at return, and the kernel keeps a word in between */
	PHASE_BEFORE,	/* the entry of a pair of programs */
	PHASE_AFTER,	/* the return of that pair */
};

/* Calls that the loader turns into kfuncs, and the registers that it finds in a kprobe's context. */
enum placeholder {
	KFUNC_bpf_rdonly_cast = PLACEHOLDER_MARKER,
	KFUNC_bpf_session_is_return,
	KFUNC_bpf_session_cookie,
	REGISTER_0, REGISTER_1, REGISTER_2, REGISTER_3, REGISTER_4, REGISTER_5, REGISTER_6, REGISTER_7,	/* by argument */
	REGISTER_RESULT,
	REGISTER_STACK,
	REGISTER_INSTRUCTION,
	REGISTER_LINK,	/* the return address, where a call pushes none */
};

HELPER(KFUNC_bpf_rdonly_cast, void *, bpf_rdonly_cast, u64 address, u64 type);
HELPER(KFUNC_bpf_session_is_return, u64, bpf_session_is_return, void *ctx);
HELPER(KFUNC_bpf_session_cookie, u64 *, bpf_session_cookie, void *ctx);

/* What a function does for tracking, beyond being a hop. pktrace/subsystems/ hands these out. */
enum role {
	ROLE_PLAIN,
	ROLE_PASSIVE,		/* no identity starts here, even when exhaustive */
	ROLE_GATE_LOCAL_OUT,	/* the IP header lacks its length */
	ROLE_GATE_NETWORK,
	ROLE_GATE_TRANSMIT,
	ROLE_GATE_RECEIVE,
	ROLE_GATE_FRAGS,	/* as RECEIVE, with all but the Ethernet header in page fragments */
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
	ROLE_SOLICIT,		/* about to ask for this packet's next hop */
	ROLE_RESOLVE,		/* may answer such a request, or a handshake from the peer in argument 0 */
	ROLE_XDP,		/* about to run an XDP program on it */
	ROLE_UPCALL,		/* about to be copied to a program, which may send it back */
	ROLE_GATE_RETURNED,	/* a whole frame from that program, with no device yet */
	ROLE_GATE_HANDSHAKE,	/* a WireGuard message for the peer in argument 0, with no headers yet */
	ROLE_DRIVER_FREE,	/* a driver lets go of it, and it may be freed only later */
	ROLE_NO_SKB,		/* takes no skb */
	ROLE_RESCAN,		/* takes no skb, and tells the collector that the host has changed */
	ROLE_EVIDENCE,		/* only in SET_ROLES: some target has evidence, beside its role */
};

/* A function's metadata is its attach cookie. These are the first bit of each part. */
enum cookie {
	COOKIE_FUNCTION = 0,
	COOKIE_POSITION = 16,
	COOKIE_ROLE = 20,
	COOKIE_OTHER = 25,	/* a second skb's position plus 1, or 0 */
	COOKIE_INDIRECT = 28,	/* the argument points to the skb's address */
	COOKIE_RETURN,		/* its return is probed */
	COOKIE_ALWAYS,		/* a hint of 0 for that argument does not settle it */
	COOKIE_RESULT,		/* what it returns is evidence */
	COOKIE_EVIDENCE,	/* the number of its first evidence, or 0. For --uprobe, the function's size */
};

/* A bit in the number of a function that runs for each firewall rule, and the hops after which it gets none. */
enum rule_hops { FOR_EACH_RULE = 0x8000, LONG_PATH = 512 };

/* In the cookie of the second program on the drop tracepoint. */
enum drop_flag { DROP_STANDS_IN = 1 << COOKIE_POSITION };

/* For a function that connects or sends, the cookie's position says how it is called. */
enum call_flag { CALL_HAS_SOCKET = 1, CALL_HAS_MESSAGE = 2, CALL_IS_HOOK = 4 };

#define COOKIE_PART(cookie, part, next) ((cookie) >> COOKIE_##part & ((1 << (COOKIE_##next - COOKIE_##part)) - 1))
#define FUNCTION_OF(cookie) COOKIE_PART(cookie, FUNCTION, POSITION)
#define POSITION_OF(cookie) COOKIE_PART(cookie, POSITION, ROLE)
#define ROLE_OF(cookie) COOKIE_PART(cookie, ROLE, OTHER)
#define OTHER_OF(cookie) COOKIE_PART(cookie, OTHER, INDIRECT)
#define HAS_FLAG(cookie, flag) ((cookie) & 1ULL << COOKIE_##flag)

#define HAS_ROLES(mask) (SETTING(ROLES) & (mask))
#define ROLE_BIT(name) (1U << ROLE_##name)

/* Even code that is switched off loads slowly. So there are programs for what modules do, and for all but the filter. */
enum role_set {
	SMALL_ROLES = ROLE_BIT(PLAIN) | ROLE_BIT(PASSIVE) | ROLE_BIT(NFT_CHAIN) | ROLE_BIT(NFT_EXPRESSION) |
		      ROLE_BIT(XTABLES) | ROLE_BIT(ANSWER) | ROLE_BIT(XDP) | ROLE_BIT(EVIDENCE),
	MIDDLE_ROLES = SMALL_ROLES | ROLE_BIT(COPY) | ROLE_BIT(FRAGMENT) | ROLE_BIT(SEGMENT) | ROLE_BIT(REASSEMBLE) |
		       ROLE_BIT(COALESCE) | ROLE_BIT(GRO) | ROLE_BIT(SOCKET) | ROLE_BIT(READ) | ROLE_BIT(SOLICIT) |
		       ROLE_BIT(RESOLVE) | ROLE_BIT(DRIVER_FREE),
};
