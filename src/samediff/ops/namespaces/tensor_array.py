"""Tensor arrays, as users hold them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from samediff.core.dtypes import INT64, DataType, dtype_name
from samediff.core.errors import DataTypeError, ShapeError
from samediff.graph.contract.calling import Operand
from samediff.graph.variable import SDVariable
from samediff.ops.control import tensor_arrays
from samediff.ops.primitives.arithmetic import maximum
from samediff.ops.primitives.gather_scatter import Gather
from samediff.ops.primitives.logic import WrapIndex


class TensorArray:
    """A row of tensors of one shape, made by `SameDiff.tensor_array`. Unwritten ones are zero.

    It is immutable: a write returns a new array. It may be a variable of `while_loop` or a result
    of `if_cond`, and gradients pass through all that it does.
    """

    def __init__(self, contents: tensor_arrays.TensorArray) -> None:
        self._contents = contents

    @property
    def dtype(self) -> DataType:
        return self._contents.dtype

    def size(self) -> SDVariable:
        """The number of elements, as an int64."""
        return self._contents.size

    def write(self, index: Operand, value: Operand) -> TensorArray:
        position, size = self._indices(index, 0), self.size()
        position = WrapIndex()(
            position, maximum(size, position + 1) if self._contents.grows else size
        )
        return TensorArray(self._contents.written(position, self._values(value)))

    def read(self, index: Operand) -> SDVariable:
        return self._contents.read(WrapIndex()(self._indices(index, 0), self.size()))

    def scatter(self, indices: Operand, values: Operand) -> TensorArray:
        """Write each row of `values` at its index."""
        indices = self._indices(indices, 1)
        return TensorArray(self._contents.scattered(indices, self._values(values)))

    def gather(self, indices: Operand) -> SDVariable:
        """The elements at `indices`, stacked."""
        return Gather()(self.stack(), self._indices(indices, 1))

    def unstack(self, values: Operand) -> TensorArray:
        """The array whose elements are the rows of `values`."""
        contents = tensor_arrays.TensorArray.of(self._values(values))
        return TensorArray(replace(contents, grows=self._contents.grows))

    def stack(self) -> SDVariable:
        """All elements, along a new first axis."""
        return self._contents.stacked()

    def concat(self) -> SDVariable:
        """All elements, joined along their first axis."""
        return self._contents.joined()[0]

    def __repr__(self) -> str:
        return f"<TensorArray of {dtype_name(self.dtype)}>"

    def _parts(self) -> list[SDVariable]:
        """The variables in which it passes through control flow."""
        return self._contents.parts()

    def _with_parts(self, parts: Iterator[SDVariable]) -> TensorArray:
        return TensorArray(self._contents.with_parts(parts))

    def _indices(self, indices: Operand, rank: int) -> SDVariable:
        x = self._variable(indices, INT64)
        if x.dtype.kind not in "iu":
            raise DataTypeError(f"an index must be an integer, not {x.type}.", "tensor array")
        if x.shape is not None and len(x.shape) != rank:
            kind = "a vector of indices" if rank else "one index"
            raise ShapeError(f"it needs {kind}, not {x.type}.", "tensor array")
        return x.cast_to(INT64)

    def _values(self, values: Operand) -> SDVariable:
        x = self._variable(values, self.dtype)
        if x.dtype != self.dtype:
            raise DataTypeError(
                f"it holds {dtype_name(self.dtype)}, but {x.name!r} is {x.type}. Use cast_to.",
                "tensor array",
            )
        return x

    def _variable(self, operand: Operand, dtype: DataType) -> SDVariable:
        graph = self._contents.size.graph
        return graph[operand] if isinstance(operand, SDVariable) else graph.literal(operand, dtype)
