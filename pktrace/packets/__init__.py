"""From records to packets, their families and their verdicts. Needs neither root nor a kernel."""
