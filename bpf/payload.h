/* SPDX-License-Identifier: GPL-2.0-only */
/* The few numbers that are read from a payload. */
#pragma once

#include "frame.h"
#include "log.h"

INLINE void note_code(struct log *log, struct scratch *scratch, u64 skb, bool starts_a_turn)
{
	(void)log, (void)scratch, (void)skb, (void)starts_a_turn;
}

INLINE void note_checksum(struct log *log, u64 skb)
{
	(void)log, (void)skb;
}
