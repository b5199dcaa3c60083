"""The ops that exist only inside the compiler."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from samediff.compiler.ir.buffers import Buffer
from samediff.compiler.ir.specs import Epilogue, KernelSpec, Operands
from samediff.core.dtypes import INT32, DataType
from samediff.core.frozen import frozen
from samediff.core.sizes import Size, Symbol
from samediff.core.types import TensorType, ValueType
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.graph import Graph
from samediff.graph.variable import SDVariable
from samediff.ops.ml.labels import Labelling
from samediff.ops.primitives.elementwise import Elementwise


@op_dataclass
class Lowered(DynamicCustomOp):
    """These are in no registry, have no reference, and are never folded."""

    is_pure = False
    same_type_inputs = ()

    def __init_subclass__(cls) -> None:
        cls.op_name = cls.__name__.lower()


@op_dataclass
class Sizes(Lowered):
    """A small tensor whose elements are symbolic sizes."""

    dtype: DataType
    shape: tuple[int, ...]
    elements: tuple[Size, ...]

    def infer(self) -> Sequence[ValueType]:
        return [TensorType.holding(self.dtype, np.array(self.elements, object).reshape(self.shape))]


@op_dataclass
class ReadSizes(Lowered):
    """Its input, with a symbol for each element that was unknown. A run reads them from memory."""

    signed: bool

    def infer(self, x: TensorType) -> Sequence[ValueType]:
        sizes = [Symbol(signed=self.signed).size if e is None else e for e in x.elements.flat]
        return [TensorType.holding(x.dtype, np.array(sizes, object).reshape(x.elements.shape))]


@op_dataclass
class Stored(Lowered):
    """Its input, in memory."""

    def infer(self, x: ValueType) -> Sequence[ValueType]:
        return [x.without_elements() if isinstance(x, TensorType) else x]


@op_dataclass
class RowMajor(Stored):
    """Its input, in memory and in row-major order."""


@op_dataclass
class Result(RowMajor):
    """A `RowMajor` in memory that nothing else uses, so that it can be handed on."""


@op_dataclass
class Commit(Lowered):
    """Takes stored values and then their new contents, and overwrites the first with the second."""

    def infer(self, *inputs: ValueType) -> Sequence[ValueType]:
        return []


@op_dataclass
class MultiplyAdd(Lowered, Elementwise):
    """a * b + c, which may be rounded only once."""


@op_dataclass
class WholeToInt(Lowered, Elementwise):
    """A float32 that is known to be a whole number, as an int32."""

    def calculate_output_data_types(self, x: DataType) -> list[DataType]:
        return [INT32]


@op_dataclass
class Anchor(Lowered):
    """An op with a kernel of its own, whose epilogue takes in the elementwise ops after it."""

    def spec(self, operands: Operands, epilogue: Epilogue, *inputs: Any, **_: Any) -> KernelSpec:
        raise NotImplementedError


@op_dataclass
class Gemm(Anchor):
    """A `Contract` with one axis of `columns`, whose B is [*batch, panel, *summed, width].

    Its batch and its rows can be cut into tiles.
    """

    batch_axes: int
    summed_axes: int
    columns: Size


@op_dataclass
class Standalone(Lowered):
    """An op with a kernel of its own, which writes a row-major result and has no epilogue."""

    def spec(self, operands: Operands, result: Buffer, *inputs: Any, **_: Any) -> KernelSpec:
        raise NotImplementedError


@frozen(eq=False)
class Region:
    """A lowered graph: the whole program, a branch, or the body of a loop."""

    graph: Graph
    parameters: Sequence[SDVariable]
    results: Sequence[SDVariable]
    # What is still to be done to some of a program's results, by their positions.
    labellings: Sequence[tuple[int, Labelling]] = ()


@op_dataclass
class Regional(Lowered):
    """Control flow. Its inputs are a boolean scalar, then the parameters of its regions."""

    regions: tuple[Region, ...]
    kinds: tuple[ValueType, ...]

    def infer(self, *inputs: ValueType) -> Sequence[ValueType]:
        return self.kinds


@op_dataclass
class Branch(Regional):
    """A lowered `If`."""


@op_dataclass
class Loop(Regional):
    """A lowered `While`. The results of its region are the condition and the state."""
