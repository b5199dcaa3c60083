"""A graph as a pure function of arrays, whose derivatives are such functions too."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import compress
from typing import Any, TypeAlias, TypeVar

from samediff.backends.executable import Executable
from samediff.core.dtypes import STRING, Array
from samediff.core.errors import ArgumentError, DataTypeError, quoted
from samediff.core.types import TensorType, ValueType
from samediff.graph.graph import Graph, nodes_needed_for, sources_of
from samediff.graph.task import Task
from samediff.graph.variable import SDVariable
from samediff.ops.control.loop_draws import may_draw
from samediff.transforms.copying import copy_into
from samediff.transforms.derivatives import pushed_forward
from samediff.transforms.gradients import gradients

T = TypeVar("T")
Flags: TypeAlias = tuple[bool, ...]
Variables: TypeAlias = Sequence[SDVariable]


class Function:
    """Computes `outputs` from `inputs`, which belong to a private graph that is never changed."""

    def __init__(
        self,
        inputs: Variables,
        outputs: Variables,
        training: bool,
        prepare: Callable[[Task], Executable],
    ) -> None:
        self.inputs, self.outputs, self.training = inputs, outputs, training
        self._prepare = prepare
        self._derived: dict[Hashable, Any] = {}

    @cached_property
    def _program(self) -> tuple[Executable, list[int]]:
        task = Task(tuple(self.outputs), training=self.training)
        positions = {x: position for position, x in enumerate(self.inputs)}
        return self._prepare(task), [positions[x] for x in task.inputs]

    @cached_property
    def draws(self) -> bool:
        """Whether the number of a run may matter."""
        nodes = nodes_needed_for(self.outputs)
        return any(may_draw(node.op, [x.type for x in node.inputs]) for node in nodes)

    def __call__(self, arrays: Sequence[Any], run_number: int) -> list[Array]:
        """Runs with the same number draw the same random values."""
        executable, positions = self._program
        return executable([arrays[position] for position in positions], run_number)

    def between(self, inputs: Variables, outputs: Variables) -> Function:
        """Another function that runs as this one does."""
        return Function(inputs, outputs, self.training, self._prepare)

    def derived(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` gives, which is kept for as long as this function is."""
        found: T = self._derived.get(key) or self._derived.setdefault(key, make())
        return found

    def copy(self, kinds: Iterable[ValueType] | None = None) -> tuple[Variables, Variables]:
        """The inputs and the outputs in a new graph, where the inputs may have other types."""
        kinds = [x.type for x in self.inputs] if kinds is None else kinds
        return copy_fed(dict(zip(self.inputs, kinds)), self.outputs)

    def pullback(self, wanted: Flags, seeded: Flags) -> Function:
        """From the inputs and flat cotangents for `seeded` outputs to the `wanted` gradients."""

        def make() -> Function:
            inputs, outputs = self.copy()
            ys = list(compress(outputs, seeded))
            flat, shaped = flat_inputs(ys)
            grads = gradients((), list(compress(inputs, wanted)), zip(ys, shaped))
            return self.between([*inputs, *flat], grads)

        return self.derived(("pullback", wanted, seeded), make)

    def pushforward(self, moved: Flags) -> Function:
        """From the inputs and flat tangents for the `moved` ones to those of the float outputs."""

        def make() -> Function:
            inputs, outputs = self.copy()
            xs, ys = list(compress(inputs, moved)), [y for y in outputs if y.is_differentiable]
            flat, shaped = flat_inputs(xs)
            return self.between([*inputs, *flat], pushed_forward(ys, xs, shaped))

        return self.derived(("pushforward", moved), make)


def copy_fed(
    kinds: Mapping[SDVariable, ValueType], outputs: Variables
) -> tuple[list[SDVariable], list[SDVariable]]:
    """A new graph's inputs, which stand for these placeholders or weights, and its outputs."""
    graph = Graph.scratch()
    inputs = {x: graph.add_input(kind, x.name) for x, kind in kinds.items()}
    copies = copy_into(graph, outputs, inputs)
    return list(inputs.values()), [copies[y] for y in outputs]


def flat_inputs(like: Variables) -> tuple[list[SDVariable], list[SDVariable]]:
    """New inputs that are vectors, and each in the shape of one of `like`.

    Sizes thus keep the symbols that they have, and the compiler knows which are equal.
    """
    flat = [x.graph.add_input(TensorType.with_dynamic_dims(x.dtype, [None])) for x in like]
    return flat, [vector.reshape(x.shape_of()) for vector, x in zip(flat, like)]


def placeholders_for(graph: Graph, outputs: Variables, all_of_them: bool) -> list[SDVariable]:
    """The arguments of a bridge, in order. Both libraries know only tensors of numbers."""
    needed = set(sources_of(outputs))
    inputs = [x for x in graph.inputs if all_of_them or x in needed]
    if not outputs:
        raise ArgumentError("there are no outputs to compute.")
    for x in (*inputs, *outputs):
        if not isinstance(x.type, TensorType) or x.dtype == STRING:
            raise DataTypeError(
                f"{x.name!r} is {x.type}, and no tensor of numbers. Choose others with outputs=."
            )
    return inputs


def in_order(inputs: Variables, given: Sequence[T], named: Mapping[str, T]) -> list[T]:
    """A call's arguments, of which the last may come by name."""
    rest = [x.name for x in inputs[len(given) :]]
    if len(given) > len(inputs) or named.keys() != set(rest):
        names = f", and {quoted(named)} by name" if named else ""
        raise ArgumentError(
            f"the model takes {quoted(x.name for x in inputs) or 'no inputs'}, in that order or "
            f"by name, but found {len(given)} in order{names}."
        )
    return [*given, *(named[name] for name in rest)]
