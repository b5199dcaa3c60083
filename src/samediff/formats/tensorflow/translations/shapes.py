"""Ops that read a shape, make a tensor from one, or move elements without reading them."""

from __future__ import annotations

from samediff.core.dtypes import INT32, STRING, DataType
from samediff.core.errors import ShapeError
from samediff.formats.operands import Ints, axis_of, integer, integers, require_among
from samediff.formats.tensorflow.table import translation
from samediff.formats.tensorflow.translations.operands import PartialShape, is_channels_last
from samediff.graph.variable import SDVariable
from samediff.ops.dims import as_dims
from samediff.ops.image import pixel_blocks
from samediff.ops.math.sorting import InvertPermutation
from samediff.ops.primitives.gather_scatter import Gather
from samediff.ops.primitives.logic import from_front
from samediff.ops.primitives.shapes import shape_of
from samediff.ops.primitives.slicing import Reverse, Stack, concat
from samediff.ops.tensors import creation, splitting
from samediff.ops.tensors.creation import iota
from samediff.ops.tensors.pad_modes import Pad
from samediff.ops.tensors.selection import ReverseSequence

# Reading shapes


@translation("Shape", "VariableShape")
def shape(x: SDVariable, *, out_type: DataType = INT32) -> SDVariable:
    return shape_of(x).cast_to(out_type)


@translation("ShapeN", outputs="output:out_type*inputs")
def shapes(*inputs: SDVariable, out_type: DataType = INT32) -> list[SDVariable]:
    return [shape(x, out_type=out_type) for x in inputs]


@translation("Size")
def size(x: SDVariable, *, out_type: DataType = INT32) -> SDVariable:
    return creation.Size()(x).cast_to(out_type)


@translation("Rank")
def rank(x: SDVariable) -> SDVariable:
    return creation.Rank()(x).cast_to(INT32)


@translation("BroadcastArgs")
def broadcast_shape(a: SDVariable, b: SDVariable) -> SDVariable:
    stand_in = a.graph.literal(0)
    return shape_of(stand_in.broadcast_to(a) + stand_in.broadcast_to(b)).cast_to(a.dtype)


# Making tensors


@translation("Fill")
def fill(shape: SDVariable, value: SDVariable, *, index_type: DataType = INT32) -> SDVariable:
    return (value if value.shape == () else value.reshape(())).broadcast_to(shape)


@translation("Empty")
def empty(shape: SDVariable, *, dtype: DataType, init: bool = False) -> SDVariable:
    return shape.graph.literal("" if dtype == STRING else 0, dtype).broadcast_to(shape)


@translation("Range")
def steps(start: SDVariable, limit: SDVariable, delta: SDVariable) -> SDVariable:
    return creation.Range()(start, limit, delta)


@translation("LinSpace")
def evenly_spaced(start: SDVariable, stop: SDVariable, count: SDVariable) -> SDVariable:
    return creation.Linspace()(start, stop, count)


@translation("OneHot")
def one_hot(
    indices: SDVariable, depth: SDVariable, on: SDVariable, off: SDVariable, *, axis: int = -1
) -> SDVariable:
    return creation.OneHot(axis)(indices, depth, on, off)


# Other shapes for the same elements


@translation("Reshape")
def reshape(x: SDVariable, shape: SDVariable) -> SDVariable:
    return x.reshape(shape)


@translation("ExpandDims")
def expand_dims(x: SDVariable, axis: SDVariable) -> SDVariable:
    return x.expand_dims(integer(axis))


@translation("Squeeze")
def squeeze(x: SDVariable, *, squeeze_dims: Ints = ()) -> SDVariable:
    return x.squeeze(tuple(dict.fromkeys(squeeze_dims)) or None)


@translation("Transpose", "ConjugateTranspose")
def transpose(x: SDVariable, order: SDVariable) -> SDVariable:
    return x.permute(integers(order))


@translation("InvertPermutation")
def invert_permutation(x: SDVariable) -> SDVariable:
    return InvertPermutation()(x)


@translation("BroadcastTo")
def broadcast_to(x: SDVariable, shape: SDVariable) -> SDVariable:
    return x.broadcast_to(shape)


@translation("Tile")
def tile(x: SDVariable, repeats: SDVariable) -> SDVariable:
    return splitting.Tile()(x, repeats)


@translation("ReverseV2")
def reverse(x: SDVariable, axes: SDVariable) -> SDVariable:
    return Reverse(tuple(integers(axes)))(x)


@translation("Reverse")
def reverse_marked(x: SDVariable, marks: SDVariable) -> SDVariable:
    return Reverse(tuple(axis for axis, mark in enumerate(marks.fixed_value.flat) if mark))(x)


@translation("ReverseSequence")
def reverse_sequence(
    x: SDVariable, lengths: SDVariable, *, seq_dim: int, batch_dim: int = 0
) -> SDVariable:
    return ReverseSequence(seq_dim, batch_dim)(x, from_front(lengths))


@translation("Roll")
def roll(x: SDVariable, shifts: SDVariable, axes: SDVariable) -> SDVariable:
    amounts, places = as_dims(shifts), [axis_of(x, axis) for axis in integers(axes)]
    if len(amounts) != len(places):
        raise ShapeError(f"{len(places)} axes need as many shifts, not {len(amounts)}.")
    for shift, axis in zip(amounts, places):
        x = Gather(axis)(x, (iota(x.dim(axis), x) - shift) % x.dim(axis))
    return x


# Joining and splitting


@translation("ConcatV2")
def concatenate(first: SDVariable, second: SDVariable, *others: SDVariable) -> SDVariable:
    """The last input is the axis."""
    inputs = [first, second, *others]
    return concat(inputs[:-1], integer(inputs[-1]))


@translation("Concat", outputs="output:first")
def concatenate_axis_first(axis: SDVariable, first: SDVariable, *others: SDVariable) -> SDVariable:
    return concat([first, *others], integer(axis))


@translation("ParallelConcat")
def concatenate_rows(first: SDVariable, *others: SDVariable, shape: PartialShape) -> SDVariable:
    return concat([first, *others])


@translation("Pack")
def stack(first: SDVariable, *others: SDVariable, axis: int = 0) -> SDVariable:
    return Stack(axis)(first, *others)


@translation("Unpack", outputs="output*num")
def unstack(x: SDVariable, *, num: int, axis: int = 0) -> list[SDVariable]:
    return splitting.Unstack(num, axis).outputs(x) if num else []


@translation("Split", outputs="output:x*num_split")
def split(axis: SDVariable, x: SDVariable, *, num_split: int) -> list[SDVariable]:
    return splitting.Split(num_split, integer(axis)).outputs(x)


@translation("SplitV", outputs="output*num_split")
def split_by_sizes(
    x: SDVariable, sizes: SDVariable, axis: SDVariable, *, num_split: int
) -> list[SDVariable]:
    return splitting.SplitSizes(num_split, integer(axis)).outputs(x, sizes)


@translation("Slice")
def slice_by_size(x: SDVariable, starts: SDVariable, sizes: SDVariable) -> SDVariable:
    return splitting.SliceBySize()(x, starts, sizes)


@translation("StridedSlice")
def strided_slice(
    x: SDVariable,
    begin: SDVariable,
    end: SDVariable,
    strides: SDVariable,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> SDVariable:
    masks = begin_mask, ellipsis_mask, end_mask, new_axis_mask, shrink_axis_mask
    return splitting.StridedSlice(*masks)(x, begin, end, strides)


# Padding and blocks


@translation("Pad", "PadV2")
def pad(x: SDVariable, amounts: SDVariable, value: SDVariable | None = None) -> SDVariable:
    return Pad(crops=False)(x, amounts[:, 0], amounts[:, 1], value)


@translation("MirrorPad")
def mirror_pad(x: SDVariable, amounts: SDVariable, *, mode: str) -> SDVariable:
    require_among("mode", mode, ["REFLECT", "SYMMETRIC"])
    op = Pad("reflect" if mode == "REFLECT" else "symmetric", crops=False)
    return op(x, amounts[:, 0], amounts[:, 1])


@translation("DepthToSpace")
def depth_to_space(x: SDVariable, *, block_size: int, data_format: str = "NHWC") -> SDVariable:
    return pixel_blocks.DepthToSpace(block_size, is_channels_last(data_format))(x)


@translation("SpaceToDepth")
def space_to_depth(x: SDVariable, *, block_size: int, data_format: str = "NHWC") -> SDVariable:
    return pixel_blocks.SpaceToDepth(block_size, is_channels_last(data_format))(x)


@translation("SpaceToBatchND")
def space_to_batch(x: SDVariable, blocks: SDVariable, paddings: SDVariable) -> SDVariable:
    return pixel_blocks.SpaceToBatch()(x, blocks, paddings)


@translation("BatchToSpaceND")
def batch_to_space(x: SDVariable, blocks: SDVariable, crops: SDVariable) -> SDVariable:
    return pixel_blocks.BatchToSpace()(x, blocks, crops)


@translation("SpaceToBatch")
def squares_to_batch(x: SDVariable, paddings: SDVariable, *, block_size: int) -> SDVariable:
    return pixel_blocks.SpaceToBatch()(x, [block_size] * 2, paddings)


@translation("BatchToSpace")
def batch_to_squares(x: SDVariable, crops: SDVariable, *, block_size: int) -> SDVariable:
    return pixel_blocks.BatchToSpace()(x, [block_size] * 2, crops)
