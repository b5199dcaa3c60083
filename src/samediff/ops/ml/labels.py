"""Labels and maps, which only Python can hold."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from samediff.core.checks import may_be_equal, shape_text
from samediff.core.dtypes import Array, DataType
from samediff.core.errors import DataTypeError, IndexRangeError, ShapeError
from samediff.core.maps import Maps
from samediff.core.sizes import fresh_size
from samediff.core.types import MapType, TensorType, ValueType
from samediff.graph.contract.arguments import i_arg
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.contract.op_values import op_dataclass
from samediff.ops.primitives.sources import Literal, StringLiteral


def require_labels(op: DynamicCustomOp, labels: object) -> Array:
    if not isinstance(labels, Literal | StringLiteral) or len(labels.shape) != 1:
        op.refuse(f"labels must be a literal vector, not {labels!r:.60}.")
    return labels.reference()[0]


@op_dataclass
class Labelling(DynamicCustomOp):
    """Puts fixed `labels` on a tensor.

    A classifier ends so, and a call back into Python would take longer than the rest of it. So
    where such an op gives an output, a compiled program gives the op's input, for `handed_over`.
    """

    labels: DynamicCustomOp = i_arg(0)

    def validate(self) -> None:
        self.array  # noqa: B018

    @cached_property
    def array(self) -> Array:
        return require_labels(self, self.labels)

    def handed_over(self, x: Array) -> Any:
        """The result, as the caller of a run gets it."""
        raise NotImplementedError


class TakeLabels(Labelling):
    """The label at each position, from the end if negative."""

    op_name = "take_labels"

    def calculate_output_data_types(self, positions: DataType) -> list[DataType]:
        self.require_integer(positions)
        return [self.array.dtype]

    def reference(self, positions: Array) -> list[Array]:
        return [self.handed_over(positions)]

    def handed_over(self, x: Array) -> Array:
        try:
            return self.array[x.ravel()].reshape(x.shape)
        except IndexError as error:
            raise IndexRangeError(f"there is no such label: {error}.") from None


class ZipMap(Labelling):
    """A list of maps from the labels: one for each row."""

    op_name = "zip_map"

    def infer(self, x: ValueType) -> Sequence[ValueType]:
        if not isinstance(x, TensorType):
            raise DataTypeError(f"it needs a tensor, not {x}.")
        if x.shape is not None:
            self.require_rank(x.shape, "rows, labels")
            if not may_be_equal(x.shape[1], count := len(self.array)):
                raise ShapeError(
                    f"{shape_text(x.shape)} needs a column for each of {count} labels."
                )
        return [MapType(self.array.dtype, x.dtype, is_list=True)]

    def reference(self, x: Array) -> list[Maps]:
        return [Maps(self.array, x)]

    def handed_over(self, x: Array) -> Any:
        return Maps(self.array, x).as_dicts()


class UnzipMap(DynamicCustomOp):
    """The keys of one map in ascending order, and its values in the same."""

    op_name = "unzip_map"

    def infer(self, x: ValueType) -> Sequence[ValueType]:
        if not isinstance(x, MapType) or x.is_list:
            raise DataTypeError(f"it needs a map, not {x}.")
        shape = (fresh_size(),)
        return [TensorType(x.key_dtype, shape), TensorType(x.dtype, shape)]

    def reference(self, x: Maps) -> list[Array]:
        order = x.keys.argsort()
        return [x.keys[order], x.values[order]]
