"""Training a graph."""

from samediff.facade.running import Running


class Training(Running):
    """The part of `SameDiff` that trains."""
