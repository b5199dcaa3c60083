"""Forward mode, Jacobians and per-example gradients, all made of the reverse sweep.

So each works for every op that has a gradient, and is ordinary ops that can be differentiated too.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence

from samediff.core.dtypes import INT64
from samediff.core.errors import GradientError
from samediff.core.types import TensorType
from samediff.graph.contract.op_values import is_built_in
from samediff.graph.graph import nodes_needed_for, sources_of
from samediff.graph.reverse import backpropagate, or_zeros
from samediff.graph.subgraph import Subgraph
from samediff.graph.variable import SDVariable
from samediff.ops.control.lists import Push, StackList, empty_list_for
from samediff.ops.control.loop import build_while
from samediff.ops.control.loop_draws import inline_with_number
from samediff.ops.math.randomness import run_number
from samediff.ops.primitives.gather_scatter import Gather
from samediff.ops.primitives.shapes import full_like, shape_of
from samediff.ops.primitives.slicing import Concat
from samediff.ops.primitives.sources import Iota
from samediff.transforms.copying import copy_into
from samediff.transforms.gradients import gradients, require_floats
from samediff.transforms.walking import steps_within

Variables = Sequence[SDVariable]

# A column of a Jacobian costs up to this many rows, as the transposed sweep tapes its loops again.
_COLUMN_COST = 3


def pushed_forward(outputs: Variables, wrt: Variables, tangents: Variables) -> list[SDVariable]:
    """How fast the outputs change as `wrt` move along the tangents.

    A reverse sweep is linear in its cotangents, so its gradient for them is forward mode.
    """
    require_floats([*outputs, *wrt])
    cotangents = [full_like(y, 1) for y in outputs]
    pulled = backpropagate(zip(outputs, cotangents), wrt)
    seeds = [(grad, tangent) for grad, tangent in zip(pulled, tangents) if grad is not None]
    return list(map(or_zeros, backpropagate(seeds, cotangents), outputs))


def jacobian(y: SDVariable, x: SDVariable, per_example: bool = False) -> SDVariable:
    """The derivative of each element of `y` for each of `x`, by a loop over rows or columns.

    With `per_example`, the first axes are a batch of independent examples. One sweep then gives
    the same row for all of them.
    """
    require_floats([y, x])
    for tensor in (y, x) if per_example else ():
        if tensor.weight is not None or tensor.shape == ():
            raise GradientError(
                f"{tensor.name!r} has no axis of examples. For the gradient that each example "
                "gives a weight, use grad(loss, weights, per_example=True)."
            )
    if _has_few_columns(y, x):
        columns = _swept(x, y, lambda seed: pushed_forward([y], [x], [seed]), per_example)
        found = columns.permute(1, 2, 0).cast_to(x.dtype)
    else:
        rows = _swept(y, x, lambda seed: gradients((), [x], [(y, seed)]), per_example)
        found = rows.permute(1, 0, 2)
    return found.reshape(jacobian_shape(y, x, per_example))


def jacobian_shape(y: SDVariable, x: SDVariable, per_example: bool) -> SDVariable:
    return Concat(0)(shape_of(y), shape_of(x)[1:] if per_example else shape_of(x))


def _has_few_columns(y: SDVariable, x: SDVariable) -> bool:
    if y.shape is None or x.shape is None:
        return False
    (rows, open_rows), (columns, open_columns) = (
        (
            math.prod(n for n in shape if isinstance(n, int)),
            Counter(n for n in shape if not isinstance(n, int)),
        )
        for shape in (y.shape, x.shape)
    )
    if not open_columns <= open_rows or columns * _COLUMN_COST >= rows:
        return False
    # The gradient that a user gave an op need not have one of its own.
    return all(
        is_built_in(type(op))
        for node in nodes_needed_for([y], given=[x])
        for within in [steps_within(node.op, [read.type for read in node.inputs])]
        for op in (node.op, *(typed.step.op for typed in within))
    )


def _swept(
    start: SDVariable, end: SDVariable, sweep: Callable[[SDVariable], Variables], per_example: bool
) -> SDVariable:
    """What `sweep` gives at `end` for each one-hot seed at `start`: [seeds, examples, elements]."""
    graph = start.graph
    body, captured = _part_that_reads_seed(start, sweep)
    examples = shape_of(start)[0] if per_example else graph.literal(1, INT64)
    count, width = (_element_count(x, per_example) for x in (start, end))
    positions, number = Iota()(count), run_number(graph)
    shape = Concat(0)(examples.reshape(1), width.reshape(1))

    def step(index: SDVariable) -> list[SDVariable]:
        seed = positions.eq(index).cast_to(start.dtype).broadcast_to([examples, count])
        # Each step must draw what the forward pass drew, where a loop would draw afresh.
        (result,) = inline_with_number(body, [seed.reshape(shape_of(start)), *captured], number)
        return [result.reshape(shape)]

    return _stacked(count, step, [end], [shape])[0]


def _element_count(x: SDVariable, per_example: bool) -> SDVariable:
    first = int(per_example)
    if x.shape is None:
        return shape_of(x)[first:].prod()
    sizes = (shape_of(x)[axis] for axis in range(first, x.ndim))
    return math.prod(sizes, start=x.graph.literal(1, INT64))


def _part_that_reads_seed(
    like: SDVariable, sweep: Callable[[SDVariable], Variables]
) -> tuple[Subgraph, list[SDVariable]]:
    """A function of the seed and of other values, and those. They are computed only once."""
    graph, mark = like.graph, like.graph.mark()
    seed = graph.add_input(TensorType(like.dtype, like.shape))
    results, varying, nodes = sweep(seed), {seed}, []
    for node in graph.nodes_since(mark):
        if not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
            nodes.append(node)
    read = [*(x for node in nodes for x in node.inputs), *results]
    captured = [x for x in dict.fromkeys(read) if x not in varying]
    body = Subgraph.between([seed, *captured], results)
    graph.remove(nodes, [seed])
    return body, captured


def _stacked(
    count: SDVariable, step: Callable[[SDVariable], Variables], like: Variables, shapes: Variables
) -> list[SDVariable]:
    """The results of `step` for each index below `count`. They have `shapes`, and types `like`."""

    def body(index: SDVariable, *lists: SDVariable) -> list[SDVariable]:
        return [index + 1 < count, index + 1, *map(Push(), lists, step(index))]

    empty = [empty_list_for(count.graph, x.type) for x in like]
    _, *lists = build_while(count > 0, [count.graph.literal(0, INT64), *empty], body)
    return [
        StackList()(items, shape).reshape(Concat(0)(count.reshape(1), shape))
        for items, shape in zip(lists, shapes)
    ]


def batched_inputs(losses: Variables) -> list[SDVariable]:
    """The placeholders that hold examples unless the user says otherwise: all but scalars."""
    fed = (x for x in sources_of(losses) if x.weight is None)
    return [x for x in fed if isinstance(x.type, TensorType) and x.shape != ()]


def example_gradients(losses: Variables, wrt: Variables, batched: Variables) -> list[SDVariable]:
    """The gradients of each example, which is run as a batch of one, along a new first axis."""
    require_floats([*losses, *wrt])
    graph, count = batched[0].graph, shape_of(batched[0])[0]
    first_sizes = {x.name: x.shape[0] for x in batched if x.shape}
    if len({size for size in first_sizes.values() if isinstance(size, int)}) > 1:
        raise GradientError(
            f"the first axes differ, {first_sizes}, so not all of these hold examples. "
            "Pass those that do as per_example=."
        )
    # The reshape fails for one with another number of examples.
    wholes = [x.reshape(Concat(0)(count.reshape(1), shape_of(x)[1:])) for x in batched]
    varying, shared = set(batched), {x: x for x in sources_of([*losses, *wrt])}
    for node in nodes_needed_for([*losses, *wrt]):
        if varying.isdisjoint(node.inputs):
            shared.update(zip(node.outputs, node.outputs))
        else:
            varying.update(node.outputs)
    if computed := [x.name for x in wrt if x in varying and x not in batched]:
        raise GradientError(
            f"{computed[0]!r} is computed from the examples. Its plain gradient holds one for each."
        )

    def step(index: SDVariable) -> list[SDVariable]:
        ones = {x: Gather(0)(whole, index.reshape(1)) for x, whole in zip(batched, wholes)}
        copies = copy_into(graph, [*losses, *wrt], shared | ones, keep_names=False)
        found = gradients([copies[y] for y in losses], [copies[x] for x in wrt])
        return [grad.reshape(shape) for grad, shape in zip(found, shapes)]

    shapes = [shape_of(x)[1:] if x in batched else shape_of(x) for x in wrt]
    return _stacked(count, step, wrt, shapes)


def example_gradient_shape(x: SDVariable, batched: Variables) -> SDVariable:
    return shape_of(x) if x in batched else Concat(0)(shape_of(batched[0])[:1], shape_of(x))
