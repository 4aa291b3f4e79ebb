"""Firewalls, connection tracking and NAT."""
