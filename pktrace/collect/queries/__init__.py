"""Asks the host what is cheaper to ask than to trace."""
