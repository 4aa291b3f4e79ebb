/* SPDX-License-Identifier: GPL-2.0-only */
/* The templates that every object has. */
#pragma once

#include "machine.h"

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

/* The kernel's object behind the descriptor in `object`, the process, and two addresses on the CPU that runs this. */
TEMPLATE int take_bearings(struct bearings *ctx)
{
	u64 task = bpf_get_current_task(), table = GET(fdtable, GET(files_struct, GET(task_struct, task, files), fdt), fd);

	ctx->object = GET(file, PEEK(u64, table + 8 * ctx->object), private_data);
	ctx->process = GET(task_struct, task, group_leader);
	ctx->cpu = cpu_offset() + shared.per_cpu.own;
	if (FIELD_EXISTS(task_struct, se.cfs_rq))
		ctx->scheduler_queue = GET(task_struct, task, se.cfs_rq);
	return 0;
}
