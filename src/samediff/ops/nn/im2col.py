"""Image patches as columns, and the way back."""

from __future__ import annotations

from typing import Any, Literal

from samediff.graph.contract.arguments import i_arg, t_arg
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import SDVariable
from samediff.ops.primitives.windows import Fold, place_windows


@op_dataclass
class Windowed2D(CompositeOp):
    """ND4J's window geometry: kernel, stride, padding and dilation, each in height and width.

    In same mode there are ceil(size / stride) windows, and `ph` and `pw` are ignored.
    """

    least_arguments = (9, 0)

    kh: int = i_arg(0)
    kw: int = i_arg(1)
    sh: int = i_arg(2, default=1)
    sw: int = i_arg(3, default=1)
    ph: int = i_arg(4, default=0)
    pw: int = i_arg(5, default=0)
    dh: int = i_arg(6, default=1)
    dw: int = i_arg(7, default=1)
    is_same_mode: bool = i_arg(8, default=False)

    def validate(self) -> None:
        self.require_at_least(1, "kh", "kw", "sh", "sw", "dh", "dw")
        self.require_at_least(0, "ph", "pw")

    @property
    def geometry(self) -> dict[str, Any]:
        """The same, in the terms of `place_windows`."""
        return {
            "kernel": (self.kh, self.kw),
            "strides": (self.sh, self.sw),
            "dilations": (self.dh, self.dw),
            "pads": (self.ph, self.pw) * 2,
            "padding": "same" if self.is_same_mode else "explicit",
        }


@op_dataclass
class Im2col(Windowed2D):
    """The windows of [N, C, H, W] images, as [N, C, kH, kW, oH, oW]; outside lies `pad_value`.

    With `data_format="NHWC"` the input is [N, H, W, C], and the result is laid out as before.
    """

    op_name = "im2col"

    data_format: Literal["NCHW", "NHWC"] = i_arg(9, default="NCHW")
    pad_value: float = t_arg(0, default=0.0)

    def decompose(self, x: SDVariable) -> SDVariable:
        self.require_rank(x.dims, ", ".join(self.data_format))
        x = x if self.data_format == "NCHW" else x.permute(0, 3, 1, 2)
        windows = place_windows(x, (2, 3), **self.geometry)
        return windows.unfold(x, self.pad_value).permute(0, 1, 4, 5, 2, 3)


@op_dataclass
class Col2im(CompositeOp):
    """Adds [N, C, kH, kW, oH, oW] columns onto the pixels they stand for, in [N, C, height, width].

    It is the adjoint of `Im2col`. The padding is always `ph` and `pw`: as in ND4J, `is_same_mode`
    has no effect.
    """

    op_name = "col2im"
    least_arguments = (9, 0)

    height: int = i_arg(4)
    width: int = i_arg(5)
    sh: int = i_arg(0, default=1)
    sw: int = i_arg(1, default=1)
    ph: int = i_arg(2, default=0)
    pw: int = i_arg(3, default=0)
    dh: int = i_arg(6, default=1)
    dw: int = i_arg(7, default=1)
    is_same_mode: bool = i_arg(8, default=False)

    def validate(self) -> None:
        self.require_at_least(1, "sh", "sw", "dh", "dw")
        self.require_at_least(0, "height", "width", "ph", "pw")

    def decompose(self, columns: SDVariable) -> SDVariable:
        self.require_rank(columns.dims, "N, C, kH, kW, oH, oW")
        kernel = columns.fixed_dim(2), columns.fixed_dim(3)
        fold = Fold((2, 3), kernel, (self.sh, self.sw), (self.dh, self.dw))
        return fold(
            columns.permute(0, 1, 4, 5, 2, 3), [self.ph, self.pw], [self.height, self.width]
        )
