"""What a subsystem's file is written with. It holds no knowledge of the kernel."""
