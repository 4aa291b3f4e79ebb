class Failure(Exception):
    """A measurement cannot be made, or cannot be trusted."""
