"""`pktrace why`: an attempt to reach a target, and the questions to its path."""
