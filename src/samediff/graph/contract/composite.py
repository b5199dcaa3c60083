"""Ops that are defined by other ops."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np

from samediff.core.checks import Assumption, collecting_checks, may_be_nonnegative
from samediff.core.dtypes import FLOAT32, INT64, STRING, DataType
from samediff.core.errors import (
    ArgumentError,
    DataTypeError,
    GraphError,
    NotKnownYetError,
    SameDiffError,
    UnsupportedError,
)
from samediff.core.sizes import Size, Substitution, Symbol, fresh_size, symbols_in, terms_of
from samediff.core.stand_ins import stand_ins_for
from samediff.core.types import ABSENT, TensorType, ValueType, sizes_in, type_of, with_sizes
from samediff.graph.contract.op import DynamicCustomOp, Gradients, input_counts
from samediff.graph.contract.op_values import is_built_in
from samediff.graph.contract.registry import op_named
from samediff.graph.graph import Graph
from samediff.graph.seeds import holds_drawn_seed, seed_or_drawn, seeds_from
from samediff.graph.subgraph import Subgraph
from samediff.graph.variable import Node, SDVariable


@dataclass(frozen=True)
class CompositeOp(DynamicCustomOp):
    """An op that carries only `decompose`. Its types, gradient and compiled form follow from that.

    It may still give a `do_diff`, for stability or speed. If `decompose` asks for a rank, a size or
    a value that is not known yet (`ndim`, `fixed_dim`, `fixed_value`), it is asked again later.
    """

    def decompose(self, *inputs: Any, **_: Any) -> SDVariable | Sequence[SDVariable]:
        """The outputs, built from other ops. An input that was left out arrives as None."""
        raise UnsupportedError("it is a CompositeOp without a `decompose` method. Add one.")

    def expand(self, inputs: Sequence[SDVariable]) -> list[SDVariable]:
        """`decompose`, from a node's inputs to a list of outputs."""
        given = [None if x.type == ABSENT else x for x in inputs]
        if any(x is None for x in given):
            require_present(inspect.signature(self.decompose).bind_partial(*given))
        result = self.decompose(*given)
        outputs = list(result) if isinstance(result, list | tuple) else [result]
        for output in outputs:
            if not isinstance(output, SDVariable):
                raise GraphError(
                    f"`decompose` must return variables, not {type(output).__name__}. "
                    "For a fixed array, return x.graph.literal(array)."
                )
        return cast(list[SDVariable], outputs)

    def definition(self, inputs: Sequence[ValueType]) -> Subgraph:
        """The decomposition for inputs of these types.

        What `decompose` itself asked of their sizes, and could not prove, is left for run time.
        """
        expansion = _remembered(self, tuple(inputs)).expansion
        for size in expansion.checks:
            may_be_nonnegative(size)
        return expansion.subgraph

    def likely_definition(
        self, inputs: Sequence[ValueType]
    ) -> tuple[Subgraph, list[ValueType]] | None:
        """A decomposition to look into, and its inputs: what is not known of them is guessed."""
        for guess in itertools.chain(with_guessed_ranks(inputs), _with_guessed_sizes(inputs)):
            # A wrong guess may upset a user's code in any way, and must ask nothing of the sizes.
            with suppress(Exception), collecting_checks([]):
                return self.definition(guess), guess
        return None

    def for_one_use(self, inputs: Iterable[ValueType]) -> DynamicCustomOp:
        """Every decomposition has the same seeds, so a use that draws needs a seed of its own."""
        if is_built_in(type(self)):
            return self  # ours have theirs as a property
        if not self._may_draw_unseeded(list(inputs)):
            return self
        return op_named("reseeded", op=self, seed=seed_or_drawn(None))

    def _may_draw_unseeded(self, inputs: Sequence[ValueType]) -> bool:
        try:
            self.check_input_count(len(inputs))
            return holds_drawn_seed(_remembered(self, tuple(inputs)).expansion.subgraph)
        except NotKnownYetError:
            found = self.likely_definition(inputs)
            return found is None or not self.is_pure or holds_drawn_seed(found[0])
        except SameDiffError:
            return False  # adding the node says what is wrong

    @property
    def is_exec_special(self) -> bool:
        kind: type = type(self)
        if not (shapes := [(fresh_size(), fresh_size())] * input_counts(kind)[0]):
            return True
        try:
            steps = self.definition(self._typical(FLOAT32, shapes)).steps
        except SameDiffError:
            return True
        return any(step.inputs and step.op.is_exec_special for step in steps)

    def infer(self, *inputs: ValueType) -> Sequence[ValueType]:
        try:
            expansion, own = _remembered(self, inputs)
        except NotKnownYetError:
            return self.infer_unexpanded(*inputs)
        if not own:
            return expansion.types
        # Sizes that depend on data differ from node to node, so each needs symbols of its own.
        return with_sizes(expansion.types, Substitution({s: s.anew().size for s in own}))

    def infer_unexpanded(self, *inputs: ValueType) -> Sequence[ValueType]:
        """What can be said of the outputs while `decompose` has to wait: only their data types."""
        if type(self).calculate_output_data_types is CompositeOp.calculate_output_data_types:
            dtypes = self._probed_data_types(inputs)
        else:
            dtypes = self.calculate_output_data_types(*(kind.dtype for kind in inputs))
        return [TensorType(dtype, None) for dtype in dtypes]

    def calculate_output_data_types(self, *inputs: Any, **_: Any) -> list[DataType]:
        return self._probed_data_types([TensorType(dtype, None) for dtype in inputs])

    def _probed_data_types(self, inputs: Sequence[ValueType]) -> list[DataType]:
        """Data types do not depend on ranks, so any rank at which the op decomposes tells them."""
        for guess in with_guessed_ranks(inputs):
            try:
                return [kind.dtype for kind in _expanded(self, guess).types]
            except DataTypeError:
                raise
            except (SameDiffError, ValueError, IndexError):
                continue
        return [inputs[0].dtype]

    def reference(self, *inputs: Any, **_: Any) -> Sequence[Any]:
        try:
            definition = self.definition(list(map(_outline, inputs)))
        except NotKnownYetError:
            definition = _expanded(self, [type_of(x, math.inf) for x in inputs]).subgraph
        return definition.evaluate(inputs)

    def do_diff(self, node: Node, *grads: Any, **_: Any) -> Gradients:
        return self.pull_back(node, grads, [x.is_differentiable for x in node.inputs])

    def pull_back(self, node: Node, grads: Gradients, wanted: Sequence[bool]) -> Gradients:
        if type(self).do_diff is CompositeOp.do_diff:
            return deferred_gradients(node, grads, wanted)
        return super().pull_back(node, grads, wanted)


def with_guessed_ranks(inputs: Sequence[ValueType]) -> Iterator[list[ValueType]]:
    """`inputs` as they are, and then with each likely rank in the place of the unknown ones."""
    for rank in (None, 2, 4, 1, 3, 5, 0):
        shape = None if rank is None else (fresh_size(),) * rank
        yield [
            TensorType(x.dtype, shape) if isinstance(x, TensorType) and x.shape is None else x
            for x in inputs
        ]


def _with_guessed_sizes(inputs: Sequence[ValueType]) -> Iterator[list[ValueType]]:
    """`inputs` with numbers for dynamic dimensions, and for the elements of small tensors."""

    def guessed(kind: ValueType, size: int, element: int) -> ValueType:
        if not isinstance(kind, TensorType) or kind.shape is None or kind.constant is not None:
            return kind
        shape = tuple(n if isinstance(n, int) else size for n in kind.shape)
        if kind.dtype == STRING or not (fixed := TensorType(kind.dtype, shape)).is_small:
            return TensorType(kind.dtype, shape)
        return TensorType.of(np.full(fixed.static_shape or (), element, kind.dtype))

    for ranked in with_guessed_ranks(inputs):
        for size, element in ((2, 1), (12, 0)):
            yield [guessed(kind, size, element) for kind in ranked]


def deferred_gradients(node: Node, grads: Gradients, wanted: Sequence[bool]) -> Gradients:
    """The gradients of `node` as one node, which is worked out when it is decomposed."""
    seeded = [grad is not None for grad in grads]
    op = op_named("gradient", op=node.op, seeded=seeded, wanted=wanted)
    results = iter(op.outputs(*node.inputs, *(grad for grad in grads if grad is not None)))
    return [next(results) if is_wanted else None for is_wanted in wanted]


def _outline(value: Any) -> ValueType:
    """A value's type, with the elements of what looks like a shape: those seldom change."""
    is_shape = isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype == INT64
    return type_of(value, 12 if is_shape else -1)


class _Expansion(NamedTuple):
    subgraph: Subgraph
    types: list[ValueType]
    checks: list[Size]


def _expanded(op: CompositeOp, inputs: Sequence[ValueType]) -> _Expansion:
    graph = Graph.scratch()
    parameters = [graph.add_input(kind) for kind in inputs]
    checks: list[Size] = []
    # An op is taken apart again for its gradient and for other sizes, and must then draw alike.
    with collecting_checks(checks), seeds_from(bytes):
        outputs = op.expand(parameters)
    if graph.variable_count > len(parameters) + sum(len(node.outputs) for node in graph.nodes):
        raise GraphError(
            "`decompose` cannot make placeholders, variables or constants. "
            "Take them as inputs, or use arrays as operands."
        )
    subgraph = Subgraph.between(parameters, graph.resolve(outputs))
    return _Expansion(subgraph, [y.type for y in outputs], checks)


class _Remembered(NamedTuple):
    """An expansion, without the checks on its `own` symbols: those that its inputs do not have."""

    expansion: _Expansion
    own: Sequence[Symbol]


@functools.lru_cache(maxsize=8192)
def _remembered(op: CompositeOp, inputs: tuple[ValueType, ...]) -> _Remembered:
    """Layers that differ only in their dynamic dimensions, however deep those are, expand once."""
    stand_ins = stand_ins_for(size for kind in inputs for size in sizes_in(kind))
    if all(atom is other for atom, other in stand_ins.items()):
        return _expanded_once(op, inputs)
    hide = Substitution({atom: other.size for atom, other in stand_ins.items()})
    try:
        (subgraph, kinds, checks), own = _expanded_once(op, tuple(with_sizes(inputs, hide)))
    except NotKnownYetError:
        raise
    except SameDiffError:
        return _expanded_once(op, inputs)  # for a message with the real sizes
    restore = Substitution({other: atom.size for atom, other in stand_ins.items()})
    checks = [
        Assumption(dict(terms_of(restore(size)))) if isinstance(size, Assumption) else restore(size)
        for size in checks
    ]
    return _Remembered(_Expansion(subgraph, with_sizes(kinds, restore), checks), own)


@functools.lru_cache(maxsize=8192)
def _expanded_once(op: CompositeOp, inputs: tuple[ValueType, ...]) -> _Remembered:
    (subgraph, kinds, checks), given = _expanded(op, inputs), set(_in_order(inputs))
    own = [symbol for symbol in _in_order(kinds) if symbol not in given]
    checks = [size for size in checks if symbols_in(size) <= given]
    return _Remembered(_Expansion(subgraph, kinds, checks), own)


def _in_order(kinds: Iterable[ValueType]) -> list[Symbol]:
    """Their symbols, as first met."""
    each = (sorted(kind.symbols, key=lambda s: (s.name, s.serial)) for kind in kinds)
    return list(dict.fromkeys(itertools.chain.from_iterable(each)))


def require_present(call: inspect.BoundArguments) -> None:
    """Refuse None for a parameter that is declared a variable, and nothing else."""
    for name, value in call.arguments.items():
        parameter = call.signature.parameters[name]
        is_needed = (
            parameter.annotation in ("SDVariable", SDVariable) and parameter.default is not None
        )
        if is_needed and any(x is None for x in (value if isinstance(value, tuple) else [value])):
            raise ArgumentError(f"its input {name!r} cannot be left out.")
