"""Convolution and its transpose, over any number of spatial axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from samediff.core.checks import may_be_equal, shape_text
from samediff.core.errors import ShapeError
from samediff.core.sizes import Shape, Size
from samediff.graph.contract.arguments import b_arg, i_arg
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op import Gradients
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import Dim, Node, SDVariable
from samediff.ops.dims import as_dims
from samediff.ops.primitives.contraction import Contract
from samediff.ops.primitives.shapes import move_axis
from samediff.ops.primitives.slicing import Reverse
from samediff.ops.primitives.windows import (
    Fold,
    Padding,
    Unfold,
    Windows,
    place_windows,
    spatial_axes,
)


@op_dataclass
class Convolving(CompositeOp):
    """The properties that a convolution shares with its transpose.

    Images are [N, C, ...] or, if `channels_last`, [N, ..., C]. A convolution's weights are
    [out, in / groups, *kernel] or, if `kernel_first`, [*kernel, in / groups, out]. `place_windows`
    explains `pads` and `padding`.
    """

    same_type_inputs = (0, 1, 2)

    strides: tuple[int, ...] = i_arg(0, default=())
    dilations: tuple[int, ...] = i_arg(1, default=())
    pads: tuple[int, ...] = i_arg(2, default=())
    padding: Padding = i_arg(3, default="explicit")
    groups: int = i_arg(4, default=1)
    channels_last: bool = b_arg(0, default=False)
    kernel_first: bool = b_arg(1, default=False)

    def validate(self) -> None:
        self.require_at_least(1, "strides", "dilations", "groups")

    def grouped_images(self, x: SDVariable) -> SDVariable:
        """`x` as [groups, N, ..., C / groups]."""
        spatial_axes(x, self.channels_last)
        x = x if self.channels_last else move_axis(x, 1, -1)
        return move_axis(x.reshape([*x.sizes[:-1], self.groups, x.dim(-1) // self.groups]), -2, 0)

    def plain_images(self, x: SDVariable, bias: SDVariable | None = None) -> SDVariable:
        """The inverse of `grouped_images`, with a bias added to each channel."""
        x = move_axis(x, 0, -2).reshape([*x.sizes[1:-1], x.dim(-1) * self.groups])
        if bias is not None:
            if bias.ndim != 1 or not may_be_equal(bias.dims[0], x.dims[-1]):
                raise ShapeError(f"the bias must be [{x.dims[-1]}], not {shape_text(bias.dims)}.")
            x = x + bias
        return x if self.channels_last else move_axis(x, -1, 1)

    def grouped_weights(self, w: SDVariable, images: SDVariable) -> SDVariable:
        """`w` as [groups, *kernel, in / groups, out / groups]."""
        if w.ndim != images.ndim:
            raise ShapeError(f"the weights must have rank {images.ndim}, as the input has.")
        w = w if self.kernel_first else w.permute([*range(2, w.ndim), 1, 0])
        if not may_be_equal(w.dims[-1] % self.groups, 0):
            raise ShapeError(f"{w.dims[-1]} filters cannot be split into {self.groups} groups.")
        return move_axis(w.reshape([*w.sizes[:-1], self.groups, w.dim(-1) // self.groups]), -2, 0)

    def plain_weights(self, w: SDVariable) -> SDVariable:
        """The inverse of `grouped_weights`."""
        w = move_axis(w, 0, -2).reshape([*w.sizes[1:-1], w.dim(-1) * self.groups])
        return w if self.kernel_first else w.permute([w.ndim - 1, w.ndim - 2, *range(w.ndim - 2)])

    def windows(self, images: SDVariable, weights: SDVariable) -> Windows:
        """The windows of grouped weights on grouped images."""
        axes = range(2, images.ndim - 1)
        kernel = [weights.fixed_dim(axis - 1) for axis in axes]
        return place_windows(
            images, axes, kernel, self.strides, self.dilations, self.pads, self.padding
        )

    def require_channels(self, x: SDVariable, expected: Size, w: SDVariable) -> None:
        found = x.dims[-1 if self.channels_last else 1]
        if not may_be_equal(found, expected):
            layout = "[N, ..., C]" if self.channels_last else "[N, C, ...]"
            raise ShapeError(
                f"read as {layout}, the input has {found} channels, but weights "
                f"{shape_text(w.dims)} in {self.groups} group(s) need {expected}."
            )


@op_dataclass
class OnWindows(CompositeOp):
    """A product with the `windows` of grouped images, which a compiler meets whole.

    It takes the images, the other operand, and the windows' offsets and counts.
    """

    same_type_inputs = (0, 1)
    size_inputs = (2, 3)

    windows: Unfold = i_arg(0)

    def as_product(self, images: SDVariable, *geometry: Any) -> tuple[Contract, SDVariable]:
        """The contraction that it is, and its left operand."""
        raise NotImplementedError

    def decompose(
        self, images: SDVariable, other: SDVariable, before: SDVariable, counts: SDVariable
    ) -> SDVariable:
        contract, left = self.as_product(images, before, counts)
        return contract(left, other)

    def checked_geometry(
        self, images: SDVariable, other: SDVariable, *geometry: SDVariable
    ) -> list[Shape]:
        """The offsets and the counts. It leaves the checks of its operands for the run."""
        contract, left = self.as_product(images, *geometry)
        images.graph.infer_node(contract, [left, other], None)
        return [sizes.tensor_type.as_sizes() for sizes in geometry]

    def _placed(self, images: SDVariable, before: SDVariable, counts: SDVariable) -> Windows:
        op, sizes = self.windows, list(images.sizes[2:-1])
        geometry = op.axes, op.kernel, op.strides, op.dilations
        return Windows(*geometry, as_dims(before), [], as_dims(counts), sizes, overhangs=True)

    def _patches(self, images: SDVariable, *geometry: Any) -> SDVariable:
        """[groups, N, *positions, *kernel, C / groups]."""
        return move_axis(self.windows(images, *geometry), images.ndim - 1, -1)


class Convolve(OnWindows):
    """Grouped images with grouped weights."""

    op_name = "convolve_windows"

    def as_product(self, images: SDVariable, *geometry: Any) -> tuple[Contract, SDVariable]:
        return Contract(1, images.ndim - 2), self._patches(images, *geometry)

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        images, weights, *geometry = node.inputs
        return [
            convolve_transposed(self._placed(images, *geometry), grad, weights),
            ConvolveWeightGradient(self.windows)(images, grad, *geometry),
        ]


class ConvolveWeightGradient(OnWindows):
    """The adjoint of `Convolve` in its weights, from the images and the gradient of the result."""

    op_name = "convolve_windows_weight_gradient"

    def as_product(self, images: SDVariable, *geometry: Any) -> tuple[Contract, SDVariable]:
        patches, split = self._patches(images, *geometry), images.ndim - 1
        taps_first = patches.permute([0, *range(split, patches.ndim), *range(1, split)])
        return Contract(1, split - 1), taps_first

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        images, result_grad, *geometry = node.inputs
        return [
            convolve_transposed(self._placed(images, *geometry), result_grad, grad),
            Convolve(self.windows)(images, grad, *geometry),
        ]


@op_dataclass
class ConvolveStridedTransposed(CompositeOp):
    """The adjoint of a strided `Convolve` in its images, given the offsets and their sizes."""

    op_name = "convolve_windows_transposed"
    same_type_inputs = (0, 1)
    size_inputs = (2, 3)

    windows: Fold = i_arg(0)

    def decompose(
        self, images: SDVariable, weights: SDVariable, before: SDVariable, sizes: SDVariable
    ) -> SDVariable:
        taps = Contract(1, 1)(images, move_axis(weights, -1, 1))
        return self.windows(move_axis(taps, -1, images.ndim - 1), before, sizes)


def convolve(windows: Windows, images: SDVariable, weights: SDVariable) -> SDVariable:
    return Convolve(windows.unfolding())(images, weights, windows.before, windows.counts)


def convolve_transposed(windows: Windows, images: SDVariable, weights: SDVariable) -> SDVariable:
    """The adjoint of `convolve` in its images."""
    rank = len(windows.axes)
    if all(stride == 1 for stride in windows.strides):
        # This is itself a convolution, with the kernel turned round, and needs no buffer of taps.
        reach = [(taps - 1) * dilation for taps, dilation in zip(windows.kernel, windows.dilations)]
        before = [extent - amount for extent, amount in zip(reach, windows.before)]
        overhangs = (
            windows.overhangs or any(reach) or any(map(_may_crop, windows.before + windows.after))
        )
        mirrored = windows._replace(before=before, counts=windows.sizes, overhangs=overhangs)
        turned = move_axis(Reverse(tuple(range(1, rank + 1)))(weights), -1, -2)
        return convolve(mirrored, images, turned)
    op = ConvolveStridedTransposed(windows.folding())
    return op(images, weights, windows.before, windows.sizes)


def _may_crop(amount: Dim) -> bool:
    return not isinstance(amount, int) or amount < 0


class Convolution(Convolving):
    """Cross-correlates images with filters, as neural networks do, and adds an optional bias."""

    op_name = "convolution"

    def decompose(self, x: SDVariable, w: SDVariable, bias: SDVariable | None = None) -> SDVariable:
        spatial_axes(x, self.channels_last)
        weights = self.grouped_weights(w, x)
        self.require_channels(x, weights.dims[-2] * self.groups, w)
        images = self.grouped_images(x)
        return self.plain_images(convolve(self.windows(images, weights), images, weights), bias)

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        x, w, *bias = node.inputs
        images, weights = self.grouped_images(x), self.grouped_weights(w, x)
        windows, grads = self.windows(images, weights), self.grouped_images(grad)
        of_weights = ConvolveWeightGradient(windows.unfolding())
        return [
            self.plain_images(convolve_transposed(windows, grads, weights)),
            self.plain_weights(of_weights(images, grads, windows.before, windows.counts)),
            *(grad.sum([0, *spatial_axes(grad, self.channels_last)]) for _ in bias),
        ]


@op_dataclass
class ConvolutionTranspose(Convolving):
    """The adjoint of the `Convolution` with the same properties and weights, plus a bias.

    Several image sizes convolve to the same one, so the result's spatial `sizes` may be given.
    Without them it is the smallest plus `output_padding` or, under "same", input times stride.
    """

    op_name = "convolution_transpose"

    output_padding: tuple[int, ...] = i_arg(5, default=())

    def decompose(
        self,
        x: SDVariable,
        w: SDVariable,
        bias: SDVariable | None = None,
        sizes: SDVariable | None = None,
    ) -> SDVariable:
        spatial_axes(x, self.channels_last)
        weights = self.grouped_weights(w, x)
        self.require_channels(x, weights.dims[-1] * self.groups, w)
        images = self.grouped_images(x)
        counts = list(images.sizes[2:-1])
        spatial = self._sizes(counts, weights) if sizes is None else as_dims(sizes)
        stand_in = x.graph.literal(0).broadcast_to([1, 1, *spatial, 1])
        windows = self.windows(stand_in, weights)._replace(counts=counts, overhangs=True)
        return self.plain_images(convolve_transposed(windows, images, weights), bias)

    def _sizes(self, counts: Sequence[Dim], weights: SDVariable) -> list[Dim]:
        rank = len(counts)
        strides, dilations = self.strides or (1,) * rank, self.dilations or (1,) * rank
        pads, extra = self.pads or (0,) * 2 * rank, self.output_padding or (0,) * rank
        if not len(strides) == len(dilations) == len(pads) / 2 == len(extra) == rank:
            raise ShapeError(f"strides, dilations, pads and output_padding must suit {rank} axes.")
        if self.padding != "explicit":
            return [count * stride for count, stride in zip(counts, strides)]
        reach = [(weights.fixed_dim(i + 1) - 1) * dilations[i] + 1 for i in range(rank)]
        beyond = [reach[i] - pads[i] - pads[rank + i] + extra[i] for i in range(rank)]
        return [(count - 1) * stride + rest for count, stride, rest in zip(counts, strides, beyond)]


@op_dataclass
class SeparableConvolution(CompositeOp):
    """Convolves each channel alone with [*kernel, C, multiplier] weights, then mixes the results.

    Without the [1, ..., C * multiplier, out] weights of that second step, it is only depthwise.
    """

    op_name = "separable_convolution"

    strides: tuple[int, ...] = i_arg(0, default=())
    dilations: tuple[int, ...] = i_arg(1, default=())
    pads: tuple[int, ...] = i_arg(2, default=())
    padding: Padding = i_arg(3, default="explicit")
    channels_last: bool = b_arg(0, default=False)

    def decompose(
        self,
        x: SDVariable,
        depthwise: SDVariable,
        pointwise: SDVariable | None = None,
        bias: SDVariable | None = None,
    ) -> SDVariable:
        spatial_axes(x, self.channels_last)
        if depthwise.ndim != x.ndim:
            raise ShapeError(f"the weights must have rank {x.ndim}, as the input has.")
        groups = depthwise.fixed_dim(-2)
        w = depthwise.reshape([*depthwise.sizes[:-2], 1, depthwise.dim(-1) * groups])
        each = Convolution(**self.properties_for_function(), groups=groups, kernel_first=True)
        if pointwise is None:
            return each(x, w, bias)
        mix = Convolution(channels_last=self.channels_last, kernel_first=True)
        return mix(each(x, w), pointwise, bias)
