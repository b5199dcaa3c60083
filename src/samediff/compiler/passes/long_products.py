"""Products of floats, of which a part may overflow or underflow although the whole does not."""

from __future__ import annotations

from samediff.core.dtypes import FLOAT64, INT64, is_float
from samediff.core.sizes import bounds, product
from samediff.graph.variable import SDVariable
from samediff.ops.primitives.logic import Bitcast, where
from samediff.ops.primitives.reductions import ReduceProd
from samediff.ops.primitives.transcendental import exp, log
from samediff.transforms.rewriting import Replacement, RewritingGraph, rewrite

# No product of this many float32 factors leaves float64's range before its last step.
_MOST_SAFE_FACTORS = 7


@rewrite(ReduceProd)
def multiply_within_range(op: ReduceProd, x: SDVariable) -> Replacement:
    """Multiplies in float64, and takes the sum of logarithms where that shows it to have failed."""
    most = bounds(product(x.dims[axis] for axis in op.require_axes(op.axes, x.dims)))[1]
    if not is_float(x.dtype) or most <= 2:
        return None
    wide = x.cast_to(FLOAT64)
    assert isinstance(x.graph, RewritingGraph)
    (direct,) = x.graph.add_as_is(op, [wide])
    if x.dtype != FLOAT64 and most <= _MOST_SAFE_FACTORS:
        return direct.cast_to(x.dtype)
    negatives = (Bitcast(INT64)(wide) < 0).cast_to(INT64).sum(op.axes, op.keepdims)
    magnitude = exp(log(abs(wide)).sum(op.axes, op.keepdims))
    rough = where((negatives % 2).eq(0), magnitude, -magnitude)
    return where(abs(direct / rough - 1) <= op.TOLERANCE, direct, rough).cast_to(x.dtype)
