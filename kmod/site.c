// SPDX-License-Identifier: GPL-2.0-only
/* The table of sites, and each site's probes. All but pktrace_sites_free() need pktrace_mutex. */
#include "pktrace.h"

#include <linux/slab.h>

struct rhashtable pktrace_site_table;

/* Direct-mapped, and filled by traced calls: of two sites that collide, the last one called has the slot. */
struct site *pktrace_site_cache[SITE_CACHE_SLOTS];

/* No longer to be found, but a traced call may still be looking at them. */
static LIST_HEAD(retired_sites);

/*
 * What the quick stubs test. They reject a call for all of a site's probes, so these are a tracer's hints only
 * while every probe behind them is that tracer's and tests the same argument. Otherwise they pass every call on.
 */
const u32 *pktrace_quick_hints;
static u32 all_hints_set[PKTRACE_HINTS];

/* The probes behind quick stubs: by tracer those that fit their stub, and all that do not. */
static struct {
	const u32 *hints;
	unsigned int count;
} fitting[MAX_TRACERS];
static unsigned int misfits;

int pktrace_sites_init(void)
{
	memset32(all_hints_set, 1, PKTRACE_HINTS);
	pktrace_quick_hints = all_hints_set;
	return rhashtable_init(&pktrace_site_table, &site_table_params);
}

static void choose_quick_hints(void)
{
	unsigned int slot, tracers = 0;
	const u32 *hints = NULL;

	for (slot = 0; slot < MAX_TRACERS; slot++) {
		if (fitting[slot].count) {
			hints = fitting[slot].hints;
			tracers++;
		}
	}
	WRITE_ONCE(pktrace_quick_hints, tracers == 1 && !misfits ? hints : all_hints_set);
}

static void count_probe(const struct site *site, const struct probe *probe, int change)
{
	if (site->stub == GENERAL_STUB)
		return;
	if (probe->hints && probe->skb_position == site->stub) {
		fitting[probe->slot].hints = probe->hints;
		fitting[probe->slot].count += change;
	} else {
		misfits += change;
	}
	choose_quick_hints();
}

struct site *pktrace_site_find(unsigned long body)
{
	return rhashtable_lookup_fast(&pktrace_site_table, &body, site_table_params);
}

struct site *pktrace_site_create(unsigned long body, u8 stub)
{
	struct site *site = kzalloc(sizeof(*site), GFP_KERNEL);
	int error;

	if (!site)
		return ERR_PTR(-ENOMEM);
	site->body = body;
	site->stub = stub;
	error = rhashtable_insert_fast(&pktrace_site_table, &site->hash_node, site_table_params);
	if (error) {
		kfree(site);
		return ERR_PTR(error);
	}
	return site;
}

static void choose_sole_probe(struct site *site)
{
	struct probe *probe = site->probes;
	bool is_sole = probe && !probe->next && (!probe->hints || probe->skb_position < REGISTER_ARGUMENTS);

	/* The stub reads the probe's fields as soon as it sees the pointer. */
	smp_store_release(&site->sole_probe, is_sole ? probe : NULL);
}

/* Returns false if the probe's tracer has one here already. */
bool pktrace_site_add_probe(struct site *site, struct probe *probe)
{
	struct probe **link;

	for (link = &site->probes; *link; link = &(*link)->next)
		if ((*link)->slot == probe->slot)
			return false;
	probe->site = site;
	smp_store_release(link, probe);	/* as in choose_sole_probe() */
	choose_sole_probe(site);
	count_probe(site, probe, 1);
	pktrace_batch_get(site->batch);
	return true;
}

void pktrace_site_remove_probe(struct probe *probe)
{
	struct site *site = probe->site;
	struct probe **link;

	if (!site)
		return;
	for (link = &site->probes; *link != probe; link = &(*link)->next)
		;
	WRITE_ONCE(*link, probe->next);
	probe->site = NULL;
	choose_sole_probe(site);
	count_probe(site, probe, -1);
	pktrace_batch_put(site->batch);
}

/* Empties a list of sites that are not patched. They still have probes if their module is being unloaded. */
void pktrace_sites_retire(struct list_head *sites)
{
	struct site *site;

	list_for_each_entry(site, sites, node) {
		while (site->probes)
			pktrace_site_remove_probe(site->probes);
		rhashtable_remove_fast(&pktrace_site_table, &site->hash_node, site_table_params);
		cmpxchg(site_cache_slot(site->body), site, NULL);
		cond_resched();
	}
	list_splice_init(sites, &retired_sites);
}

void pktrace_sites_take_retired(struct list_head *sites)
{
	list_splice_init(&retired_sites, sites);
}

void pktrace_sites_free(struct list_head *sites)
{
	struct site *site, *next;

	list_for_each_entry_safe(site, next, sites, node) {
		kfree(site);
		cond_resched();
	}
}
