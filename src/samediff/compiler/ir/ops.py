"""The ops that exist only inside the compiler."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from samediff.compiler.cpu.depthwise.strips import Strips
from samediff.compiler.cpu.gemm.inner_loop import Tile
from samediff.compiler.cpu.winograd.patches import Patches
from samediff.core.dtypes import DataType
from samediff.core.sizes import Size, Symbol, ceildiv
from samediff.core.types import TensorType, ValueType
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.graph import Graph
from samediff.graph.variable import SDVariable


@dataclass(frozen=True)
class Lowered(DynamicCustomOp):
    """These are in no registry, have no reference, and are never folded."""

    is_pure = False
    same_type_inputs = ()

    def __init_subclass__(cls) -> None:
        cls.op_name = cls.__name__.lower()


@dataclass(frozen=True)
class Sizes(Lowered):
    """A small tensor whose elements are symbolic sizes."""

    dtype: DataType
    shape: tuple[int, ...]
    elements: tuple[Size, ...]

    def infer(self) -> Sequence[ValueType]:
        return [TensorType.holding(self.dtype, np.array(self.elements, object).reshape(self.shape))]


@dataclass(frozen=True)
class ReadSizes(Lowered):
    """Its input, with a symbol for each element that was unknown. A run reads them from memory."""

    signed: bool

    def infer(self, x: TensorType) -> Sequence[ValueType]:
        sizes = [Symbol(signed=self.signed).size if e is None else e for e in x.elements.flat]
        return [TensorType.holding(x.dtype, np.array(sizes, object).reshape(x.elements.shape))]


@dataclass(frozen=True)
class Stored(Lowered):
    """Its input, in memory."""

    def infer(self, x: ValueType) -> Sequence[ValueType]:
        return [x.without_elements() if isinstance(x, TensorType) else x]


@dataclass(frozen=True)
class RowMajor(Stored):
    """Its input, in memory and in row-major order."""


@dataclass(frozen=True)
class Result(RowMajor):
    """A `RowMajor` in memory that nothing else uses, so that it can be handed on."""


@dataclass(frozen=True)
class Commit(Lowered):
    """Takes stored values and then their new contents, and overwrites the first with the second."""

    def infer(self, *inputs: ValueType) -> Sequence[ValueType]:
        return []


@dataclass(frozen=True)
class Anchor(Lowered):
    """An op with a generator of its own, which can apply elementwise ops to what it computes."""


@dataclass(frozen=True)
class TiledContract(Anchor):
    """A `Contract` with one axis of `columns`, and a right operand that is packed for `tile`."""

    tile: Tile
    batch_axes: int
    summed_axes: int
    columns: Size

    def infer(self, a: TensorType, packed: TensorType) -> Sequence[ValueType]:
        return [TensorType(a.dtype, (*a.dims[: a.rank - self.summed_axes], self.columns))]


@dataclass(frozen=True)
class Winograd(Anchor):
    """A convolution of [group, batch, *sizes, channel] images with transformed, packed weights.

    Its last input is the weights before their transform, for the results that its guard doubts.
    """

    tile: Tile
    patches: Patches
    columns: int

    def infer(self, images: TensorType, *weights: TensorType) -> Sequence[ValueType]:
        return [TensorType(images.dtype, (*images.dims[:2], *self.patches.counts, self.columns))]


@dataclass(frozen=True)
class Depthwise(Anchor):
    """Convolves [1, batch, *sizes, channel] images with [*kernel, member, channel] weights."""

    strips: Strips

    def infer(self, images: TensorType, weights: TensorType) -> Sequence[ValueType]:
        return [TensorType(images.dtype, (images.dims[1], *self.strips.counts, images.dims[-1]))]


@dataclass(frozen=True)
class PartialSums(Lowered):
    """From images and the gradient of their convolution, that of its weights in `parts` to add."""

    parts: Size


@dataclass(frozen=True)
class DepthwiseSums(PartialSums):
    """[part, *kernel, member, channel]."""

    strips: Strips

    def infer(self, images: TensorType, grad: TensorType) -> Sequence[ValueType]:
        return [TensorType(grad.dtype, (self.parts, *self.strips.filter_shape, grad.dims[-1]))]


@dataclass(frozen=True)
class WinogradSums(PartialSums):
    """[group, part, *kernel, channel, column], with whole panels of columns."""

    tile: Tile
    patches: Patches

    def infer(self, images: TensorType, grad: TensorType) -> Sequence[ValueType]:
        kernel, width = self.patches.kernel, self.tile.columns
        columns = ceildiv(grad.dims[-1], width) * width
        return [
            TensorType(grad.dtype, (grad.dims[0], self.parts, *kernel, images.dims[-1], columns))
        ]


@dataclass(frozen=True, eq=False)
class Region:
    """A lowered graph: the whole program, a branch, or the body of a loop."""

    graph: Graph
    parameters: Sequence[SDVariable]
    results: Sequence[SDVariable]


@dataclass(frozen=True)
class Regional(Lowered):
    """Control flow. Its inputs are a boolean scalar, then the parameters of its regions."""

    regions: tuple[Region, ...]
    kinds: tuple[ValueType, ...]

    def infer(self, *inputs: ValueType) -> Sequence[ValueType]:
        return self.kinds


@dataclass(frozen=True)
class Branch(Regional):
    """A lowered `If`."""


@dataclass(frozen=True)
class Loop(Regional):
    """A lowered `While`. The results of its region are the condition and the state."""
