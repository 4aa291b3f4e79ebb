/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The few numbers that are read from a payload: an HTTP/1 status, a fatal TLS alert in the clear, and DHCP's
 * message type. Any program can send any bytes, so a number counts only where all around it has the right form.
 */
#pragma once

#include "frame.h"
#include "log.h"

#define NO_CODE -1
#define WORD(a, b, c, d) ((u32)(a) | (b) << 8 | (c) << 16 | (u32)(d) << 24)

#define STATUS_LINE_SIZE 13	/* "HTTP/1.1 200 " */

#define TLS_CHANGE_CIPHER_SPEC 20
#define TLS_CHANGE_CIPHER_SPEC_SIZE 6
#define TLS_ALERT 21
#define TLS_ALERT_SIZE 7	/* an encrypted one is longer */
#define TLS_FATAL 2

#define PORT_DHCP_SERVER 67
#define PORT_DHCP_CLIENT 68
#define DHCP_COOKIE_AT 236
#define DHCP_COOKIE WORD(99, 130, 83, 99)
#define DHCP_OPTIONS_SIZE 312	/* with the cookie; what every client must be able to take */
#define DHCP_OPTIONS_MAX 32
#define DHCP_PAD 0
#define DHCP_MESSAGE_TYPE 53
#define DHCP_END 255

#define CHECKSUM_PARTIAL 3

/* Of the segment's data, which begins at frame[at]. */
GLOBAL int http_status(struct scratch *scratch, u32 at)
{
	if (!scratch || at + STATUS_LINE_SIZE > scratch->view.captured)
		return NO_CODE;
	struct view *view = &scratch->view;

	if (RAW(u32, view, at) != WORD('H', 'T', 'T', 'P') || (RAW(u32, view, at + 4) | 1 << 24) != WORD('/', '1', '.', '1'))
		return NO_CODE;
	if (BYTE(view, at + 8) != ' ' || (BYTE(view, at + 12) != ' ' && BYTE(view, at + 12) != '\r'))
		return NO_CODE;
	u32 hundreds = BYTE(view, at + 9) - '0', tens = BYTE(view, at + 10) - '0', ones = BYTE(view, at + 11) - '0';

	return hundreds - 1 < 5 && tens < 10 && ones < 10 ? (int)(100 * hundreds + 10 * tens + ones) : NO_CODE;
}

INLINE bool is_tls_record(struct view *view, u32 at, u32 type, u32 size)
{
	return BYTE(view, at) == type && BYTE(view, at + 1) == 3 && BYTE(view, at + 2) <= 4 && BIG16(view, at + 3) == size - 5;
}

/* Nothing follows a fatal alert. TLS 1.3 may put a dummy record before it, for middleboxes. */
GLOBAL int tls_alert(struct scratch *scratch, u32 at)
{
	if (!scratch || scratch->view.length > scratch->view.captured)
		return NO_CODE;
	struct view *view = &scratch->view;

	if (is_tls_record(view, at, TLS_CHANGE_CIPHER_SPEC, TLS_CHANGE_CIPHER_SPEC_SIZE))
		at += TLS_CHANGE_CIPHER_SPEC_SIZE;
	if (at + TLS_ALERT_SIZE != view->length || !is_tls_record(view, at, TLS_ALERT, TLS_ALERT_SIZE))
		return NO_CODE;
	return BYTE(view, at + 5) == TLS_FATAL ? BYTE(view, at + 6) : NO_CODE;
}

/* Where the option at frame[at] ends. The same place if it is the message type or the last. */
GLOBAL int skip_dhcp_option(struct scratch *scratch, u32 at)
{
	if (!scratch)
		return at;
	u32 option = BYTE(&scratch->view, at);

	if (option == DHCP_MESSAGE_TYPE || option == DHCP_END)
		return at;
	return option == DHCP_PAD ? at + 1 : at + 2 + BYTE(&scratch->view, at + 1);
}

INLINE bool is_dhcp_port(u32 port)
{
	return port == PORT_DHCP_SERVER || port == PORT_DHCP_CLIENT;
}

/* The options lie beyond what the view has, so they are copied to their place in it. */
GLOBAL int dhcp_type(struct scratch *scratch, u64 skb)
{
	if (!scratch)
		return NO_CODE;
	struct view *view = &scratch->view;
	u32 at = scratch->layers.end + DHCP_COOKIE_AT, operation = BYTE(view, scratch->layers.end);

	if (at + 7 > view->length || operation - 1 > 1)
		return NO_CODE;
	u64 rest = view->length - at, start = GET(sk_buff, skb, data) + GET(sk_buff, skb, len) - rest;
	u32 end = at + copy_packet(scratch, skb, at, start, min(rest, DHCP_OPTIONS_SIZE));

	if (RAW(u32, view, at) != DHCP_COOKIE)
		return NO_CODE;
	at += 4;
#pragma nounroll
	for (int options = 0; options < DHCP_OPTIONS_MAX; options++) {
		u32 next = skip_dhcp_option(scratch, at);

		if (next == at)
			break;
		at = next;
	}
	return at + 3 <= end && BIG16(view, at) == (DHCP_MESSAGE_TYPE << 8 | 1) ? BYTE(view, at + 2) : NO_CODE;
}

GLOBAL int add_code(struct log *log, u32 kind, int value)
{
	if (!log || value == NO_CODE)
		return false;
	struct code_note *note = ADD_NOTE(log, code_note, NOTE_CODE);

	note->kind = kind;
	note->value = value;
	return true;
}

/* After parse_layers of a packet with ports. Only the start of a turn can be that of a response, and not of its body. */
INLINE void note_code(struct log *log, struct scratch *scratch, u64 skb, bool starts_a_turn)
{
	struct layers *layers = &scratch->layers;
	struct view *view = &scratch->view;

	if (view->length <= layers->end)
		return;
	if (layers->protocol == IPPROTO_TCP) {
		if (!starts_a_turn || !add_code(log, CODE_HTTP_STATUS, http_status(scratch, layers->end)))
			add_code(log, CODE_TLS_ALERT, tls_alert(scratch, layers->end));
	} else if (layers->protocol == IPPROTO_UDP && layers->type == ETH_P_IP &&
		   is_dhcp_port(BIG16(view, layers->transport)) && is_dhcp_port(BIG16(view, layers->transport + 2))) {
		add_code(log, CODE_DHCP, dhcp_type(scratch, skb));
	}
}

struct net_device___link { void *rtnl_link_ops; } __attribute__((preserve_access_index));
struct rtnl_link_ops___kind { void *kind; } __attribute__((preserve_access_index));

/* A card finishes a checksum that was left to it. A tap or a veth hands the packet on as it is. */
GLOBAL int is_for_dhcp_through_software(u64 skb)
{
	u64 ip = GET(sk_buff, skb, head) + GET(sk_buff, skb, network_header);

	if (PEEK(u8, ip + 9) != IPPROTO_UDP || PEEK(u8, ip) != 0x45 || PEEK(u16, ip + 22) != swap16(PORT_DHCP_CLIENT))
		return false;
	u64 operations = GET(net_device___link, GET(sk_buff, skb, dev), rtnl_link_ops);
	u32 kind = PEEK(u32, GET(rtnl_link_ops___kind, operations, kind));

	return kind == WORD('t', 'u', 'n', 0) || kind == WORD('v', 'e', 't', 'h');
}

/* Only a DHCP client minds, because it reads from a packet socket and checks the sum itself. */
INLINE void note_checksum(struct log *log, u64 skb)
{
	if (!log->is_in_stream && GET_BITS(sk_buff, skb, ip_summed) == CHECKSUM_PARTIAL && is_for_dhcp_through_software(skb))
		note_link(log, NOTE_UNFINISHED, 0);
}
