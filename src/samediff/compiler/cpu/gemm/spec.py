"""What a GEMM kernel computes, and how its operands lie."""

from __future__ import annotations

from collections.abc import Sequence

from samediff.compiler.cpu.gemm.micro_kernels import MicroTile
from samediff.compiler.cpu.loops.axes import Axis, merged
from samediff.compiler.ir.buffers import estimate
from samediff.compiler.ir.expressions import Expr, Load, extent
from samediff.compiler.ir.specs import Epilogue, KernelSpec
from samediff.compiler.llvm.target import CACHE_LINE
from samediff.core.frozen import frozen
from samediff.core.lazy import lazy
from samediff.core.sizes import (
    Size,
    Substitution,
    Symbol,
    ceildiv,
    coefficient_of,
    floordiv,
    product,
    symbols_in,
)

_CROSSING_COST = 3


@frozen(eq=False)
class GemmSpec(KernelSpec):
    """For each of `batch`, `rows` and `column`: sum a * b over `summed`, and run `epilogue`."""

    kind = "contraction"

    micro: MicroTile
    batch: Sequence[Symbol]
    rows: Sequence[Symbol]
    summed: Sequence[Symbol]
    column: Symbol
    a: Load
    # The first element of a row-major [panel, summed, micro.nr].
    b: Load
    epilogue: Epilogue

    @lazy
    def entries(self) -> Size:
        return product(map(extent, self.batch))

    @lazy
    def row_count(self) -> Size:
        return product(map(extent, self.rows))

    @lazy
    def k_size(self) -> Size:
        return product(map(extent, self.summed))

    @lazy
    def panels(self) -> Size:
        return ceildiv(extent(self.column), self.micro.nr)

    @property
    def multiply_adds(self) -> Size:
        return self.entries * self.row_count * extent(self.column) * self.k_size

    @property
    def work(self) -> Size:
        # A micro-kernel's multiply-adds are quicker than a loop's operations; its loads are not.
        per_column = self.row_count * (floordiv(self.k_size, 2) + 4) + self.k_size
        return self.entries * extent(self.column) * per_column

    @property
    def shares_columns(self) -> bool:
        """Whether threads divide the columns between them, rather than the rows.

        With rows, each goes on with the data that it wrote in the kernel before, but reads all the
        weights. A line that another core has written costs several times one that is only read.
        """
        rows, k_size, columns = map(estimate, (self.row_count, self.k_size, extent(self.column)))
        return k_size * columns > _CROSSING_COST * rows * (k_size + columns)

    @lazy
    def row_start(self) -> Size:
        return Substitution(dict.fromkeys(self.summed, 0))(self.a.offset)

    @lazy
    def term_offset(self) -> Size:
        return self.a.offset - self.row_start

    def term_axes(self) -> list[Axis]:
        return merged(self.summed, [self.term_offset]) or [Axis(Symbol(), 1)]

    def stride_along(self, terms: Axis) -> Size:
        return coefficient_of(self.term_offset, terms.symbol) or 0

    def is_spread(self, terms: Axis) -> bool:
        """Terms that lie far apart, as in a transposed operand, crowd into a few cache sets."""
        return abs(estimate(self.stride_along(terms))) * self.micro.dtype.itemsize > 2 * CACHE_LINE


@frozen(eq=False)
class BlockedGemmSpec(GemmSpec):
    """It calls the shared micro-kernel on chunks of K that fit the cache."""


@frozen(eq=False)
class SmallKGemmSpec(GemmSpec):
    """It has a micro-kernel of its own, whose epilogue reads the registers."""


def can_read_in_place(a: Expr, summed: Sequence[Symbol], adjacent: bool) -> bool:
    """Whether `a` is memory in which every row has its terms at the same, evenly spaced offsets."""
    if not isinstance(a, Load):
        return False
    strides = [coefficient_of(a.offset, symbol) for symbol in summed]
    if adjacent and strides[-1:] not in ([], [1]):
        return False
    return None not in strides and all(s.extent is None for s in symbols_in(*strides))
