/* SPDX-License-Identifier: GPL-2.0-only */
/* What a filter sees of a packet. */
#pragma once

#include "helpers.h"

enum view_limit { FRAME_MAX = 2048, FRAME_SLACK = 64 };

struct view {
	u64 skb;	/* 0 for an XDP frame */
	u32 length;	/* of the whole frame, as pcap's `len` */
	u32 captured;	/* valid bytes in `frame`: the filter's reach, or the whole frame if shorter */
	u8 outbound;	/* 1 on the way to a device, 0 on the way from one */
	u8 has_link;	/* 0 while the Ethernet addresses are yet to be chosen: they read as zeros */
	u8 pkt_type;	/* PACKET_HOST, ...; PACKET_OUTGOING if outbound */
	u8 padding;

	/* Filled only for a filter that needs the place. */
	u32 ifindex;	/* 0 while the packet has no device */
	u32 netns;	/* inode; 0 if unknown */
	u32 netns_sets;	/* bit N: the namespace is the filter's Nth named one */
	char dev[16];	/* padded with zeros */

	/* Filled only for a filter that needs the sender. */
	char comm[16];	/* padded with zeros */
	u32 pid;	/* 0 if no local process sent it */
	u32 reserved;

	/*
	 * The packet as an Ethernet frame, whatever link header it really has. VLAN tags, offloaded or
	 * not, are in the frame for a filter that needs them, and absent for any other. The slack lets a
	 * load at any offset below FRAME_MAX pass the verifier.
	 */
	u8 frame[FRAME_MAX + FRAME_SLACK];
};
