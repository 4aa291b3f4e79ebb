// SPDX-License-Identifier: GPL-2.0-only
/* /dev/pktrace: who may use it, and whether a request is well formed. */
#include "pktrace.h"

#include <linux/capability.h>
#include <linux/fs.h>
#include <linux/miscdevice.h>
#include <linux/security.h>
#include <linux/slab.h>
#include <linux/stringify.h>
#include <linux/uaccess.h>

static int device_open(struct inode *inode, struct file *file)
{
	struct tracer *tracer = NULL;
	int error;

	if (!capable(CAP_SYS_ADMIN))
		return -EPERM;
	if (file->f_mode & FMODE_WRITE) {
		/* A signed module must not be a way to read what lockdown hides. */
		error = security_locked_down(LOCKDOWN_BPF_READ_KERNEL);
		if (error)
			return error;
		tracer = pktrace_tracer_open();
		if (IS_ERR(tracer))
			return PTR_ERR(tracer);
	}
	file->private_data = tracer;
	return nonseekable_open(inode, file);
}

static int device_release(struct inode *inode, struct file *file)
{
	if (file->private_data)
		pktrace_tracer_close(file->private_data);
	return 0;
}

static int get_status(const struct tracer *tracer, void __user *argument)
{
	struct pktrace_status status = {};

	pktrace_tracer_status(tracer, &status);
	return copy_to_user(argument, &status, sizeof(status)) ? -EFAULT : 0;
}

static int set_hints(struct tracer *tracer, const s32 __user *argument)
{
	s32 map_fd;

	return get_user(map_fd, argument) ? -EFAULT : pktrace_tracer_set_hints(tracer, map_fd);
}

static bool are_well_formed(const struct pktrace_target *targets, unsigned int count)
{
	unsigned int i;

	for (i = 0; i < count; i++)
		if (targets[i].reserved || (targets[i].flags & ~(PKTRACE_ALWAYS | PKTRACE_EXIT)))
			return false;
	return true;
}

static int attach(struct tracer *tracer, const void __user *argument)
{
	struct pktrace_target *targets;
	struct pktrace_attach request;
	size_t size;
	int error;

	if (copy_from_user(&request, argument, sizeof(request)))
		return -EFAULT;
	if (request.reserved || !request.count)
		return -EINVAL;
	if (request.count > PKTRACE_MAX_TARGETS)
		return -E2BIG;
	size = request.count * sizeof(*targets);
	targets = vmemdup_user(u64_to_user_ptr(request.targets), size);
	if (IS_ERR(targets))
		return PTR_ERR(targets);

	error = are_well_formed(targets, request.count) ? pktrace_tracer_attach(tracer, &request, targets) : -EINVAL;
	if (!error && copy_to_user(u64_to_user_ptr(request.targets), targets, size))
		error = -EFAULT;
	kvfree(targets);
	return error;
}

static long device_ioctl(struct file *file, unsigned int command, unsigned long argument)
{
	struct tracer *tracer = file->private_data;

	/* Again, because an open file can be handed to a process that could not have opened it. */
	if (!capable(CAP_SYS_ADMIN))
		return -EPERM;

	switch (command) {
	case PKTRACE_IOC_VERSION:
		return PKTRACE_VERSION;
	case PKTRACE_IOC_STATUS:
		return get_status(tracer, (void __user *)argument);
	case PKTRACE_IOC_SETTLE:
		pktrace_settle();
		return 0;
	case PKTRACE_IOC_SET_HINTS:
		return tracer ? set_hints(tracer, (void __user *)argument) : -EBADF;
	case PKTRACE_IOC_ATTACH:
		return tracer ? attach(tracer, (void __user *)argument) : -EBADF;
	default:
		return -ENOTTY;
	}
}

static const struct file_operations device_operations = {
	.owner = THIS_MODULE,
	.open = device_open,
	.release = device_release,
	.unlocked_ioctl = device_ioctl,
};

static struct miscdevice device = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = KBUILD_MODNAME,
	.fops = &device_operations,
	.mode = 0600,
};

static int __init pktrace_init(void)
{
	int error = pktrace_batches_init();

	if (error)
		return error;
	error = pktrace_tracers_init();
	if (error)
		goto undo_batches;
	error = misc_register(&device);
	if (error)
		goto undo_tracers;
	return 0;

undo_tracers:
	pktrace_tracers_exit();
undo_batches:
	pktrace_batches_exit();
	return error;
}

static void __exit pktrace_exit(void)
{
	misc_deregister(&device);
	pktrace_tracers_exit();
	pktrace_batches_exit();
}

module_init(pktrace_init);
module_exit(pktrace_exit);

MODULE_DESCRIPTION("A global trampoline that runs BPF programs for pktrace");
MODULE_LICENSE("GPL");
MODULE_VERSION(__stringify(PKTRACE_VERSION));
MODULE_IMPORT_NS(BPF_INTERNAL);	/* bpf_map_get(), on later kernels */
