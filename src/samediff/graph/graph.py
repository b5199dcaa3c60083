"""The graph: variables, the nodes that compute them, and their names."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

import numpy as np

from samediff.core.checks import collecting_checks
from samediff.core.dtypes import (
    STRING,
    Array,
    DataTypeLike,
    as_array,
    as_dtype,
    dtype_name,
    is_float,
)
from samediff.core.errors import (
    DataTypeError,
    GraphError,
    SameDiffError,
    ShapeError,
    UnknownNameError,
)
from samediff.core.sizes import LONGEST_AXIS, Shape, Size, SizeExpr, fresh_size
from samediff.core.types import MOST_KNOWN_ELEMENTS, TensorType, ValueType
from samediff.graph import editing
from samediff.graph.inference import infer_types, located
from samediff.graph.names import Names
from samediff.graph.registry import op_class
from samediff.graph.variable import Node, SDVariable, VariableType, Weight

if TYPE_CHECKING:
    from samediff.graph.op import DynamicCustomOp

Reference: TypeAlias = str | SDVariable
ShapeLike: TypeAlias = Sequence[int | str | SizeExpr | None] | None


class Graph:
    """A static-single-assignment graph. `SameDiff` is the subclass that users hold."""

    # Makes the graphs that passes and inference work in. The facade puts its own class here, so
    # that a `decompose` method finds the namespaces on `x.graph` wherever it is called.
    scratch: ClassVar[Callable[[], Graph]]

    def __init__(self) -> None:
        self._variables: Names[SDVariable] = Names("variable")
        self._nodes: Names[Node] = Names("node")
        self._positions = itertools.count()
        self._scope = ""
        self._symbols: dict[str, SizeExpr] = {}
        self._outputs: list[SDVariable] | None = None
        self._losses: dict[SDVariable, None] = {}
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

    # Looking things up

    def __getitem__(self, reference: Reference) -> SDVariable:
        if isinstance(reference, SDVariable):
            if self._variables.get(reference.name) is not reference:
                raise GraphError(
                    f"{reference.name!r} is not in this graph. It belongs to another one, or to "
                    "the inside of a branch or loop, from which a value must be returned."
                )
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
        return list(self._variables.values())

    @property
    def nodes(self) -> list[Node]:
        """Every node, producers first."""
        return sorted(self._nodes.values(), key=lambda node: node.position)

    @property
    def inputs(self) -> list[SDVariable]:
        """The placeholders."""
        return [x for x in self._variables.values() if x.variable_type is VariableType.PLACEHOLDER]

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
        if isinstance(references, str | SDVariable):
            return [self[references]]
        return [self[reference] for reference in references]

    def output(
        self, feeds: Mapping[Any, Any] | None = None, outputs: Iterable[Reference] | None = None
    ) -> dict[str, Array]:
        """Run the graph. The facade, which knows the back ends, implements this."""
        raise NotImplementedError

    # Adding values

    def placeholder(
        self, name: str, shape: ShapeLike = None, dtype: DataTypeLike = "float32"
    ) -> SDVariable:
        """A value that is fed on each run.

        A size is an integer, a name such as "batch" (one name is one size throughout the graph),
        or None or -1 for any. Without a shape, any rank is accepted.
        """
        with located(f"placeholder {name!r}"):
            kind = TensorType(as_dtype(dtype), self.declared_shape(shape))
        return self.add_input(kind, name)

    def var(self, name: str | None, array: Any) -> SDVariable:
        """A stored value that training changes."""
        with located(f"variable {name!r}"):
            value = as_array(array)
            if not is_float(value.dtype):
                raise DataTypeError(
                    f"only floats can be trained, not {dtype_name(value.dtype)}. "
                    "Convert the array, or make it a constant."
                )
        return self.add_stored(Weight(np.array(value, order="C")), VariableType.VARIABLE, name)

    def constant(self, name: str | None, array: Any) -> SDVariable:
        """A stored value that training leaves alone."""
        with located(f"constant {name!r}"):
            value = np.array(as_array(array), order="C")
        return self.add_stored(Weight(value), VariableType.CONSTANT, name)

    def literal(self, array: Any, dtype: DataTypeLike | None = None) -> SDVariable:
        """A value that is part of a formula, such as the 2 in `x * 2`, and never a weight."""
        value = as_array(array, None if dtype is None else as_dtype(dtype))
        kind = "string_literal" if value.dtype == STRING else "literal"
        return self.add_node(op_class(kind).of(value), []).outputs[0]  # type: ignore[attr-defined]

    def declared_shape(self, shape: ShapeLike) -> Shape | None:
        """A shape as the user writes it, with symbols for its names and its open sizes."""
        if shape is None:
            return None
        if isinstance(shape, str | int | np.integer):
            raise ShapeError(
                f"a shape is a sequence of sizes, such as ({shape!r},), not {shape!r}."
            )
        return tuple(map(self._declared_size, shape))

    def _declared_size(self, size: object) -> Size:
        if isinstance(size, SizeExpr):
            return size
        if isinstance(size, str):
            return self._symbols.setdefault(size, fresh_size(size))
        if size is None or size == -1:
            return fresh_size()
        if not isinstance(size, int | np.integer) or not 0 <= size <= LONGEST_AXIS:
            raise ShapeError(
                f"{size!r} is no size. Use an integer from 0, a name, or None for any."
            )
        return int(size)

    # The steps that passes and importers build with

    def add_input(self, kind: ValueType, name: str | None = None) -> SDVariable:
        return self._add_variable(self._name_for(name, "input"), kind, VariableType.PLACEHOLDER)

    def add_stored(self, weight: Weight, origin: VariableType, name: str | None) -> SDVariable:
        """A variable or a constant that holds `weight` itself, not a copy."""
        kind = stored_type(weight.array, origin)
        variable = self._add_variable(self._name_for(name, "sd_var"), kind, origin)
        variable.weight = weight
        return variable

    def add_node(
        self,
        op: DynamicCustomOp,
        inputs: Sequence[SDVariable],
        name: str | None = None,
        *,
        output_names: Sequence[str | None] = (),
        source: object = None,
    ) -> Node:
        """Apply an op. Its outputs are `name`, `name:1`, ..., but for the `output_names` given."""
        inputs = tuple(self[x] for x in inputs)
        kinds = self.infer_node(op, inputs, name)
        if name is None:
            name = self._variables.unused(self._scope + op.op_name, self._nodes)
        else:
            name = self._scope + _checked_name(name)
        names = [
            given or (f"{name}:{i}" if i else name)
            for i, given in zip(
                range(len(kinds)), itertools.chain(output_names, itertools.repeat(""))
            )
        ]
        for output_name in names:
            self._variables.require_unused(output_name)
        node_name = self._nodes.unused(name)
        node = Node(op, inputs, (), node_name, self, next(self._positions), source)
        node.outputs = tuple(map(self._add_variable, names, kinds))
        self._nodes[node_name] = node
        for y in node.outputs:
            y.producer = node
        for x in inputs:
            x.consumers[node] = None
        return node

    def infer_node(
        self, op: DynamicCustomOp, inputs: Sequence[SDVariable], name: str | None
    ) -> Sequence[ValueType]:
        try:
            with collecting_checks(self.checks):
                return infer_types(op, [x.type for x in inputs])
        except SameDiffError as error:
            error.where = describe(op, name, inputs)
            raise

    def reserve_names(self, names: Iterable[str]) -> None:
        """Keep generated names off these, which an importer is about to use."""
        self._variables.reserved.update(names)

    def unused_name(self, base: str) -> str:
        """`base`, or the first of `base_1`, `base_2`, ... that no variable has."""
        return self._variables.unused(base)

    def _name_for(self, name: str | None, default: str) -> str:
        if name is None:
            return self.unused_name(self._scope + default)
        return self._scope + _checked_name(name)

    def _add_variable(
        self, name: str, kind: ValueType, origin: VariableType = VariableType.ARRAY
    ) -> SDVariable:
        self._variables.require_unused(name)
        variable = self._variables[name] = SDVariable(self, name, kind, origin)
        return variable

    @contextmanager
    def name_scope(self, name: str) -> Iterator[None]:
        """Within this block, new names begin with `name/`. Scopes nest."""
        outer, self._scope = self._scope, f"{self._scope}{_checked_name(name)}/"
        try:
            yield
        finally:
            self._scope = outer

    @property
    def current_name_scope(self) -> str | None:
        return self._scope.removesuffix("/") or None

    # Taking nodes back

    def mark(self) -> int:
        """A position before every node that is added from now on."""
        return next(self._positions)

    def nodes_since(self, mark: int) -> list[Node]:
        recent = itertools.takewhile(lambda n: n.position > mark, reversed(self._nodes.values()))
        return list(recent)[::-1]

    def remove(self, nodes: Iterable[Node] = (), variables: Iterable[SDVariable] = ()) -> None:
        """Drop nodes with their outputs, and other variables. Nothing that stays may read them."""
        for node in nodes:
            del self._nodes[node.name]
            self.gradient_nodes.discard(node)
            for x in node.inputs:
                x.consumers.pop(node, None)
            for y in node.outputs:
                del self._variables[y.name]
                self._losses.pop(y, None)
        for variable in variables:
            self._losses.pop(variable, None)
            del self._variables[variable.name]

    @contextmanager
    def undoing_on_error(self) -> Iterator[None]:
        """If the block fails, the nodes that it added are taken out again."""
        mark = self.mark()
        try:
            yield
        except BaseException:
            self.remove(self.nodes_since(mark))
            raise

    # Editing. Each edit infers types downstream, then commits or leaves the graph as it was.

    def rename_variable(self, old: Reference, name: str) -> None:
        variable = self[old]
        if name != variable.name:
            self._variables.require_unused(_checked_name(name))
            self._variables.rename(variable.name, name)
            variable.name = name
            self.version += 1

    def replace_input(self, node: Node, position: int, variable: Reference) -> None:
        """Make input `position` of `node` read `variable`."""
        if self._nodes.get(node.name) is not node:
            raise GraphError(f"node {node.name!r} is not in this graph.")
        editing.replace_input(self, node, position, self[variable])
        self.version += 1

    def assign_array(self, reference: Reference, array: Any) -> None:
        """Replace a stored value. The array is cast to the variable's type."""
        variable = self[reference]
        if variable.weight is None:
            raise GraphError(f"{variable.name!r} stores no value: only variables and constants do.")
        with located(f"the new value of {variable.name!r}"):
            value = np.array(as_array(array, variable.dtype), order="C")
        self.retype({variable: stored_type(value, variable.variable_type)})
        variable.weight.array = value
        variable.weight.version += 1

    def convert_to_variables(self, references: Reference | Iterable[Reference]) -> None:
        """Unfreeze stored values, so that training changes them."""
        self._convert(self.resolve(references), VariableType.VARIABLE)

    def convert_to_constants(self, references: Reference | Iterable[Reference]) -> None:
        """Freeze stored values, so that training leaves them alone."""
        self._convert(self.resolve(references), VariableType.CONSTANT)

    def _convert(self, variables: Sequence[SDVariable], origin: VariableType) -> None:
        kinds: dict[SDVariable, ValueType] = {}
        for variable in variables:
            if variable.weight is None:
                raise GraphError(f"{variable.name!r} stores no value, so it cannot be converted.")
            if origin is VariableType.VARIABLE and not is_float(variable.dtype):
                raise DataTypeError(
                    f"{variable.name!r} is {variable.type}: only floats are trained."
                )
            kinds[variable] = stored_type(variable.weight.array, origin)
        self.retype(kinds)
        for variable in variables:
            variable.variable_type = origin
            if origin is VariableType.VARIABLE and variable.weight is not None:
                # Training writes in place, and an importer may have lent us the file's own bytes.
                variable.weight.array = np.require(
                    variable.weight.array, requirements=["C", "A", "W", "O"]
                )
        self.version += 1

    def retype(self, kinds: Mapping[SDVariable, ValueType]) -> None:
        """Give placeholders or stored values other types."""
        if changed := {variable: kind for variable, kind in kinds.items() if kind != variable.type}:
            editing.retype(self, changed)
            self.version += 1

    def reorder(self, nodes: Sequence[Node]) -> None:
        """Adopt `nodes`, which are all of them, as the order of the graph."""
        for node in nodes:
            node.position = next(self._positions)
            self._nodes[node.name] = self._nodes.pop(node.name)


Graph.scratch = Graph


def stored_type(array: Array, origin: VariableType) -> TensorType:
    """Inference may rely on the elements of a small constant, but never on a variable's."""
    return TensorType.of(array, MOST_KNOWN_ELEMENTS if origin is VariableType.CONSTANT else -1)


def describe(op: DynamicCustomOp, name: str | None, inputs: Sequence[SDVariable]) -> str:
    """A node as an error message names it."""
    found = ", ".join(f"{x.name!r} {x.type}" for x in inputs)
    return op.op_name + (f" {name!r}" if name else "") + (f" of {found}" if found else "")


def nodes_needed_for(outputs: Iterable[SDVariable], given: Iterable[SDVariable] = ()) -> list[Node]:
    """The nodes that compute `outputs` when the `given` values are at hand, producers first."""
    seen, pending = set(given), list(outputs)
    needed: set[Node] = set()
    while pending:
        variable = pending.pop()
        if variable not in seen:
            seen.add(variable)
            if (node := variable.producer) is not None and node not in needed:
                needed.add(node)
                pending += node.inputs
    return sorted(needed, key=lambda node: node.position)


def sources_of(
    outputs: Sequence[SDVariable], given: Collection[SDVariable] = ()
) -> list[SDVariable]:
    """The placeholders and stored values, beyond those `given`, that `outputs` need."""
    read = [x for node in nodes_needed_for(outputs, given) for x in node.inputs]
    return [x for x in dict.fromkeys([*read, *outputs]) if x.producer is None and x not in given]


def _checked_name(name: object) -> str:
    if not isinstance(name, str) or not name:
        raise GraphError(f"a name must be a string that is not empty, not {name!r:.60}.")
    return name


def _checked_loss(variable: SDVariable) -> SDVariable:
    if not is_float(variable.tensor_type.dtype):
        raise DataTypeError(
            f"{variable.name!r} is {variable.type}, but a loss must be a float. Use cast_to."
        )
    return variable
