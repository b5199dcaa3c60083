"""The graph: adding to it, editing it and copying it."""

from __future__ import annotations

import copy
import functools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self

from samediff.core.dtypes import (
    STRING,
    Array,
    DataType,
    DataTypeLike,
    as_array,
    as_dtype,
    dtype_name,
    is_float,
)
from samediff.core.errors import ArgumentError, DataTypeError, GraphError, SameDiffError
from samediff.core.limits import MOST_KNOWN_ELEMENTS, require_possible
from samediff.core.sizes import Shape
from samediff.core.types import TensorType, ValueType
from samediff.graph import editing, pickling
from samediff.graph.contents import Contents
from samediff.graph.contents import Reference as Reference
from samediff.graph.contract import registry
from samediff.graph.contract.registry import op_class, op_named
from samediff.graph.declarations import ShapeLike as ShapeLike
from samediff.graph.declarations import checked_name, fixed_shape, owned_array, symbolic_shape
from samediff.graph.editing import stored_type, weight_type
from samediff.graph.handle import Handle
from samediff.graph.inference import infer_types, located
from samediff.graph.initializers import Initializer, initial_value
from samediff.graph.variable import Node, SDVariable, VariableType, Weight

if TYPE_CHECKING:
    from samediff.graph.contract.op import DynamicCustomOp


class Graph(Contents):
    """A static-single-assignment graph. `SameDiff` is the subclass that users hold."""

    _plumbing = (
        *("add_input", "add_node", "add_stored", "checks", "declared_shape", "gradient_nodes"),
        *("infer_node", "mark", "nodes_since", "open_traces", "pruned_inputs", "remove", "reorder"),
        *("reserve_names", "resolve", "retype", "scratch", "source", "undoing_on_error"),
        *("has_fixed_outputs", "unused_name", "variable_count", "variables_after", "version"),
        *("function_weights", "lineage", "seed_scope", "unclaimed_weights"),
        *("drop_programs", "handle", "latest_position", "set_aside"),
    )

    def __init__(self) -> None:
        super().__init__()
        self.handle: Handle = lambda: self

    @staticmethod
    def scratch() -> Graph:
        """A graph for a pass or for inference to work in. It has the namespaces, but cannot run."""
        return registry.new_builder()

    def drop_programs(self) -> None:
        """Free what was compiled for it."""

    def output(
        self, feeds: Mapping[Any, Any] | None = None, outputs: Iterable[Reference] | None = None
    ) -> dict[str, Array]:
        """Run the graph. The facade, which knows the back ends, implements this."""
        raise NotImplementedError

    def grad(
        self, loss: Reference | Iterable[Reference] | None, wrt: Reference | Iterable[Reference]
    ) -> list[SDVariable]:
        """Add gradients. `Builder`, which knows the ops, implements this."""
        raise NotImplementedError

    def jacobian(self, y: Reference, x: Reference, *, per_example: bool = False) -> SDVariable:
        """Add a Jacobian. The facade implements this."""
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

    def var(
        self,
        name: str | None,
        array: Any = None,
        *,
        shape: int | Sequence[int] | None = None,
        init: Initializer = "zero",
        dtype: DataTypeLike | None = None,
        fans: tuple[int, int] | None = None,
        seed: int | None = None,
    ) -> SDVariable:
        """A stored value that training changes: a copy of `array`, or `shape` filled by `init`.

        `init` is a scheme such as "xavier" or "relu", a number, or `function(generator, shape)`.
        Schemes take the shape to be [..., in, out], unless `fans` gives (fan in, fan out).
        """
        with located(f"variable {name!r}"):
            if (array is None) == (shape is None) or (shape is None and init != "zero"):
                raise ArgumentError("give either an array, or shape= and init=.")
            if shape is not None:
                full_name = self.seed_scope + self._scope + str(name or len(self._variables))
                array = initial_value(init, fixed_shape(shape), fans, seed, full_name)
                dtype = "float32" if dtype is None else dtype
            value = owned_array(array, dtype)
            if not is_float(value.dtype):
                raise DataTypeError(
                    f"only floats can be trained, not {dtype_name(value.dtype)}. "
                    "Convert the array, or make it a constant."
                )
        return self.add_stored(Weight(value), VariableType.VARIABLE, name)

    def constant(
        self, name: str | None, array: Any, dtype: DataTypeLike | None = None
    ) -> SDVariable:
        """A stored value that training leaves alone."""
        with located(f"constant {name!r}"):
            value = owned_array(array, dtype)
        return self.add_stored(Weight(value), VariableType.CONSTANT, name)

    def literal(self, array: Any, dtype: DataTypeLike | None = None) -> SDVariable:
        """A value that is part of a formula, such as the 2 in `x * 2`, and never a weight."""
        value = as_array(array, None if dtype is None else as_dtype(dtype))
        if value.dtype != STRING and value.size <= MOST_KNOWN_ELEMENTS:
            op = _small_literal(value.dtype, value.shape, value.tobytes())
        else:
            op = op_class("string_literal" if value.dtype == STRING else "literal").of(value)  # type: ignore[attr-defined]
        return self.add_node(op, []).outputs[0]

    def declared_shape(self, shape: ShapeLike) -> Shape | None:
        """A shape as the user writes it, with symbols for its names and its dynamic dimensions."""
        return symbolic_shape(shape, self._symbols)

    # The steps that passes and importers build with

    def add_input(self, kind: ValueType, name: str | None = None) -> SDVariable:
        name = self._name_for(name, "input")
        if isinstance(kind, TensorType) and kind.shape:
            with located(f"input {name!r}"):
                require_possible(kind.shape)
        return self._add_variable(name, kind, VariableType.PLACEHOLDER)

    def add_stored(self, weight: Weight, origin: VariableType, name: str | None) -> SDVariable:
        """A variable or a constant that holds `weight` itself, not a copy."""
        kind = weight_type(weight, origin)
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
        default_name: str | None = None,
        kinds: Sequence[ValueType] | None = None,
    ) -> Node:
        """Apply an op. Its outputs are `name`, `name:1`, ..., but for the `output_names` given.

        `kinds` are what inference would give, if the caller has them already.
        """
        inputs = tuple(map(self.__getitem__, inputs))
        kinds = self.infer_node(op, inputs, name) if kinds is None else kinds
        if name is None:
            base = self._scope + (default_name or op.op_name)
            name = self._variables.unused(base, self._nodes, len(kinds))
        else:
            name = self._scope + checked_name(name)
        names = [name, *[f"{name}:{i}" for i in range(1, len(kinds))]] if kinds else []
        for i, given in enumerate(output_names[: len(kinds)]):
            names[i] = given or names[i]
        if len(names) > 1:  # none may be added unless all can be
            for output_name in names:
                self._variables.require_unused(output_name)
            if len(set(names)) < len(names):
                raise GraphError(f"the outputs of {name!r} need different names, not {names}.")
        outputs = tuple(map(self._add_variable, names, kinds))
        node = Node(op, inputs, outputs, self._nodes.unused(name), self, self.mark(), source)
        self._link(node)
        return node

    def infer_node(
        self, op: DynamicCustomOp, inputs: Sequence[SDVariable], name: str | None
    ) -> Sequence[ValueType]:
        try:
            return infer_types(op, [x.type for x in inputs], self.checks)
        except SameDiffError as error:
            error.where = describe(op, name, inputs)
            raise

    def _add_variable(
        self, name: str, kind: ValueType, origin: VariableType = VariableType.ARRAY
    ) -> SDVariable:
        self._variables.require_unused(name)
        variable = self._variables[name] = SDVariable(self, name, kind, origin)
        self._order[variable] = None
        return variable

    # Editing. Each edit infers types downstream, then commits or leaves the graph as it was.

    def rename_variable(self, old: Reference, name: str) -> None:
        variable = self[old]
        if name != variable.name:
            self._variables.require_unused(checked_name(name))
            self._variables[name] = self._variables.pop(variable.name)
            variable.name = name
            self.version += 1

    def replace_input(self, node: Node | str, position: int, variable: Reference) -> None:
        """Make input `position` of `node` read `variable`."""
        with self._editing():
            own = self.get_op_by_id(node.name if isinstance(node, Node) else node)
            if isinstance(node, Node) and node is not own:
                raise GraphError(f"node {node.name!r} belongs to another graph.")
            editing.replace_input(self, own, position, self[variable])

    def assign_array(self, reference: Reference, array: Any) -> None:
        """Replace a stored value. The array is cast to the variable's type."""
        variable = self[reference]
        weight = editing.stored_weight(variable)
        with located(f"the new value of {variable.name!r}"):
            value = owned_array(array, variable.dtype)
        kind = stored_type(value, variable.variable_type)
        if kind.shape == variable.shape and kind != variable.type and self._lets_vary(variable):
            kind = kind.without_elements()
            if not weight.varies:  # the last edit: what is compiled after it reads the value
                with self._editing():
                    editing.retype({variable: kind})
                    weight.varies = True
        self.retype({variable: kind})
        self._store(variable, value)

    def assign_arrays(self, arrays: Mapping[Any, Any]) -> None:
        """Replace several stored values, or none. Their shapes need only fit once all are new."""
        if not isinstance(arrays, Mapping):
            raise ArgumentError(
                f"it takes a dict from names or variables to arrays, not {type(arrays).__name__}.",
                "assign_arrays",
            )
        values: dict[SDVariable, Array] = {}
        for x, array in zip(self.resolve(arrays), arrays.values()):
            editing.stored_weight(x)
            with located(f"the new value of {x.name!r}"):
                values[x] = owned_array(array, x.dtype)
        self.retype({x: stored_type(value, x.variable_type) for x, value in values.items()})
        for x, value in values.items():
            self._store(x, value)

    @staticmethod
    def _store(variable: SDVariable, value: Array) -> None:
        weight = editing.stored_weight(variable)
        weight.varies &= variable.tensor_type.known is None
        weight.array = value
        weight.version += 1

    def _lets_vary(self, variable: SDVariable) -> bool:
        """Whether to stop relying on the elements of a small constant that gets new ones."""
        return False

    def convert_to_variables(self, references: Reference | Iterable[Reference]) -> None:
        """Unfreeze stored values, so that training changes them."""
        with self._editing():
            editing.convert(self.resolve(references), VariableType.VARIABLE)

    def convert_to_constants(self, references: Reference | Iterable[Reference]) -> None:
        """Freeze stored values, so that training leaves them alone."""
        with self._editing():
            editing.convert(self.resolve(references), VariableType.CONSTANT)

    def retype(self, kinds: Mapping[SDVariable, ValueType]) -> None:
        """Give placeholders or stored values other types."""
        if changed := {variable: kind for variable, kind in kinds.items() if kind != variable.type}:
            with self._editing():
                editing.retype(changed)

    @contextmanager
    def _editing(self) -> Iterator[None]:
        """Surrounds each edit of types or edges."""
        yield
        self.version += 1

    # Copying

    def dup(self) -> Self:
        """An independent copy, with stored values of its own."""
        return copy.deepcopy(self)

    __copy__ = dup

    def __reduce__(self) -> tuple[Any, ...]:
        return pickling.rebuilt, (type(self), pickling.skeleton(self)), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        remade = ("_variables", "_order", "_nodes", "_aside", "handle")
        state = {k: v for k, v in vars(self).items() if k not in remade}
        return state | {"sources of nodes": [node.source for node in self.nodes]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for node, source in zip(self.nodes, state.pop("sources of nodes")):
            node.source = source
        vars(self).update(state)


@functools.lru_cache(maxsize=4096)
def _small_literal(dtype: DataType, shape: tuple[int, ...], data: bytes) -> DynamicCustomOp:
    return op_named("literal", dtype=dtype, shape=shape, data=data)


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
