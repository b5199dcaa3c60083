"""What the parts of a `SameDiff` have in common."""

from samediff.graph.graph import Graph


class Part:
    """It reaches its graph through the handle, and so does not keep a dropped one alive."""

    def __init__(self, graph: Graph) -> None:
        self._handle = graph.handle

    @property
    def _graph(self) -> Graph:
        return self._handle()
