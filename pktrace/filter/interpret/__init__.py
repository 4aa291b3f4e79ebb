"""Runs a tree on recorded packets."""
