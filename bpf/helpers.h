/* SPDX-License-Identifier: GPL-2.0-only */
/* The little of the BPF API that pktrace uses, so that building needs no headers. */
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef int s32;
typedef long long s64;
typedef _Bool bool;

#define true 1
#define false 0
#define NULL ((void *)0)

#define SEC(name) __attribute__((section(name), used))
#define TEMPLATE SEC("template")
#define INLINE static inline __attribute__((always_inline))
/*
 * The verifier checks a global function once, whoever calls it, which keeps loading quick. In return it
 * knows nothing of the arguments: a pointer may be NULL, and a number may be anything. Calls nest at
 * most eight deep, and share 512 bytes of stack.
 */
#define GLOBAL __attribute__((noinline))
#define unlikely(condition) __builtin_expect(!!(condition), 0)
#define offsetof(type, member) __builtin_offsetof(type, member)
#define min(a, b) ((a) < (b) ? (a) : (b))
#define swap16(value) __builtin_bswap16(value)
#define barrier() asm volatile("" ::: "memory")
#define ONCE(place) (*(volatile typeof(place) *)&(place))
/* A load from the context that is not merged with its neighbours: the verifier refuses a computed offset there. */
#define LOAD(place) ({ u64 loaded_ = ONCE(place); barrier(); loaded_; })

/* Keeps the compiler from dropping or moving a bounds check that only the verifier needs. */
#define opaque(value) ({ u64 opaque_ = (value); asm volatile("" : "+r"(opaque_)); opaque_; })
#define at_most(value, limit) ({ u64 bounded_ = opaque(value); if (bounded_ > (limit)) bounded_ = (limit); opaque(bounded_); })

INLINE u64 mix(u64 hash, u64 value)
{
	hash = (hash ^ value) * 0x9e3779b97f4a7c15ULL;
	return hash ^ hash >> 29;
}

#define MAP(name, map_type, entries, flags, key_type, value_type) \
	struct { \
		int (*type)[map_type]; \
		int (*max_entries)[entries]; \
		int (*map_flags)[flags]; \
		int (*key_size)[sizeof(key_type)]; \
		int (*value_size)[sizeof(value_type)]; \
	} name SEC(".maps")

#define BPF_MAP_TYPE_HASH 1
#define BPF_MAP_TYPE_ARRAY 2
#define BPF_MAP_TYPE_PROG_ARRAY 3
#define BPF_MAP_TYPE_PERCPU_ARRAY 6
#define BPF_MAP_TYPE_LRU_HASH 9
#define BPF_MAP_TYPE_RINGBUF 27
#define BPF_F_MMAPABLE 0x400
#define BPF_RB_NO_WAKEUP 1
#define BPF_RB_FORCE_WAKEUP 2
#define BPF_RB_AVAIL_DATA 0

#define HELPER(number, result, name, ...) static __attribute__((unused)) result (*const name)(__VA_ARGS__) = (void *)(number)

HELPER(1, void *, bpf_map_lookup_elem, void *map, const void *key);
HELPER(2, long, bpf_map_update_elem, void *map, const void *key, const void *value, u64 flags);
HELPER(3, long, bpf_map_delete_elem, void *map, const void *key);
HELPER(5, u64, bpf_ktime_get_ns, void);
HELPER(8, u64, bpf_get_smp_processor_id, void);
HELPER(12, long, bpf_tail_call, void *ctx, void *programs, u32 index);
HELPER(14, u64, bpf_get_current_pid_tgid, void);
HELPER(35, u64, bpf_get_current_task, void);
HELPER(67, long, bpf_get_stack, void *ctx, void *buffer, u32 size, u64 flags);
HELPER(112, long, bpf_probe_read_user, void *to, u64 size, const void *from);
HELPER(113, long, bpf_probe_read_kernel, void *to, u64 size, const void *from);
HELPER(115, long, bpf_probe_read_kernel_str, void *to, u64 size, const void *from);
HELPER(118, u64, bpf_jiffies64, void);
HELPER(130, long, bpf_ringbuf_output, void *ring, const void *data, u64 size, u64 flags);
HELPER(134, u64, bpf_ringbuf_query, void *ring, u64 flags);
HELPER(149, long, bpf_snprintf_btf, char *text, u32 size, void *pointer, u32 pointer_size, u64 flags);
HELPER(158, void *, bpf_get_current_task_btf, void);
HELPER(165, long, bpf_snprintf, char *text, u32 size, const char *format, u64 *data, u32 data_size);
HELPER(174, u64, bpf_get_attach_cookie, void *ctx);
HELPER(175, u64, bpf_task_pt_regs, void *task);
HELPER(179, long, bpf_kallsyms_lookup_name, const char *name, int size, int flags, u64 *address);
HELPER(181, long, bpf_loop, u32 count, void *callback, void *context, u64 flags);
HELPER(183, long, bpf_get_func_arg, void *ctx, u32 position, u64 *value);
HELPER(184, long, bpf_get_func_ret, void *ctx, u64 *value);
