/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * A site is a patched function. A probe is one tracer's wish to hear of one site. A batch is the sites
 * that were patched together, and stays while any of them has a probe. Tracers share sites, because ftrace
 * gives a function only one direct call.
 *
 * pktrace_mutex guards every change. A traced call takes no lock, so nothing that it can reach is freed
 * before wait_for_readers(), in tracer.c, has returned.
 */
#ifndef PKTRACE_H
#define PKTRACE_H

#define pr_fmt(format) KBUILD_MODNAME ": " format

#include <linux/list.h>
#include <linux/module.h>
#include <linux/mutex.h>
#include <linux/rhashtable.h>

#include "compat.h"
#include "stub.h"
#include "uapi.h"

#define QUICK_STUBS	3
#define GENERAL_STUB	QUICK_STUBS

struct batch;
struct bpf_prog;
struct tracer;

struct probe {
	const u32 *hints;	/* NULL if every call is wanted */
	u8 skb_position;
	bool is_simple;		/* no exit, and no argument on the stack */
	u8 argument_count;
	u8 slot;		/* the tracer's */
	struct probe *next;
	struct bpf_prog *entry;
	struct bpf_prog *exit;	/* or NULL */
	u64 cookie;
	u64 address;
	u64 serial;		/* higher for a later request */
	u64 register_masks[REGISTER_ARGUMENTS];	/* all ones for the function's arguments, else 0 */
	struct site *site;	/* NULL unless the probe is on its list */
};

struct site {
	unsigned long body;		/* the address after the ftrace call: the key */
	struct probe *sole_probe;	/* set if the stub alone can tell whether a call is wanted */
	struct probe *probes;
	struct rhash_head hash_node;
	struct list_head node;		/* on its batch's list, and at last on the retired one */
	struct batch *batch;
	bool entry_only;
	u8 stub;			/* the skb position that its quick stub tests, or GENERAL_STUB */
};

static const struct rhashtable_params site_table_params __maybe_unused = {
	.key_offset = offsetof(struct site, body),
	.key_len = sizeof_field(struct site, body),
	.head_offset = offsetof(struct site, hash_node),
	.min_size = 4096,
	.automatic_shrinking = true,
};

/* site.c */
extern struct rhashtable pktrace_site_table;
extern struct site *pktrace_site_cache[SITE_CACHE_SLOTS];
extern const u32 *pktrace_quick_hints;

static __always_inline struct site **site_cache_slot(unsigned long body)
{
	return &pktrace_site_cache[(body >> SITE_CACHE_SHIFT) % SITE_CACHE_SLOTS];
}

int pktrace_sites_init(void);
struct site *pktrace_site_find(unsigned long body);
struct site *pktrace_site_create(unsigned long body, u8 stub);
bool pktrace_site_add_probe(struct site *site, struct probe *probe);
void pktrace_site_remove_probe(struct probe *probe);
void pktrace_sites_retire(struct list_head *sites);
void pktrace_sites_take_retired(struct list_head *sites);
void pktrace_sites_free(struct list_head *sites);

/* batch.c */
int pktrace_batches_init(void);
void pktrace_batches_exit(void);
int pktrace_patch(struct list_head *sites, struct module *module);
void pktrace_batch_get(struct batch *batch);
void pktrace_batch_put(struct batch *batch);
bool pktrace_unpatch_one_unused(void);
bool pktrace_unpatch_module(struct module *module);
unsigned int pktrace_patched_functions(void);

/* symbol.c */
enum site_use {
	SITE_INVALID,		/* neither of the instructions that ftrace writes */
	SITE_IDLE,
	SITE_CALLS_FTRACE,	/* for callbacks, and perhaps for a direct call besides */
	SITE_CALLS_OTHER,	/* another tool's trampoline */
};

struct function {
	unsigned long body;
	struct module *module;	/* NULL for vmlinux; valid while pktrace_mutex is held */
};

enum pktrace_outcome pktrace_resolve(unsigned long address, bool with_exit, struct function *function);
enum site_use pktrace_site_use(unsigned long body);

/* dispatch.c */
void pktrace_ftrace_callback(unsigned long ip, unsigned long parent_ip, struct ftrace_ops *ops,
			     struct ftrace_regs *fregs);
u64 pktrace_misses(void);

/* tracer.c */
int pktrace_tracers_init(void);
void pktrace_tracers_exit(void);
struct tracer *pktrace_tracer_open(void);
void pktrace_tracer_close(struct tracer *tracer);
int pktrace_tracer_set_hints(struct tracer *tracer, int map_fd);
int pktrace_tracer_attach(struct tracer *tracer, const struct pktrace_attach *request,
			  struct pktrace_target *targets);
void pktrace_tracer_status(const struct tracer *tracer, struct pktrace_status *status);
void pktrace_settle(void);

#endif
