/* SPDX-License-Identifier: GPL-2.0-only */
/* Every difference between the supported kernels. */
#ifndef PKTRACE_COMPAT_H
#define PKTRACE_COMPAT_H

#include <linux/version.h>

#define KERNEL_BEFORE(major, minor) (LINUX_VERSION_CODE < KERNEL_VERSION(major, minor, 0))

/* From 6.13 a program's stack may be per CPU, so that it could not be interrupted by another run of itself. */
#if KERNEL_BEFORE(6, 1) || !KERNEL_BEFORE(6, 13) || !defined(CONFIG_X86_64)
#error "the pktrace module is for Linux 6.1 to 6.12 on x86-64"
#endif

#if !defined(CONFIG_DYNAMIC_FTRACE_WITH_DIRECT_CALLS) || !defined(CONFIG_BPF_EVENTS) || \
	!defined(CONFIG_KALLSYMS) || !defined(CONFIG_SYSFS)
#error "the pktrace module needs DYNAMIC_FTRACE_WITH_DIRECT_CALLS, BPF_EVENTS, KALLSYMS and SYSFS"
#endif

#ifdef __ASSEMBLY__

#if KERNEL_BEFORE(6, 2)
#define CALL_DEPTH_ACCOUNT
#endif

#else

#include <linux/ftrace.h>

/* Parts of the idle loop used to be traceable while RCU was not watching. */
#define TRACEABLE_WITHOUT_RCU KERNEL_BEFORE(6, 3)

/*
 * ftrace_add_rec_direct() grows ftrace's table of direct calls step by step, and leaks the table of each
 * step but the last. It starts again from the smallest size whenever the table is empty, and beyond 8,192
 * entries it takes one step, of 32 KiB, for every entry. batch.c works round both.
 */
#define DIRECT_TABLE_LEAKS KERNEL_BEFORE(6, 8)

static inline int register_direct(struct ftrace_ops *ops, void (*stub)(void))
{
#if KERNEL_BEFORE(6, 4)
	return register_ftrace_direct_multi(ops, (unsigned long)stub);
#else
	return register_ftrace_direct(ops, (unsigned long)stub);
#endif
}

static inline int unregister_direct(struct ftrace_ops *ops, void (*stub)(void))
{
#if KERNEL_BEFORE(6, 4)
	return unregister_ftrace_direct_multi(ops, (unsigned long)stub);
#else
	return unregister_ftrace_direct(ops, (unsigned long)stub, false);
#endif
}

#endif /* __ASSEMBLY__ */
#endif
