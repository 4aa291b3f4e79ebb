// SPDX-License-Identifier: GPL-2.0-only
/*
 * Patching and unpatching through ftrace, one batch of sites at a time. All of it needs pktrace_mutex.
 *
 * A batch never spans modules: when one is unloaded, ftrace keeps its direct calls on record, and the only
 * way to remove them is to unregister their whole ftrace_ops.
 */
#include "pktrace.h"

#include <linux/slab.h>

/* See DIRECT_TABLE_LEAKS. The rest of the 8,192 is left to other tools. */
#define MAX_DIRECT_SITES (DIRECT_TABLE_LEAKS ? 7000 : UINT_MAX)

/* Each stub needs a batch of its own, which costs a walk over all of ftrace's records. */
#define MIN_QUICK_SITES 64

static void (*const stubs[])(void) = {
	pktrace_quick_stub_0, pktrace_quick_stub_1, pktrace_quick_stub_2, [GENERAL_STUB] = pktrace_stub,
};

struct batch {
	struct ftrace_ops ops;
	struct list_head node;
	struct list_head sites;
	struct module *module;
	void (*stub)(void);
	unsigned int size;
	unsigned int probes;
	bool direct;
};

static LIST_HEAD(batches);
static unsigned int patched_sites, direct_sites;

unsigned int pktrace_patched_functions(void)
{
	return READ_ONCE(patched_sites);
}

void pktrace_batch_get(struct batch *batch)
{
	batch->probes++;
}

void pktrace_batch_put(struct batch *batch)
{
	batch->probes--;
}

/*
 * An address inside the site's call instruction. Given a function's first byte, ftrace would settle for
 * any site up to the next symbol, and the stub would then be called with a key that it does not know.
 */
static unsigned long ftrace_address(const struct site *site)
{
	return site->body - MCOUNT_INSN_SIZE + 1;
}

/* Sets the filter of `ops` to `count` sites, beginning with `site`. */
static int set_filter(struct ftrace_ops *ops, struct site *site, unsigned int count)
{
	unsigned long *addresses = kvmalloc_array(count, sizeof(*addresses), GFP_KERNEL);
	unsigned int i;
	int error;

	if (!addresses)
		return -ENOMEM;
	for (i = 0; i < count; i++, site = list_next_entry(site, node))
		addresses[i] = ftrace_address(site);
	error = ftrace_set_filter_ips(ops, addresses, count, 0, 1);
	kvfree(addresses);
	return error;
}

static unsigned int count_sites(const struct list_head *sites)
{
	const struct list_head *node;
	unsigned int count = 0;

	list_for_each(node, sites)
		count++;
	return count;
}

/*
 * Retires the sites that ftrace does not know. It refuses a whole filter for one of them without saying
 * which, so ask about shorter runs after a refusal, and longer ones again after a success.
 */
static int retire_unknown(struct list_head *sites)
{
	struct site *site = list_first_entry(sites, struct site, node);
	unsigned int left = count_sites(sites), run = left, i;
	struct ftrace_ops *trial = kzalloc(sizeof(*trial), GFP_KERNEL);
	LIST_HEAD(unknown);
	int error = 0;

	if (!trial)
		return -ENOMEM;
	while (left && !error) {
		run = min(run, left);
		error = set_filter(trial, site, run);
		if (!error) {
			for (i = 0; i < run; i++)
				site = list_next_entry(site, node);
			left -= run;
			run *= 2;
		} else if (error == -EINVAL && run > 1) {
			run /= 2;
			error = 0;
		} else if (error == -EINVAL) {
			site = list_next_entry(site, node);
			list_move(site->node.prev, &unknown);
			left--;
			error = 0;
		}
		cond_resched();
	}
	ftrace_free_filter(trial);
	kfree(trial);
	pktrace_sites_retire(&unknown);
	return error;
}

/*
 * A batch that is not direct is an ordinary ftrace user with a trampoline of its own. ftrace calls the stub
 * straight from a site that has no other user, and the callback from one that has.
 */
static int register_shared(struct ftrace_ops *ops, void (*stub)(void))
{
	ops->func = pktrace_ftrace_callback;
	ops->trampoline = (unsigned long)stub;
	ops->flags |= FTRACE_OPS_FL_SAVE_REGS;
	return register_ftrace_function(ops);
}

/* Takes the sites, which all have the same stub, if it succeeds. */
static int add_batch(struct list_head *sites, struct module *module, bool direct)
{
	struct batch *batch;
	struct site *site;
	int error;

	if (list_empty(sites))	/* to ftrace an empty filter means every function */
		return 0;
	batch = kzalloc(sizeof(*batch), GFP_KERNEL);
	if (!batch)
		return -ENOMEM;
	batch->module = module;
	batch->stub = stubs[list_first_entry(sites, struct site, node)->stub];
	batch->direct = direct;
	batch->size = count_sites(sites);

	error = set_filter(&batch->ops, list_first_entry(sites, struct site, node), batch->size);
	if (!error)
		error = direct ? register_direct(&batch->ops, batch->stub) : register_shared(&batch->ops, batch->stub);
	if (error) {
		/* A refused ftrace_ops may have been on ftrace's list for a moment, and ftrace does not wait. */
		if (batch->ops.flags & FTRACE_OPS_FL_DYNAMIC)
			synchronize_rcu_tasks_rude();
		ftrace_free_filter(&batch->ops);
		kfree(batch);
		return error;
	}

	list_for_each_entry(site, sites, node)
		site->batch = batch;
	INIT_LIST_HEAD(&batch->sites);
	list_splice_init(sites, &batch->sites);
	list_add_tail(&batch->node, &batches);
	WRITE_ONCE(patched_sites, patched_sites + batch->size);
	if (direct)
		direct_sites += batch->size;
	return 0;
}

/* Moves to `shared` the sites that are at least as much in use as `use`, and those that find no room. */
static void set_aside(struct list_head *sites, struct list_head *shared, enum site_use use)
{
	unsigned int room = MAX_DIRECT_SITES - direct_sites;
	struct site *site, *next;

	list_for_each_entry_safe(site, next, sites, node) {
		if (pktrace_site_use(site->body) >= use || !room)
			list_move_tail(&site->node, shared);
		else
			room--;
		cond_resched();
	}
}

/*
 * One function that another tool holds fails a direct batch, and ftrace does not say which. Bisecting would
 * leave many small batches, each costing a grace period to remove. The code at the sites tells enough.
 */
static int patch_known(struct list_head *sites, struct module *module)
{
	struct site *site;
	LIST_HEAD(shared);
	int error;

	set_aside(sites, &shared, SITE_CALLS_OTHER);
	error = add_batch(sites, module, true);
	if (error == -EBUSY) {
		set_aside(sites, &shared, SITE_CALLS_FTRACE);
		error = add_batch(sites, module, true);
	}
	list_splice_init(&shared, sites);
	if (error && error != -EBUSY)
		return error;

	list_for_each_entry(site, sites, node)
		site->entry_only = pktrace_site_use(site->body) != SITE_IDLE;
	return add_batch(sites, module, false);
}

/* Moves to `quick` the sites that want this stub. If they are too few, they stay and get the general one. */
static void take_quick(struct list_head *sites, struct list_head *quick, u8 stub)
{
	struct site *site, *next;
	unsigned int count = 0;

	list_for_each_entry(site, sites, node)
		count += site->stub == stub;
	list_for_each_entry_safe(site, next, sites, node) {
		if (site->stub != stub)
			continue;
		if (count < MIN_QUICK_SITES)
			site->stub = GENERAL_STUB;
		else
			list_move_tail(&site->node, quick);
	}
}

/* Empties a list of new sites, all in `module`. Each is then either in a batch or retired. */
int pktrace_patch(struct list_head *sites, struct module *module)
{
	struct list_head quick[QUICK_STUBS];
	int error = retire_unknown(sites);
	u8 stub;

	for (stub = 0; stub < QUICK_STUBS; stub++) {
		INIT_LIST_HEAD(&quick[stub]);
		take_quick(sites, &quick[stub], stub);
	}
	if (!error)
		error = patch_known(sites, module);
	pktrace_sites_retire(sites);
	for (stub = 0; stub < QUICK_STUBS; stub++) {
		if (!error)
			error = patch_known(&quick[stub], module);
		pktrace_sites_retire(&quick[stub]);
	}
	return error;
}

/* ftrace returns only when no task is left between one of these sites and the end of pktrace_enter(). */
static void remove_batch(struct batch *batch)
{
	int error = batch->direct ? unregister_direct(&batch->ops, batch->stub) :
				    unregister_ftrace_function(&batch->ops);

	list_del(&batch->node);
	if (error) {
		/* ftrace has shut itself down after a fault, and the sites will call the stub until reboot. */
		pr_err("cannot unpatch %u functions (error %d), so the module must stay\n", batch->size, error);
		try_module_get(THIS_MODULE);
		return;
	}
	pktrace_sites_retire(&batch->sites);
	WRITE_ONCE(patched_sites, patched_sites - batch->size);
	if (batch->direct)
		direct_sites -= batch->size;
	ftrace_free_filter(&batch->ops);
	kfree(batch);
}

/* Takes the largest first. Returns false if every batch has a probe. */
bool pktrace_unpatch_one_unused(void)
{
	struct batch *batch, *largest = NULL;

	list_for_each_entry(batch, &batches, node)
		if (!batch->probes && (!largest || batch->size > largest->size))
			largest = batch;
	if (!largest)
		return false;
	remove_batch(largest);
	return true;
}

/* Returns whether any of the module's functions was patched. */
bool pktrace_unpatch_module(struct module *module)
{
	struct batch *batch, *next;
	bool found = false;

	list_for_each_entry_safe(batch, next, &batches, node) {
		if (batch->module == module) {
			remove_batch(batch);
			found = true;
		}
	}
	return found;
}

/*
 * See DIRECT_TABLE_LEAKS. One entry of our own keeps ftrace's table from becoming empty, so that it grows
 * once, not for every trace, which also spares each a grace period. The anchor is on its own notrace list,
 * so nothing is patched for it.
 */
static struct ftrace_ops anchor_ops;

static noinline void pktrace_anchor(void)
{
	barrier();
}

int pktrace_batches_init(void)
{
	unsigned char name[] = "pktrace_anchor";
	int error;

	if (!DIRECT_TABLE_LEAKS)
		return 0;
	error = ftrace_set_filter_ip(&anchor_ops, (unsigned long)pktrace_anchor, 0, 1);
	if (!error)
		error = ftrace_set_notrace(&anchor_ops, name, sizeof(name) - 1, 1);
	if (!error)
		error = register_direct(&anchor_ops, pktrace_stub);
	if (error)
		ftrace_free_filter(&anchor_ops);
	return error;
}

void pktrace_batches_exit(void)
{
	if (DIRECT_TABLE_LEAKS && !unregister_direct(&anchor_ops, pktrace_stub))
		ftrace_free_filter(&anchor_ops);
}
