"""Puts the programs and their settings into the kernel."""
