/* SPDX-License-Identifier: GPL-2.0-only */
/* The interface of /dev/pktrace. pktrace/kernel/trampoline.py is its other side, and a test compares the two. */
#ifndef PKTRACE_UAPI_H
#define PKTRACE_UAPI_H

/* Raise this, here and in dkms.conf, whenever an older pktrace or module would misunderstand a newer one. */
#define PKTRACE_VERSION		1

#define PKTRACE_MAX_TARGETS	262144	/* in one request */
#define PKTRACE_NO_SKB		0xff

/* A call is skipped if hints[(skb >> PKTRACE_HINT_SHIFT) % PKTRACE_HINTS] is 0. */
#define PKTRACE_HINTS		65536
#define PKTRACE_HINT_SHIFT	7

#ifndef __ASSEMBLY__

#include <linux/ioctl.h>
#include <linux/types.h>

/* What a program is given. */
struct pktrace_context {
	__u64 cookie;
	union {
		__u64 address;	/* on entry */
		__u64 token;	/* on exit: what the entry program returned */
	};
	union {
		__u64 skb;	/* on entry; 0 if no position is recorded */
		__u64 result;	/* on exit */
	};
	__u64 caller;
	__u64 arguments[8];	/* 0 beyond the function's count, and on exit */
};

enum pktrace_flag {
	PKTRACE_ALWAYS = 1,	/* do not consult the hints */
	PKTRACE_EXIT = 2,	/* run the exit program, if the entry program returned a token */
};

enum pktrace_outcome {
	PKTRACE_ATTACHED,
	PKTRACE_ENTRY_ONLY,	/* attached, but another tool holds the function, so its exit is not seen */
	PKTRACE_NOT_A_FUNCTION,
	PKTRACE_NOT_TRACEABLE,
	PKTRACE_DENIED,
	PKTRACE_NEVER_RETURNS,
	PKTRACE_BAD_POSITION,
	PKTRACE_TOO_MANY_ARGUMENTS,
	PKTRACE_DUPLICATE,
};

struct pktrace_target {
	__u64 address;		/* as in kallsyms */
	__u64 cookie;
	__u8 argument_count;	/* in 8-byte slots */
	__u8 skb_position;	/* from 0, or PKTRACE_NO_SKB */
	__u8 flags;		/* enum pktrace_flag */
	__u8 outcome;		/* enum pktrace_outcome, set by the module */
	__u32 reserved;		/* 0 */
};

struct pktrace_attach {
	__u64 targets;		/* the address of `count` struct pktrace_target */
	__u32 count;
	__s32 entry_fd;		/* a raw tracepoint program */
	__s32 exit_fd;		/* another, or -1 */
	__u32 reserved;		/* 0 */
};

struct pktrace_status {
	__u32 tracers;
	__u32 functions;	/* patched, for all tracers together */
	__u64 misses;		/* since this file was opened */
};

/* VERSION returns PKTRACE_VERSION, and keeps its number for ever. */
#define PKTRACE_IOC_VERSION	_IO(0xe7, 0)
#define PKTRACE_IOC_STATUS	_IOR(0xe7, 1, struct pktrace_status)
/* Waits until what closed files left behind is unpatched and freed. */
#define PKTRACE_IOC_SETTLE	_IO(0xe7, 2)
/* These two need a file that is open for writing. SET_HINTS takes an array map, once, before any ATTACH. */
#define PKTRACE_IOC_SET_HINTS	_IOW(0xe7, 3, __s32)
#define PKTRACE_IOC_ATTACH	_IOW(0xe7, 4, struct pktrace_attach)

#endif /* __ASSEMBLY__ */
#endif
