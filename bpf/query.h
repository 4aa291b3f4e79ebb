/* SPDX-License-Identifier: GPL-2.0-only */
/* The template that every object has. */
#pragma once

#include "kernel.h"
#include "state.h"

/* Run by the collector: reads the memory at an address, or at a symbol. */
TEMPLATE int read_kernel(struct query *ctx)
{
	struct query query = *ctx;

	if (query.name[0])
		bpf_kallsyms_lookup_name(query.name, sizeof(query.name), 0, &query.address);
	copy_from(query.memory, sizeof(query.memory), query.address);
	*ctx = query;
	return 0;
}
