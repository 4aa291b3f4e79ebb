/* SPDX-License-Identifier: GPL-2.0-only */
/* What `pktrace watch` counts drops by. */
#pragma once

#include "helpers.h"

enum kind_limit {
	MAX_KINDS = 2048,
	MAX_PLACES = 1024,
	MAX_SERVICES = 8192,
	RESAMPLE_SECONDS = 5,	/* after such a pause, a kind's next drop may have another cause */
	MAX_PORTS = 8,		/* new kinds for one address, before the rest count as one */
	MAX_ADDRESSES = 32,	/* the same for addresses in one place */
};

enum breadth { BREADTH_SERVICE, BREADTH_ADDRESS, BREADTH_PLACE };

/* The service is the packet's destination, or the source of a reply, whose destination port is new each time. */
struct drop_kind {
	u64 location, netns_cookie;
	u32 reason, ifindex;
	u8 address[16], called_address[16];	/* the service as dropped, and as it was before NAT */
	u16 port, called_port;
	u16 type;
	u8 protocol, is_reply, breadth;
	u8 message;		/* TCP's flags, or ICMP's type or ARP's operation */
	u8 has_payload, pkt_type;
	u32 unused;
};

struct drop_tally {
	u64 drops;
	u64 sample;		/* the id of the log that was sent of one of them, or 0 */
	u64 narrower;		/* kinds that were added below this one */
	u64 time;		/* of the last */
};

/* One that the host has or uses. */
struct service_key { u8 address[16]; u16 port; u8 protocol, unused; };
