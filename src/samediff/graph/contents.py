"""What a graph holds, and how to find it."""

from __future__ import annotations

import itertools
import os
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from samediff.core.dtypes import is_float
from samediff.core.errors import DataTypeError, GraphError, UnknownNameError
from samediff.core.sizes import Size, SizeExpr
from samediff.graph.declarations import checked_name
from samediff.graph.editing import infer_again
from samediff.graph.names import Names
from samediff.graph.plumbing import HidesPlumbing
from samediff.graph.variable import Node, SDVariable, VariableType, Weight

Reference: TypeAlias = str | SDVariable


class Contents(HidesPlumbing):
    """The part of `Graph` that keeps the variables and the nodes, in order and by name."""

    def __init__(self) -> None:
        self._variables: Names[SDVariable] = Names("variable")
        # The variables as they were added, whatever they have been named since.
        self._order: dict[SDVariable, None] = {}
        self._nodes: Names[Node] = Names("node")
        self._position = 0
        self._aside: weakref.WeakSet[Node] = weakref.WeakSet()
        self._scope = ""
        self._symbols: dict[str, SizeExpr] = {}
        self._outputs: list[SDVariable] | None = None
        self._losses: dict[SDVariable, None] = {}
        # Notes about the model, such as its class names, which files keep.
        self.metadata: dict[str, str] = {}
        # Raised by each edit, and so the key of everything that was compiled from the graph.
        self.version = 0
        # If a list, it gains each size that must be found non-negative at run time.
        self.checks: list[Size] | None = None
        # What an importer made the graph from, for the exporter of the same format.
        self.source: object = None
        # The names of placeholders that an importer pruned away, which may still be fed.
        self.pruned_inputs: set[str] = set()
        # The nodes that `grad` added, which `outputs` overlooks.
        self.gradient_nodes: set[Node] = set()
        # How many branches and loop bodies are being built, one inside the other.
        self.open_traces = 0
        # Goes before a variable's name where that is its seed: a sub-function's own name.
        self.seed_scope = ""
        # Tells a graph and its copies from every other.
        self.lineage = os.urandom(16)
        # The copies here of sub-functions' stored values, by each function's lineage and the name.
        # Files hold no functions, so after loading, the name alone counts and the lineage is None.
        self.function_weights: dict[tuple[bytes | None, str], Weight] = {}
        # The stored values from a file that does not say which of them were sub-functions'.
        self.unclaimed_weights: set[Weight] = set()

    # Looking things up

    def __getitem__(self, reference: Reference) -> SDVariable:
        if isinstance(reference, SDVariable):
            if self._variables.get(reference.name) is not reference:
                self._bring_back(reference)
            return reference
        found = self._find(reference)
        if found is None:
            raise UnknownNameError.among("variable", reference, self._variables)
        return found

    def __contains__(self, reference: object) -> bool:
        if isinstance(reference, SDVariable):
            return self._variables.get(reference.name) is reference
        return self._find(reference) is not None

    def _find(self, name: object) -> SDVariable | None:
        """A first output goes by its name with or without ":0", as in TensorFlow."""
        if not isinstance(name, str):
            return None
        spellings = (name, name.removesuffix(":0"), name + ":0")
        return next((self._variables[s] for s in spellings if s in self._variables), None)

    @property
    def variables(self) -> list[SDVariable]:
        return list(self._order)

    @property
    def nodes(self) -> list[Node]:
        """Every node, producers first."""
        return list(self._nodes.values())

    def get_op_by_id(self, name: str) -> Node:
        """The node of this name."""
        if name not in self._nodes:
            raise UnknownNameError.among("node", name, self._nodes)
        return self._nodes[name]

    @property
    def inputs(self) -> list[SDVariable]:
        """The placeholders."""
        return [x for x in self._order if x.variable_type is VariableType.PLACEHOLDER]

    @property
    def outputs(self) -> list[SDVariable]:
        """What a run returns by default: unless set, the computed values that nothing reads."""
        if self._outputs is not None:
            return list(self._outputs)
        return [
            y
            for node in self.nodes
            if node not in self.gradient_nodes
            for y in node.outputs
            if self.gradient_nodes.issuperset(y.consumers)
        ]

    @outputs.setter
    def outputs(self, references: Iterable[Reference]) -> None:
        self._outputs = self.resolve(references)
        self.version += 1

    @property
    def has_fixed_outputs(self) -> bool:
        return self._outputs is not None

    @property
    def loss_variables(self) -> list[SDVariable]:
        """What is summed to differentiate or train, when no loss is named. Loss ops add theirs."""
        return list(self._losses)

    @loss_variables.setter
    def loss_variables(self, references: Reference | Iterable[Reference]) -> None:
        self._losses = dict.fromkeys(map(_checked_loss, self.resolve(references)))

    def add_loss_variable(self, reference: Reference) -> None:
        self._losses[_checked_loss(self[reference])] = None

    def resolve(self, references: Reference | Iterable[Reference]) -> list[SDVariable]:
        """The variables that one or several names or variables stand for."""
        if isinstance(references, str | SDVariable) or not isinstance(references, Iterable):
            return [self[references]]
        return [self[reference] for reference in references]

    # Names

    @contextmanager
    def name_scope(self, name: str) -> Iterator[None]:
        """Within this block, new names begin with `name/`. Scopes nest."""
        outer, self._scope = self._scope, f"{self._scope}{checked_name(name)}/"
        try:
            yield
        finally:
            self._scope = outer

    @property
    def current_name_scope(self) -> str | None:
        return self._scope.removesuffix("/") or None

    def reserve_names(self, names: Iterable[str]) -> None:
        """Keep generated names off these, which an importer is about to use."""
        self._variables.reserved.update(names)

    def unused_name(self, base: str) -> str:
        """`base`, or the first of `base_1`, `base_2`, ... that no variable has."""
        return self._variables.unused(base)

    def _name_for(self, name: str | None, default: str) -> str:
        if name is None:
            return self.unused_name(self._scope + default)
        return self._scope + checked_name(name)

    # The order of nodes, and taking them back

    def mark(self) -> int:
        """A position before every node that is added from now on."""
        self._position += 1
        return self._position

    @property
    def latest_position(self) -> int:
        return self._position

    def nodes_since(self, mark: int) -> list[Node]:
        recent = itertools.takewhile(lambda n: n.position > mark, reversed(self._nodes.values()))
        return list(recent)[::-1]

    @property
    def variable_count(self) -> int:
        return len(self._variables)

    def variables_after(self, count: int) -> list[SDVariable]:
        """All but the first `count` variables, latest first."""
        return list(itertools.islice(reversed(self._order), self.variable_count - count))

    def remove(self, nodes: Iterable[Node] = (), variables: Iterable[SDVariable] = ()) -> None:
        """Drop nodes with their outputs, and other variables. Nothing that stays may read them."""
        self.mark()  # whatever was worked out from the nodes so far is out of date
        for node in nodes:
            del self._nodes[node.name]
            self.gradient_nodes.discard(node)
            for x in node.inputs:
                x.consumers.pop(node, None)
            for y in node.outputs:
                del self._variables[y.name], self._order[y]
                self._losses.pop(y, None)
        for variable in variables:
            self._losses.pop(variable, None)
            del self._variables[variable.name], self._order[variable]

    def set_aside(self, node: Node) -> None:
        """Drop a node that nothing reads. If somebody still has an output, using it undoes this."""
        self.remove([node])
        self._aside.add(node)
        if len(node.outputs) == 1:
            node.outputs = ()  # without a cycle, it is freed along with its variable

    def _bring_back(self, variable: SDVariable) -> None:
        pending = [variable]
        while pending:
            if (x := pending[-1]) in self:
                pending.pop()
                continue
            if (node := x.producer) is None or node not in self._aside:
                raise GraphError(
                    f"{x.name!r} is not in this graph. It belongs to another one, or to "
                    "the inside of a branch or loop, from which a value must be returned."
                )
            if missing := [read for read in node.inputs if read not in self]:
                pending += missing
                continue
            node.outputs = node.outputs or (x,)
            infer_again(node)
            node.name = self._variables.unused(node.name, self._nodes, len(node.outputs))
            node.position = self.mark()
            for i, y in enumerate(node.outputs):
                y.name = f"{node.name}:{i}" if i else node.name
                self._variables[y.name], self._order[y] = y, None
            self._link(node)

    @contextmanager
    def undoing_on_error(self) -> Iterator[None]:
        """If the block fails, the nodes that it added are taken out again."""
        mark = self.mark()
        try:
            yield
        except BaseException:
            self.remove(self.nodes_since(mark))
            raise

    def _link(self, node: Node) -> None:
        self._nodes[node.name] = node
        for y in node.outputs:
            y.producer = node
        for x in node.inputs:
            x.consumers[node] = None

    def reorder(self, nodes: Sequence[Node]) -> None:
        """Adopt `nodes`, which are all of them, as the order of the graph."""
        for node in nodes:
            node.position = self.mark()
            self._nodes[node.name] = self._nodes.pop(node.name)


def _checked_loss(variable: SDVariable) -> SDVariable:
    if not is_float(variable.tensor_type.dtype):
        raise DataTypeError(
            f"{variable.name!r} is {variable.type}, but a loss must be a float. Use cast_to."
        )
    return variable
