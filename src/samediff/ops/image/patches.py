"""TensorFlow's windowed ops on [N, H, W, C] images: patches as channels, and grey dilation."""

from __future__ import annotations

import math

from samediff.graph.contract.arguments import i_arg
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import SDVariable
from samediff.ops.primitives.gather_scatter import Gather
from samediff.ops.primitives.shapes import move_axis
from samediff.ops.primitives.windows import Padding, place_windows
from samediff.ops.shape_checks import require_shape
from samediff.ops.widening import FloatLayer


@op_dataclass
class ExtractImagePatches(CompositeOp):
    """The windows of [N, H, W, C] images, as [N, oH, oW, kH * kW * C]. Outside lie zeros."""

    op_name = "extract_image_patches"

    kh: int = i_arg(0)
    kw: int = i_arg(1)
    sh: int = i_arg(2, default=1)
    sw: int = i_arg(3, default=1)
    dh: int = i_arg(4, default=1)
    dw: int = i_arg(5, default=1)
    is_same_mode: bool = i_arg(6, default=False)

    def validate(self) -> None:
        self.require_at_least(1, "kh", "kw", "sh", "sw", "dh", "dw")

    def decompose(self, x: SDVariable) -> SDVariable:
        self.require_rank(x.dims, "N, H, W, C")
        geometry = (self.kh, self.kw), (self.sh, self.sw), (self.dh, self.dw)
        padding: Padding = "same" if self.is_same_mode else "explicit"
        taps = move_axis(place_windows(x, (1, 2), *geometry, padding=padding).unfold(x), 3, -1)
        return taps.reshape([*taps.sizes[:3], x.dim(3) * (self.kh * self.kw)])


@op_dataclass
class Dilation2D(FloatLayer):
    """The largest of tap + weight in each window, for [N, H, W, C] images and [kH, kW, C] weights.

    The whole gradient goes to the first maximum in row-major order.
    """

    op_name = "dilation2d"

    strides: tuple[int, ...] = i_arg(0, default=())
    dilations: tuple[int, ...] = i_arg(1, default=())
    padding: Padding = i_arg(2, default="explicit")

    def validate(self) -> None:
        self.require_at_least(1, "strides", "dilations")

    def decompose(self, x: SDVariable, w: SDVariable) -> SDVariable:
        self.require_rank(x.dims, "N, H, W, C")
        self.require_rank(w.dims, "kH, kW, C")
        kernel = w.fixed_dim(0), w.fixed_dim(1)
        require_shape("the weights", w, *kernel, x.dims[3], layout="kH, kW, C")
        windows = place_windows(x, (1, 2), kernel, self.strides, self.dilations, (), self.padding)
        sums = windows.unfold(x, -math.inf) + move_axis(w, -1, 0)
        sums = sums.reshape([*sums.sizes[:4], math.prod(kernel)])
        return Gather(4, batch_axes=4)(sums, sums.argmax(-1))
