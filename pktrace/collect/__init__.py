"""The part that runs as root and produces the record stream. Standard library only."""
