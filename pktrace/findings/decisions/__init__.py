"""The lines of configuration that steered a finding's packet, and the comparisons that single one out."""
