"""The kernel's own tracing machinery, which is no part of a packet's way."""

from pktrace.subsystems.framework.declarations import NameSet

_TRACEPOINT = "part of a tracepoint, and may get an skb that is already freed"
NEVER_ATTACHED = {  # by the beginning of the name
    "__traceiter_": _TRACEPOINT,
    "__probestub_": "part of a tracepoint, and never called",
    "__bpf_trace_": _TRACEPOINT,
    "perf_trace_": _TRACEPOINT,
    "trace_event_raw_event_": _TRACEPOINT,
    "bpf_lsm_": "an empty hook for BPF security modules, whose trampoline is theirs",
}
# A probe's own frames on the stack.
MACHINERY = NameSet("""bpf_* kprobe_* fprobe_* ftrace_* pktrace_* 0x* function_graph* fgraph_* opt_pre*
    prepare_ftrace* trace_call_bpf* aggr_pre* rethook_* arch_rethook* pre_handler_* return_to_handler*""")
# What a return probe puts in place of a return address.
RETURN_HOOKS = NameSet("bpf_trampoline_* pktrace_* return_to_handler arch_rethook* *kretprobe_trampoline 0x*")
