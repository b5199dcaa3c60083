"""Sorting, and finding what is distinct."""

from __future__ import annotations

import numpy as np

from samediff.core.dtypes import FLOAT64, INT64, is_float
from samediff.core.types import TensorType
from samediff.formats.onnx.export.exporters.reductions import in_signed_order, is_nan
from samediff.formats.onnx.export.native import Exported, Onnx, exporter
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.variable import SDVariable
from samediff.ops.control.assertions import After, Assert
from samediff.ops.math.sorting import ArgSort, GroupEqual, InvertPermutation, TopK
from samediff.ops.primitives.arithmetic import minimum
from samediff.ops.primitives.gather_scatter import Gather, Scatter
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.reductions import positions_along
from samediff.ops.primitives.shapes import shape_of


@exporter(TopK)
def top_k(op: TopK, x: SDVariable, k: SDVariable) -> Exported:
    count = k.reshape(1).cast_to(INT64)
    if not is_float(x.dtype):
        return _top_k(x, count, op.axis, op.largest)
    keys = _with_nan_largest(x)
    found = _top_k(keys, count, op.axis, op.largest).giving(x.graph, op.infer(keys.type, k.type))
    return [Onnx("GatherElements", x, found[1], axis=op.axis).like(found[1], x.dtype), found[1]]


@exporter(ArgSort)
def argsort(op: ArgSort, x: SDVariable) -> Exported:
    x = _with_nan_largest(x) if is_float(x.dtype) else in_signed_order(x)
    kinds = [TensorType(dtype, x.shape) for dtype in (x.dtype, INT64)]
    count = shape_of(x)[op.axis].reshape(1)
    return _top_k(x, count, op.axis, op.descending).giving(x.graph, kinds)[1]


def _with_nan_largest(x: SDVariable) -> SDVariable:
    """Keys that sort as the floats do in samediff. ONNX gives NaN no place."""
    wide = x.cast_to(FLOAT64)
    return where(is_nan(wide), np.inf, minimum(wide, np.finfo(FLOAT64).max))


def _top_k(x: SDVariable, count: SDVariable, axis: int, largest: bool) -> Onnx:
    return Onnx("TopK", x, K=count, axis=axis, largest=None if largest else 0)


@exporter(GroupEqual)
def group_equal(op: GroupEqual, x: SDVariable) -> Exported:
    kinds = op.infer(x.type)
    distinct = TensorType.with_dynamic_dims(x.dtype, [None, *x.dims[1:]])
    unique = Onnx("Unique", x, axis=0 if x.ndim > 1 else None, sorted=op.ordered)
    return unique.giving(x.graph, [distinct, *kinds])[1:]


@exporter(InvertPermutation)
def invert_permutation(op: DynamicCustomOp, x: SDVariable) -> Exported:
    positions = positions_along(x, 0).cast_to(x.dtype)
    inverse = Scatter()(x, x, positions)
    return After()(inverse, Assert()(Gather()(x, inverse).eq(positions)))
