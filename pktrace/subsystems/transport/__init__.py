"""Sockets, TCP, and the calls that use them."""
