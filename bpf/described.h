/* SPDX-License-Identifier: GPL-2.0-only */
/* What Python needs to know of the C. scripts/generate_abi.py writes it into pktrace/abi.py. */
#pragma once

#include "../kmod/uapi.h"
#define __ASSEMBLY__	/* its numbers, without the kernel's types */
#include "../kmod/stub.h"
#undef __ASSEMBLY__
#include "failure_kinds.h"
#include "kinds.h"
#include "settings.h"
#include "state.h"

/* BTF has no macros. */
#define NAMED(name) MODULE_##name = PKTRACE_##name
enum module_interface {
	NAMED(VERSION), NAMED(MAX_TARGETS), NAMED(NO_SKB), NAMED(HINTS), NAMED(HINT_SHIFT), NAMED(IOC_VERSION),
	NAMED(IOC_STATUS), NAMED(IOC_SETTLE), NAMED(IOC_SET_HINTS), NAMED(IOC_ATTACH), MODULE_MAX_TRACERS = MAX_TRACERS,
};

/* An enum becomes constants, a struct a Form, and a pointer to a struct a table of its members' places. */
const struct described {
	enum event event;
	enum ending ending;
	enum relation relation;
	enum packet_flag packet_flag;
	enum note_kind note_kind;
	enum driver driver;
	enum policy policy;
	enum detail detail;
	enum code code;
	enum marker marker;
	enum phase phase;
	enum cookie cookie;
	enum rule_hops rule_hops;
	enum role role;
	enum role_set role_set;
	enum limit limit;
	enum watching watching;
	enum view_limit view_limit;
	enum log_section log_section;
	enum path_flag path_flag;
	enum call_flag call_flag;
	enum drop_flag drop_flag;
	enum kind_limit kind_limit;
	enum breadth breadth;
	enum failure failure;
	enum shape shape;
	enum failure_limit failure_limit;
	enum module_interface module_interface;
	enum pktrace_flag module_flag;
	enum pktrace_outcome module_outcome;
	struct packet_event packet_event;
	struct hop hop;
	struct note note;
	struct place_note place_note;
	struct process_note process_note;
	struct link_note link_note;
	struct program_note program_note;
	struct xtables_note xtables_note;
	struct headers_note headers_note;
	struct socket_note socket_note;
	struct drop_note drop_note;
	struct progress_note progress_note;
	struct evidence_note evidence_note;
	struct result_note result_note;
	struct entries_note entries_note;
	struct return_event return_event;
	struct detail_event detail_event;
	struct meta_detail meta_detail;
	struct conntrack_detail conntrack_detail;
	struct tcp_detail tcp_detail;
	struct run_note run_note;
	struct code_note code_note;
	struct throttled_note throttled_note;
	struct rule_event rule_event;
	struct namespace_event namespace_event;
	struct socket_event socket_event;
	struct symbol_event symbol_event;
	struct path path;
	struct evidence evidence;
	struct drop_kind drop_kind;
	struct drop_tally drop_tally;
	struct service_key service_key;
	struct failure_event failure_event;
	struct failure_kind failure_kind;
	struct failure_tally failure_tally;
	struct loss loss;
	struct attempt attempt;
	struct owner owner;
	struct query query;
	struct bearings bearings;
	struct per_cpu per_cpu;
	struct fault fault;
	struct within_note within_note;
	struct invocation_event invocation_event;
	struct rule_query rule_query;
	struct pktrace_target module_target;
	struct pktrace_attach module_attach;
	struct pktrace_status module_status;
	struct pktrace_target *target_places;
	struct view *view;
	struct shared *shared;
	struct log *log;
	struct counters *counters;
	struct offsets *offsets;
} *const described = NULL;

/* The loader looks these up in the object itself. */
const struct { enum setting setting; enum placeholder placeholder; } *const loaded = NULL;
