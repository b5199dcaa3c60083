"""ND4J's 2-D poolings: the legacy op, and its three successors."""

from __future__ import annotations

import math

from samediff.graph.contract.arguments import i_arg, t_arg
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import SDVariable
from samediff.ops.nn.im2col import Windowed2D
from samediff.ops.nn.pooling import AveragePool, MaxPool, NormPool, Pool, Pooling2DType


@op_dataclass
class Pooling2D(Windowed2D):
    """What the successors share. Each says what `extra` means to it."""

    extra: int = i_arg(9, default=0)
    is_nhwc: bool = i_arg(10, default=False)

    @property
    def pool(self) -> Pool:
        """The same op, for any number of spatial axes."""
        raise NotImplementedError

    def decompose(self, x: SDVariable) -> SDVariable:
        self.require_rank(x.dims, "N, H, W, C" if self.is_nhwc else "N, C, H, W")
        return self.pool.replace(channels_last=self.is_nhwc)(x)


class MaxPooling2D(Pooling2D):
    """The largest tap inside the image. `extra` is unused."""

    op_name = "maxpool2d"

    @property
    def pool(self) -> Pool:
        return MaxPool(**self.geometry)


class AvgPooling2D(Pooling2D):
    """The sum of the taps inside the image, divided by their count or (`extra=1`) by kh * kw."""

    op_name = "avgpool2d"

    def validate(self) -> None:
        super().validate()
        if self.extra not in (0, 1):
            self.refuse(f"extra must be 0 (leave padding out) or 1 (count it), not {self.extra}.")

    @property
    def pool(self) -> Pool:
        return AveragePool(**self.geometry, count_padding=self.extra == 1)


@op_dataclass
class PNormPooling2D(Pooling2D):
    """The p-norm of the taps inside the image, where p is `extra`."""

    op_name = "pnormpool2d"

    extra: int = i_arg(9, default=2)

    def validate(self) -> None:
        super().validate()
        self.require_at_least(1, "extra")

    @property
    def pool(self) -> Pool:
        return NormPool(**self.geometry, p=self.extra)


@op_dataclass
class LegacyPooling2D(Windowed2D):
    """Max, average or p-norm pooling of [N, C, H, W] floats, chosen by `type`.

    `extra` means what it does to the successor of that type, but here p may be any positive real.
    """

    op_name = "legacypooling2d"
    legacy_number = 71

    type: Pooling2DType = i_arg(9, default=Pooling2DType.MAX)
    extra: float = t_arg(0, default=0.0)

    def validate(self) -> None:
        super().validate()
        if self.type is Pooling2DType.AVG and self.extra not in (0, 1):
            self.refuse(f"extra must be 0 (leave padding out) or 1 (count it), not {self.extra}.")
        if self.type is Pooling2DType.PNORM and not 0 < self.extra < math.inf:
            self.refuse(f"extra is the norm's p: it must be positive and finite, not {self.extra}.")

    def to_custom_op(self) -> Pooling2D:
        """The successor of this type, with the same geometry."""
        properties = self.properties_for_function()
        kind, extra = properties.pop("type"), properties.pop("extra")
        if kind is Pooling2DType.MAX:
            return MaxPooling2D(**properties)
        if extra % 1:
            self.refuse(f"pnormpool2d takes a whole p, not {extra}. Keep using this op.")
        successor = AvgPooling2D if kind is Pooling2DType.AVG else PNormPooling2D
        return successor(**properties, extra=extra)

    def decompose(self, x: SDVariable) -> SDVariable:
        self.require_float(x.dtype)
        self.require_rank(x.dims, "N, C, H, W")
        if self.type is Pooling2DType.MAX:
            return MaxPool(**self.geometry)(x)
        if self.type is Pooling2DType.AVG:
            return AveragePool(**self.geometry, count_padding=self.extra == 1)(x)
        return NormPool(**self.geometry, p=self.extra)(x)
