"""Moving blocks of pixels into channels or into the batch, and back."""

from __future__ import annotations

from collections.abc import Sequence

from samediff.core.checks import may_be_equal, may_be_nonnegative, shape_text
from samediff.core.dtypes import Array
from samediff.core.errors import ShapeError
from samediff.core.sizes import Size, product
from samediff.core.types import TensorType
from samediff.graph.contract.arguments import b_arg, i_arg
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import Dim, SDVariable
from samediff.ops.dims import as_dims, dim_product
from samediff.ops.primitives.padding import PadConstant
from samediff.ops.shape_checks import require_shape
from samediff.ops.tensors.pad_modes import outward_amounts


def _require_multiple(what: str, size: Size, factor: Size) -> None:
    if not may_be_equal(size % factor, 0):
        raise ShapeError(f"{what} must be a multiple of {factor}, not {size}.")


def _regrouped(x: SDVariable, old: str, new: str, sizes: dict[str, Dim]) -> SDVariable:
    """Each word of a pattern is an axis, and each letter a factor of it, the major one first."""
    letters = old.replace(" ", "")
    split = x.reshape([sizes[c] for c in letters])
    moved = split.permute([letters.index(c) for c in new if c != " "])
    return moved.reshape([dim_product(sizes[c] for c in word) for word in new.split()])


@op_dataclass
class Blocked(CompositeOp):
    """In depth, a pixel's place in its block varies slowest or, if `channels_major`, fastest."""

    block_size: int = i_arg(0)
    is_nhwc: bool = i_arg(1, default=False)
    channels_major: bool = b_arg(0, default=False)

    def validate(self) -> None:
        self.require_at_least(1, "block_size")

    @property
    def patterns(self) -> tuple[str, str]:
        """The layouts with the blocks in depth, and in space."""
        depth = "cij" if self.channels_major else "ijc"
        return (f"n h w {depth}", "n hi wj c") if self.is_nhwc else (f"n {depth} h w", "n c hi wj")

    def axes_of(self, x: SDVariable) -> dict[str, int]:
        layout = "nhwc" if self.is_nhwc else "nchw"
        self.require_rank(x.dims, ", ".join(layout.upper()))
        return {letter: axis for axis, letter in enumerate(layout)}

    def factors(self, x: SDVariable) -> dict[str, Dim]:
        sizes = {letter: x.dim(axis) for letter, axis in self.axes_of(x).items()}
        return sizes | dict.fromkeys("ij", self.block_size)


class DepthToSpace(Blocked):
    """Spreads channels over square blocks of pixels."""

    op_name = "depth_to_space"

    def decompose(self, x: SDVariable) -> SDVariable:
        _require_multiple("the channels", x.dims[self.axes_of(x)["c"]], self.block_size**2)
        sizes = self.factors(x)
        sizes["c"] //= self.block_size**2
        return _regrouped(x, *self.patterns, sizes)


class SpaceToDepth(Blocked):
    """Gathers square blocks of pixels into channels."""

    op_name = "space_to_depth"

    def decompose(self, x: SDVariable) -> SDVariable:
        sizes = self.factors(x)
        for letter, what in ("h", "the height"), ("w", "the width"):
            _require_multiple(what, x.dims[self.axes_of(x)[letter]], self.block_size)
            sizes[letter] //= self.block_size
        in_depth, in_space = self.patterns
        return _regrouped(x, in_space, in_depth, sizes)


def _margins(x: SDVariable, blocks: SDVariable, amounts: SDVariable) -> list[list[Dim]]:
    """[M, 2] amounts for the M axes after the batch, as those before and after every axis."""
    sizes = blocks.tensor_type.as_sizes()
    if len(sizes) >= x.ndim or not all(may_be_nonnegative(size - 1) for size in sizes):
        raise ShapeError(
            f"blocks {shape_text(sizes)} must be positive sizes for axes after the first of "
            f"{shape_text(x.dims)}."
        )
    require_shape("the paddings or crops", amounts, len(sizes), 2, layout="blocks, 2")
    flat, rest = outward_amounts(amounts), [0] * (x.ndim - 1 - len(sizes))
    return [[0, *flat[end::2], *rest] for end in (0, 1)]


def _interleaved(a: Sequence[Dim], b: Sequence[Dim]) -> list[Dim]:
    return [item for pair in zip(a, b) for item in pair]


class BatchBlocked(CompositeOp):
    """Takes images, the sizes of the blocks, and a (before, after) pair of amounts for each."""

    same_type_inputs = (0,)

    def reference(self, x: Array, blocks: Array, amounts: Array) -> Sequence[Array]:
        # The decomposition that runs is made for any amounts, so it cannot say what is wrong.
        self.infer(TensorType(x.dtype, x.shape), TensorType.of(blocks), TensorType.of(amounts))
        return super().reference(x, blocks, amounts)


class SpaceToBatch(BatchBlocked):
    """Pads the axes after the batch, then makes each place within a block an example of its own."""

    op_name = "space_to_batch_nd"

    def decompose(self, x: SDVariable, blocks: SDVariable, paddings: SDVariable) -> SDVariable:
        x = PadConstant()(x, *_margins(x, blocks, paddings))
        for axis, size in enumerate(blocks.tensor_type.as_sizes(), 1):
            _require_multiple(f"axis {axis}, once padded,", x.dims[axis], size)
        block = as_dims(blocks)
        count, end = [n // k for n, k in zip(x.sizes[1:], block)], 2 * len(block) + 1
        rest = x.sizes[len(block) + 1 :]
        split = x.reshape([x.dim(0), *_interleaved(count, block), *rest])
        moved = split.permute([*range(2, end, 2), 0, *range(1, end, 2), *range(end, split.ndim)])
        return moved.reshape([dim_product([x.dim(0), *block]), *count, *rest])


class BatchToSpace(BatchBlocked):
    """The inverse of `SpaceToBatch`, with `crops` in place of its paddings."""

    op_name = "batch_to_space_nd"

    def decompose(self, x: SDVariable, blocks: SDVariable, crops: SDVariable) -> SDVariable:
        margins, block = _margins(x, blocks, crops), as_dims(blocks)
        _require_multiple("the batch", x.dims[0], product(blocks.tensor_type.as_sizes()))
        rank, batch = len(block), x.dim(0) // dim_product(block)
        split = x.reshape([*block, batch, *x.sizes[1:]])
        pairs = [axis for i in range(rank) for axis in (rank + 1 + i, i)]
        moved = split.permute([rank, *pairs, *range(2 * rank + 1, split.ndim)])
        grown = [n * k for n, k in zip(x.sizes[1:], block)]
        y = moved.reshape([batch, *grown, *x.sizes[rank + 1 :]])
        return PadConstant()(y, *([-amount for amount in end] for end in margins))
