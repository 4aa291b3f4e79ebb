/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * What travels through the ring. Recordings hold these bytes, so a layout never changes: add a new kind.
 * The build generates pktrace/abi.py from them: see described.h.
 */
#pragma once

#include "helpers.h"

enum event {
	EVENT_PACKET = 1,
	EVENT_RETURN,
	EVENT_DETAIL,
	EVENT_RULE,
	EVENT_INVOCATION,
	EVENT_FAILURE,
	/* From here on, the collector acts on them. */
	EVENT_NEW_RULE = 16,
	EVENT_NAMESPACE,
	EVENT_SOCKET,
	EVENT_SYMBOL,
	EVENT_RESCAN,
	EVENT_WAKE,
};

enum ending { END_NOT_YET, END_CONSUMED, END_DROPPED, END_FREED, END_REUSED, END_XDP, END_CALL };
enum relation { RELATION_NONE, RELATION_COPY, RELATION_FRAGMENT, RELATION_SEGMENT };

enum packet_flag {
	PACKET_MATCHED = 1,
	PACKET_INCOMPLETE = 2,
	PACKET_INHERITED = 4,	/* the log begins with its parent's */
	PACKET_ASKS = 8,	/* its verdict may put questions to the host, so the collector looks at it first */
	PACKET_PART = 16,	/* more of its log follows */
	/* Followed for context. */
	PACKET_REPLY = 32,	/* it would match once it is translated back, or is an ICMP error about a followed flow */
	PACKET_SOLICITATION = 64,
	PACKET_HANDSHAKE = PACKET_REPLY | PACKET_SOLICITATION,	/* no bit is left, and no packet is both */
	PACKET_RETURNED = 128,	/* a followed packet like it was handed to a program, which has sent this one back */
};

/* Followed by the hops, the notes and the headers. A long path comes in parts, the last with an ending. */
struct packet_event {
	u8 kind, ending, relation, flags;
	u16 hops, notes_size, headers_size;
	u16 first_hop;		/* hops in earlier parts */
	u16 children;
	u16 parent_hop;		/* hops of the parent when this was born */
	u64 id, root, parent;
	u64 time;
};

struct hop {
	u16 function;
	u16 length;		/* the low half; the rest is in the place */
	u32 time;		/* since the part's */
};

enum note_kind {
	NOTE_PLACE = 1,
	NOTE_HEADERS,
	NOTE_SENDER,
	NOTE_READER,
	NOTE_SOCKET,
	NOTE_DROP,
	NOTE_MERGE,
	NOTE_ANSWERS,
	NOTE_ANSWERED,
	NOTE_PROGRAM,
	NOTE_XTABLES,		/* only in format 1 */
	NOTE_EVIDENCE,
	NOTE_RESULT,
	NOTE_SOLICITS,		/* a link to the packet that waits for this solicitation or handshake */
	NOTE_RULE,		/* a link to the rule_event of a rule that translated or queued it */
	NOTE_ENTRIES,
	NOTE_BOUND,		/* a link_note without an id: followed because it is bound for the filter's container */
	NOTE_SKIPPED,		/* a link_note: it may lack hops, and if the id is not 0, its drop may not have been seen */
	NOTE_DRIVER,		/* a link_note whose id is an enum driver */
	NOTE_INJECTED,		/* a link_note without an id: `pktrace fault` has dropped it */
	NOTE_WITHIN,
	NOTE_CODE,
	NOTE_UNFINISHED,	/* a link_note without an id: a device got it with its checksum left to offload */
	NOTE_EXITING,		/* a link_note: its sender was exiting, and the id is the status as wait() gives it */
	NOTE_THROTTLED,
	NOTE_RUN,
	NOTE_VOID,		/* it has been taken back */
	NOTE_OWNED,		/* a link_note without an id: it is of a watched process, in a trace that has others too */
	NOTE_PROGRESS,
};

/* What a network card's driver has done with it. */
enum driver { DRIVER_NONE, DRIVER_OFFERED, DRIVER_SENT, DRIVER_FREED_AT_ONCE, DRIVER_FLUSHED, DRIVER_UNSEEN };

/* A place holds from hop number `hops` on. Any other note is about the hop before that. */
struct note { u8 kind, words; u16 hops; };

struct place_note { struct note note; u32 netns; u64 netns_cookie; char dev[16]; u32 mark; u16 cpu, length_high; };
struct process_note { struct note note; u32 pid; char comm[16]; };
struct link_note { struct note note; u32 unused; u64 id; };
struct within_note { struct note note; u32 function; u64 id; };	/* the call of an application that sent it */
struct program_note { struct note note; u32 result; };
struct xtables_note { struct note note; u8 family, hook; u16 unused; char table[16]; };

/* A number from the payload. */
enum code { CODE_HTTP_STATUS = 1, CODE_TLS_ALERT, CODE_DHCP };
struct code_note { struct note note; u16 kind, value; };
/* In so many periods since it read from this socket, its sender's cgroup used up its CPU time. */
struct throttled_note { struct note note; u32 periods, quota_us, period_us; };

/*
 * An ordinary packet, which also stands for so many others with so much payload. For TCP, all from `since` to its
 * end has been seen, and for the first time.
 */
struct run_note { struct note note; u32 since; u64 bytes; u32 packets, unused; };

#define HEADERS_MAX 184
struct headers_note { struct note note; u32 length; u16 captured; u8 has_link, outbound; u8 frame[HEADERS_MAX + 4]; };

struct socket_note {
	struct note note;
	u32 inode;
	u16 family, type, protocol, port;
	u8 address[16];
	u8 state, accept_queue_full;
	u16 unused;
	u32 pid;
	char comm[16];
};

struct drop_note {
	struct note note;
	u32 reason;
	u64 location;
	u32 mtu;
	short route_error;
	u8 forwarding;		/* bit 0: IPv4, on the device; bit 1: IPv6 */
	u8 unused;
};

/* How far a packet had got, where only its drop is seen. */
struct progress_note {
	struct note note;
	u32 iif;		/* 0 if it was made in this namespace */
	char route_dev[16];	/* empty if it has no route, or one to an error */
	u8 source[16], destination[16];	/* as it came, if its connection is translated */
	u16 source_port, destination_port;
	u8 family;		/* of those, or 0 */
	u8 tracking;		/* 1 more than its enum ip_conntrack_info, or 0 without a connection */
	u8 is_reply, is_on_its_input;
};

/* Followed by the fields' values. Bit N of `readable`: field N has one. */
struct evidence_note { struct note note; u16 number, readable; };
/* What the function at `hop` returned. */
struct result_note { struct note note; u32 hop; u64 value; };

/* The entries of an iptables-legacy table whose counters rose, by their numbers, and that table's size. */
#define MAX_HITS 24
struct entries_note { struct note note; u8 hit_count, translated; u16 unused; u32 entries, size; u16 hits[MAX_HITS]; };

/* A call is named by the low half of its packet's id, and its hop's number. */
struct return_event { u8 kind, unused; u16 hop; u32 id; u64 value, time; };

/* Such a call has returned. */
struct invocation_event { u8 kind, unused[7]; u64 id, value, duration, time; };

enum detail {
	DETAIL_STACK,
	DETAIL_META,
	DETAIL_SKB,
	DETAIL_SHARED_INFO,
	DETAIL_CB,
	DETAIL_CONNTRACK,
	DETAIL_FIELDS,
	DETAIL_FRAME,
	DETAIL_DROP_STACK,
	DETAIL_TCP,
};

#define DETAIL_MAX 4096
struct detail_event { u8 kind, detail; u16 hop; u32 id; u8 data[DETAIL_MAX]; };
struct meta_detail { u32 ifindex, mtu; u16 protocol, pkt_type; };
struct conntrack_detail { u32 state, status; };

/* The socket that sends the packet. Its three times are in jiffies since it was made, and exclude each other. */
struct tcp_detail {
	u32 sending, window_limited, buffer_limited, jiffy_ns;
	u64 max_pacing_rate;	/* bytes in a second */
	u32 rtt_us, min_rtt_us, mss;
	u32 congestion_window, congestion_clamp;	/* in segments */
	u32 window_clamp, route_window;
	u32 send_buffer, receive_buffer;
	u32 most_send_buffer, most_receive_buffer;	/* the last numbers of tcp_wmem and tcp_rmem */
	u8 send_scale, receive_scale;			/* of the peer's window, and of its own */
	u8 locks, nagle;				/* sk_userlocks and nonagle */
	u8 may_scale, tunes_receive_buffer;		/* tcp_window_scaling and tcp_moderate_rcvbuf */
	u16 unused;
	u32 queued;					/* of the send buffer */
};

/* Where no expression was seen to give a verdict: what the base chain's counter says of its policy. */
enum policy { POLICY_NONE, POLICY_WITHOUT_COUNTER, POLICY_COUNTED, POLICY_NOT_REACHED };

/*
 * Followed by the table's name, then each chain's, each with its NUL. `id` is that of the dropped packet, or of
 * a NOTE_RULE. `generation` changes when the rule does: a digest of its bytes, in format 1 the ruleset's number.
 */
struct rule_event { u8 kind, family, hook, policy; u32 generation; u64 id, netns_cookie, handle; };

/* What has befallen a socket, for `pktrace watch`. */
enum failure {
	FAILURE_RESET_SENT = 1,
	FAILURE_RESET_RECEIVED,
	FAILURE_ICMP,
	FAILURE_NO_PORT,
	/* These are waits. */
	FAILURE_TIMEOUT,
	FAILURE_RECOVERED,	/* from a time-out */
	FAILURE_PEERS_WINDOW,
	FAILURE_OWN_WINDOW,
	FAILURE_NO_ROUTE,	/* of a connect, with its errno */
};

/* How its connection stood. */
enum shape {
	SHAPE_SERVER = 1 << 0,
	SHAPE_CONNECTING = 1 << 1,
	SHAPE_HAS_SENT = 1 << 2,	/* data */
	SHAPE_HAS_RECEIVED = 1 << 3,
	SHAPE_SPOKE_LAST = 1 << 4,
	SHAPE_UNACKNOWLEDGED = 1 << 5,
	SHAPE_UNREAD = 1 << 6,
	SHAPE_SENT_FIN = 1 << 7,
	SHAPE_GOT_FIN = 1 << 8,
	SHAPE_ABANDONED = 1 << 9,	/* its process has closed it */
	SHAPE_SLOW = 1 << 10,		/* no data has passed for as long as a slow reply takes */
	SHAPE_IDLE = 1 << 11,		/* or for much longer */
	SHAPE_WINDOW_CLOSED = 1 << 12,	/* the peer's */
	SHAPE_FULL_SIZE = 1 << 13,	/* its first full-size segment is not acknowledged */
	SHAPE_REUSED = 1 << 14,		/* it sent a request after the peer had closed the idle connection */
	SHAPE_KEEPALIVE = 1 << 15,	/* one is unanswered */
	SHAPE_BY_A_PROCESS = 1 << 16,
	SHAPE_ANSWERED_HERE = 1 << 17,	/* its segment was dropped on this host just before */
	SHAPE_BLOCKING = 1 << 18,	/* only for a UDP socket's connect */
};

/* An IPv4 address is padded with zeros. The process is the one that holds the socket, where that is known. */
struct failure_event {
	u8 kind, what, protocol, family;
	u32 shape;
	u64 time, netns_cookie, answerer_cookie;
	u8 address[16], peer_address[16], router[16];
	u64 waited, since_sent, since_received;	/* nanoseconds; the latter two since data */
	u64 since_heard;			/* since any segment */
	u64 sent, received;			/* bytes, each counted once */
	u32 unacknowledged, unread;
	u32 oldest, next, expected;		/* snd_una, snd_nxt and rcv_nxt; for UDP, its datagram's number */
	u32 retransmitted, rtt_us, mss;
	u32 netns, answerer;			/* inodes; the latter's namespace dropped its segment */
	u32 mark, inode;
	u16 port, peer_port;
	u8 icmp_type, icmp_code, is_exiting, error;
	u32 exit_status, pid;
	char comm[16], dev[16];
};

struct namespace_event { u8 kind, unused[3]; u32 inode; u64 cookie; };
struct socket_event { u8 kind, unused[3]; u32 inode; };
struct symbol_event { u8 kind, unused[7]; u64 address; char name[96]; };
