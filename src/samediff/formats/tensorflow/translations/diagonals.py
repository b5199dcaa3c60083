"""Reading and writing the diagonals of matrices."""

from __future__ import annotations

from samediff.core.errors import ArgumentError
from samediff.formats.operands import integer, integers, require_among
from samediff.formats.tensorflow.table import enter_binary, enter_unary, translation
from samediff.graph.variable import Dim, SDVariable
from samediff.ops.dims import as_dim, larger, smaller
from samediff.ops.linalg import matrices
from samediff.ops.primitives.arithmetic import maximum, minimum
from samediff.ops.primitives.gather_scatter import Gather
from samediff.ops.primitives.logic import where
from samediff.ops.tensors.creation import diagonal_numbers, iota

_ALIGNMENTS = ["LEFT_LEFT", "LEFT_RIGHT", "RIGHT_LEFT", "RIGHT_RIGHT"]

enter_unary(
    {
        "Diag": matrices.Diag(),
        "DiagPart": matrices.DiagPart(),
        "MatrixDiag": matrices.MatrixDiag(),
        "MatrixDiagPart": matrices.MatrixDiagPart(),
    }
)
enter_binary({"MatrixSetDiag": matrices.SetDiag()})


@translation("MatrixBandPart")
def band_part(x: SDVariable, below: SDVariable, above: SDVariable) -> SDVariable:
    return matrices.BandPart()(x, below, above)


class _Band:
    """Diagonals `low` to `high`, packed as rows from the highest down, or as a vector if one.

    `align` says at which end of its row a short diagonal lies: those above, then those below.
    """

    def __init__(self, k: SDVariable, align: str) -> None:
        require_among("align", align, _ALIGNMENTS)
        ends = integers(k)
        if len(ends) not in (1, 2) or ends[0] > ends[-1]:
            raise ArgumentError(f"k must be a diagonal, or the lowest and the highest, not {ends}.")
        self.low, self.high, self.align = ends[0], ends[-1], align
        self.count = self.high - self.low + 1

    def width(self, rows: Dim, columns: Dim) -> Dim:
        return smaller(rows + min(self.high, 0), columns - max(self.low, 0))

    def indent(self, k: SDVariable, rows: Dim, columns: Dim) -> SDVariable:
        """Where diagonal `k` starts in its row."""
        spare = self.width(rows, columns) - minimum(rows + minimum(k, 0), columns - maximum(k, 0))
        above, below = (side == "RIGHT" for side in self.align.split("_"))
        return where(((k >= 0) & above) | ((k <= 0) & below), spare, 0)

    def written(self, packed: SDVariable, rows: Dim, columns: Dim, rest: SDVariable) -> SDVariable:
        k, width = diagonal_numbers(rows, columns, packed), packed.dim(-1)
        along = minimum(iota(rows, k).expand_dims(1), iota(columns, k))
        inside = (k >= self.low) & (k <= self.high)
        places = (self.high - k) * width + along + self.indent(k, rows, columns)
        flat = packed.reshape([*packed.sizes[: -1 - (self.count > 1)], self.count * width])
        return where(inside, Gather(-1)(flat, where(inside, places, 0)), rest)

    def read(self, x: SDVariable, padding: SDVariable) -> SDVariable:
        rows, columns = x.dim(-2), x.dim(-1)
        k = (self.high - iota(self.count, x)).expand_dims(1)
        along = iota(self.width(rows, columns), x) - self.indent(k, rows, columns)
        row, column = along - minimum(k, 0), along + maximum(k, 0)
        inside = (along >= 0) & (row < rows) & (column < columns)
        flat = x.reshape([*x.sizes[:-2], rows * columns])
        packed = where(inside, Gather(-1)(flat, where(inside, row * columns + column, 0)), padding)
        return packed if self.count > 1 else packed.squeeze(-2)


def _enter_bands(version: str, default_align: str) -> None:
    @translation(f"MatrixDiag{version}")
    def from_band(
        packed: SDVariable,
        k: SDVariable,
        rows: SDVariable,
        columns: SDVariable,
        padding: SDVariable,
        *,
        align: str = default_align,
    ) -> SDVariable:
        """A size of -1 is the least that fits. If both are, the matrix is square."""
        band = _Band(k, align)
        height: Dim = packed.dim(-1) - min(band.high, 0)
        width: Dim = packed.dim(-1) + max(band.low, 0)
        if _is_open(rows) and _is_open(columns):
            height = width = larger(height, width)
        height = height if _is_open(rows) else as_dim(rows)
        width = width if _is_open(columns) else as_dim(columns)
        return band.written(packed, height, width, padding)

    @translation(f"MatrixDiagPart{version}")
    def to_band(
        x: SDVariable, k: SDVariable, padding: SDVariable, *, align: str = default_align
    ) -> SDVariable:
        return _Band(k, align).read(x, padding)

    @translation(f"MatrixSetDiag{version}")
    def set_band(
        x: SDVariable, packed: SDVariable, k: SDVariable, *, align: str = default_align
    ) -> SDVariable:
        return _Band(k, align).written(packed, x.dim(-2), x.dim(-1), x)


def _is_open(size: SDVariable) -> bool:
    return integer(size) < 0


_enter_bands("V2", "LEFT_LEFT")
_enter_bands("V3", "RIGHT_LEFT")
