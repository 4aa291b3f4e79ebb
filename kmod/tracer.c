// SPDX-License-Identifier: GPL-2.0-only
/*
 * A tracer is the state of one open file: its hints, programs and probes.
 *
 * Closing takes the probes off their sites at once, so no program starts after it. Unpatching costs a grace
 * period of tasks RCU for each batch, a tenth of a second or more, and is left to a worker.
 */
#include "pktrace.h"

#include <linux/bpf.h>
#include <linux/filter.h>
#include <linux/sched/signal.h>
#include <linux/slab.h>
#include <linux/workqueue.h>

/* What one request made. */
struct attachment {
	struct list_head node;
	struct bpf_prog *entry;
	struct bpf_prog *exit;
	unsigned int count;
	struct probe probes[];	/* one for each target, attached or not */
};

struct tracer {
	struct list_head attachments;
	struct list_head node;	/* on closed_tracers */
	struct bpf_map *hints;
	u64 earlier_misses;
	unsigned int slot;
};

/* The new sites of one module, or of vmlinux, while a request is being read. */
struct group {
	struct list_head node;
	struct list_head sites;
	struct module *module;
};

static DEFINE_MUTEX(pktrace_mutex);
static LIST_HEAD(closed_tracers);
static unsigned long used_slots;
static u64 last_serial;

static void free_attachment(struct attachment *attachment)
{
	if (!IS_ERR_OR_NULL(attachment->entry))
		bpf_prog_put(attachment->entry);
	if (!IS_ERR_OR_NULL(attachment->exit))
		bpf_prog_put(attachment->exit);
	kvfree(attachment);
}

static void free_tracer(struct tracer *tracer)
{
	struct attachment *attachment, *next;

	list_for_each_entry_safe(attachment, next, &tracer->attachments, node)
		free_attachment(attachment);
	if (tracer->hints)
		bpf_map_put(tracer->hints);
	kfree(tracer);
}

static void wait_for_readers(void)
{
	synchronize_rcu();		/* dispatch.c */
	synchronize_rcu_tasks_rude();	/* the stub, in the idle task */
	synchronize_rcu_tasks();	/* the stub and the probe that it hands on, in a preempted task */
}

static void clean_up(struct work_struct *work)
{
	struct tracer *tracer, *next;
	LIST_HEAD(tracers);
	LIST_HEAD(sites);
	bool more;

	/* The lock is dropped between batches, so that a new tracer can start, and take over those left. */
	do {
		mutex_lock(&pktrace_mutex);
		more = pktrace_unpatch_one_unused();
		list_splice_init(&closed_tracers, &tracers);
		pktrace_sites_take_retired(&sites);
		mutex_unlock(&pktrace_mutex);
		cond_resched();
	} while (more);

	if (list_empty(&tracers) && list_empty(&sites))
		return;
	wait_for_readers();
	pktrace_sites_free(&sites);
	list_for_each_entry_safe(tracer, next, &tracers, node)
		free_tracer(tracer);
}

static DECLARE_WORK(clean_up_work, clean_up);

static void clean_up_later(void)
{
	queue_work(system_unbound_wq, &clean_up_work);
}

void pktrace_settle(void)
{
	flush_work(&clean_up_work);
}

struct tracer *pktrace_tracer_open(void)
{
	struct tracer *tracer = kzalloc(sizeof(*tracer), GFP_KERNEL);

	if (!tracer)
		return ERR_PTR(-ENOMEM);
	INIT_LIST_HEAD(&tracer->attachments);
	tracer->earlier_misses = pktrace_misses();
	for (tracer->slot = 0; tracer->slot < MAX_TRACERS; tracer->slot++)
		if (!test_and_set_bit(tracer->slot, &used_slots))
			return tracer;
	kfree(tracer);
	return ERR_PTR(-EBUSY);
}

void pktrace_tracer_close(struct tracer *tracer)
{
	struct attachment *attachment;
	unsigned int i;

	/* No traced call has seen this one, so it need not wait for the lock or for readers. */
	if (list_empty(&tracer->attachments)) {
		clear_bit(tracer->slot, &used_slots);
		free_tracer(tracer);
		return;
	}

	mutex_lock(&pktrace_mutex);
	list_for_each_entry(attachment, &tracer->attachments, node)
		for (i = 0; i < attachment->count; i++)
			pktrace_site_remove_probe(&attachment->probes[i]);
	clear_bit(tracer->slot, &used_slots);
	list_add(&tracer->node, &closed_tracers);
	mutex_unlock(&pktrace_mutex);
	clean_up_later();
}

/* `tracer` is NULL for a file that only looks. */
void pktrace_tracer_status(const struct tracer *tracer, struct pktrace_status *status)
{
	status->tracers = hweight_long(READ_ONCE(used_slots));
	status->functions = pktrace_patched_functions();
	status->misses = tracer ? pktrace_misses() - tracer->earlier_misses : 0;
}

int pktrace_tracer_set_hints(struct tracer *tracer, int map_fd)
{
	struct bpf_map *map = bpf_map_get(map_fd);
	int error = -EINVAL;

	if (IS_ERR(map))
		return PTR_ERR(map);
	if (map->map_type == BPF_MAP_TYPE_ARRAY && map->value_size >= PKTRACE_HINTS * sizeof(u32)) {
		mutex_lock(&pktrace_mutex);
		error = tracer->hints || !list_empty(&tracer->attachments) ? -EALREADY : 0;
		if (!error)
			tracer->hints = map;
		mutex_unlock(&pktrace_mutex);
	}
	if (error)
		bpf_map_put(map);
	return error;
}

static struct bpf_prog *get_program(int fd)
{
	struct bpf_prog *program = bpf_prog_get_type_dev(fd, BPF_PROG_TYPE_RAW_TRACEPOINT, false);

	if (!IS_ERR(program) && program->aux->max_ctx_offset > sizeof(struct pktrace_context)) {
		bpf_prog_put(program);
		return ERR_PTR(-EACCES);
	}
	return program;
}

static struct attachment *new_attachment(const struct pktrace_attach *request)
{
	struct attachment *attachment = kvzalloc(struct_size(attachment, probes, request->count), GFP_KERNEL);
	int error;

	if (!attachment)
		return ERR_PTR(-ENOMEM);
	attachment->count = request->count;
	attachment->entry = get_program(request->entry_fd);
	if (request->exit_fd != -1)
		attachment->exit = get_program(request->exit_fd);
	error = PTR_ERR_OR_ZERO(attachment->entry) ?: PTR_ERR_OR_ZERO(attachment->exit);
	if (error) {
		free_attachment(attachment);
		return ERR_PTR(error);
	}
	return attachment;
}

static enum pktrace_outcome check_target(const struct pktrace_target *target, bool with_exit,
					 struct function *function)
{
	if (target->skb_position != PKTRACE_NO_SKB && target->skb_position >= target->argument_count)
		return PKTRACE_BAD_POSITION;
	if (with_exit && target->argument_count > REGISTER_ARGUMENTS + STACK_ARGUMENTS)
		return PKTRACE_TOO_MANY_ARGUMENTS;
	return pktrace_resolve(target->address, with_exit, function);
}

static struct group *get_group(struct list_head *groups, struct module *module)
{
	struct group *group;

	list_for_each_entry(group, groups, node)
		if (group->module == module)
			return group;
	group = kmalloc(sizeof(*group), GFP_KERNEL);
	if (group) {
		INIT_LIST_HEAD(&group->sites);
		group->module = module;
		list_add(&group->node, groups);
	}
	return group;
}

static int add_to_groups(struct list_head *groups, const struct function *function, u8 stub)
{
	struct group *group = get_group(groups, function->module);
	struct site *site;

	if (!group)
		return -ENOMEM;
	site = pktrace_site_create(function->body, stub);
	if (IS_ERR(site))
		return PTR_ERR(site);
	list_add_tail(&site->node, &group->sites);
	return 0;
}

static bool is_hinted(const struct tracer *tracer, const struct pktrace_target *target)
{
	return tracer->hints && target->skb_position != PKTRACE_NO_SKB && !(target->flags & PKTRACE_ALWAYS);
}

static u8 best_stub(const struct tracer *tracer, const struct pktrace_target *target, bool with_exit)
{
	/* Where direct calls are scarce, the general stub's sites get them first, and an exit needs one most. */
	if (!is_hinted(tracer, target) || with_exit || target->skb_position >= QUICK_STUBS)
		return GENERAL_STUB;
	return target->skb_position;
}

/* Judges each target, notes in `bodies` where the good ones are, and patches those that are not yet. */
static int patch_targets(const struct tracer *tracer, const struct attachment *attachment,
			 struct pktrace_target *targets, unsigned long *bodies)
{
	struct group *group, *next;
	LIST_HEAD(groups);
	unsigned int i;
	int error = 0;

	for (i = 0; i < attachment->count && !error; i++) {
		bool with_exit = attachment->exit && (targets[i].flags & PKTRACE_EXIT);
		struct function function = {};

		targets[i].outcome = check_target(&targets[i], with_exit, &function);
		bodies[i] = function.body;
		if (fatal_signal_pending(current))
			error = -EINTR;
		else if (targets[i].outcome == PKTRACE_ATTACHED && !pktrace_site_find(function.body))
			error = add_to_groups(&groups, &function, best_stub(tracer, &targets[i], with_exit));
		cond_resched();
	}

	/* In the order of the request, which decides who gets a direct call where those are scarce. */
	list_for_each_entry_safe_reverse(group, next, &groups, node) {
		if (!error)
			error = fatal_signal_pending(current) ? -EINTR : pktrace_patch(&group->sites, group->module);
		pktrace_sites_retire(&group->sites);
		kfree(group);
	}
	return error;
}

static enum pktrace_outcome add_probe(const struct tracer *tracer, const struct attachment *attachment,
				      const struct pktrace_target *target, struct site *site,
				      struct probe *probe)
{
	if (!site)
		return PKTRACE_NOT_TRACEABLE;

	if (is_hinted(tracer, target))
		probe->hints = (const u32 *)container_of(tracer->hints, struct bpf_array, map)->value;
	if ((target->flags & PKTRACE_EXIT) && !site->entry_only)
		probe->exit = attachment->exit;
	probe->entry = attachment->entry;
	probe->skb_position = target->skb_position;
	probe->argument_count = target->argument_count;
	probe->is_simple = !probe->exit && target->argument_count <= REGISTER_ARGUMENTS;
	memset64(probe->register_masks, U64_MAX, min_t(u8, target->argument_count, REGISTER_ARGUMENTS));
	probe->cookie = target->cookie;
	probe->address = target->address;
	probe->slot = tracer->slot;
	probe->serial = last_serial;
	if (!pktrace_site_add_probe(site, probe))
		return PKTRACE_DUPLICATE;
	return site->entry_only ? PKTRACE_ENTRY_ONLY : PKTRACE_ATTACHED;
}

/* Whatever can fail comes before the first probe is added, so a request that fails adds none. */
static int attach_locked(struct tracer *tracer, struct attachment *attachment, struct pktrace_target *targets)
{
	unsigned long *bodies = kvmalloc_array(attachment->count, sizeof(*bodies), GFP_KERNEL);
	unsigned int i;
	int error;

	if (!bodies)
		return -ENOMEM;
	error = patch_targets(tracer, attachment, targets, bodies);
	if (!error) {
		last_serial++;
		for (i = 0; i < attachment->count; i++)
			if (targets[i].outcome == PKTRACE_ATTACHED)
				targets[i].outcome = add_probe(tracer, attachment, &targets[i],
							       pktrace_site_find(bodies[i]),
							       &attachment->probes[i]);
		list_add(&attachment->node, &tracer->attachments);
	}
	kvfree(bodies);
	return error;
}

int pktrace_tracer_attach(struct tracer *tracer, const struct pktrace_attach *request,
			  struct pktrace_target *targets)
{
	struct attachment *attachment = new_attachment(request);
	int error;

	if (IS_ERR(attachment))
		return PTR_ERR(attachment);
	error = mutex_lock_killable(&pktrace_mutex);
	if (!error) {
		error = attach_locked(tracer, attachment, targets);
		mutex_unlock(&pktrace_mutex);
	}
	if (error)
		free_attachment(attachment);
	clean_up_later();	/* for sites that ftrace refused, and the batches of a request that failed */
	return error;
}

/* This comes before ftrace forgets the module's sites, and before its code is freed. */
static int module_changed(struct notifier_block *block, unsigned long state, void *module)
{
	bool was_traced;

	if (state != MODULE_STATE_GOING)
		return NOTIFY_DONE;
	mutex_lock(&pktrace_mutex);
	was_traced = pktrace_unpatch_module(module);
	mutex_unlock(&pktrace_mutex);
	if (was_traced)
		clean_up_later();
	return NOTIFY_OK;
}

static struct notifier_block module_notifier = { .notifier_call = module_changed };

int pktrace_tracers_init(void)
{
	int error = pktrace_sites_init();

	if (error)
		return error;
	error = register_module_notifier(&module_notifier);
	if (error)
		rhashtable_destroy(&pktrace_site_table);
	return error;
}

void pktrace_tracers_exit(void)
{
	/* The notifier is needed until the last batch is gone, and may itself leave work behind. */
	pktrace_settle();
	unregister_module_notifier(&module_notifier);
	pktrace_settle();
	wait_for_readers();	/* for a task that has just left pktrace_leave() */
	rhashtable_destroy(&pktrace_site_table);
}
