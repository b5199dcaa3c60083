"""What the gradient of a loop keeps of each step: its products, and the state that it reads."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

from samediff.core.dtypes import INT64
from samediff.core.errors import IndexRangeError, NotKnownYetError, ShapeError
from samediff.core.types import ListType, TensorType, ValueType
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op import Gradients
from samediff.graph.graph import Graph
from samediff.graph.subgraph import Subgraph, SubgraphStep, Trace
from samediff.graph.variable import Node, SDVariable
from samediff.ops.control.conditional import If
from samediff.ops.control.lists import Pop, Push, StackList
from samediff.ops.primitives.arithmetic import Add, Subtract
from samediff.ops.primitives.contraction import Contract, MatMul
from samediff.ops.primitives.elementwise import Elementwise
from samediff.ops.primitives.gather_scatter import Scatter
from samediff.ops.primitives.shapes import (
    Identity,
    Movement,
    Reshape,
    ShapeOf,
    ZerosLike,
    move_axis,
    shape_of,
    zeros_like,
)


class ShapedLike(CompositeOp):
    """The second input, which has the shape of the first. A loop may have hidden that."""

    op_name = "shaped_like"

    def decompose(self, like: SDVariable, x: SDVariable) -> SDVariable:
        return x if x.shape == like.shape else x.reshape(shape_of(like))

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        return [None, grad]


class Recall(ShapedLike):
    """A value that was kept earlier, with the gradient of the equal one that is computed now.

    It exists only while a step back is built, so it has no name of its own.
    """

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        return [grad]


def shaped_like(grad: SDVariable, x: SDVariable) -> SDVariable:
    """Tells inference that a gradient has its variable's shape."""
    return ShapedLike()(x, grad) if isinstance(x.type, TensorType) else grad


def with_recalls_settled(step_back: Subgraph) -> Subgraph:
    """A second derivative must follow the tape: what is computed again may stem from a stand-in."""
    steps = (
        replace(s, op=ShapedLike()) if isinstance(s.op, Recall) else s for s in step_back.steps
    )
    return replace(step_back, steps=tuple(steps))


def products_in(body: Subgraph) -> list[bool]:
    """Which steps give a matrix product.

    Where one is only added to the sequence's next item, the sum stands for it, and then the
    backward pass needs no sequence. Any other addend might broadcast it to a far larger sum.
    """
    makers = [at for at, step in enumerate(body.steps) for _ in range(step.output_count)]
    readers = Counter([*body.outputs, *(number for step in body.steps for number in step.inputs)])

    def made_by(kind: type, number: int) -> SubgraphStep | None:
        step = body.steps[makers[number - body.input_count]] if number >= body.input_count else None
        return step if step and isinstance(step.op, kind) else None

    found = [isinstance(step.op, MatMul) for step in body.steps]
    for at, step in enumerate(body.steps):
        if isinstance(step.op, Add) and (view := made_by(Reshape, step.inputs[0])):
            term = step.inputs[1]
            if made_by(Pop, view.inputs[0]) and made_by(MatMul, term) and readers[term] == 1:
                found[makers[term - body.input_count]], found[at] = False, True
    return found


class Row(NamedTuple):
    """The gradient of a tensor that is zero but for one slice."""

    axis: int
    at: SDVariable
    grad: SDVariable


def row_of(grad: SDVariable | None, state: Sequence[SDVariable]) -> Row | None:
    """`grad` as a row, if it is one whose index moves on with the loop's `state`.

    Adding it to a whole tensor would copy that in every step, in a runtime that writes nothing in
    place. A row at any other index may be read many times over, and is better summed than kept.
    """

    def moves(index: SDVariable) -> bool:
        node = index.producer
        is_offset = node is not None and isinstance(node.op, Add | Subtract | Identity)
        return any(index is x for x in state) or (
            node is not None and is_offset and any(map(moves, node.inputs))
        )

    match None if grad is None else grad.producer:
        case Node(op=Scatter(mode="add", axis=axis), inputs=[base, index, row]):
            is_alone = base.producer is not None and isinstance(base.producer.op, ZerosLike)
            if is_alone and base.shape and index.shape == () and moves(index):
                return Row(axis % base.ndim, index, row)
    return None


def scattered_rows(x: SDVariable, axis: int, indices: SDVariable, rows: SDVariable) -> SDVariable:
    """The gradient of `x`, from the lists of its rows' indices and gradients."""
    at = StackList()(indices, x.graph.literal([], INT64))
    sizes = [size for other, size in enumerate(x.sizes) if other != axis]
    updates = StackList()(rows, sizes or x.graph.literal([], INT64)).reshape([at.dim(0), *sizes])
    return Scatter(axis, mode="add")(zeros_like(x), at, move_axis(updates, 0, axis))


def spared_state(
    step_back: Trace, starts: Sequence[SDVariable], ends: Sequence[SDVariable]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The positions of the state that needs no tape, and of the lists that need only their last."""
    kinds = [x.type for x in (*step_back.parameters, *step_back.captured)]
    needs = _needs_of(step_back.subgraph(), kinds, [Need.ALL] * len(step_back.results))
    untaped, last_only = [], []
    for i, (start, end, need) in enumerate(zip(starts, ends, needs)):
        if need == Need.NOTHING or (need == Need.SHAPE and _keeps_shape(start.type, end.type)):
            untaped.append(i)
        elif need == Need.LAST:
            last_only.append(i)
    return tuple(untaped), tuple(last_only)


def _keeps_shape(start: ValueType, end: ValueType) -> bool:
    """Whether state of these types has one shape in every step. For a list, its elements have."""
    match start, end:
        case TensorType(shape=first), TensorType(shape=last):
            return first is not None and first == last
        case ListType(element_shape=tuple(shape), depth=1), _:
            return start == end and None not in shape
    return False


class Need(IntEnum):
    """What another value must share with this one to take its place. Each includes those before."""

    NOTHING = 0
    SHAPE = 1  # for a list, that of its last element
    LAST = 2  # a list's last element
    ALL = 3


def _needs_of(body: Subgraph, kinds: Sequence[ValueType], outputs: Sequence[Need]) -> list[Need]:
    """What is needed of each input for every step to run, and for this much of the `outputs`."""
    graph = Graph.scratch()
    inputs = [graph.add_input(kind) for kind in kinds]
    needs: dict[SDVariable, Need] = defaultdict(lambda: Need.NOTHING)

    def require(values: Sequence[SDVariable], amounts: Sequence[Need]) -> None:
        for x, need in zip(values, amounts):
            needs[x] = max(needs[x], need)

    require(body.inline(graph, inputs), outputs)
    for node in reversed(list(graph.nodes)):
        require(node.inputs, _passed_back(node, [needs[y] for y in node.outputs]))
    return [needs[x] for x in inputs]


def _passed_back(node: Node, outputs: Sequence[Need]) -> Sequence[Need]:
    kinds = [x.type for x in node.inputs]
    match node.op, outputs:
        case Identity(), _:
            return outputs
        case ShapeOf(), _:
            return [Need.SHAPE]
        case Push(), [Need.NOTHING]:
            return [Need.NOTHING, Need.NOTHING]
        case Pop(), [Need.NOTHING, element] if element <= Need.SHAPE:
            return [Need.SHAPE, Need.SHAPE]
        case Pop(), [Need.NOTHING, _] if len(node.inputs) == 1:
            return [Need.LAST]
        case Pop(), _:
            return [Need.ALL, Need.SHAPE]
        case Elementwise() | Movement() | Contract(), [result] if result <= Need.SHAPE:
            # No floats make these fail, as they might a factorization.
            return [Need.SHAPE if x.is_differentiable else Need.ALL for x in node.inputs]
        case If() as op, _:
            with suppress(ShapeError, IndexRangeError):  # from a branch that is never taken
                both = (_needs_of(branch, kinds[1:], outputs) for branch in op.subgraphs.values())
                # The list that a branch pops may be empty when the other is taken.
                return [Need.ALL, *(Need.ALL if any(pair) else Need.NOTHING for pair in zip(*both))]
        case CompositeOp() as op, _:
            with suppress(NotKnownYetError):
                return _needs_of(op.definition(kinds), kinds, outputs)
    return [Need.ALL] * len(node.inputs)
