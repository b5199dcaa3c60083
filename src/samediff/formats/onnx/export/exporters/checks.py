"""Checks that end a run. ONNX has no op for that, but a `Gather` outside its axis is an error."""

from __future__ import annotations

import numpy as np

from samediff.core.dtypes import BOOL, INT64
from samediff.core.types import TensorType
from samediff.formats.onnx.export.native import Exported, Onnx, exporter, with_control_flow
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.variable import SDVariable
from samediff.ops.control.assertions import After, Assert
from samediff.ops.control.conditional import build_if
from samediff.ops.primitives.logic import WrapIndex, where


@exporter(WrapIndex)
def wrap_index(op: DynamicCustomOp, index: SDVariable, size: SDVariable) -> Exported:
    wide, length = index.cast_to(INT64), size.cast_to(INT64)
    wrapped = where(wide < 0, wide + length, wide)
    return (wrapped + _zeros_unless((wrapped < 0) | ~(wrapped < length))).cast_to(index.dtype)


@exporter(Assert)
def assertion(op: DynamicCustomOp, condition: SDVariable, *shown: SDVariable) -> Exported:
    if (known := condition.tensor_type.constant) is not None and known.all():
        return condition.graph.literal(True)
    return _zeros_unless(~condition).sum().eq(0)


@exporter(After)
def after(op: DynamicCustomOp, x: SDVariable, *earlier: SDVariable | None) -> Exported:
    """A runtime computes only what a result needs, so each check chooses between x and x."""
    for check in earlier:
        if check is None or check.type != TensorType(BOOL, ()):
            continue
        if isinstance(x.type, TensorType):
            x = Onnx("Where", check, x, x).like(x)
        else:
            (x,) = with_control_flow(_either_way, check, x)
    return x


def _either_way(condition: SDVariable, x: SDVariable) -> list[SDVariable]:
    return build_if(condition, lambda: [x], lambda: [x])


def _zeros_unless(has_failed: SDVariable) -> SDVariable:
    return Onnx("Gather", np.zeros(1, INT64), has_failed.cast_to(INT64)).like(has_failed, INT64)
