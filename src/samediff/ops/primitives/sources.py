"""Ops that take no tensor: literals, counting, and facts about the run in progress."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from samediff.core.checks import may_be_nonnegative
from samediff.core.dtypes import BOOL, INT64, STRING, Array, DataType
from samediff.core.errors import ShapeError
from samediff.core.sizes import Shape
from samediff.core.types import ABSENT, TensorType, ValueType
from samediff.graph.contract.arguments import d_arg, i_arg
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.evaluation import current_run
from samediff.graph.seeds import FIRST_DRAWN


@op_dataclass
class Literal(DynamicCustomOp):
    """An array that is part of a formula. Unlike a constant it is never assigned or trained."""

    op_name = "literal"

    dtype: DataType = d_arg(0)
    shape: tuple[int, ...] = i_arg(0)
    data: bytes = i_arg(1)

    @classmethod
    def of(cls, array: Array) -> Literal:
        return cls(array.dtype, array.shape, array.tobytes())

    @property
    def array(self) -> Array:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)

    def validate(self) -> None:
        if len(self.data) != np.prod(self.shape, dtype=object) * self.dtype.itemsize:
            self.refuse(f"{len(self.data)} bytes are no {self.dtype}{list(self.shape)} array.")

    def infer(self) -> Sequence[ValueType]:
        return [TensorType(self.dtype, self.shape)]

    def reference(self) -> list[Array]:
        return [self.array]

    def __repr__(self) -> str:
        return f"Literal({np.array2string(self.array, threshold=8, separator=', ')}, {self.dtype})"


class DrawnSeed(Literal):
    """The bits of a seed that the user did not choose. A compiled program reads them as data."""

    @classmethod
    def holding(cls, seed: int) -> Literal:
        return cls.of(np.array(seed - FIRST_DRAWN, np.uint64))

    def __reduce__(self) -> tuple[Any, ...]:
        return DrawnSeed.holding, (FIRST_DRAWN + self.array.item(),)


@op_dataclass
class StringLiteral(DynamicCustomOp):
    """A `Literal` of text."""

    op_name = "string_literal"

    shape: tuple[int, ...] = i_arg(0)
    texts: tuple[str, ...] = i_arg(1)

    @classmethod
    def of(cls, array: Array) -> StringLiteral:
        return cls(array.shape, tuple(array.flat))

    def infer(self) -> Sequence[ValueType]:
        return [TensorType(STRING, self.shape)]

    def reference(self) -> list[Array]:
        return [np.array(self.texts, STRING).reshape(self.shape)]


class Absent(DynamicCustomOp):
    """Stands for an optional input that was left out, where a later one is given."""

    op_name = "absent"

    def infer(self) -> Sequence[ValueType]:
        return [ABSENT]

    def reference(self) -> list[None]:
        return [None]


class Iota(DynamicCustomOp):
    """The int64 vector 0, 1, ..., count - 1."""

    op_name = "iota"
    same_type_inputs = ()
    size_inputs = (0,)

    def calculate_output_data_types(self, count: DataType) -> list[DataType]:
        self.require_integer(count)
        return [INT64]

    def output_shapes(self, count: TensorType) -> list[Shape]:
        sizes = count.as_sizes()
        if len(sizes) != 1 or not may_be_nonnegative(sizes[0]):
            raise ShapeError(f"it needs one count that is not negative, but found {list(sizes)}.")
        return [sizes]

    def reference(self, count: Array) -> list[Array]:
        return [np.arange(count.item(), dtype=INT64)]


class RunNumber(DynamicCustomOp):
    """How many runs the graph has made before this one. Random ops draw fresh values from it."""

    op_name = "run_number"
    is_pure = False

    def infer(self) -> Sequence[ValueType]:
        return [TensorType(INT64, ())]

    def reference(self) -> list[Array]:
        return [np.array(current_run().number, INT64)]


class IsTraining(DynamicCustomOp):
    """True in a training step, and false in every other run."""

    op_name = "is_training"
    is_pure = False

    def infer(self) -> Sequence[ValueType]:
        return [TensorType(BOOL, ())]

    def reference(self) -> list[Array]:
        return [np.array(current_run().training)]
