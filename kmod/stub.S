/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The global trampoline: the first instruction of every traced function calls pktrace_stub, or a quick
 * stub in front of it.
 *
 * On entry (%rsp) is the function's body, 8(%rsp) is its caller, and its arguments are in place.
 * %rax, %r10, %r11 and the flags are free.
 */
#include <linux/linkage.h>
#include <linux/objtool.h>
#include <asm/nospec-branch.h>
#include <asm/unwind_hints.h>

#include "compat.h"
#include "stub.h"
#include "uapi.h"

	.set .Lstand_in_frame_size, FRAME_KEPT_SIZE + 16

.macro SAVE_ARGUMENTS
	pushq	%r9
	pushq	%r8
	pushq	%rcx
	pushq	%rdx
	pushq	%rsi
	pushq	%rdi
.endm

.macro RESTORE_ARGUMENTS
	popq	%rdi
	popq	%rsi
	popq	%rdx
	popq	%rcx
	popq	%r8
	popq	%r9
.endm

/* For functions whose skb is in this register. It need not find out which function has called. */
.macro QUICK_STUB position, register
SYM_FUNC_START(pktrace_quick_stub_\position)
	movl	\register, %eax
	shrl	$PKTRACE_HINT_SHIFT, %eax
	movzwl	%ax, %eax
	movq	pktrace_quick_hints(%rip), %r10
	cmpl	$0, (%r10, %rax, 4)
	jne	pktrace_stub
	CALL_DEPTH_ACCOUNT
	RET
SYM_FUNC_END(pktrace_quick_stub_\position)
.endm

	.text

QUICK_STUB 0, %edi
QUICK_STUB 1, %esi
QUICK_STUB 2, %edx

SYM_FUNC_START(pktrace_stub)
	CALL_DEPTH_ACCOUNT

	/*
	 * Most calls are about a packet that nobody follows, and end here without saving a register. This
	 * part may be preempted, so what it reads is freed only after a grace period of tasks RCU.
	 */
	movq	(%rsp), %rax
	movl	%eax, %r10d
	shrl	$SITE_CACHE_SHIFT, %r10d
	movzwl	%r10w, %r10d
	movq	pktrace_site_cache(, %r10, 8), %r10
	testq	%r10, %r10
	jz	.Lenter
	cmpq	%rax, SITE_BODY(%r10)
	jne	.Lenter
	movq	SITE_SOLE_PROBE(%r10), %r10
	testq	%r10, %r10
	jz	.Lenter
	cmpq	$0, PROBE_HINTS(%r10)
	je	.Lwanted

	/* Pick the skb without a branch: all functions would share its prediction. */
	movzbl	PROBE_SKB_POSITION(%r10), %eax
	movl	%edi, %r11d
	cmpl	$1, %eax
	cmove	%esi, %r11d
	cmova	%edx, %r11d
	cmpl	$3, %eax
	cmove	%ecx, %r11d
	cmova	%r8d, %r11d
	cmpl	$5, %eax
	cmove	%r9d, %r11d

	shrl	$PKTRACE_HINT_SHIFT, %r11d
	movzwl	%r11w, %r11d
	movq	PROBE_HINTS(%r10), %rax
	cmpl	$0, (%rax, %r11, 4)
	jne	.Lwanted
	RET

.Lwanted:
	cmpb	$0, PROBE_IS_SIMPLE(%r10)
	je	.Lenter
	leaq	8(%rsp), %rax
	SAVE_ARGUMENTS
	pushq	%rax
	pushq	%r10
	call	pktrace_enter_simple
	addq	$16, %rsp
	RESTORE_ARGUMENTS
	RET

.Lenter:
	subq	$FRAME_KEPT_SIZE, %rsp
	SAVE_ARGUMENTS
	movq	%rsp, %rdi
	call	pktrace_enter
	RESTORE_ARGUMENTS
	testb	%al, %al
	jnz	.Lawait_exit
	addq	$FRAME_KEPT_SIZE, %rsp
	RET

.Lawait_exit:
	/*
	 * From here the stub stands in for the function and returns to its caller, so for the unwinder the
	 * body's address is just one more word of this frame. The copied stack arguments are at (%rsp).
	 */
	UNWIND_HINT type=UNWIND_HINT_TYPE_CALL, sp_reg=ORC_REG_SP, sp_offset=.Lstand_in_frame_size
	movq	FRAME_KEPT_SIZE(%rsp), %r11
	call	pktrace_enter_body
SYM_INNER_LABEL(pktrace_body_returned, SYM_L_GLOBAL)
	ANNOTATE_NOENDBR	/* C only compares this address */
	subq	$FRAME_REGISTERS_SIZE, %rsp
	movq	%rax, (%rsp)
	movq	%rdx, 8(%rsp)
	movq	%rsp, %rdi
	call	pktrace_leave
	movq	(%rsp), %rax
	movq	8(%rsp), %rdx
	addq	$(FRAME_REGISTERS_SIZE + FRAME_KEPT_SIZE + 8), %rsp
	UNWIND_HINT_FUNC
	RET
SYM_FUNC_END(pktrace_stub)
/* A frame pointer would cost every call. Without one, that unwinder only leaves out a frame. */
STACK_FRAME_NON_STANDARD_FP(pktrace_stub)

/*
 * Go to %r11. The body begins with no endbr64, so with IBT an indirect jump there would fault, and a return
 * does not. This return also pairs with the function's call to the stub, which otherwise would have none,
 * and so keeps the CPU's return predictor in step.
 */
SYM_FUNC_START_LOCAL(pktrace_enter_body)
	pushq	%r11
	UNWIND_HINT_FUNC	/* the stack is now as if the body had called us */
	RET
SYM_FUNC_END(pktrace_enter_body)
