"""Ops that read a shape, or move elements without reading them."""

from __future__ import annotations

from samediff.core.checks import assume_nonnegative, assume_nonzero, may_be_equal
from samediff.core.errors import ShapeError
from samediff.core.limits import MOST_OUTPUTS, require_output_count
from samediff.core.sizes import SizeExpr, is_equal
from samediff.formats.onnx.table import MICROSOFT, equivalent, translation
from samediff.formats.onnx.translations.operands import is_given
from samediff.formats.operands import axis_of, chosen, integers
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.variable import Dim, SDVariable
from samediff.ops.dims import as_dims, choose, dim_product, larger, smaller
from samediff.ops.image.pixel_blocks import DepthToSpace, SpaceToDepth
from samediff.ops.linalg.matrices import Triangle
from samediff.ops.primitives.shapes import Permute, Transpose, shape_of
from samediff.ops.primitives.slicing import Concat, slice_axes, split_sizes
from samediff.ops.tensors.creation import Size
from samediff.ops.tensors.pad_modes import Pad
from samediff.ops.tensors.splitting import Tile


@translation("Shape")
def shape(x: SDVariable, *, start: int = 0, end: int | None = None) -> SDVariable:
    return shape_of(x) if (start, end) == (0, None) else shape_of(x)[start:end]


equivalent("Size")(lambda: Size())
equivalent("Tile")(lambda: Tile())


@translation("Reshape")
def reshape(x: SDVariable, shape: SDVariable, *, allowzero: int = 0) -> SDVariable:
    """A size of 0 copies the input's."""
    if allowzero:
        return x.reshape(shape)
    shape.fixed_dim(0)
    known = shape.tensor_type.elements.tolist()
    for axis, element in enumerate(known):
        # One that is computed from other sizes is 0, as a rule, only where the input's is too.
        if isinstance(element, SizeExpr) and x.shape is None:
            assume_nonzero(element)
        elif isinstance(element, SizeExpr) and axis < x.ndim:
            assume_nonnegative(is_equal(x.dims[axis], 0) - is_equal(element, 0))
    if not any(element is None or element == 0 for element in known):
        return x.reshape(shape)
    sizes = as_dims(shape)
    for axis, (element, size) in enumerate(zip(known, sizes[: x.ndim])):
        if element == 0:
            sizes[axis] = x.dim(axis)
        elif element is None and isinstance(size, SDVariable):
            sizes[axis] = choose(size.eq(0), x.dim(axis), size)
    return x.reshape(sizes)


@translation("Flatten")
def flatten(x: SDVariable, *, axis: int = 1) -> SDVariable:
    axis = axis if axis == x.ndim else axis_of(x, axis)
    return x.reshape(dim_product(x.sizes[:axis]), dim_product(x.sizes[axis:]))


@translation("Squeeze")
def squeeze(x: SDVariable, axes: SDVariable | None = None) -> SDVariable:
    return x.squeeze(None if axes is None else integers(axes) or None)


@translation("Unsqueeze")
def unsqueeze(x: SDVariable, axes: SDVariable) -> SDVariable:
    return x.expand_dims(integers(axes))


@equivalent("Transpose")
def transpose(*, perm: tuple[int, ...] | None = None) -> DynamicCustomOp:
    return Transpose() if perm is None else Permute(perm)


@translation("Expand")
def expand(x: SDVariable, shape: SDVariable) -> SDVariable:
    """Both ways: a size of 1 in `shape` keeps the input's."""
    stand_in = x.graph.literal(0)
    return x.broadcast_to(shape_of(stand_in.broadcast_to(shape) + stand_in.broadcast_to(x.sizes)))


@equivalent("Concat")
def concat(*, axis: int) -> DynamicCustomOp:
    return Concat(axis)


@translation("Split")
def split(
    x: SDVariable,
    split: SDVariable | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    output_count: int,
) -> list[SDVariable]:
    length = x.dim(axis)
    sizes: list[Dim]
    if split is not None and is_given(split):
        sizes = as_dims(split, MOST_OUTPUTS)
        total = split.sum().tensor_type.as_sizes()[0]
        if len(sizes) < output_count or not may_be_equal(total, x.dims[axis]):
            raise ShapeError(
                f"{len(sizes)} sizes that add up to {total} cannot split an axis of "
                f"{x.dims[axis]} into {output_count} outputs."
            )
    else:
        require_output_count(count := num_outputs or output_count)
        most = (length + count - 1) // count
        sizes = [smaller(most, larger(length - i * most, 0)) for i in range(count)]
    return split_sizes(x, axis, sizes)


@translation("Slice")
def slice_(
    x: SDVariable,
    starts: SDVariable,
    ends: SDVariable,
    axes: SDVariable | None = None,
    steps: SDVariable | None = None,
) -> SDVariable:
    firsts, lasts = as_dims(starts), as_dims(ends)
    chosen_axes = range(len(firsts)) if axes is None else integers(axes)
    strides = [1] * len(firsts) if steps is None else integers(steps)
    if not len(firsts) == len(lasts) == len(chosen_axes) == len(strides):
        raise ShapeError("starts, ends, axes and steps must have one length.")
    bounds: dict[int, tuple[Dim | None, Dim | None, int]] = {}
    for axis, first, last, step in zip(chosen_axes, firsts, lasts, strides):
        if step < 0:  # where Python would give nothing, ONNX starts at the first element
            first = choose(first < -x.dim(axis), 0, first)
        bounds[axis_of(x, axis)] = first, last, step
    return slice_axes(x, bounds)


BLOCK_ORDERS = {"DCR": False, "CRD": True}


@equivalent("DepthToSpace")
def depth_to_space(*, blocksize: int, mode: str = "DCR") -> DynamicCustomOp:
    return DepthToSpace(blocksize, channels_major=chosen("mode", mode, BLOCK_ORDERS))


@equivalent("SpaceToDepth")
def space_to_depth(*, blocksize: int, mode: str = "DCR") -> DynamicCustomOp:
    return SpaceToDepth(blocksize, channels_major=chosen("mode", mode, BLOCK_ORDERS))


@translation("Pad")
def pad(
    x: SDVariable,
    pads: SDVariable,
    value: SDVariable | None = None,
    axes: SDVariable | None = None,
    *,
    mode: str = "constant",
) -> SDVariable:
    padded = range(x.ndim) if axes is None else [axis_of(x, axis) for axis in integers(axes)]
    amounts = as_dims(pads.reshape(2 * len(padded)))
    ends = dict(zip(padded, amounts)), dict(zip(padded, amounts[len(padded) :]))
    before, after = ([end.get(axis, 0) for axis in range(x.ndim)] for end in ends)
    fill = value.cast_to(x.dtype) if value is not None and is_given(value) else None
    return Pad().replace(mode=mode)(x, before, after, fill)


@equivalent("Trilu")
@equivalent("Trilu", domain=MICROSOFT)
def triangle(*, upper: int = 1) -> DynamicCustomOp:
    return Triangle(bool(upper))
