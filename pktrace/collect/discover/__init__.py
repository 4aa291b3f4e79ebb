"""Finds out what this kernel has: its functions, types and layout."""
