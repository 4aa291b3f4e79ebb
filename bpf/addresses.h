/* SPDX-License-Identifier: GPL-2.0-only */
/* --pid: which namespace has an address, so that a packet for a listener is known while it is still in another. */
#pragma once

#include "awaited.h"

#define ADDRESSES_READ 16	/* of a device, in each family */
#define DEVICES_READ 32

/* Along a device's addresses. IPv6 keeps them in a ring, whose head is `end`. */
struct address_walk { u64 link, end; u32 address[4]; };

INLINE u64 cookie_of_namespace(u64 net)
{
	return GET(net, net, net_cookie);
}

INLINE bool is_loopback(const u32 *address, u32 family)
{
	return family == AF_INET ? (u8)address[0] == 127 : !(address[0] | address[1] | address[2]) && address[3] == 1 << 24;
}

INLINE struct address_walk addresses_of(u64 dev, u32 family)
{
	if (family == AF_INET)
		return (struct address_walk){ .link = GET(in_device, GET(net_device, dev, ip_ptr), ifa_list) };
	u64 head = ADDRESS(inet6_dev, GET(net_device, dev, ip6_ptr), addr_list);

	return (struct address_walk){ .link = PEEK(u64, head), .end = head };
}

GLOBAL int next_address(struct address_walk *walk)
{
	if (!SETTING(PROCESSES) || !walk || !walk->link || walk->link == walk->end)
		return false;
	if (!walk->end) {
		walk->address[0] = GET(in_ifaddr, walk->link, ifa_local);
		walk->link = GET(in_ifaddr, walk->link, ifa_next);
	} else if (FIELD_EXISTS(inet6_ifaddr, if_list)) {
		copy_from(walk->address, 16, ADDRESS(inet6_ifaddr, walk->link - FIELD_INFO(inet6_ifaddr, if_list, 0), addr));
		walk->link = PEEK(u64, walk->link);
	}
	return true;
}

/* Of the destination. 0 if it is not known, or if several namespaces have had it. */
INLINE u64 home_of_address(struct tuple *tuple)
{
	u64 key = hash_of_end(tuple->destination, tuple->family), *home = bpf_map_lookup_elem(&homes, &key);

	return home ? *home : 0;
}

GLOBAL int note_address(struct address_walk *walk, u32 family, u64 home)
{
	if (!walk || is_loopback(walk->address, family))
		return 0;
	u64 key = hash_of_end(walk->address, family), *known = bpf_map_lookup_elem(&homes, &key);

	if (!known)
		bpf_map_update_elem(&homes, &key, &home, 0);
	else if (*known != home)
		*known = 0;
	return 0;
}

GLOBAL int note_addresses_of_device(u64 dev, u32 family, u64 home)
{
	struct address_walk walk = addresses_of(dev, family);

#pragma nounroll
	for (int count = 0; count < ADDRESSES_READ && next_address(&walk); count++)
		note_address(&walk, family, home);
	return 0;
}

GLOBAL int note_addresses(u64 net)
{
	u64 head = ADDRESS(net, net, dev_base_head), link = PEEK(u64, head), home = cookie_of_namespace(net);

#pragma nounroll
	for (int count = 0; count < DEVICES_READ && link && link != head; count++) {
		u64 dev = link - FIELD_INFO(net_device, dev_list, 0);

		note_addresses_of_device(dev, AF_INET, home);
		note_addresses_of_device(dev, AF_INET6, home);
		link = PEEK(u64, link);
	}
	return 0;
}
