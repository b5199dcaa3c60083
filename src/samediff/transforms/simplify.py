"""Rewrites that make a graph of primitives smaller or cheaper on any machine."""

from __future__ import annotations

import math

import numpy as np

from samediff.core.dtypes import FLOAT32, is_float, is_half
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.variable import Node, SDVariable
from samediff.ops.control.conditional import If
from samediff.ops.primitives.arithmetic import Add, Divide, Multiply, Power, Subtract
from samediff.ops.primitives.chain_rule import ChainDivide, ChainMultiply
from samediff.ops.primitives.gather_scatter import Gather, Scatter
from samediff.ops.primitives.logic import Cast, Where, where
from samediff.ops.primitives.padding import PadConstant
from samediff.ops.primitives.reductions import Reduce
from samediff.ops.primitives.shapes import BroadcastTo, Identity, Permute, Reshape, shape_of
from samediff.ops.primitives.slicing import Concat, Slice
from samediff.ops.primitives.transcendental import sqrt
from samediff.transforms.rewriting import Replacement, rewrite

_CONCAT_GROUP = 16


def uniform_value(x: SDVariable) -> float | None:
    """The number that every element of `x` is, if that is known."""
    while x.producer is not None and isinstance(x.producer.op, BroadcastTo | Reshape | Permute):
        x = x.producer.inputs[0]
    constant = getattr(x.type, "constant", None)
    if constant is None or constant.size != 1 or constant.dtype.kind in "Oc":
        return None
    return constant.item()  # type: ignore[no-any-return]


def _keeps_shape(op: DynamicCustomOp, x: SDVariable, *inputs: SDVariable) -> bool:
    """Whether `op` on `inputs` gives the type and shape of `x`."""
    (kind,) = x.graph.infer_node(op, inputs, None)
    return x.shape is not None and (kind.dtype, getattr(kind, "shape", None)) == (x.dtype, x.shape)


@rewrite(Identity)
def drop_identity(op: Identity, x: SDVariable) -> SDVariable:
    """Gradients have been taken by now, so `StopGradient` goes too."""
    return x


@rewrite(Reshape, BroadcastTo, Cast)
def drop_idle_conversion(op: DynamicCustomOp, x: SDVariable, *others: SDVariable) -> Replacement:
    return x if _keeps_shape(op, x, x, *others) else None


@rewrite(Cast)
def drop_round_trip(op: Cast, x: SDVariable) -> Replacement:
    source = unwidened(x)
    return source if source is not None and source.dtype == op.dtype else None


@rewrite(Gather)
def gather_before_widening(op: Gather, x: SDVariable, indices: SDVariable) -> Replacement:
    """A batch reads few rows of an embedding table, so the table stays narrow."""
    source = unwidened(x)
    return None if source is None else op(source, indices).cast_to(x.dtype)


def unwidened(x: SDVariable) -> SDVariable | None:
    """The 16-bit float that `x` is a float32 copy of."""
    match x.producer:
        case Node(op=Cast(), inputs=[source]) if is_half(source.dtype) and x.dtype == FLOAT32:
            return source
    return None


@rewrite(Reshape)
def merge_reshapes(op: Reshape, x: SDVariable, shape: SDVariable) -> Replacement:
    """A shape that is read from data stays, since only reading it shows whether it fits."""
    match x.producer:
        case Node(op=Reshape(), inputs=[source, _]):
            return None if any(symbol.signed for symbol in x.type.symbols) else op(source, shape)
    return None


@rewrite(Permute)
def merge_permutes(op: Permute, x: SDVariable) -> Replacement:
    match x.producer:
        case Node(op=Permute(axes=first), inputs=[source]):
            return source.permute([first[axis] for axis in op.axes])
    return x if op.axes == tuple(range(x.ndim)) else None


@rewrite(Slice, PadConstant)
def drop_whole_slice(
    op: DynamicCustomOp, x: SDVariable, starts: SDVariable, sizes: SDVariable
) -> Replacement:
    is_plain = not np.any(starts.fixed_value) and all(
        step == 1 for step in getattr(op, "steps", ())
    )
    return x if is_plain and _keeps_shape(op, x, x, starts, sizes) else None


@rewrite(Concat)
def drop_empty_operands(op: Concat, *inputs: SDVariable) -> Replacement:
    axis = op.require_axis(op.axis, inputs[0].dims)
    filled = [x for x in inputs if x.ndim != inputs[0].ndim or x.dims[axis] != 0] or inputs[:1]
    return op(*filled) if len(filled) < len(inputs) else None


@rewrite(Concat)
def drop_lone_concat(op: Concat, x: SDVariable, *others: SDVariable) -> Replacement:
    return None if others else x


@rewrite(Concat)
def split_long_concat(op: Concat, *inputs: SDVariable) -> Replacement:
    """Each place in a concat has a kernel, which the same place in another of its shape shares."""
    if len(inputs) <= 2 * _CONCAT_GROUP:
        return None
    return op(*(op(*inputs[i : i + _CONCAT_GROUP]) for i in range(0, len(inputs), _CONCAT_GROUP)))


@rewrite(Reduce)
def drop_trivial_reduction(op: Reduce, x: SDVariable) -> Replacement:
    axes = op.require_axes(op.axes, x.dims)
    if any(x.dims[axis] != 1 for axis in axes):
        return None
    return x if op.keepdims else x.squeeze(axes)


@rewrite(Add, Subtract, Multiply, Divide)
def drop_neutral_operand(op: DynamicCustomOp, a: SDVariable, b: SDVariable) -> Replacement:
    neutral = 0 if isinstance(op, Add | Subtract) else 1
    for kept, other in [(a, b), (b, a)] if isinstance(op, Add | Multiply) else [(a, b)]:
        if (value := uniform_value(other)) is None or value != neutral:
            continue
        # -0.0 + 0.0 and -0.0 - -0.0 are 0.0, which a division further on could tell from -0.0.
        changes_zero = is_float(a.dtype) and (isinstance(op, Add) or math.copysign(1, value) < 0)
        if not changes_zero and _keeps_shape(op, kept, a, b):
            return kept
    return None


@rewrite(ChainMultiply, ChainDivide)
def drop_idle_guard(op: DynamicCustomOp, grad: SDVariable, other: SDVariable) -> Replacement:
    """Beside an ordinary constant, plain arithmetic keeps a zero cotangent zero."""
    if not any(0 < abs(uniform_value(x) or 0) < math.inf for x in (grad, other)):
        return None
    return grad * other if isinstance(op, ChainMultiply) else grad / other


@rewrite(Add)
def scatter_onto_addend(op: Add, a: SDVariable, b: SDVariable) -> Replacement:
    """The gradient of a gather is added where it falls, and not first spread over zeros."""
    for total, base in ((a, b), (b, a)):
        scatters = []
        while (node := base.producer) and isinstance(node.op, Scatter) and node.op.mode == "add":
            scatters.append(node)
            base = node.inputs[0]
        if scatters and uniform_value(base) == 0 and base.shape and base.shape == total.shape:
            for node in reversed(scatters):
                total = node.op(total, *node.inputs[1:])
            return total
    return None


@rewrite(Where)
def resolve_fixed_choice(
    op: Where, condition: SDVariable, a: SDVariable, b: SDVariable
) -> Replacement:
    if (fixed := uniform_value(condition)) is None:
        return None
    chosen = a if fixed else b
    return chosen if _keeps_shape(op, chosen, condition, a, b) else None


@rewrite(If)
def resolve_fixed_branch(op: If, condition: SDVariable, *inputs: SDVariable) -> Replacement:
    return op.branch(op.holds(condition.fixed_value)).inline(condition.graph, inputs)


@rewrite(Power)
def expand_simple_power(op: Power, x: SDVariable, exponent: SDVariable) -> Replacement:
    """Products and square roots are vector instructions, where `pow` is a call for each element."""
    power = uniform_value(exponent)
    if (
        power is None
        or not abs(power) <= 8
        or power * 4 % 1
        or not _keeps_shape(op, x, x, exponent)
    ):
        return None
    if power == 0:
        return x.graph.literal(1, x.dtype).broadcast_to(shape_of(x))
    if not is_float(x.dtype) or x.dtype.itemsize < 4:
        return (
            _product([x] * int(power))
            if power in (1, 2) or (power > 0 and not is_float(x.dtype))
            else None
        )
    whole, quarters = divmod(int(abs(power) * 4), 4)
    if quarters:  # pow takes -0.0 and -inf for their magnitudes, and sqrt does not
        x = where(x.eq(-math.inf), math.inf, x + 0.0)
    base = 1 / x if power < 0 and whole > 0 else x
    roots = [sqrt(base)] * (quarters // 2) + [sqrt(sqrt(base))] * (quarters % 2) if quarters else []
    result = _product([base] * whole + roots)
    return 1 / result if power < 0 and whole == 0 else result


def _product(factors: list[SDVariable]) -> SDVariable:
    return factors[0] if len(factors) == 1 else _product(factors[1:]) * factors[0]


SIMPLIFICATIONS = (
    drop_identity,
    drop_idle_conversion,
    drop_round_trip,
    gather_before_widening,
    merge_reshapes,
    merge_permutes,
    drop_whole_slice,
    drop_empty_operands,
    drop_lone_concat,
    split_long_concat,
    drop_trivial_reduction,
    drop_neutral_operand,
    drop_idle_guard,
    scatter_onto_addend,
    resolve_fixed_choice,
    resolve_fixed_branch,
    expand_simple_power,
)
