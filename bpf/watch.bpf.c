// SPDX-License-Identifier: GPL-2.0-only
/* The entry of `pktrace watch`. It is an object of its own, so that a trace does not have to load it. */
#include "described.h"
#include "query.h"
#include "watch.h"

char LICENSE[] SEC("license") = "GPL";

TEMPLATE int on_drop(u64 *ctx)
{
	watch_drop(ctx[0], ctx[1], ctx[2], FUNCTION_OF(SETTING(COOKIE)));
	return 0;
}
