"""Sliding windows: the primitive under pooling, convolution, im2col and LRN, and its adjoint."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from samediff.core.checks import assume_nonnegative, may_be_nonnegative, shape_text
from samediff.core.dtypes import Array, DataType, working_type
from samediff.core.errors import ShapeError
from samediff.core.sizes import LONGEST_AXIS, Shape, minimum
from samediff.core.types import TensorType
from samediff.graph.contract.arguments import i_arg, t_arg
from samediff.graph.contract.op import DynamicCustomOp, Gradients
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import Dim, Node, SDVariable
from samediff.ops.dims import choose, larger
from samediff.ops.primitives.padding import padded
from samediff.ops.shape_checks import may_match

Padding: TypeAlias = Literal["explicit", "same", "same_lower"]


@op_dataclass
class Sliding(DynamicCustomOp):
    """Along each of `axes`, tap j of window o lies at o * stride - before + j * dilation."""

    same_type_inputs = (0,)
    size_inputs = (1, 2)

    axes: tuple[int, ...] = i_arg(0)
    kernel: tuple[int, ...] = i_arg(1)
    strides: tuple[int, ...] = i_arg(2)
    dilations: tuple[int, ...] = i_arg(3)

    def validate(self) -> None:
        self.require_at_least(0, "axes")
        self.require_at_least(1, "kernel", "strides", "dilations")
        if not len(self.axes) == len(self.kernel) == len(self.strides) == len(self.dilations):
            self.refuse("axes, kernel, strides and dilations must have the same length.")

    def spans(self, counts: Shape) -> Shape:
        """For each axis, the distance that this many windows cover."""
        geometry = zip(counts, self.kernel, self.strides, self.dilations)
        return tuple(
            ((count - 1) * stride + (taps - 1) * dilation + 1) * minimum(count, 1)
            for count, taps, stride, dilation in geometry
        )

    def _resized(self, shape: Shape, before: TensorType, sizes: TensorType) -> Shape:
        new = sizes.as_sizes()
        self.require_axes(self.axes, shape)
        if not len(before.as_sizes()) == len(new) == len(self.axes):
            raise ShapeError(
                f"it needs one offset and one size for each of axes {list(self.axes)}."
            )
        if not all(map(may_be_nonnegative, new)):
            raise ShapeError(f"the window does not fit: it would leave sizes {shape_text(new)}.")
        replaced = dict(zip(self.axes, new))
        return tuple(replaced.get(axis, size) for axis, size in enumerate(shape))

    def _margins(self, shape: Sequence[int], before: Array, counts: Sequence[int]) -> Array:
        """What each axis needs before and after it, for the windows to cover it exactly."""
        margins = np.zeros((2, len(shape)), np.int64)
        for axis, offset, span in zip(self.axes, before.flat, self.spans(tuple(counts))):
            margins[:, axis] = offset, span - offset - shape[axis]
        return margins


@op_dataclass
class Unfold(Sliding):
    """`counts` windows along each of `axes`, with one new axis of taps for each at the end.

    Taps outside the input read `fill`. Without one, every tap must be inside.
    """

    op_name = "unfold"

    fill: float | None = t_arg(0, default=None)

    def output_shapes(self, x: TensorType, before: TensorType, counts: TensorType) -> list[Shape]:
        shape = self._resized(x.dims, before, counts)
        if self.fill is None:
            spans = self.spans(counts.as_sizes())
            for axis, offset, span in zip(self.axes, before.as_sizes(), spans):
                if not all(map(may_be_nonnegative, (-offset, x.dims[axis] + offset - span))):
                    raise ShapeError(f"the windows leave axis {axis} of {shape_text(x.dims)}.")
        return [shape + self.kernel]

    def reference(self, x: Array, before: Array, counts: Array) -> list[Array]:
        x = padded(x, self._margins(x.shape, before, counts.ravel().tolist()), self.fill or 0)
        shape, steps = list(x.shape), list(x.strides)
        for axis, count, stride in zip(self.axes, counts.flat, self.strides):
            shape[axis], steps[axis] = count, x.strides[axis] * stride
        steps += [x.strides[axis] * dilation for axis, dilation in zip(self.axes, self.dilations)]
        # The array interface that this goes through has no names for the narrow types.
        cells = x.view(f"V{x.itemsize}") if x.dtype.kind == "V" else x
        windows = np.lib.stride_tricks.as_strided(
            cells, [*shape, *self.kernel], steps, writeable=False
        )
        return [windows.view(x.dtype)]

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        x, before, _ = node.inputs
        fold = Fold(self.axes, self.kernel, self.strides, self.dilations)
        return [fold(grad, before, [x.dim(axis) for axis in self.axes])]


class Fold(Sliding):
    """The adjoint of `Unfold`: adds each tap onto its place in axes of the given `sizes`."""

    op_name = "fold"

    def calculate_output_data_types(self, windows: DataType, *_: DataType) -> list[DataType]:
        return [self.require_numeric(windows)]

    def output_shapes(
        self, windows: TensorType, before: TensorType, sizes: TensorType
    ) -> list[Shape]:
        rank = windows.rank - len(self.kernel)
        if not may_match(windows.dims[rank:], self.kernel):
            raise ShapeError(
                f"{shape_text(windows.dims)} must end in the kernel {list(self.kernel)}."
            )
        return [self._resized(windows.dims[:rank], before, sizes)]

    def reference(self, windows: Array, before: Array, sizes: Array) -> list[Array]:
        shape = list(windows.shape[: windows.ndim - len(self.kernel)])
        counts = [shape[axis] for axis in self.axes]
        for axis, size in zip(self.axes, sizes.flat):
            shape[axis] = size
        margins = self._margins(shape, before, counts)
        total = np.zeros(shape + margins.sum(0), working_type(windows.dtype))
        for tap in np.ndindex(*self.kernel):
            place = [slice(None)] * len(shape)
            for i, axis in enumerate(self.axes):
                start = tap[i] * self.dilations[i]
                place[axis] = slice(start, start + counts[i] * self.strides[i], self.strides[i])
            total[tuple(place)] += windows[(..., *tap)]
        return [padded(total, -margins, 0).astype(windows.dtype)]

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        windows, before, _ = node.inputs
        unfold = Unfold(self.axes, self.kernel, self.strides, self.dilations, fill=0)
        return [unfold(grad, before, [windows.dim(axis) for axis in self.axes])]


class Windows(NamedTuple):
    """Where the windows of a pooling or a convolution lie on its input."""

    axes: tuple[int, ...]
    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: list[Dim]
    after: list[Dim]
    counts: list[Dim]
    sizes: list[Dim]
    overhangs: bool  # whether a tap may lie outside the input
    exceeds: bool = False  # whether a window is wider than the padded input

    def unfolding(self, fill: float = 0) -> Unfold:
        geometry = self.axes, self.kernel, self.strides, self.dilations
        return Unfold(*geometry, fill if self.overhangs else None)

    def unfold(self, x: SDVariable, fill: float = 0) -> SDVariable:
        return self.unfolding(fill)(x, self.before, self.counts)

    def folding(self) -> Fold:
        return Fold(self.axes, self.kernel, self.strides, self.dilations)

    def fold(self, windows: SDVariable) -> SDVariable:
        return self.folding()(windows, self.before, self.sizes)

    @property
    def tap_axes(self) -> list[int]:
        """The axes that `unfold` adds, counted from the end."""
        return list(range(-len(self.axes), 0))


def place_windows(
    x: SDVariable,
    axes: Sequence[int],
    kernel: Sequence[int],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    padding: Padding = "explicit",
    ceil_mode: bool = False,
    may_exceed: bool = False,
) -> Windows:
    """The geometry that all windowed ops share. Empty `strides`, `dilations` or `pads` are neutral.

    `pads` holds every axis's padding before, then every axis's padding after. "same" ignores it
    and pads so that there are ceil(size / stride) windows, with the odd element after the input
    ("same_lower": before). `ceil_mode` keeps a last window that starts inside but ends outside.

    `may_exceed` takes a window that is wider than the padded input as ONNX Runtime's poolings do:
    by less than a stride it is kept, and by less than two there is none.
    """
    rank = len(axes)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pads = pads or [0] * 2 * rank
    if not len(kernel) == len(strides) == len(dilations) == len(pads) / 2 == rank:
        raise ShapeError(
            f"{shape_text(x.shape)} has {rank} spatial axes, so the kernel {list(kernel)}, strides "
            f"{list(strides)} and dilations {list(dilations)} need {rank} entries each, and pads "
            f"{list(pads)} need {2 * rank}."
        )
    if (longest := max([*strides, *dilations], default=0)) > LONGEST_AXIS:
        raise ShapeError(f"a stride or dilation is {longest:,}, and the limit is {LONGEST_AXIS:,}.")
    before: list[Dim] = list(pads[:rank])
    after: list[Dim] = list(pads[rank:])
    sizes, counts, exceeds = [x.dim(axis) for axis in axes], list[Dim](), False
    for i, (size, stride) in enumerate(zip(sizes, strides)):
        reach = (kernel[i] - 1) * dilations[i] + 1
        if padding != "explicit":
            count = (size + stride - 1) // stride
            total = reach - 1 if stride == 1 else larger((count - 1) * stride + reach - size, 0)
            before[i] = total // 2 if padding == "same" else total - total // 2
            after[i] = total - before[i]
        else:
            slack = pads[i] + pads[rank + i] - reach + (stride - 1) * ceil_mode
            if may_exceed and isinstance(size, int) and size + slack < 0:
                exceeds, fits = True, size + slack > (ceil_mode - 2) * stride - ceil_mode
                count = int(size + slack > -stride and not ceil_mode)
            else:
                if may_exceed:  # smaller feeds get a program in which the size is fixed
                    assume_nonnegative(x.dims[axes[i]] + slack)
                fits = may_exceed or may_be_nonnegative(x.dims[axes[i]] + slack)
                count = (size + slack) // stride + 1
            if not fits:
                raise ShapeError(
                    f"a window of {reach} does not fit axis {axes[i]} of {shape_text(x.dims)}. "
                    "Use a larger input, a smaller kernel or dilation, or padding."
                )
            if ceil_mode:
                count = choose((count - 1) * stride >= size + pads[i], count - 1, count)
        counts.append(count)
    overhangs = (
        ceil_mode or exceeds or not all(isinstance(p, int) and p <= 0 for p in before + after)
    )
    geometry = tuple(axes), tuple(kernel), tuple(strides), tuple(dilations)
    return Windows(*geometry, before, after, counts, sizes, overhangs, exceeds)


def spatial_axes(x: SDVariable, channels_last: bool) -> range:
    """The axes of a batch of images, or of signals or volumes, that are not batch or channels."""
    if x.ndim < 3:
        raise ShapeError(
            f"it needs batch, channel and spatial axes, but found {shape_text(x.dims)}."
        )
    return range(1, x.ndim - 1) if channels_last else range(2, x.ndim)
