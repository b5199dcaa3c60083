"""Writing a graph to a file."""

from samediff.facade.training import Training


class Saving(Training):
    """The part of `SameDiff` that writes files."""
