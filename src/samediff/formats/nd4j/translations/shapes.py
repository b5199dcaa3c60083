"""Ops that make tensors, and that reshape, join, cut and pad them."""

from __future__ import annotations

from typing import Any

import numpy as np

from samediff.core.errors import FileError
from samediff.formats.nd4j.schema import OpType
from samediff.formats.nd4j.table import CUSTOM, LEGACY, OpContext, alike, plain, translates
from samediff.graph.contract.calling import as_variable
from samediff.graph.variable import SDVariable
from samediff.ops.primitives import shapes
from samediff.ops.primitives.slicing import Concat, Reverse, Stack
from samediff.ops.tensors import creation, splitting
from samediff.ops.tensors.pad_modes import Pad

# Newer releases put the order, negated, in front of a reshape's sizes.
_C_ORDER, _FORTRAN_ORDER = -ord("c"), -ord("f")

CUSTOM.update(
    broadcast_to=plain(shapes.BroadcastTo()),
    rank=plain(creation.Rank()),
    reshapeas=lambda context, x, like: x.reshape(shapes.shape_of(like)),
    shape_of=plain(shapes.ShapeOf()),
    shapes_of=lambda context, *inputs: list(map(shapes.shape_of, inputs)),
    size=plain(creation.Size()),
    size_at=alike(shapes.SizeAt),
    stack=lambda context, first, *rest: Stack(context.i(0, 0))(first, *rest),
)


def _operand(context: OpContext, vector: SDVariable | None, start: int = 0) -> Any:
    """Integers that come as any input or else, from `start` on, as arguments."""
    arguments = context.ints(start)
    return arguments if vector is None else vector


@translates("reshape")
def reshape(context: OpContext, x: SDVariable, shape: SDVariable | None = None) -> SDVariable:
    order = context.i(0, 0)
    if order == _FORTRAN_ORDER:
        return x.T.reshape(_operand(context, shape, 1)[::-1]).T
    inputs = [x, as_variable(x.graph, _operand(context, shape, order == _C_ORDER))]
    return context.adapt(next(iter(context.node.outputs), ""), shapes.Reshape(), inputs)(*inputs)


@translates("permute", "transpose")
def permute(context: OpContext, x: SDVariable, axes: SDVariable | None = None) -> SDVariable:
    order = context.given(axes)
    return shapes.Permute(order)(x) if order else x.T


@translates("expand_dims")
def expand_dims(context: OpContext, x: SDVariable, axis: SDVariable | None = None) -> SDVariable:
    return x.expand_dims(context.axis(axis))


@translates("squeeze")
def squeeze(context: OpContext, x: SDVariable, axes: SDVariable | None = None) -> SDVariable:
    return x.squeeze(context.given(axes) or None)


@translates("reverse", "reverse_v2")
def reverse(context: OpContext, x: SDVariable, axes: SDVariable | None = None) -> SDVariable:
    return Reverse(context.given(axes))(x)


@translates("concat")
def concat(context: OpContext, *inputs: SDVariable) -> SDVariable:
    if context.b(0, False) and inputs:  # the last input is the axis
        return Concat(context.axis(inputs[-1]))(*inputs[:-1])
    return Concat(context.i(0))(*inputs)


@translates("unstack")
def unstack(context: OpContext, x: SDVariable) -> list[SDVariable]:
    context.i(1, 0)  # the count
    return splitting.Unstack(len(context.node.outputs), context.i(0)).outputs(x)


@translates("split")
def split(context: OpContext, x: SDVariable, axis: SDVariable | None = None) -> list[SDVariable]:
    if axis is not None and x.shape == ():  # TensorFlow's order
        x, axis = axis, x
    context.i(0)  # the count
    return splitting.Split(len(context.node.outputs), context.axis(axis, 1)).outputs(x)


@translates("split_v")
def split_sizes(
    context: OpContext, x: SDVariable, sizes: SDVariable, axis: SDVariable | None = None
) -> list[SDVariable]:
    return splitting.SplitSizes(len(context.node.outputs), context.axis(axis)).outputs(x, sizes)


@translates("tile")
def tile(context: OpContext, x: SDVariable, repeats: SDVariable | None = None) -> SDVariable:
    return splitting.Tile()(x, _operand(context, repeats))


def _parts(context: OpContext, inputs: tuple[SDVariable, ...], count: int, start: int) -> list[Any]:
    """`count` vectors, which are the inputs or else the arguments from `start` on, end to end."""
    numbers = context.ints(start)
    if len(inputs) == count:
        return list(inputs)
    if inputs or not numbers or len(numbers) % count:
        raise FileError(f"it needs {count} vectors of one length, but has {list(numbers)}.")
    return list(np.reshape(numbers, (count, -1)))


@translates("slice")
def slice_by_size(context: OpContext, x: SDVariable, *bounds: SDVariable) -> SDVariable:
    return splitting.SliceBySize()(x, *_parts(context, bounds, 2, 0))


@translates("strided_slice", "stridedslice")
def strided_slice(context: OpContext, x: SDVariable, *bounds: SDVariable) -> SDVariable:
    return splitting.StridedSlice(*context.ints(0, 5))(x, *_parts(context, bounds, 3, 5))


@translates("pad")
def pad(
    context: OpContext, x: SDVariable, amounts: SDVariable, fill: SDVariable | None = None
) -> SDVariable:
    mode, value = context.choice(0, ("constant", "reflect", "symmetric")), context.t(0, 0)
    fill = context.graph.literal(value, x.dtype) if fill is None else fill.cast_to(x.dtype)
    return Pad(mode)(x, amounts[:, 0], amounts[:, 1], fill if mode == "constant" else None)


@translates("mirror_pad")
def mirror_pad(context: OpContext, x: SDVariable, amounts: SDVariable) -> SDVariable:
    return Pad("symmetric" if context.i(0) else "reflect")(x, amounts[:, 0], amounts[:, 1])


@translates("zeros_as", "zeroslike", "zeros_like")
def zeros_like(context: OpContext, x: SDVariable) -> SDVariable:
    return shapes.zeros_like(x).cast_to(context.dtype)


@translates("ones_as", "oneslike")
def ones_like(context: OpContext, x: SDVariable) -> SDVariable:
    return creation.OnesLike()(x).cast_to(context.dtype)


@translates("fill")
def fill(context: OpContext, shape: SDVariable, value: SDVariable | None = None) -> SDVariable:
    number = context.t(0, 0)
    value = context.graph.literal(number, context.dtype) if value is None else value.reshape(())
    return shapes.BroadcastTo()(value, shape)


@translates("range")
def count_up(context: OpContext, *inputs: SDVariable) -> SDVariable:
    ints, floats = context.all_of("i_args", "t_args")
    given = inputs or [context.graph.literal(np.array(number)) for number in ints or floats]
    bounds: list[Any] = [x.reshape(()).cast_to(context.dtype) for x in given]
    if not 1 <= len(bounds) <= 3:
        raise FileError(f"it needs a stop, and may have a start and a step; it has {len(bounds)}.")
    start, stop, step = [0, *bounds, 1] if len(bounds) == 1 else [*bounds, 1][:3]
    return creation.Range()(start, stop, step)


@translates("lin_space")
def linspace(
    context: OpContext, start: SDVariable, stop: SDVariable, count: SDVariable
) -> SDVariable:
    context.all_of("t_args")
    return creation.Linspace()(start.cast_to(context.dtype), stop.cast_to(context.dtype), count)


LEGACY[OpType.RANDOM, 4] = linspace


@translates("onehot")
def one_hot(
    context: OpContext,
    indices: SDVariable,
    depth: SDVariable | None = None,
    on: SDVariable | None = None,
    off: SDVariable | None = None,
) -> SDVariable:
    values = [context.graph.literal(context.t(slot, 1 - slot), context.dtype) for slot in (0, 1)]
    if on is not None and off is not None:
        values = [on, off]
    count = context.i(1) if depth is None else context.i(1, depth)
    return creation.OneHot(context.i(0))(indices.cast_to("int64"), count, *values)
