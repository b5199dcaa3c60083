"""What an integer tensor's elements must lie between."""

from __future__ import annotations

from samediff.core.dtypes import extremes, is_float
from samediff.graph.variable import Node, SDVariable
from samediff.ops.primitives.arithmetic import Add, Subtract
from samediff.ops.primitives.logic import Cast
from samediff.ops.primitives.shapes import BroadcastTo, Permute, Reshape
from samediff.ops.primitives.slicing import Slice

_MOST_STEPS = 12


def value_range(x: SDVariable, steps: int = _MOST_STEPS) -> tuple[float, float]:
    """The lowest and the highest possible element. It sees through what dequantising leaves."""
    whole = low, high = extremes(x.dtype)
    if (constant := x.tensor_type.constant) is not None and constant.size:
        return int(constant.min()), int(constant.max())
    match x.producer if steps else None:
        case Node(op=BroadcastTo() | Permute() | Reshape() | Slice(), inputs=[source, *_]):
            low, high = value_range(source, steps - 1)
        case Node(op=Cast(), inputs=[source]) if not is_float(source.dtype):
            low, high = value_range(source, steps - 1)
        case Node(op=Add() | Subtract() as op, inputs=[a, b]):
            (low, high), (least, most) = value_range(a, steps // 2), value_range(b, steps // 2)
            low, high = (
                (low + least, high + most) if isinstance(op, Add) else (low - most, high - least)
            )
    return (low, high) if whole[0] <= low and high <= whole[1] else whole
