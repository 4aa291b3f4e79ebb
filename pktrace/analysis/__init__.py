"""From records to packets, families and verdicts. Needs neither root nor a kernel."""
