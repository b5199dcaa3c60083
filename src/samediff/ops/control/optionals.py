"""Values that may be absent. At run time an optional is its element, or None."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from samediff.core.dtypes import BOOL, FLOAT32, Array, DataType
from samediff.core.errors import IndexRangeError
from samediff.core.types import ABSENT, ListType, OptionalType, TensorType, ValueType
from samediff.graph.contract.arguments import b_arg, d_arg
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.contract.op_values import op_dataclass
from samediff.ops.control.lists import require_element


@op_dataclass
class MakeOptional(DynamicCustomOp):
    """An optional that holds the input. Without one it is empty, and the fields give its type."""

    op_name = "make_optional"

    dtype: DataType = d_arg(0, default=FLOAT32)
    is_list: bool = b_arg(0, default=False)

    def infer(self, x: ValueType | None = None) -> Sequence[ValueType]:
        if x is None:
            x = ListType(self.dtype) if self.is_list else TensorType(self.dtype, None)
        return [OptionalType(require_element(x))]

    def reference(self, x: Any = None) -> list[Any]:
        return [x]


class HasElement(DynamicCustomOp):
    """Whether an optional holds a value. A tensor or a list counts as one that does."""

    op_name = "optional_has_element"

    def infer(self, x: ValueType = ABSENT) -> Sequence[ValueType]:
        if isinstance(x, OptionalType) and x != ABSENT:
            return [TensorType(BOOL, ())]
        return [TensorType.of(np.array(x != ABSENT))]

    def reference(self, x: Any = None) -> list[Array]:
        return [np.array(x is not None)]


class GetElement(DynamicCustomOp):
    """The value that an optional holds. An empty one is an error."""

    op_name = "optional_get_element"

    def infer(self, x: ValueType) -> Sequence[ValueType]:
        element = x.element if isinstance(x, OptionalType) else x
        if element is None:
            raise IndexRangeError("the optional is empty. Ask first whether it has an element.")
        return [element]

    def reference(self, x: Any) -> list[Any]:
        return [x]
