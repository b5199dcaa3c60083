"""16-bit floats are a storage type: between nodes, their values are float32.

A graph keeps the types that it declares, and is widened on its way to a back end. Most ops are
simply given float32 inputs, so a composite is taken apart, and differentiated, in float32. Inputs
and weights are cast as they enter, and results as they leave. A cast that was written still rounds.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from samediff.core.checks import collecting_checks
from samediff.core.dtypes import FLOAT32, DataType, is_half
from samediff.core.errors import IndexRangeError, SameDiffError, ShapeError
from samediff.core.lists import TensorList
from samediff.core.types import ABSENT, ListType, OptionalType, TensorType, ValueType, type_of
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.evaluation import has_ops_inside
from samediff.graph.graph import Graph, nodes_needed_for, sources_of
from samediff.graph.inference import infer_types
from samediff.graph.reverse import Gradient
from samediff.graph.subgraph import Subgraph, SubgraphStep
from samediff.graph.variable import Node, SDVariable
from samediff.ops.control.conditional import If
from samediff.ops.control.lists import EmptyList
from samediff.ops.control.loop import TapedWhile, While
from samediff.ops.control.loop_draws import Numbered
from samediff.ops.control.optionals import MakeOptional
from samediff.ops.primitives.logic import Cast
from samediff.ops.primitives.shapes import Identity
from samediff.ops.primitives.sources import Literal
from samediff.ops.widening import ImplicitCast
from samediff.transforms.idioms import with_idioms_replaced
from samediff.transforms.walking import is_container

Kinds = Sequence[ValueType]


def widened_between(inputs: Sequence[SDVariable], outputs: Sequence[SDVariable]) -> Subgraph:
    """`Subgraph.between`, in float32 on the inside. It takes and gives the declared types."""
    inner = _wide_between(inputs, outputs)
    if not _has_halves(x.type for x in (*inputs, *outputs)):
        return inner

    def whole(apply: Callable[..., list[int]], *given: int) -> list[int]:
        wide = apply(inner, apply(_widening(_types(inputs)), given))
        results = dict(zip(outputs, apply(_narrowing(_types(outputs)), wide)))
        results.update(zip(inputs, given))  # what is only handed on keeps its very bits
        return [results[y] for y in outputs]

    return Subgraph.build(len(inputs), whole)


def copy_widened(
    target: Graph, outputs: Sequence[SDVariable], sources: Mapping[SDVariable, SDVariable]
) -> dict[SDVariable, SDVariable]:
    """Compute `outputs` in a rewriting graph, and add their copies to those of the `sources`."""
    inputs = sources_of(outputs)
    results = widened_between(*with_idioms_replaced(inputs, outputs)).replay(
        [sources[x] for x in inputs],
        lambda step, xs: target.add_node(step.op, xs, step.name).outputs,
    )
    return {**sources, **dict(zip(outputs, results))}


def widened_call(op: DynamicCustomOp, inputs: Sequence[Any]) -> list[Any] | None:
    """The results of an eager call of several steps on 16-bit floats, or None for any other."""
    if not has_ops_inside(op) or not any(is_half(x.dtype) for x in inputs if x is not None):
        return None
    graph = Graph.scratch()
    parameters = [graph.add_input(type_of(x)) for x in inputs]
    try:
        return widened_between(parameters, graph.add_node(op, parameters).outputs).evaluate(inputs)
    except SameDiffError:
        return None  # the call as it was made says what is wrong, in its own types


def wide_form(node: Node) -> Subgraph:
    """What `node` does, from widened inputs to widened outputs."""
    inputs, outputs = _types(node.inputs), _types(node.outputs)
    op = _wide_op(node.op, inputs, outputs)
    step = _single(op or node.op, len(inputs), len(outputs), node.name)
    if op is not None:
        return step

    def rounding(apply: Callable[..., list[int]], *given: int) -> list[int]:
        xs = given if isinstance(node.op, Cast) else apply(_narrowing(inputs), given)
        return apply(_widening(outputs), apply(step, xs))

    return Subgraph.build(len(inputs), rounding)


def wide_value(value: Any) -> Any:
    """A run-time value as the nodes that read it get it."""
    return value if value is None or not is_half(value.dtype) else _converted(value, FLOAT32)


@op_dataclass
class Widened(CompositeOp):
    """The composite `op`, taken apart at the `declared` types of its inputs, and then widened."""

    op_name = "widened"
    same_type_inputs = ()

    op: DynamicCustomOp
    declared: tuple[DataType, ...]

    @property
    def is_pure(self) -> bool:  # type: ignore[override]
        return self.op.is_pure

    def infer_unexpanded(self, *inputs: ValueType) -> Kinds:
        return list(map(_wide, self.op.infer(*map(_with_dtype, inputs, self.declared))))

    def expand(self, inputs: Sequence[SDVariable]) -> list[SDVariable]:
        return self.decompose(*inputs)

    def decompose(self, *inputs: SDVariable) -> list[SDVariable]:
        kinds = tuple(map(_with_dtype, _types(inputs), self.declared))
        body = _wide_body(cast(CompositeOp, self.op).definition(kinds), kinds)
        return body.inline(inputs[0].graph, inputs)


@op_dataclass
class CastContents(DynamicCustomOp):
    """A list or an optional, with the floats in it converted."""

    op_name = "cast_contents"

    dtype: DataType

    def infer(self, x: ValueType) -> Kinds:
        return [_with_dtype(x, self.dtype)]

    def reference(self, x: Any) -> list[Any]:
        return [None if x is None else _converted(x, self.dtype)]


def _wide_op(op: DynamicCustomOp, inputs: Kinds, outputs: Kinds) -> DynamicCustomOp | None:
    """The op to apply to widened inputs. None for a primitive that must have its declared types."""
    meets_halves = _has_halves((*inputs, *outputs))
    if not meets_halves and not (has_ops_inside(op) and is_container(op)):
        return op
    match op:
        case Literal():
            return Literal.of(op.array.astype(FLOAT32))
        case EmptyList() | MakeOptional():
            return op.replace(dtype=FLOAT32)
        case ImplicitCast():
            return Identity() if _wide(inputs[0]).dtype == FLOAT32 else Cast(FLOAT32)
        case If():
            return op.map_subgraphs(lambda branch: _wide_body(branch, tuple(inputs[1:])))
        case While():
            return While(_wide_body(op.body, (*outputs, *inputs[1 + op.state_count :])))
        case TapedWhile(loop=While() as loop):
            return op.replace(loop=_wide_op(loop, inputs, outputs[: loop.state_count]))
    if _follows_its_inputs(op, inputs):
        return op
    if not isinstance(op, CompositeOp):
        return None
    if meets_halves or _hides_halves(op, tuple(inputs)):
        return Widened(op, tuple(kind.dtype for kind in inputs))
    return op


def _follows_its_inputs(op: DynamicCustomOp, inputs: Kinds) -> bool:
    """Whether `op` on widened inputs is the same function, with widened results."""
    if isinstance(op, Gradient):
        return _follows_its_inputs(op.op, inputs[: len(op.wanted)])
    if isinstance(op, Numbered):
        return _follows_its_inputs(op.op, inputs[:-1])
    if op.needs_declared_types or is_container(op):
        return False
    try:
        declared, found = (infer_types(op, kinds) for kinds in (inputs, list(map(_wide, inputs))))
    except SameDiffError:
        return False
    return [kind.dtype for kind in found] == [_wide(kind).dtype for kind in declared]


def _hides_halves(op: CompositeOp, inputs: tuple[ValueType, ...]) -> bool:
    try:
        with collecting_checks([]):  # only looking must ask nothing of the sizes
            definition = op.definition(inputs)
    except SameDiffError:
        return False
    return _wide_body(definition, inputs) is not definition


@functools.lru_cache(maxsize=256)
def _wide_steps(body: Subgraph, inputs: tuple[ValueType, ...]) -> Subgraph | None:
    graph = Graph.scratch()
    parameters, nodes = [graph.add_input(kind) for kind in inputs], []

    def add(step: SubgraphStep, xs: list[SDVariable]) -> Sequence[SDVariable]:
        try:
            nodes.append(graph.add_node(step.op, xs))
        except (ShapeError, IndexRangeError):  # in a branch that these sizes never take
            bare = (TensorType(x.dtype, None) if x.shape is not None else x.type for x in xs)
            nodes.append(graph.add_node(step.op, [graph.add_input(kind) for kind in bare]))
        return nodes[-1].outputs

    try:
        body.replay(parameters, add)
    except SameDiffError:
        return None  # it fails at any precision, if it is ever run
    wide = _joined(body, nodes)
    return None if wide is body else wide


def _wide_body(body: Subgraph, inputs: tuple[ValueType, ...]) -> Subgraph:
    """`body`, from widened inputs to widened outputs. It is itself if it has no 16-bit floats."""
    return _wide_steps(body, inputs) or body


def _wide_between(inputs: Sequence[SDVariable], outputs: Sequence[SDVariable]) -> Subgraph:
    return _joined(Subgraph.between(inputs, outputs), nodes_needed_for(outputs, given=inputs))


def _joined(body: Subgraph, nodes: Sequence[Node]) -> Subgraph:
    """`body`, with the wide form of the node that stands for each of its steps."""
    kinds = (x.type for node in nodes for x in (*node.inputs, *node.outputs))
    ops = {id(node.op): node.op for node in nodes}.values()
    if not _has_halves(kinds) and not any(has_ops_inside(op) and is_container(op) for op in ops):
        return body
    forms = list(map(wide_form, nodes))
    if all(len(f.steps) == 1 and f.steps[0].op == s.op for f, s in zip(forms, body.steps)):
        return body

    def whole(apply: Callable[..., list[int]], *given: int) -> list[int]:
        remaining = iter(forms)

        def add(step: SubgraphStep, xs: list[int]) -> list[int]:
            form = next(remaining)
            named = tuple(replace(each, name=step.name) for each in form.steps)
            return apply(replace(form, steps=named), xs)

        return body.replay(given, add)

    return Subgraph.build(body.input_count, whole)


def _single(op: DynamicCustomOp, input_count: int, output_count: int, name: str) -> Subgraph:
    step = SubgraphStep(op, tuple(range(input_count)), output_count, name)
    return Subgraph(input_count, (step,), tuple(range(input_count, input_count + output_count)))


def _widening(kinds: Kinds) -> Subgraph:
    return _casts(kinds, [FLOAT32] * len(kinds))


def _narrowing(kinds: Kinds) -> Subgraph:
    return _casts(kinds, [kind.dtype for kind in kinds])


def _casts(kinds: Kinds, dtypes: Sequence[DataType]) -> Subgraph:
    """Casts each value that is declared 16-bit to its one of `dtypes`, and passes on the others."""
    steps: list[SubgraphStep] = []
    outputs = list(range(len(kinds)))
    for number, (kind, dtype) in enumerate(zip(kinds, dtypes)):
        if is_half(kind.dtype):
            outputs[number] = len(kinds) + len(steps)
            op = Cast(dtype) if isinstance(kind, TensorType) else CastContents(dtype)
            steps.append(SubgraphStep(op, (number,), 1))
    return Subgraph(len(kinds), tuple(steps), tuple(outputs))


def _converted(value: Any, dtype: DataType) -> Any:
    if isinstance(value, TensorList):
        return TensorList.of(dtype, (_converted(x, dtype) for x in value), value.depth)
    with np.errstate(over="ignore"):
        return value.astype(dtype)


def _types(variables: Iterable[SDVariable]) -> list[ValueType]:
    return [x.type for x in variables]


def _has_halves(kinds: Iterable[ValueType]) -> bool:
    return any(map(is_half, {kind.dtype for kind in kinds}))


def _wide(kind: ValueType) -> ValueType:
    return _with_dtype(kind, FLOAT32) if is_half(kind.dtype) else kind


def _with_dtype(kind: ValueType, dtype: DataType) -> ValueType:
    if kind.dtype == dtype or kind == ABSENT:
        return kind
    if isinstance(kind, OptionalType):
        element = _with_dtype(cast(ValueType, kind.element), dtype)
        return OptionalType(cast(TensorType | ListType, element))
    if isinstance(kind, TensorType) and kind.known is not None:
        return TensorType(dtype, kind.shape, _converted(kind.known, dtype))
    return replace(kind, dtype=dtype)
