"""Conversions between data types."""

from __future__ import annotations

from samediff.formats.onnx.datatypes import dtype_from_onnx
from samediff.formats.onnx.table import translation
from samediff.graph.variable import SDVariable


@translation("Cast")
def cast(x: SDVariable, *, to: int) -> SDVariable:
    return x.cast_to(dtype_from_onnx(to))
