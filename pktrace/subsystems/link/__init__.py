"""Devices, bridges, qdiscs and neighbours."""
