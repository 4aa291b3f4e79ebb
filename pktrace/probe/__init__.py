"""`pktrace probe`: one crafted packet, from its text to the wire, and how to know it and its answer."""
