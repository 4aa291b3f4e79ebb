// SPDX-License-Identifier: GPL-2.0-only
/* From an address that user space gave to a function that may be patched, or the reason why not. */
#include "pktrace.h"

#include <linux/kallsyms.h>
#include <linux/kobject.h>
#include <linux/string.h>
#include <linux/uaccess.h>
#include <asm/ibt.h>
#include <asm/nops.h>
#include <asm/text-patching.h>

static const char *const denied[] = {
	/* dispatch.c calls these, one of them outside its guard. */
	"try_module_get", "module_put", "preempt_count_add", "preempt_count_sub",
	/* BPF's own machinery runs on these, and the verifier denies them to fentry too. */
	"__rcu_read_lock", "__rcu_read_unlock", "rcu_read_unlock_strict", "migrate_disable", "migrate_enable",
	NULL
};

/* An exit that never comes would keep this module loaded for ever. */
static const char *const never_returning[] = {
	"do_exit", "do_group_exit", "do_task_dead", "make_task_dead", "kthread_exit",
	"kthread_complete_and_exit", "__module_put_and_kthread_exit", "__x64_sys_exit", "__x64_sys_exit_group",
	"__ia32_sys_exit", "__ia32_sys_exit_group",
	NULL
};

static bool is_listed(const char *const *names, const char *name)
{
	for (; *names; names++)
		if (!strcmp(*names, name))
			return true;
	return false;
}

/*
 * Neither find_module() nor __module_address() is exported, but sysfs knows every module by name. One that
 * is not yet going cannot go while we hold pktrace_mutex, because our notifier waits for that.
 */
static struct module *find_live_module(const char *name)
{
	struct kobject *kobject = kset_find_obj(THIS_MODULE->mkobj.kobj.kset, name);
	struct module *module;

	if (!kobject)
		return NULL;
	module = container_of(kobject, struct module_kobject, kobj)->mod;
	if (module && !module_is_live(module))
		module = NULL;
	kobject_put(kobject);
	return module;
}

enum site_use pktrace_site_use(unsigned long body)
{
	static const u8 nop[MCOUNT_INSN_SIZE] = { BYTES_NOP5 };
	union text_poke_insn instruction;
	char callee[KSYM_SYMBOL_LEN];

	if (copy_from_kernel_nofault(instruction.text, (void *)body - MCOUNT_INSN_SIZE, MCOUNT_INSN_SIZE))
		return SITE_INVALID;
	if (!memcmp(instruction.text, nop, sizeof(nop)))
		return SITE_IDLE;
	if (instruction.opcode == INT3_INSN_OPCODE)	/* ftrace is patching it for someone else just now */
		return SITE_CALLS_FTRACE;
	if (instruction.opcode != CALL_INSN_OPCODE)
		return SITE_INVALID;
	/* Only BPF's have a reliable name. One of ftrace's own may bear that of init code that was freed there. */
	sprint_symbol_no_offset(callee, body + instruction.disp);
	return str_has_prefix(callee, "bpf_trampoline") ? SITE_CALLS_OTHER : SITE_CALLS_FTRACE;
}

/* PKTRACE_ATTACHED here means only "no objection": whether this is an ftrace site is for ftrace to say. */
enum pktrace_outcome pktrace_resolve(unsigned long address, bool with_exit, struct function *function)
{
	char name[KSYM_SYMBOL_LEN], *offset, *module_name;
	u32 first_word;

	/* This gives "name+0x0/0x40", with " [module]" after it for a module, or else a bare number. */
	sprint_symbol(name, address);
	offset = strchr(name, '+');
	if (!offset || !str_has_prefix(offset, "+0x0/"))
		return PKTRACE_NOT_A_FUNCTION;

	function->module = NULL;
	module_name = strchr(offset, '[');
	if (module_name) {
		*strchrnul(module_name, ']') = '\0';
		function->module = find_live_module(module_name + 1);
		if (!function->module || !within_module_core(address, function->module))
			return PKTRACE_NOT_A_FUNCTION;
	}

	name[strcspn(name, ".+")] = '\0';	/* a clone, such as name.isra.0, counts as the function */
	if (function->module == THIS_MODULE || is_listed(denied, name))
		return PKTRACE_DENIED;
	if (with_exit && is_listed(never_returning, name))
		return PKTRACE_NEVER_RETURNS;

	/* Per-CPU variables are symbols too, with small addresses, which this refuses to read. */
	if (get_kernel_nofault(first_word, (u32 *)address))
		return PKTRACE_NOT_A_FUNCTION;
	function->body = address + (is_endbr(first_word) ? ENDBR_INSN_SIZE : 0) + MCOUNT_INSN_SIZE;
	return pktrace_site_use(function->body) == SITE_INVALID ? PKTRACE_NOT_TRACEABLE : PKTRACE_ATTACHED;
}
