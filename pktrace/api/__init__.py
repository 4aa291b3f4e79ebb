"""What is behind `pktrace.trace` and `pktrace.read`."""
