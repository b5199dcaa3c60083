"""Nearest-neighbour upsampling by whole factors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from samediff.graph.contract.arguments import i_arg
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import Dim, SDVariable


def repeat_elements(x: SDVariable, factors: Mapping[int, Dim]) -> SDVariable:
    """Each element repeated in place, `factors[axis]` times along each of those axes."""
    single: list[Dim] = []
    repeated: list[Dim] = []
    for axis, size in enumerate(sizes := x.sizes):
        single += [size, 1] if axis in factors else [size]
        repeated += [size, factors[axis]] if axis in factors else [size]
    grown = [size * factors[axis] if axis in factors else size for axis, size in enumerate(sizes)]
    return x.reshape(single).broadcast_to(repeated).reshape(grown)


@op_dataclass
class Upsampling3d(CompositeOp):
    """Repeats each voxel along depth, height and width, in [N, C, D, H, W] or [N, D, H, W, C]."""

    op_name = "upsampling3d"

    scale_d: int = i_arg(0)
    scale_h: int = i_arg(1)
    scale_w: int = i_arg(2)
    ncdhw: bool = i_arg(3, default=False)

    @classmethod
    def from_arguments(cls, *lists: Sequence[Any]) -> DynamicCustomOp:
        i_args, *others = lists
        if len(i_args) == 5:  # ND4J's constructors write [D, H, W, D, layout]
            i_args = [*i_args[:3], i_args[4]]
        return super().from_arguments(i_args, *others)

    def validate(self) -> None:
        self.require_at_least(1, "scale_d", "scale_h", "scale_w")

    def decompose(self, x: SDVariable) -> SDVariable:
        self.require_rank(x.dims, "N, C, D, H, W" if self.ncdhw else "N, D, H, W, C")
        scales = self.scale_d, self.scale_h, self.scale_w
        return repeat_elements(x, dict(enumerate(scales, 2 if self.ncdhw else 1)))


@op_dataclass
class Upsampling2d(CompositeOp):
    """Repeats each pixel along height and width, in [N, C, H, W] or [N, H, W, C]."""

    op_name = "upsampling2d"

    scale_h: int = i_arg(0)
    scale_w: int = i_arg(1)
    nchw: bool = i_arg(2, default=False)

    def validate(self) -> None:
        self.require_at_least(1, "scale_h", "scale_w")

    def decompose(self, x: SDVariable) -> SDVariable:
        self.require_rank(x.dims, "N, C, H, W" if self.nchw else "N, H, W, C")
        return repeat_elements(x, dict(enumerate((self.scale_h, self.scale_w), 1 + self.nchw)))
