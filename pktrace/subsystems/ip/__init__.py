"""Routing, fragments and ICMP."""
