"""If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from samediff.core.errors import ArgumentError, UnsupportedError
from samediff.core.sizes import Size
from samediff.core.types import ListType, TensorType, ValueType
from samediff.formats.onnx.table import equivalent, translation
from samediff.formats.operands import Ints
from samediff.graph.contract.arguments import i_arg
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.graph import Graph
from samediff.graph.subgraph import Subgraph, trace
from samediff.graph.variable import Dim, SDVariable
from samediff.ops.control.assertions import After, Assert
from samediff.ops.control.conditional import If, build_if
from samediff.ops.control.lists import ListLength, Pop, Push, StackList, UnstackList, empty_list_for
from samediff.ops.control.loop import build_while
from samediff.ops.primitives.shapes import SizeAt, move_axis

Body = Callable[..., Sequence[SDVariable]]


@equivalent("If")
def conditional(*, then_branch: Subgraph, else_branch: Subgraph) -> DynamicCustomOp:
    return If(then_branch, else_branch)


def collect(
    condition: SDVariable, state: Sequence[SDVariable], step: Body
) -> tuple[list[SDVariable], list[SDVariable]]:
    """Loop `step(*state)`, which gives (condition, *state, *items).

    The result is the last state, and for each item a list of its values.
    """
    graph, count = condition.graph, len(state)
    items = trace(graph, [_open(x) for x in state], step).results[1 + count :]

    def body(*values: SDVariable) -> list[SDVariable]:
        results = step(*values[:count])
        return [*results[: 1 + count], *map(Push(), values[count:], results[1 + count :])]

    ends = build_while(condition, [*state, *(empty_list_for(graph, y.type) for y in items)], body)
    return ends[:count], ends[count:]


def _open(x: SDVariable) -> ValueType:
    return x.type.without_elements() if isinstance(x.type, TensorType) else x.type


def _stacked(items: SDVariable, count: SDVariable, outer: Sequence[SDVariable]) -> SDVariable:
    """With no items, the shape of one has to come from inference: from `outer` tensors, or 0."""
    assert isinstance(items.type, ListType)
    at_hand = {size: (x, axis) for x in outer for axis, size in enumerate(x.shape or ())}

    def dim(size: Size | None) -> Dim | None:
        if size is None or isinstance(size, int):
            return size
        return at_hand[size][0].dim(at_hand[size][1]) if size in at_hand else None

    sizes = [dim(size) for size in items.type.element_shape or ()]
    known = [0 if size is None else size for size in sizes]
    if items.type.element_shape is not None and None not in sizes:
        return StackList()(items, known).reshape([count, *known])
    nothing = items.graph.literal([], items.dtype).reshape([0, *known])
    return build_if(ListLength()(items) > 0, lambda: [StackList()(items)], lambda: [nothing])[0]


@translation("Loop")
def loop(
    limit: SDVariable | None = None,
    condition: SDVariable | None = None,
    *inputs: SDVariable,
    body: Subgraph,
    captured_count: int,
    graph: Graph,
) -> list[SDVariable]:
    count = len(inputs) - captured_count
    _require_results(body, 1 + count)

    def goes_on(done: SDVariable, wanted: SDVariable) -> SDVariable:
        return (
            wanted.reshape(()) if limit is None else wanted.reshape(()) & (done < limit.reshape(()))
        )

    def step(done: SDVariable, *state: SDVariable) -> list[SDVariable]:
        again, *results = body.inline(graph, [done, graph.literal(True), *state, *inputs[count:]])
        return [goes_on(done + 1, again), done + 1, *results]

    start = graph.literal(0)
    first = goes_on(start, graph.literal(True) if condition is None else condition)
    (steps, *state), lists = collect(first, [start, *inputs[:count]], step)
    return [*state, *(_stacked(items, steps, inputs) for items in lists)]


def _require_results(body: Subgraph, least: int) -> None:
    if len(body.outputs) < least:
        raise ArgumentError(f"its body must give at least {least} values, not {len(body.outputs)}.")


@dataclass(frozen=True)
class MoveAxis(CompositeOp):
    """Puts axis `source` at `destination`. As an op of its own, it can wait for the rank."""

    op_name = "onnx_move_axis"

    source: int = i_arg(0)
    destination: int = i_arg(1)

    def decompose(self, x: SDVariable) -> SDVariable:
        return move_axis(
            x, *(self.require_axis(a, x.dims) for a in (self.source, self.destination))
        )


def _scan(
    step: Body,
    state: Sequence[SDVariable],
    sequences: Sequence[SDVariable],
    outer: Sequence[SDVariable],
) -> list[SDVariable]:
    """The last state and the stacked items of `step(*state, *slices)`, along first axes."""
    length, count = SizeAt(0)(sequences[0]), len(sequences)
    for other in sequences[1:]:
        if other.shape is None or other.shape[:1] != (sequences[0].shape or ())[:1]:
            same = Assert("the scanned inputs differ in length.")(SizeAt(0)(other).eq(length))
            length = After()(length, same)

    def body(left: SDVariable, *values: SDVariable) -> list[SDVariable]:
        pending, slices = zip(*(Pop().outputs(items) for items in values[:count]))
        return [left > 1, left - 1, *pending, *step(*values[count:], *slices)]

    pending = [UnstackList()(x[::-1]) for x in sequences]  # Pop takes the last
    ends, lists = collect(length > 0, [length, *pending, *state], body)
    outer = [*outer, *state, *sequences]
    return [*ends[1 + count :], *(_stacked(items, length, outer) for items in lists)]


@translation("Scan", since=9)
def scan(
    *inputs: SDVariable,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
    captured_count: int,
) -> list[SDVariable]:
    end = len(inputs) - captured_count
    count, captured = end - num_scan_inputs, inputs[end:]
    if not 0 <= count < end:
        raise ArgumentError(f"num_scan_inputs must be 1 to {end}, not {num_scan_inputs}.")
    _require_results(body, count)
    sequences = list(inputs[count:end])
    for i, axis in enumerate(scan_input_axes[:num_scan_inputs]):
        sequences[i] = MoveAxis(axis, 0)(sequences[i])
    for i, backwards in enumerate(scan_input_directions[:num_scan_inputs]):
        sequences[i] = sequences[i][::-1] if backwards else sequences[i]

    def step(*values: SDVariable) -> list[SDVariable]:
        return body.inline(inputs[0].graph, [*values, *captured])

    results = _scan(step, inputs[:count], sequences, captured)
    for i, backwards in zip(range(count, len(results)), scan_output_directions):
        results[i] = results[i][::-1] if backwards else results[i]
    for i, axis in zip(range(count, len(results)), scan_output_axes):
        results[i] = MoveAxis(0, axis)(results[i])
    return results


@translation("Scan")
def batched_scan(
    lengths: SDVariable | None = None,
    *inputs: SDVariable,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Ints = (),
    captured_count: int,
) -> list[SDVariable]:
    """In opset 8, every input and output has a batch axis in front."""
    if lengths is not None:
        raise UnsupportedError("sequence_lens is not supported. Export with opset 9 or later.")
    if (end := len(inputs) - captured_count) < 1:
        raise ArgumentError("it needs an input to scan.")

    def one_example(*values: SDVariable) -> list[SDVariable]:
        return scan(
            *values,
            *inputs[end:],
            body=body,
            num_scan_inputs=num_scan_inputs,
            scan_input_directions=directions,
            captured_count=captured_count,
        )

    return _scan(one_example, [], inputs[:end], inputs[end:])
