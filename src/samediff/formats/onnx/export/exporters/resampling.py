"""Resizing, and padding with an input's own elements."""

from __future__ import annotations

import numpy as np

from samediff.core.dtypes import INT64, is_float
from samediff.formats.onnx.export.native import Exported, Onnx, exporter, opset_of
from samediff.graph.variable import SDVariable
from samediff.ops.image.resizing import Resize
from samediff.ops.primitives.shapes import move_axis, shape_of
from samediff.ops.primitives.slicing import concat
from samediff.ops.tensors.pad_modes import Pad

_PLAIN_COORDINATES = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")


@exporter(Resize)
def resize(
    op: Resize,
    x: SDVariable,
    sizes: SDVariable | None = None,
    scales: SDVariable | None = None,
    roi: SDVariable | None = None,
) -> Exported:
    """Bilinear resizing of images. The nearest pixel can hinge on rounding, so that is gathered."""
    is_plain = op.method == "linear" and op.coordinates in _PLAIN_COORDINATES
    if not is_plain or op.antialias or op.exclude_outside or not is_float(x.dtype):
        return None
    if sizes is None or scales is not None or x.ndim != 4 or opset_of(x.graph) < 13:
        return None
    axes = op.require_axes(op.axes, x.dims)
    if axes == (1, 2):
        return move_axis(op.replace(axes=(2, 3))(move_axis(x, -1, 1), sizes), 1, -1)
    if axes != (2, 3):
        return None
    shape = concat([shape_of(x)[:2], sizes.cast_to(INT64)])
    mapping = {"coordinate_transformation_mode": op.coordinates}
    return Onnx("Resize", x, sizes=shape, mode="linear", **mapping)


@exporter(Pad)
def pad(
    op: Pad, x: SDVariable, before: SDVariable, after: SDVariable, fill: SDVariable | None = None
) -> Exported:
    if op.mode not in ("edge", "reflect"):
        return None
    amounts = np.concatenate([before.fixed_value, after.fixed_value]).tolist()
    # ONNX Runtime reflects only once, and only a fixed size shows that this is enough.
    fits = (
        amount == 0 or (amount > 0 and (op.mode == "edge" or amount < x.fixed_dim(i % x.ndim)))
        for i, amount in enumerate(amounts)
    )
    return Onnx("Pad", x, pads=amounts, mode=op.mode) if any(amounts) and all(fits) else None
