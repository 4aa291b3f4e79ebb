"""Tunnels and encryption."""
