"""Padding with a constant."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from samediff.core.checks import may_be_nonnegative, shape_text
from samediff.core.dtypes import STRING, Array, DataType, extremes
from samediff.core.errors import ShapeError
from samediff.core.sizes import Shape
from samediff.core.types import TensorType
from samediff.graph.contract.arguments import t_arg
from samediff.graph.contract.op import Gradients
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import Dim, Node, SDVariable
from samediff.ops.primitives.shapes import Movement


@op_dataclass
class PadConstant(Movement):
    """Adds `before[i]` and `after[i]` elements to the ends of axis i. Negative amounts crop."""

    op_name = "pad_constant"
    size_inputs = (1, 2)

    fill: float = t_arg(0, default=0.0)

    def output_shapes(self, x: TensorType, before: TensorType, after: TensorType) -> list[Shape]:
        low, high = before.as_sizes(), after.as_sizes()
        if not len(low) == len(high) == x.rank:
            raise ShapeError(
                f"{shape_text(x.dims)} needs {x.rank} amounts for each end, "
                f"not {len(low)} and {len(high)}."
            )
        shape = tuple(a + size + b for a, size, b in zip(low, x.dims, high))
        if not all(map(may_be_nonnegative, shape)):
            raise ShapeError(f"cropping {shape_text(x.dims)} would leave {shape_text(shape)}.")
        return [shape]

    def known_elements(self, *inputs: TensorType) -> Array | None:
        return None

    def reference(self, x: Array, before: Array, after: Array) -> list[Array]:
        return [padded(x, np.array([before.ravel(), after.ravel()]), self.fill)]

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        _, before, after = node.inputs
        return [PadConstant()(grad, -before, -after)]


def pad_axis(x: SDVariable, axis: int, before: Dim, after: Dim, fill: float = 0) -> SDVariable:
    low: list[Dim] = [0] * x.ndim
    high = list(low)
    low[axis], high[axis] = before, after
    return PadConstant(fill)(x, low, high)


def fill_value(fill: float, dtype: DataType) -> Array:
    """`fill` in this type. An infinity stands for the type's extreme; text gets ""."""
    if dtype == STRING:
        return np.array("", STRING)
    lowest, highest = extremes(dtype)
    inside = lowest if fill <= lowest else highest if fill >= highest else fill
    return np.array(inside).astype(dtype)


def padded(x: Array, amounts: Array, fill: float) -> Array:
    """`amounts` has two rows: for the start of each axis, and for its end."""
    margins = amounts.T.tolist()
    if any(a > 0 or b > 0 for a, b in margins):
        shape = [max(a, 0) + size + max(b, 0) for size, (a, b) in zip(x.shape, margins)]
        inside = (slice(max(a, 0), max(a, 0) + size) for size, (a, _) in zip(x.shape, margins))
        grown = np.full(shape, fill_value(fill, x.dtype), x.dtype)
        grown[tuple(inside)] = x
        x = grown
    return sliced(x, (slice(max(-a, 0), n + min(b, 0)) for n, (a, b) in zip(x.shape, margins)))


def sliced(x: Array, slices: Iterable[slice]) -> Array:
    """A view of `x` that is still an array if it has no axes."""
    key: Any = (*slices, ...)
    return np.asarray(x[key])
