// SPDX-License-Identifier: GPL-2.0-only
/* The entry of `pktrace watch`. It is an object of its own, so that a trace does not have to load it. */
#include "described.h"
#include "failures.h"
#include "query.h"
#include "watch.h"

char LICENSE[] SEC("license") = "GPL";

TEMPLATE int on_drop(u64 *ctx)
{
	watch_drop(ctx[0], ctx[1], ctx[2], FUNCTION_OF(SETTING(COOKIE)));
	return 0;
}

/* A reset that answers a segment is told by the socket that gets it. */
TEMPLATE int before_reset(void *ctx)
{
	note_failure(REGISTER(ctx, 0), FAILURE_RESET_SENT);
	return 0;
}

TEMPLATE int on_reset_received(u64 *ctx)
{
	if (!is_claimed(A_RESET, GET(tcp_sock, ctx[0], rcv_nxt)))
		note_failure(ctx[0], FAILURE_RESET_RECEIVED);
	return 0;
}

TEMPLATE int on_socket_error(u64 *ctx)
{
	watch_error(ctx[0]);
	return 0;
}

TEMPLATE int before_icmp_error(void *ctx)
{
	watch_icmp_error(REGISTER(ctx, 0));
	return 0;
}

TEMPLATE int before_timeout(void *ctx)
{
	watch_timeout(REGISTER(ctx, 0), false);
	return 0;
}

TEMPLATE int before_recovery(void *ctx)
{
	watch_recovery(REGISTER(ctx, 0));
	return 0;
}

TEMPLATE int before_window_probe(void *ctx)
{
	watch_window_probe(REGISTER(ctx, 0));
	return 0;
}

TEMPLATE int before_duplicate_ack(void *ctx)
{
	watch_own_window(REGISTER(ctx, 0));
	return 0;
}

/* A connect is being undone. If it has a peer and no port, none was free. */
TEMPLATE int before_unbinding(void *ctx)
{
	u64 sk = REGISTER(ctx, 0);

	if (!GET(inet_sock, sk, inet_sport))
		note_failure(sk, FAILURE_NO_PORT);
	return 0;
}

TEMPLATE int before_connect(void *ctx)
{
	remember_connect(REGISTER(ctx, 0), REGISTER(ctx, 1));
	return 0;
}

TEMPLATE int after_connect(void *ctx)
{
	watch_connect(-(int)REGISTER(ctx, RESULT));
	return 0;
}
