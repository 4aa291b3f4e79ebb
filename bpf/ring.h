/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The ring, and who gets its room. New packets are taken while it is under half full, so that those
 * already followed can end whole. The last eighth is for drops and for what the collector must learn.
 */
#pragma once

#include "records.h"
#include "settings.h"
#include "state.h"

enum room { ROOM_ADMIT = 4, ROOM_ORDINARY = 7, ROOM_ALL = 8 };	/* in eighths */

INLINE bool ring_has(enum room room)
{
	return bpf_ringbuf_query(&ring, BPF_RB_AVAIL_DATA) < room * SETTING(RING_EIGHTH);
}

/* After the news is in place: the collector looks for news after it has said that it sleeps. */
INLINE void wake_collector(void)
{
	if (unlikely(ONCE(shared.asleep))) {
		u64 event = EVENT_WAKE;

		shared.asleep = false;
		bpf_ringbuf_output(&ring, &event, sizeof(event), BPF_RB_FORCE_WAKEUP);
	}
}

/* The collector comes by itself while there is traffic. It is woken only from sleep, or to make room. */
INLINE bool send(const void *event, u64 size, enum room room)
{
	u64 used = bpf_ringbuf_query(&ring, BPF_RB_AVAIL_DATA), eighth = SETTING(RING_EIGHTH);
	u64 wake = used < eighth && used + size + 16 >= eighth ? BPF_RB_FORCE_WAKEUP : BPF_RB_NO_WAKEUP;

	if (used >= room * eighth)
		return false;
	if (bpf_ringbuf_output(&ring, event, size, wake))
		return false;
	wake_collector();
	return true;
}

/* At once: a short-lived process or namespace can be named only while it exists. */
INLINE bool tell_collector(const void *event, u64 size)
{
	return !bpf_ringbuf_output(&ring, event, size, BPF_RB_FORCE_WAKEUP);
}

INLINE bool was_announced(struct seen *seen)
{
	return bpf_map_lookup_elem(&announced, seen);
}

INLINE void announce(struct seen *seen, const void *event, u64 size)
{
	u8 yes = true;

	if (tell_collector(event, size))
		bpf_map_update_elem(&announced, seen, &yes, 0);
}

GLOBAL int announce_namespace(u32 inode, u64 cookie)
{
	struct seen seen = { EVENT_NAMESPACE, cookie, inode, 0 };
	u64 *recent = &shared.recent_namespaces[cookie % RECENT_NAMESPACES];

	if (cookie && *recent == cookie)
		return 0;
	if (was_announced(&seen)) {
		*recent = cookie;
	} else {
		struct namespace_event event = { .kind = EVENT_NAMESPACE, .inode = inode, .cookie = cookie };

		announce(&seen, &event, sizeof(event));
	}
	return 0;
}

/* The kernel names the address: reading all of /proc/kallsyms would cost more than the rest of the start. */
GLOBAL int announce_symbol(u64 address)
{
	static const char format[] = "%pB";
	struct seen seen = { EVENT_SYMBOL, address, 0, 0 };

	if (!was_announced(&seen)) {
		struct symbol_event event = { .kind = EVENT_SYMBOL, .address = address };

		bpf_snprintf(event.name, sizeof(event.name), format, &event.address, sizeof(event.address));
		announce(&seen, &event, sizeof(event));
	}
	return 0;
}
