"""From packets to flows: what each conversation has done so far, and what the trace could see of it."""
