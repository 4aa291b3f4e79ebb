/* SPDX-License-Identifier: GPL-2.0-only */
/* Everything that the programs remember. The collector maps `shared` and `logs` into its own memory. */
#pragma once

#include "../kmod/uapi.h"
#include "helpers.h"
#include "records.h"
#include "view.h"

#define BUCKETS PKTRACE_HINTS
#define MAX_HOPS 256
#define HOPS_SIZE (MAX_HOPS * sizeof(struct hop))
#define NOTES_SIZE 704
#define HEADERS_SIZE 400
#define MAX_CHAINS 16
#define SCRATCH_LEVELS 4
#define RECENT_NAMESPACES 256
#define SUSPECT_BITS 8
#define SEEN_DROPS 64
#define REPLY_HINT_BITS 15
#define RUN_AT_MASK 0x1f8	/* a run_note lies this early among the notes */

enum limit {
	MAX_SLOTS = 65536,
	MAX_SHOWN_FIELDS = 16,
	SHOWN_FIELD_SIZE = 32,
	MAX_PATHS = 1024,	/* those of --show come first */
	MAX_PATH_POINTERS = 5,
	MAX_EVIDENCE = 256,
	MAX_EVIDENCE_FIELDS = 16,
	MAX_EVIDENCE_SIZE = 160,
	MAX_EVIDENCE_AT_ONCE = 24,	/* at one function */
	MAX_EVIDENCE_ARGUMENTS = 7,
	MAX_XTABLE_ENTRIES = 4096,
	MAX_BUSY_FLAGS = 64,	/* of each of the two sorts */
	MAX_SHELVES = 256,
	SHELF_PLACES = 8,
	SIEVE_PATTERNS = 4,
	SIEVE_WORDS = 6,	/* as far as the ports */
	SIEVE_IPV4_WORDS = 3,
};

enum log_section { NOTES_AT = HOPS_SIZE, HEADERS_AT = HOPS_SIZE + NOTES_SIZE };

enum answer { ANSWER_NONE, ANSWER_ERROR, ANSWER_SOLICITATION, ANSWER_ADVERTISEMENT };

enum watching { WATCH_NOTHING, WATCH_PROCESS, WATCH_CHILDREN /* those that it gets, and not itself */ };

/* The kernel's nf_conntrack_tuple. */
struct tuple { u32 source[4]; u16 source_port, family; u32 destination[4]; u16 destination_port; u8 protocol, direction; };

/* One followed packet. Its hops and notes are gathered here and sent in one piece, since the reader pays per record. */
struct log {
	u64 dev, context, net;	/* of the last place */
	u64 fingerprint;	/* of the last headers */
	u64 quick_hash;		/* the same, from the few words that are cheap to check */
	u64 socket;
	u64 skb;		/* as in shared.skbs, and nearer at hand */
	u64 offering_task;	/* the one that is offering it to a driver */
	u64 waiter;		/* of a handshake: the id of the packet that waits for it */
	u64 flow;		/* the key of its last headers in `awaited`, or 0 */
	u64 stream;		/* its key in `streams` */
	u64 path;		/* a hash of its functions and devices, while packets are counted */
	u32 payload;		/* bytes, where it entered its stream */
	u16 shelf, run_at;	/* the latter is where its run_note is, if it is ordinary */
	struct tuple origin;	/* its flow before any NAT */
	u32 transport_size;
	u32 slot;
	u32 answer_due;		/* enum answer; unless 0, it counts in shared.answers_due */
	u8 packing;		/* `body` is being rearranged, and must not be read from outside */
	u8 reassembling;
	u8 has_reader;
	u8 chain_depth;
	/* The nftables evaluation in progress. */
	u64 chains[MAX_CHAINS];
	u64 expression, registers, dropping_expression;
	u64 policy_counter, policy_count;	/* the address of the base chain's counter, and its value on entry */
	u8 accepted, hook;
	u8 translation;		/* its connection's NAT bits when the chain or table was entered */
	u8 is_answer;
	u8 is_request;		/* its flow was followed before the reverse was */
	u8 is_tagged;
	u8 listener_is_full;	/* the kernel does not report that as a drop */
	u8 may_lack_hops;	/* the kernel was skipping probes where it passed */
	u8 is_bound;		/* for a container that the filter names; like CONTEXT_FLAGS, which has no bit left */
	u8 is_owned;		/* it has its NOTE_OWNED */
	u8 driver;		/* enum driver */
	u8 is_in_stream, starts_a_turn, is_ordinary;
	u8 at_risk;		/* until the next gate, it may be dropped by a call that says all is well */

	struct packet_event event;
	u8 body[HOPS_SIZE + NOTES_SIZE + HEADERS_SIZE];
};

/* A module's types are unknown until it is loaded, so the collector writes their offsets here. */
struct offsets {
	u32 chain_blobs, chain_table, chain_name, chain_policy, table_name, table_family;
	u32 chain_stats, stats_packets;
	u32 pktinfo_state;
	u32 conn_tuple, conn_status;
	u32 xtable_private, xtable_size, xtable_number, xtable_entries;
	u32 peer_queue, peer_device, tunnel_device;
};

enum path_flag { PATH_STRING = 1, PATH_OF_ARGUMENT = 2, POINTER_HAS_FLAGS = 0x8000 };

/* From an argument, or from the skb, through the pointers at these offsets to `size` bytes at `offset`. */
struct path { u8 root, flags, size, pointer_count; u16 pointers[MAX_PATH_POINTERS], offset; };

/* Fields that are read together. `next` is more evidence at the same function, or 0. */
struct evidence { u16 first_path, next; u8 path_count, size, asks, silent; };

struct pattern { u64 mask[SIEVE_WORDS], value[SIEVE_WORDS]; };

/* `origin` and `waiter` are those of the packet that it is the reply to. */
struct awaited { struct tuple origin; u64 waiter; u32 until, is_first; };
struct reply_hint { u32 tag, until; };

/* One direction of a flow. A turn is the data that acknowledges the same of the peer's. */
struct stream {
	u64 sampled;
	u32 data_ack, has_data;
	/* While packets are counted: */
	u64 last;		/* a time */
	u32 regular;		/* packets in a row */
	u32 ack, next, since;
};

/* Logs that are held back, each with its likeness. A connection has one shelf, which others may share. */
struct shelf { u64 is_taken, used, keys[SHELF_PLACES]; u32 slots[SHELF_PLACES]; };

struct counters {
	u64 ring_full, table_full;	/* packets */
	u64 unsampled;
	u64 events;
	u64 skipped;			/* packets that may lack hops */
	u64 serial, samples, calls;
	u64 hook_was_called;
	u64 at_sockets, injected;	/* matching packets that `pktrace fault` has seen, and dropped */
	u64 unwatched;			/* processes for which `watched` had no room */
	u64 unclassified_failures;	/* `pktrace watch` had no room for their kind */
	u64 last_upcall;		/* a time */
};

/* The per-CPU addresses of the map `cpus`, and of the kernel's variable; 0 if not known. */
struct per_cpu { u64 own, preempt_count; };

/* The first so many are dropped, and a share in 2^32 of all. `collector` is its task. */
struct fault { u64 first, share, seed, collector; };

struct shared {
	u32 hints[BUCKETS];	/* first: kmod/ reads them too */
	u64 refusals[BUCKETS];
	u64 skbs[MAX_SLOTS];
	u64 ids[MAX_SLOTS];
	struct counters counters;
	struct offsets offsets;
	u32 hinted;		/* 0 only while every hint is */
	u32 admitting;
	u32 asleep;		/* the collector waits without a timeout */
	u32 answers_due;	/* packets for which an ICMP error or a reset may be about to be sent */
	u32 awaits_replies, awaits_handshakes;	/* each stays 0 until there has been one */
	u32 drop_evidence;	/* the first that is read at every drop */
	u32 has_one_cpu;	/* no other is even possible */
	u64 page_array, page_memory;	/* some struct page, and the address of its bytes */
	u64 pid_namespace, pid_level;	/* the collector's, and how deeply it is nested */
	struct per_cpu per_cpu;
	struct fault fault;
	u64 fault_deadline;	/* a time, or 0 for none */
	u64 busy_flags[2 * MAX_BUSY_FLAGS];	/* per-CPU addresses; the second half is for programs that end packets */
	u64 miss_counters[2 * MAX_BUSY_FLAGS];	/* per-CPU addresses too, up to the first 0 */
	u64 suspects[1 << SUSPECT_BITS];	/* tasks that were preempted while their probes were being skipped */
	u64 recent_namespaces[RECENT_NAMESPACES];	/* cookies that are in `announced`, which is slower to ask */
	struct pattern ipv4_patterns[SIEVE_PATTERNS], ipv6_patterns[SIEVE_PATTERNS];
	struct path paths[MAX_PATHS];
	struct evidence evidence[MAX_EVIDENCE];
	struct awaited blank_entry;	/* Linux 6.1 takes no new value from a scratch */
	struct stream blank_stream;
	struct reply_hint reply_hints[1 << REPLY_HINT_BITS];
	u8 own_port_marks[1 << 16];	/* 0 for a number that has never been in `own_ports` */
} shared;

/* Where a header is in `view.frame`. */
struct layers { u32 network, transport, end, inner; u16 type, inner_type; u8 protocol, fragmented, has_ports; };

/* Room for what does not fit the stack. A program may be interrupted by another, so each claims its own. */
struct scratch {
	u64 busy;
	struct layers layers;
	struct tuple tuple;
	u64 waiter;
	struct view view;
	union {
		struct log log;
		struct detail_event detail;
		struct { struct rule_event event; char names[DETAIL_MAX]; } rule;
	};
};

struct cpu {
	u64 self;
	u64 cause, cause_slot;		/* the packet that the next ICMP error or reset answers */
	u64 current_skb, last_born, task;
	u64 passed_frame, passed_program;	/* an XDP_PASS whose skb is yet to be built */
	u64 injected;			/* the skb that `pktrace fault` has just refused */
	u64 misses;			/* the sum of shared.miss_counters when a task was last preempted */
	u64 seen_drops[SEEN_DROPS];	/* skbs between the two programs on the drop tracepoint */
	u64 frame_matched;
	struct log frame;
};

struct owner { u32 pid; char comm[16]; };
struct seen { u64 kind, first, second, third; };
struct query { u64 address; u8 memory[16]; char name[64]; };
struct bearings { u64 object, process, cpu, scheduler_queue; };
struct rule_query { u64 handle; u32 digest, position; };
struct rule_home { u64 net, chain; };
struct call { u64 place, cookie; };
struct address { u32 words[4]; };	/* IPv4 is mapped into IPv6 */
/* A `home` is the cookie of a socket's namespace. The inode is 0 until the socket has sent. */
struct own_flow { u64 home, inode; };
struct held_port { u64 socket, home; };

MAP(logs, BPF_MAP_TYPE_ARRAY, 1, BPF_F_MMAPABLE, u32, struct log);
MAP(shelves, BPF_MAP_TYPE_ARRAY, 1, 0, u32, struct shelf);
MAP(scratches, BPF_MAP_TYPE_PERCPU_ARRAY, SCRATCH_LEVELS, 0, u32, struct scratch);
MAP(cpus, BPF_MAP_TYPE_PERCPU_ARRAY, 1, 0, u32, struct cpu);
MAP(owners, BPF_MAP_TYPE_LRU_HASH, 8192, 0, u32, struct owner);		/* by socket inode */
MAP(announced, BPF_MAP_TYPE_LRU_HASH, 4096, 0, struct seen, u8);
MAP(netns_sets, BPF_MAP_TYPE_HASH, 1024, 0, u32, u32);			/* by inode, for the filter */
MAP(destinations, BPF_MAP_TYPE_HASH, 1024, 0, struct address, u32);	/* the same sets, by a container's address */
MAP(rule_chains, BPF_MAP_TYPE_LRU_HASH, 4096, 0, u32, struct rule_home);	/* by a rule's digest */
MAP(calls, BPF_MAP_TYPE_LRU_HASH, 2048, 0, struct call, u64);		/* between a pair of programs */
MAP(awaited, BPF_MAP_TYPE_LRU_HASH, 16384, 0, u64, struct awaited);	/* by a flow's key, or a WireGuard peer */
MAP(streams, BPF_MAP_TYPE_LRU_HASH, 16384, 0, u64, struct stream);	/* by flow and namespace */
MAP(throttlings, BPF_MAP_TYPE_LRU_HASH, 4096, 0, u64, u32);		/* by socket, its reader's count at the read */
MAP(upcalls, BPF_MAP_TYPE_LRU_HASH, 4096, 0, u64, u64);			/* by flow, the last one's time << 8 | its context flags */
MAP(watched, BPF_MAP_TYPE_HASH, 1, 0, u32, u32);			/* by pid, an enum watching */
MAP(own_flows, BPF_MAP_TYPE_LRU_HASH, 1, 0, u64, struct own_flow);	/* as the watched process sends them */
MAP(own_ports, BPF_MAP_TYPE_LRU_HASH, 1, 0, u64, struct held_port);
MAP(other_ports, BPF_MAP_TYPE_LRU_HASH, 1, 0, u64, struct held_port);
MAP(homes, BPF_MAP_TYPE_LRU_HASH, 1, 0, u64, u64);			/* by address; 0 if several have it */

struct {
	int (*type)[BPF_MAP_TYPE_RINGBUF];
	int (*max_entries)[4096];
} ring SEC(".maps");

#define COUNT(counter, amount) __sync_fetch_and_add(&shared.counters.counter, amount)

INLINE struct cpu *this_cpu(void)
{
	u32 zero = 0;

	return bpf_map_lookup_elem(&cpus, &zero);
}

INLINE struct log *log_at(u32 slot)
{
	return bpf_map_lookup_elem(&logs, &slot);
}

GLOBAL int claim_nested_scratch(void)
{
	for (u32 level = 1; level < SCRATCH_LEVELS; level++) {
		u32 key = level;
		struct scratch *scratch = bpf_map_lookup_elem(&scratches, &key);

		if (scratch && !__sync_lock_test_and_set(&scratch->busy, 1))
			return level;
	}
	COUNT(events, 1);
	return SCRATCH_LEVELS;
}

INLINE struct scratch *claim_scratch(void)
{
	u32 level = 0;
	struct scratch *scratch = bpf_map_lookup_elem(&scratches, &level);

	if (scratch && unlikely(__sync_lock_test_and_set(&scratch->busy, 1))) {
		level = claim_nested_scratch();
		scratch = bpf_map_lookup_elem(&scratches, &level);
	}
	return scratch;
}

INLINE void release_scratch(struct scratch *scratch)
{
	barrier();
	ONCE(scratch->busy) = 0;
}
