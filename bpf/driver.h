/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Whether a network card's driver sent a packet or dropped it.
 *
 * Drivers free both with either of the kernel's functions. What tells them apart is when: a packet that is
 * refused is freed in the very call that offers it, and one that was sent only after that call or beside it.
 */
#pragma once

#include "machine.h"

#define LINK_STATE_MASK 5	/* of net_device.state: started, and no carrier */
#define LINK_WORKS 1
#define NETDEV_TX_BUSY 0x10

/* A virtual device hangs on no bus. */
INLINE bool is_card(u64 dev)
{
	return GET(net_device, dev, dev.parent);
}

INLINE void offer_to_driver(struct log *log, u64 dev)
{
	log->driver = DRIVER_NONE;
	if (is_card(dev)) {
		log->driver = DRIVER_OFFERED;
		log->offering_task = bpf_get_current_task();
	}
}

/* Another CPU may be ending the log by now, so this records no hop. */
INLINE void return_from_driver(struct log *log, u32 result)
{
	if (!log || log->offering_task != bpf_get_current_task())
		return;
	ONCE(log->offering_task) = 0;
	if (result == NETDEV_TX_BUSY)	/* it goes back to its queue */
		log->driver = DRIVER_NONE;
}

/* Where the driver lets go of it. The kernel may do the freeing later. */
INLINE void leave_driver(struct log *log)
{
	if (unlikely(log->driver == DRIVER_OFFERED)) {
		int count = preempt_count();
		bool is_beside = log->offering_task != bpf_get_current_task() || (count != -1 && count & IN_HARD_INTERRUPT);

		log->driver = is_beside ? DRIVER_SENT : DRIVER_FREED_AT_ONCE;
	}
}

/* For the drop tracepoint. A driver also empties its ring when the link goes. */
INLINE bool was_sent(struct log *log, u64 skb, u32 reason)
{
	leave_driver(log);
	if (log->driver != DRIVER_SENT || reason != SETTING(NO_REASON))
		return false;
	if ((GET(net_device, GET(sk_buff, skb, dev), state) & LINK_STATE_MASK) != LINK_WORKS)
		log->driver = DRIVER_FLUSHED;
	return log->driver == DRIVER_SENT;
}

/* For a drop whose path is not known. */
INLINE bool may_have_been_sent(u64 skb, u32 reason)
{
	u64 dev = GET(sk_buff, skb, dev);

	return reason == SETTING(NO_REASON) && is_card(dev) && namespace_of_device(dev);
}
