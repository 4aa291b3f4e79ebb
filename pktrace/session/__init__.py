"""Runs a trace: where records come from, and how they reach the outputs."""
