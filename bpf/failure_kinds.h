/* SPDX-License-Identifier: GPL-2.0-only */
/* What `pktrace watch` counts the failures of sockets by. */
#pragma once

#include "kinds.h"

enum failure_limit {
	MAX_FAILURE_KINDS = 2048,
	MAX_FAILURE_PLACES = 512,
	LOSS_SLOTS = 16384,
	CONNECT_SLOTS = 4096,
	CONNECT_STRIDE = 61,
};

/* All that decides whether a failure is harmless is in here, so a harmless one hides no other. */
struct failure_kind {
	u64 netns_cookie;
	u8 address[16];		/* the server's end, as in a service_key */
	u16 port;
	u8 protocol, reserved;
	u32 shape;
	u8 what, breadth;
	u8 icmp_type, icmp_code;
	u32 unused;
};

struct failure_tally {
	u64 failures;
	u64 time;		/* of the last, or of its making */
	u64 sampled;		/* a time, or 0 */
	u64 narrower;		/* kinds that were added below this one */
};

/* A dropped packet, by a number that its socket knows too and that NAT leaves alone. The rest is as in its kind. */
struct loss {
	u64 time, first;	/* a retransmission has the same number */
	u64 location, netns_cookie;
	u32 number, reason, netns;
	u8 protocol, message;
	u8 is_acknowledgement;	/* the number is that, and not its own */
	u8 unused;
};

/* A process's latest TCP connect to a port over one IP version. `failure` is 0 unless it has failed. */
struct attempt { u64 time; u32 pid; u16 port; u8 failure, unused; };
