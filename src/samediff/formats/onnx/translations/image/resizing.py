"""Resize, and the Upsample that came before it."""

from __future__ import annotations

from collections.abc import Sequence

from samediff.core.dtypes import FLOAT64, INT64
from samediff.core.errors import ArgumentError
from samediff.formats.onnx.table import translation
from samediff.formats.onnx.translations.operands import is_given
from samediff.formats.operands import chosen
from samediff.graph.contract.calling import as_variable
from samediff.graph.variable import SDVariable
from samediff.ops.image.resizing import Resize
from samediff.ops.primitives.arithmetic import Floor
from samediff.ops.primitives.logic import where

METHODS = {"nearest": "nearest", "linear": "linear", "bilinear": "linear", "cubic": "cubic"}


@translation("Upsample", "Resize")
def upsample(x: SDVariable, scales: SDVariable, *, mode: str = "nearest") -> SDVariable:
    """With no half-pixel shift. The nearest pixel is the one before, but after where it shrinks."""
    op = Resize(tuple(range(x.ndim)), coordinates="asymmetric", rounding="floor")
    op = op.replace(method=chosen("mode", mode, METHODS))
    if mode != "nearest":
        return op(x, None, scales)
    shrinks = scales < 1
    smaller = op.replace(rounding="ceil")(x, None, where(shrinks, scales, 1))
    return op(smaller, None, where(shrinks, 1, scales))


@translation("Resize", since=11)
def resize(
    x: SDVariable,
    roi: SDVariable | None = None,
    scales: SDVariable | None = None,
    sizes: SDVariable | None = None,
    *,
    antialias: int = 0,
    axes: tuple[int, ...] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> SDVariable:
    op = Resize(axes or tuple(range(x.ndim))).replace(
        method=chosen("mode", mode, METHODS),
        coordinates=coordinate_transformation_mode,
        rounding=nearest_mode,
        cubic_a=cubic_coeff_a,
        extrapolation=extrapolation_value,
        antialias=antialias,
        exclude_outside=exclude_outside,
    )
    scales, sizes = (vector if is_given(vector) else None for vector in (scales, sizes))
    if (scales is None) == (sizes is None):
        raise ArgumentError("it needs either scales or sizes, and not both.")
    if sizes is not None and keep_aspect_ratio_policy != "stretch":
        sizes, scales = _keeping_aspect(x, op.axes, sizes, keep_aspect_ratio_policy)
    return op(x, sizes, scales, roi if op.coordinates == "tf_crop_and_resize" else None)


def _keeping_aspect(
    x: SDVariable, axes: Sequence[int], sizes: SDVariable, policy: str
) -> tuple[SDVariable, SDVariable]:
    """The sizes and the scales, when one scale serves all axes."""
    choices = {"not_larger": SDVariable.min, "not_smaller": SDVariable.max}
    old = as_variable(x.graph, [x.dim(axis) for axis in axes]).cast_to(FLOAT64)
    scale = chosen("keep_aspect_ratio_policy", policy, choices)(sizes.cast_to(FLOAT64) / old)
    return Floor()(scale * old + 0.5).cast_to(INT64), scale.broadcast_to(len(axes))
