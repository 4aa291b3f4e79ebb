/* SPDX-License-Identifier: GPL-2.0-only */
/* Counts the failures of sockets by kind, and sends a few of each. A healthy connection passes none of these hooks. */
#pragma once

#include "failure_sockets.h"
#include "losses.h"
#include "watch.h"

#define ETIMEDOUT 110
#define EMSGSIZE 90
#define EACCES 13
#define ENETUNREACH 101
#define EHOSTUNREACH 113
#define O_NONBLOCK 0x800
#define PATIENCE_NS (900 * MS)	/* a shorter wait is no failure */
#define RESAMPLE_NS (2000 * MS)
#define SAMPLE_COST_NS (200 * MS)	/* beside those that stand out, 5 are sent in a second */
#define SAMPLE_BURST_NS (12000 * MS)
#define AT_ONCE_NS (250 * MS)
#define CLAIM_SLOTS 1024

/* `number` is the sequence number at which it stands still. `sent` is how long it had waited when it was last sent. */
struct wait { u64 since, sent; u32 number, is_counted; };
struct icmp_error { u64 time; u8 router[16]; u32 number; u16 port; u8 type, code; };
struct failure_sample { struct failure_event event; struct failure_kind kind; };

MAP(failure_kinds, BPF_MAP_TYPE_HASH, MAX_FAILURE_KINDS, 0, struct failure_kind, struct failure_tally);
MAP(failure_places, BPF_MAP_TYPE_HASH, MAX_FAILURE_PLACES, 0, struct failure_kind, struct failure_tally);
MAP(harmless_failures, BPF_MAP_TYPE_HASH, MAX_FAILURE_KINDS + MAX_FAILURE_PLACES, 0, struct failure_kind, u8);
MAP(waits, BPF_MAP_TYPE_LRU_HASH, 4096, 0, u64, struct wait);		/* by socket */
MAP(icmp_errors, BPF_MAP_TYPE_PERCPU_ARRAY, 1, 0, u32, struct icmp_error);	/* the one that is being delivered */
/* Where both ends are on this host, the one that knows more claims the failure, by its sequence number. */
MAP(claims, BPF_MAP_TYPE_ARRAY, 2 * CLAIM_SLOTS, 0, u32, u32);
MAP(samples_paid, BPF_MAP_TYPE_ARRAY, 1, 0, u32, u64);			/* a time */

/* Apart from the drops', so that neither floods the other. */
struct {
	int (*type)[BPF_MAP_TYPE_RINGBUF];
	int (*max_entries)[4096];
} failure_ring SEC(".maps");

/* A window's claim must last from one probe to the next, so the many resets cannot take its slot. */
enum claimed { A_RESET, A_WINDOW };

INLINE u32 *claim_at(enum claimed what, u32 number)
{
	u32 slot = what * CLAIM_SLOTS + number % CLAIM_SLOTS;

	return bpf_map_lookup_elem(&claims, &slot);
}

INLINE void claim(enum claimed what, u32 number)
{
	u32 *slot = claim_at(what, number);

	if (slot)
		*slot = number;
}

INLINE bool is_claimed(enum claimed what, u32 number)
{
	u32 *slot = claim_at(what, number);

	return slot && number && *slot == number;
}

INLINE struct failure_tally *failure_tally_in(void *table, struct failure_kind *kind, u64 now)
{
	struct failure_tally *tally = bpf_map_lookup_elem(table, kind), none = { .time = now };

	if (tally)
		return tally;
	bpf_map_update_elem(table, kind, &none, BPF_NOEXIST);
	return bpf_map_lookup_elem(table, kind);
}

/*
 * As for drops, a kind that has many new ones below it takes in the rest. `kind` becomes the one that counts it.
 * `stands_out` is set for a new one that no flood may hide: that of a real service, or the first of its place.
 */
INLINE struct failure_tally *failure_tally_of(struct failure_kind *kind, u64 now, bool *stands_out)
{
	struct failure_tally *tally = bpf_map_lookup_elem(&failure_kinds, kind), *wider;

	if (tally)
		return tally;
	if (bpf_map_lookup_elem(&services, kind->address) && (tally = failure_tally_in(&failure_kinds, kind, now))) {
		*stands_out = true;
		return tally;
	}
	u16 port = kind->port;

	kind->breadth = BREADTH_ADDRESS, kind->port = 0;
	if (!(wider = bpf_map_lookup_elem(&failure_kinds, kind))) {
		struct failure_kind place = *kind;

		place.breadth = BREADTH_PLACE;
		__builtin_memset(place.address, 0, sizeof(place.address));
		tally = failure_tally_in(&failure_places, &place, now);
		if (!tally || tally->narrower >= MAX_ADDRESSES || !(wider = failure_tally_in(&failure_kinds, kind, now))) {
			*kind = place;
			return tally;
		}
		*stands_out = !tally->narrower;
		__sync_fetch_and_add(&tally->narrower, 1);
	}
	if (wider->narrower < MAX_PORTS) {
		__sync_fetch_and_add(&wider->narrower, 1);
		kind->breadth = BREADTH_SERVICE, kind->port = port;
		if ((tally = failure_tally_in(&failure_kinds, kind, now)))
			return tally;
		kind->breadth = BREADTH_ADDRESS, kind->port = 0;
	}
	return wider;
}

INLINE bool pay_for_sample(u64 now)
{
	u32 zero = 0;
	u64 *paid = bpf_map_lookup_elem(&samples_paid, &zero);

	if (!paid || *paid > now + SAMPLE_BURST_NS)
		return false;
	*paid = (*paid > now ? *paid : now) + SAMPLE_COST_NS;
	return true;
}

/* With a count of 0, a known failure goes on. Returns whether the event is to be sent. */
GLOBAL int count_failure(struct failure_sample *sample, u32 count)
{
	if (!sample)
		return false;
	struct failure_event *event = &sample->event;
	bool is_server = event->shape & SHAPE_SERVER;
	struct failure_kind kind = {
		.netns_cookie = event->netns_cookie, .shape = event->shape, .what = event->what,
		.port = is_server ? event->port : event->peer_port, .protocol = event->protocol,
		.icmp_type = event->icmp_type, .icmp_code = event->icmp_code,
	};
	u64 now = event->time, *address = (u64 *)(is_server ? event->address : event->peer_address);

	((u64 *)kind.address)[0] = address[0], ((u64 *)kind.address)[1] = address[1];
	bool stands_out = false;
	struct failure_tally *tally = failure_tally_of(&kind, now, &stands_out);

	if (!tally) {
		COUNT(unclassified_failures, count);
		return false;
	}
	__sync_fetch_and_add(&tally->failures, count);
	tally->time = now;
	sample->kind = kind;
	if (!count)
		return false;
	if (tally->sampled && ((s64)(now - tally->sampled) < (s64)RESAMPLE_NS || bpf_map_lookup_elem(&harmless_failures, &kind)))
		return false;
	if (!stands_out && !pay_for_sample(now))
		return false;
	tally->sampled = now;
	return true;
}

INLINE void send_failure(struct failure_sample *sample, u64 sk)
{
	read_details(&sample->event, sk);
	bpf_ringbuf_output(&failure_ring, sample, sizeof(*sample), BPF_RB_FORCE_WAKEUP);
}

/* NULL if it has no peer, or the filter does not pick it. `called` is an address that it never got as its peer. */
INLINE struct failure_sample *begin_failure(struct scratch *scratch, u64 sk, enum failure what, struct endpoint *called)
{
	struct failure_sample *sample = __builtin_assume_aligned(scratch->detail.data, 8);
	struct failure_event *event = &sample->event;

	__builtin_memset(sample, 0, sizeof(*sample));
	event->kind = EVENT_FAILURE, event->what = what;
	event->time = bpf_ktime_get_ns();
	if (!read_ends(event, sk) && !called)
		return NULL;
	if (called) {
		event->peer_port = swap16(called->port), event->family = called->family;
		__builtin_memset(event->peer_address, 0, sizeof(event->peer_address));
		if (called->family == AF_INET6)
			__builtin_memcpy(event->peer_address, called->ipv6, sizeof(called->ipv6));
		else
			__builtin_memcpy(event->peer_address, &called->ipv4, sizeof(called->ipv4));
	}
	if (event->protocol == IPPROTO_TCP)
		read_connection(event, sk);
	else if (event->protocol != IPPROTO_UDP)
		return NULL;
	if (what != FAILURE_TIMEOUT)
		note_failed_attempt(event, sk);
	return !SETTING(HAS_FILTER) || socket_matches(scratch, event, sk) ? sample : NULL;
}

/* A kernel answers a segment that it has no connection for, and drops it. */
INLINE void find_answerer(struct failure_event *event, u32 number)
{
	struct loss *loss = loss_slot(number);

	if (loss && loss->number == number && !loss->is_acknowledgement && event->time - loss->time < AT_ONCE_NS) {
		event->shape |= SHAPE_ANSWERED_HERE;
		event->answerer = loss->netns;
		event->answerer_cookie = loss->netns_cookie;
	}
}

/* False if the socket's error is not that of the ICMP error which this CPU is delivering. */
INLINE bool take_icmp_error(struct failure_event *event)
{
	u32 zero = 0;
	struct icmp_error *error = bpf_map_lookup_elem(&icmp_errors, &zero);

	if (!error || error->port != event->port || event->time - error->time >= AT_ONCE_NS)
		return false;
	error->time = 0;
	event->icmp_type = error->type, event->icmp_code = error->code;
	__builtin_memcpy(event->router, error->router, sizeof(event->router));
	if (event->protocol == IPPROTO_UDP)
		event->oldest = event->next = event->expected = error->number;
	return true;
}

/* For a failure that happens at once. */
GLOBAL int note_failure(u64 sk, u32 what)
{
	struct scratch *scratch = claim_scratch();

	if (!scratch)
		return 0;
	struct failure_sample *sample = begin_failure(scratch, sk, what, NULL);

	if (sample && (what != FAILURE_ICMP || take_icmp_error(&sample->event))) {
		struct failure_event *event = &sample->event;

		if (what == FAILURE_RESET_SENT) {
			claim(A_RESET, event->next);
			event->shape |= sending_task(sk) ? SHAPE_BY_A_PROCESS : 0;
		} else if (what == FAILURE_RESET_RECEIVED) {
			find_answerer(event, event->oldest - (event->shape & SHAPE_KEEPALIVE ? 1 : 0));
		}
		if (count_failure(sample, 1))
			send_failure(sample, sk);
	}
	release_scratch(scratch);
	return 0;
}

/* The kernel calls nothing more for a connect without a route, so only the result shows it. */
INLINE void watch_connect(int error)
{
	if (error != ENETUNREACH && error != EHOSTUNREACH && error != EACCES)
		return;
	struct connect *connect = take_connect();
	struct scratch *scratch = connect ? claim_scratch() : NULL;

	if (!connect || !scratch)
		return;
	struct failure_sample *sample = begin_failure(scratch, connect->sk, FAILURE_NO_ROUTE, &connect->called);

	/* A datagram socket also gets EACCES for a broadcast address. */
	if (sample && (error != EACCES || sample->event.protocol == IPPROTO_TCP)) {
		sample->event.error = error;
		if (sample->event.protocol == IPPROTO_UDP &&
		    !(GET(file, GET(socket, GET(sock, connect->sk, sk_socket), file), f_flags) & O_NONBLOCK))
			sample->event.shape |= SHAPE_BLOCKING;
		if (count_failure(sample, 1))
			send_failure(sample, connect->sk);
	}
	release_scratch(scratch);
}

/*
 * It has stood at that sequence number for `waited`, if this is the first that is heard of it. It counts once, when it
 * has lasted, and one that was sent is sent again each time that the wait has doubled.
 */
GLOBAL int note_wait(u64 sk, u32 what, u32 number, u64 waited, u32 has_given_up)
{
	u64 now = bpf_ktime_get_ns();
	struct wait *wait = bpf_map_lookup_elem(&waits, &sk), fresh = { .since = now - waited, .number = number };

	if (!wait || wait->number != number) {
		bpf_map_update_elem(&waits, &sk, &fresh, 0);
		if (!(wait = bpf_map_lookup_elem(&waits, &sk)))
			return 0;
	}
	waited = now - wait->since;
	struct scratch *scratch = waited >= PATIENCE_NS || has_given_up ? claim_scratch() : NULL;

	if (!scratch)
		return 0;
	struct failure_sample *sample = begin_failure(scratch, sk, what, NULL);

	if (sample) {
		sample->event.waited = waited;
		sample->event.shape &= ~(SHAPE_SLOW | SHAPE_IDLE);	/* it stays one kind while it lasts */
		if (count_failure(sample, !wait->is_counted) || (wait->sent && waited >= 2 * wait->sent)) {
			wait->sent = waited;
			send_failure(sample, sk);
		}
		wait->is_counted = true;
	}
	release_scratch(scratch);
	return 0;
}

INLINE void watch_timeout(u64 sk, bool has_given_up)
{
	u32 oldest = GET(tcp_sock, sk, snd_una);

	if (oldest != (u32)GET(tcp_sock, sk, snd_nxt))
		note_wait(sk, FAILURE_TIMEOUT, oldest, GET(inet_connection_sock, sk, icsk_rto) * SETTING(JIFFY_NS), has_given_up);
}

/* An ACK has come after a time-out. */
INLINE void watch_recovery(u64 sk)
{
	struct wait *wait = bpf_map_lookup_elem(&waits, &sk);

	if (!wait || !wait->sent || wait->number == (u32)GET(tcp_sock, sk, snd_una))
		return;
	u64 began = wait->since;
	struct scratch *scratch = claim_scratch();

	bpf_map_delete_elem(&waits, &sk);
	if (!scratch)
		return;
	struct failure_sample *sample = begin_failure(scratch, sk, FAILURE_RECOVERED, NULL);

	if (sample) {
		sample->event.waited = sample->event.time - began;
		send_failure(sample, sk);
	}
	release_scratch(scratch);
}

/* The timer also runs when the host itself has refused a segment. */
INLINE void watch_window_probe(u64 sk)
{
	u32 oldest = GET(tcp_sock, sk, snd_una);

	if (!GET(tcp_sock, sk, snd_wnd) && !is_claimed(A_WINDOW, oldest))
		note_wait(sk, FAILURE_PEERS_WINDOW, oldest, since(bpf_jiffies64(), GET(tcp_sock, sk, lsndtime)), false);
}

GLOBAL int is_picked(u64 sk)
{
	struct scratch *scratch = claim_scratch();

	if (!scratch)
		return false;
	bool matches = begin_failure(scratch, sk, FAILURE_OWN_WINDOW, NULL);

	release_scratch(scratch);
	return matches;
}

/* It answers a segment outside its window, as the peer's probe of a closed one is. */
INLINE void watch_own_window(u64 sk)
{
	if (GET(tcp_sock, sk, rcv_wnd) || (SETTING(HAS_FILTER) && !is_picked(sk)))
		return;
	u32 expected = GET(tcp_sock, sk, rcv_nxt);

	claim(A_WINDOW, expected);
	note_wait(sk, FAILURE_OWN_WINDOW, expected, since(bpf_jiffies64(), GET(inet_connection_sock, sk, icsk_ack.lrcvtime)), false);
}

/* The skb's data is the quoted packet. The socket that it is for is found later. */
INLINE void watch_icmp_error(u64 skb)
{
	u32 zero = 0;
	struct icmp_error *error = bpf_map_lookup_elem(&icmp_errors, &zero);
	u64 head = GET(sk_buff, skb, head), quoted = GET(sk_buff, skb, data);
	u64 ip = head + GET(sk_buff, skb, network_header), icmp = head + GET(sk_buff, skb, transport_header);
	bool is_ipv6 = PEEK(u8, ip) >> 4 == 6;
	u64 transport = quoted + (is_ipv6 ? 40 : 4 * (PEEK(u8, quoted) & 15));

	if (!error)
		return;
	*error = (struct icmp_error){ .time = bpf_ktime_get_ns(), .type = PEEK(u8, icmp), .code = PEEK(u8, icmp + 1) };
	if (is_ipv6)
		copy_from(error->router, 16, ip + 8);
	else
		copy_from(error->router, 4, ip + 12);
	error->port = swap16(PEEK(u16, transport));
	error->number = number_of_datagram(error->port, swap16(PEEK(u16, transport + 4)));
}

/* Without an error, it has a timestamp or the end of a zero-copy send to report. A sender adapts to EMSGSIZE. */
INLINE void watch_error(u64 sk)
{
	u32 error = GET(sock, sk, sk_err), zero = 0;

	if (!error || error == EMSGSIZE)
		return;
	struct icmp_error *icmp = bpf_map_lookup_elem(&icmp_errors, &zero);

	if (error == ETIMEDOUT && GET(sock, sk, sk_protocol) == IPPROTO_TCP)
		watch_timeout(sk, true);
	else if (icmp && icmp->time && icmp->port == swap16(GET(inet_sock, sk, inet_sport)))
		note_failure(sk, FAILURE_ICMP);
}
