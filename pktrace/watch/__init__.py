"""`pktrace watch`: counts drops in the kernel, and traces each new kind for a moment."""
