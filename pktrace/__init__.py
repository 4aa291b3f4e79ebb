"""Shows where each packet went in the Linux kernel, what became of it, and why."""
