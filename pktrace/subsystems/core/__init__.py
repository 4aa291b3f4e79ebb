"""The skb itself, and what holds for every subsystem."""
