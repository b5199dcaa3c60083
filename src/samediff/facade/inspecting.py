"""Looking at what a graph holds."""

from samediff.core.text import printable
from samediff.facade.functions import Functions
from samediff.graph.summary import summary
from samediff.graph.variable import Node, SDVariable


class Inspecting(Functions):
    """The part of `SameDiff` that describes the graph."""

    def get_variables_in_scope(self, scope: str) -> list[SDVariable]:
        """The variables whose names begin with `scope/`."""
        return [x for x in self.variables if x.name.startswith(scope.removesuffix("/") + "/")]

    def get_ops_in_scope(self, scope: str) -> list[Node]:
        """The nodes whose names begin with `scope/`."""
        return [node for node in self.nodes if node.name.startswith(scope.removesuffix("/") + "/")]

    def num_elements(self) -> int:
        """How many numbers the variables and constants store."""
        return sum(x.weight.array.size for x in self.variables if x.weight is not None)

    def summary(self) -> str:
        """Counts, the losses, and tables of the variables and the nodes."""
        return summary(self, self.defined_function_names)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{x.name!r} {printable(x.type)}" for x in self.inputs) or "no inputs"
        return f"<{type(self).__name__} of {len(self.nodes)} nodes, from {inputs}>"

    def _repr_html_(self) -> str:
        """How a notebook draws it."""
        from samediff.viewing.page import notebook_frame  # `import samediff` has no time for it

        return notebook_frame(self)
