"""From tensors to maps, and back."""

from __future__ import annotations

from collections.abc import Sequence

from samediff.core.checks import may_be_equal
from samediff.core.dtypes import Array
from samediff.core.errors import DataTypeError, ShapeError
from samediff.core.maps import Maps
from samediff.core.sizes import fresh_size
from samediff.core.types import MapType, TensorType, ValueType
from samediff.graph.contract.op import DynamicCustomOp


class ZipMap(DynamicCustomOp):
    """A list of maps from a vector of `keys`: one for each row of `values`."""

    op_name = "zip_map"
    same_type_inputs = ()

    def infer(self, keys: ValueType, values: ValueType) -> Sequence[ValueType]:
        if not (isinstance(keys, TensorType) and isinstance(values, TensorType)):
            raise DataTypeError(f"it needs two tensors, not {keys} and {values}.")
        if keys.shape is not None and values.shape is not None:
            self.require_rank(keys.shape, "keys")
            self.require_rank(values.shape, "rows, keys")
            if not may_be_equal(keys.shape[0], values.shape[1]):
                raise ShapeError(f"{values} needs a column for each of {keys.shape[0]} keys.")
        return [MapType(keys.dtype, values.dtype, is_list=True)]

    def reference(self, keys: Array, values: Array) -> list[Maps]:
        return [Maps(keys, values)]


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
