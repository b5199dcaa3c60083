"""Ops that make tensors, and that reshape, join, cut and pad them."""

from __future__ import annotations

from typing import Any

import numpy as np

from samediff.core.errors import FileError
from samediff.formats.nd4j.schema import OpType
from samediff.formats.nd4j.table import CUSTOM, LEGACY, Call, alike, plain, translates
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
    reshapeas=lambda call, x, like: x.reshape(shapes.shape_of(like)),
    shape_of=plain(shapes.ShapeOf()),
    shapes_of=lambda call, *inputs: list(map(shapes.shape_of, inputs)),
    size=plain(creation.Size()),
    size_at=alike(shapes.SizeAt),
    stack=lambda call, first, *rest: Stack(call.i(0, 0))(first, *rest),
)


def _operand(call: Call, vector: SDVariable | None, start: int = 0) -> Any:
    """Integers that come as any input or else, from `start` on, as arguments."""
    arguments = call.ints(start)
    return arguments if vector is None else vector


@translates("reshape")
def reshape(call: Call, x: SDVariable, shape: SDVariable | None = None) -> SDVariable:
    order = call.i(0, 0)
    if order == _FORTRAN_ORDER:
        return x.T.reshape(_operand(call, shape, 1)[::-1]).T
    inputs = [x, as_variable(x.graph, _operand(call, shape, order == _C_ORDER))]
    return call.adapt(next(iter(call.node.outputs), ""), shapes.Reshape(), inputs)(*inputs)


@translates("permute", "transpose")
def permute(call: Call, x: SDVariable, axes: SDVariable | None = None) -> SDVariable:
    order = call.given(axes)
    return shapes.Permute(order)(x) if order else x.T


@translates("expand_dims")
def expand_dims(call: Call, x: SDVariable, axis: SDVariable | None = None) -> SDVariable:
    return x.expand_dims(call.axis(axis))


@translates("squeeze")
def squeeze(call: Call, x: SDVariable, axes: SDVariable | None = None) -> SDVariable:
    return x.squeeze(call.given(axes) or None)


@translates("reverse", "reverse_v2")
def reverse(call: Call, x: SDVariable, axes: SDVariable | None = None) -> SDVariable:
    return Reverse(call.given(axes))(x)


@translates("concat")
def concat(call: Call, *inputs: SDVariable) -> SDVariable:
    if call.b(0, False) and inputs:  # the last input is the axis
        return Concat(call.axis(inputs[-1]))(*inputs[:-1])
    return Concat(call.i(0))(*inputs)


@translates("unstack")
def unstack(call: Call, x: SDVariable) -> list[SDVariable]:
    call.i(1, 0)  # the count
    return splitting.Unstack(len(call.node.outputs), call.i(0)).outputs(x)


@translates("split")
def split(call: Call, x: SDVariable, axis: SDVariable | None = None) -> list[SDVariable]:
    if axis is not None and x.shape == ():  # TensorFlow's order
        x, axis = axis, x
    call.i(0)  # the count
    return splitting.Split(len(call.node.outputs), call.axis(axis, 1)).outputs(x)


@translates("split_v")
def split_sizes(
    call: Call, x: SDVariable, sizes: SDVariable, axis: SDVariable | None = None
) -> list[SDVariable]:
    return splitting.SplitSizes(len(call.node.outputs), call.axis(axis)).outputs(x, sizes)


@translates("tile")
def tile(call: Call, x: SDVariable, repeats: SDVariable | None = None) -> SDVariable:
    return splitting.Tile()(x, _operand(call, repeats))


def _parts(call: Call, inputs: tuple[SDVariable, ...], count: int, start: int) -> list[Any]:
    """`count` vectors, which are the inputs or else the arguments from `start` on, end to end."""
    numbers = call.ints(start)
    if len(inputs) == count:
        return list(inputs)
    if inputs or not numbers or len(numbers) % count:
        raise FileError(f"it needs {count} vectors of one length, but has {list(numbers)}.")
    return list(np.reshape(numbers, (count, -1)))


@translates("slice")
def slice_by_size(call: Call, x: SDVariable, *bounds: SDVariable) -> SDVariable:
    return splitting.SliceBySize()(x, *_parts(call, bounds, 2, 0))


@translates("strided_slice", "stridedslice")
def strided_slice(call: Call, x: SDVariable, *bounds: SDVariable) -> SDVariable:
    return splitting.StridedSlice(*call.ints(0, 5))(x, *_parts(call, bounds, 3, 5))


@translates("pad")
def pad(
    call: Call, x: SDVariable, amounts: SDVariable, fill: SDVariable | None = None
) -> SDVariable:
    mode, value = call.choice(0, ("constant", "reflect", "symmetric")), call.t(0, 0)
    fill = call.graph.literal(value, x.dtype) if fill is None else fill.cast_to(x.dtype)
    return Pad(mode)(x, amounts[:, 0], amounts[:, 1], fill if mode == "constant" else None)


@translates("mirror_pad")
def mirror_pad(call: Call, x: SDVariable, amounts: SDVariable) -> SDVariable:
    return Pad("symmetric" if call.i(0) else "reflect")(x, amounts[:, 0], amounts[:, 1])


@translates("zeros_as", "zeroslike", "zeros_like")
def zeros_like(call: Call, x: SDVariable) -> SDVariable:
    return shapes.zeros_like(x).cast_to(call.dtype)


@translates("ones_as", "oneslike")
def ones_like(call: Call, x: SDVariable) -> SDVariable:
    return creation.OnesLike()(x).cast_to(call.dtype)


@translates("fill")
def fill(call: Call, shape: SDVariable, value: SDVariable | None = None) -> SDVariable:
    number = call.t(0, 0)
    value = call.graph.literal(number, call.dtype) if value is None else value.reshape(())
    return shapes.BroadcastTo()(value, shape)


@translates("range")
def count_up(call: Call, *inputs: SDVariable) -> SDVariable:
    ints, floats = call.all_of("i_args", "t_args")
    given = inputs or [call.graph.literal(np.array(number)) for number in ints or floats]
    bounds: list[Any] = [x.reshape(()).cast_to(call.dtype) for x in given]
    if not 1 <= len(bounds) <= 3:
        raise FileError(f"it needs a stop, and may have a start and a step; it has {len(bounds)}.")
    start, stop, step = [0, *bounds, 1] if len(bounds) == 1 else [*bounds, 1][:3]
    return creation.Range()(start, stop, step)


@translates("lin_space")
def linspace(call: Call, start: SDVariable, stop: SDVariable, count: SDVariable) -> SDVariable:
    call.all_of("t_args")
    return creation.Linspace()(start.cast_to(call.dtype), stop.cast_to(call.dtype), count)


LEGACY[OpType.RANDOM, 4] = linspace


@translates("onehot")
def one_hot(
    call: Call,
    indices: SDVariable,
    depth: SDVariable | None = None,
    on: SDVariable | None = None,
    off: SDVariable | None = None,
) -> SDVariable:
    values = [call.graph.literal(call.t(slot, 1 - slot), call.dtype) for slot in (0, 1)]
    if on is not None and off is not None:
        values = [on, off]
    count = call.i(1) if depth is None else call.i(1, depth)
    return creation.OneHot(call.i(0))(indices.cast_to("int64"), count, *values)
