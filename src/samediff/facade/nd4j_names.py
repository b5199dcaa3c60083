"""ND4J's names, in snake case, for what is otherwise a property, an operator or an argument."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

from samediff.graph.graph import Graph, Reference
from samediff.graph.variable import Node, SDVariable


class Nd4jNames(Graph):
    """The part of `SameDiff` that someone who comes from ND4J looks for first."""

    def get_variable(self, name: str) -> SDVariable:
        """`graph[name]`."""
        return self[name]

    def has_variable(self, name: str) -> bool:
        """`name in graph`."""
        return name in self

    @property
    def variable_map(self) -> dict[str, SDVariable]:
        return {x.name: x for x in self.variables}

    @property
    def ops(self) -> list[Node]:
        """`nodes`."""
        return self.nodes

    def get_variable_output_op(self, variable: Reference) -> Node | None:
        """The variable's `producer`."""
        return self[variable].producer

    def set_outputs(self, *outputs: Reference | Iterable[Reference]) -> None:
        """Assign to `outputs`."""
        self.outputs = [x for group in outputs for x in self.resolve(group)]

    def get_loss_variables(self) -> list[SDVariable]:
        return self.loss_variables

    def set_loss_variables(self, *losses: Reference | Iterable[Reference]) -> None:
        """Assign to `loss_variables`."""
        self.loss_variables = [x for group in losses for x in self.resolve(group)]

    def with_name_scope(self, name: str) -> AbstractContextManager[None]:
        """`name_scope`."""
        return self.name_scope(name)

    def convert_to_constant(self, variable: Reference) -> SDVariable:
        self.convert_to_constants([variable])
        return self[variable]

    def convert_to_variable(self, constant: Reference) -> SDVariable:
        self.convert_to_variables([constant])
        return self[constant]

    def replace_arg_for(self, position: int, variable: Reference, node: Node | str) -> None:
        """`replace_input`, with ND4J's order of arguments."""
        self.replace_input(node, position, variable)

    def associate_array_with_variable(self, array: Any, variable: Reference) -> None:
        """`assign_array`, with ND4J's order of arguments."""
        self.assign_array(variable, array)
