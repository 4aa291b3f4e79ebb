"""From a tree to the eBPF that runs in the kernel."""
