"""Padding with a variable, or with the input's own elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, TypeAlias

from samediff.core.checks import may_be_equal, may_be_nonnegative, shape_text
from samediff.core.dtypes import INT32, Array
from samediff.core.errors import ShapeError
from samediff.core.sizes import product
from samediff.core.types import TensorType
from samediff.graph.contract.arguments import b_arg, i_arg
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import Dim, SDVariable
from samediff.ops.dims import as_dims, larger, smaller
from samediff.ops.nn.activations import clamp
from samediff.ops.primitives.arithmetic import minimum
from samediff.ops.primitives.gather_scatter import Gather
from samediff.ops.primitives.logic import from_front, where
from samediff.ops.primitives.padding import PadConstant
from samediff.ops.primitives.shapes import shape_of
from samediff.ops.tensors.creation import iota

PadMode: TypeAlias = Literal["constant", "reflect", "symmetric", "edge", "wrap"]


def folded_inside(index: SDVariable, size: Dim, mode: PadMode) -> SDVariable:
    """The element of an axis that stands at `index` once the axis is padded without end."""
    if mode == "wrap":
        return index % size
    if mode == "reflect":
        phase = index % larger(2 * size - 2, 1)
        return minimum(phase, 2 * size - 2 - phase)
    if mode == "symmetric":
        phase = index % (2 * size)
        return minimum(phase, 2 * size - 1 - phase)
    return clamp(index, 0, size - 1)


def outward_amounts(amounts: SDVariable) -> list[Dim]:
    """The elements of paddings or crops that cannot be negative, for a `decompose`."""
    kind = amounts.reshape(-1).tensor_type
    if not all(map(may_be_nonnegative, given := kind.as_sizes())):
        raise ShapeError(f"the paddings or crops cannot be negative, as in {shape_text(given)}.")
    # A check on sizes does not reach those that are read from data.
    return [
        from_front(amount) if known is None and isinstance(amount, SDVariable) else amount
        for amount, known in zip(as_dims(amounts), kind.elements.flat)
    ]


@op_dataclass
class Pad(CompositeOp):
    """Adds `before[i]` and `after[i]` elements to axis i, as `numpy.pad` does in the same mode.

    Negative amounts crop, and do so first; without `crops` they are an error. Only "constant"
    reads the scalar `fill`.
    """

    op_name = "pad"
    same_type_inputs = (0, 3)

    mode: PadMode = i_arg(0, default="constant")
    crops: bool = b_arg(0, default=True)

    def reference(self, x: Array, before: Array, after: Array, *fill: Array) -> Sequence[Array]:
        if not self.crops:
            # The decomposition that runs is made for any amounts, so it cannot say what is wrong.
            self.infer(TensorType(x.dtype, x.shape), TensorType.of(before), TensorType.of(after))
        return super().reference(x, before, after, *fill)

    def decompose(
        self, x: SDVariable, before: SDVariable, after: SDVariable, fill: SDVariable | None = None
    ) -> SDVariable:
        if not self.crops:
            return Pad(self.mode)(x, outward_amounts(before), outward_amounts(after), fill)
        if self.mode == "constant" and fill is not None:
            return self._filled(x, before, after, fill)
        with_zeros = PadConstant()(x, before, after)  # which checks the amounts, for every mode
        if self.mode == "constant":
            return with_zeros
        low, high = as_dims(before), as_dims(after)
        if not all(isinstance(amount, int) and amount >= 0 for amount in low + high):
            x = PadConstant()(x, [smaller(a, 0) for a in low], [smaller(b, 0) for b in high])
            low, high = [larger(a, 0) for a in low], [larger(b, 0) for b in high]
        for axis, (a, b, size) in enumerate(zip(low, high, x.sizes)):
            if (a, b) == (0, 0):
                continue
            if size == 0 and isinstance(a + b, int):
                raise ShapeError(
                    f"axis {axis} is empty, so mode {self.mode!r} has nothing to copy."
                )
            x = Gather(axis)(x, folded_inside(iota(a + size + b, x) - a, size, self.mode))
        return x

    def _filled(
        self, x: SDVariable, before: SDVariable, after: SDVariable, fill: SDVariable
    ) -> SDVariable:
        self.require_same_type(x.dtype, fill.dtype)
        if not may_be_equal(product(fill.dims), 1):
            raise ShapeError(f"the fill must be one value, not {shape_text(fill.dims)}.")
        inside = PadConstant()(x.graph.literal(1, INT32).broadcast_to(shape_of(x)), before, after)
        return where(inside > 0, PadConstant()(x, before, after), fill.reshape(()))
