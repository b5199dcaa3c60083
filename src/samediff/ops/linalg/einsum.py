"""Products over named or numbered axes, as `Contract`s of permuted operands."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import NamedTuple

from samediff.core.checks import may_be_equal, shape_text
from samediff.core.errors import ShapeError
from samediff.graph.contract.arguments import i_arg
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import SDVariable
from samediff.ops.linalg.matrices import MatrixDiagPart
from samediff.ops.primitives.contraction import Contract
from samediff.ops.shape_checks import may_match

_TERM = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"
_EQUATION = re.compile(rf"{_TERM}(,{_TERM})*(->{_TERM})?")


class _Labelled(NamedTuple):
    """A tensor with a label for each axis. Those of "..." are "-1", "-2", ... from its end."""

    tensor: SDVariable
    labels: list[str]

    def ordered(self, labels: list[str]) -> SDVariable:
        order = [self.labels.index(label) for label in labels]
        return self.tensor if order == sorted(order) else self.tensor.permute(order)

    def summed_but(self, kept: Collection[str]) -> _Labelled:
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        labels = [label for label in self.labels if label in kept]
        return _Labelled(self.tensor.sum(axes) if axes else self.tensor, labels)

    def without_repeats(self) -> _Labelled:
        """A label that stands twice means the diagonal."""
        for first, label in enumerate(self.labels):
            if label in self.labels[first + 1 :]:
                pair = [first, self.labels.index(label, first + 1)]
                if not may_be_equal(*(sizes := [self.tensor.dims[axis] for axis in pair])):
                    raise ShapeError(f"{label!r} stands for sizes {sizes[0]} and {sizes[1]}.")
                others = [axis for axis in range(len(self.labels)) if axis not in pair]
                diagonal = MatrixDiagPart()(self.tensor.permute(others + pair))
                labels = [*(self.labels[axis] for axis in others), label]
                return _Labelled(diagonal, labels).without_repeats()
        return self

    def stretched_to_meet(self, other: _Labelled) -> _Labelled:
        """Along a label that both have, a size of 1 is repeated to the other's."""
        x, sizes = self.tensor, list(self.tensor.sizes)
        differing = [
            (axis, theirs)
            for axis, label in enumerate(self.labels)
            for theirs, other_label in enumerate(other.labels)
            if label == other_label and x.dims[axis] != other.tensor.dims[theirs]
        ]
        for axis, theirs in differing:
            pair = sizes[axis], other.tensor.dim(theirs)
            ours, others = (x.graph.literal(0).broadcast_to([size]) for size in pair)
            try:
                sizes[axis] = (ours + others).dim(0)
            except ShapeError:
                raise ShapeError(
                    f"{self.labels[axis]!r} stands for sizes {x.dims[axis]} and "
                    f"{other.tensor.dims[theirs]}. They must be equal, or one must be 1."
                ) from None
        return _Labelled(x.broadcast_to(sizes), self.labels) if differing else self


def _product(a: _Labelled, b: _Labelled, needed: set[str]) -> _Labelled:
    """Multiplies two operands, and sums over the labels that are not `needed` afterwards."""
    a, b = a.summed_but(needed.union(b.labels)), b.summed_but(needed.union(a.labels))
    a, b = a.stretched_to_meet(b), b.stretched_to_meet(a)
    batch = [label for label in a.labels if label in b.labels and label in needed]
    summed = [label for label in a.labels if label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    contract = Contract(len(batch), len(summed))
    result = contract(a.ordered(batch + rows + summed), b.ordered(batch + summed + columns))
    return _Labelled(result, batch + rows + columns)


def _spelled_out(term: str, spare_axes: int) -> list[str]:
    before, dots, after = term.partition("...")
    return [*before, *map(str, range(-spare_axes, 0) if dots else ()), *after]


@op_dataclass
class Einsum(CompositeOp):
    """NumPy's einsum. The operands are multiplied from left to right."""

    op_name = "einsum"

    equation: str = i_arg(0)

    def validate(self) -> None:
        if not _EQUATION.fullmatch(self.equation.replace(" ", "")):
            self.refuse(f"{self.equation!r} is no equation. One looks like '...ij,jk->...ik'.")

    def decompose(self, first: SDVariable, *others: SDVariable) -> SDVariable:
        inputs = (first, *others)
        self.require_numeric(*(x.dtype for x in inputs))
        left, arrow, right = self.equation.replace(" ", "").partition("->")
        terms = left.split(",")
        if len(terms) != len(inputs):
            self.refuse(f"{self.equation!r} names {len(terms)} operands, not {len(inputs)}.")
        spare = [x.ndim - len(term.replace(".", "")) for x, term in zip(inputs, terms)]
        operands = [_Labelled(x, _spelled_out(t, n)) for x, t, n in zip(inputs, terms, spare)]
        for (x, labels), term in zip(operands, terms):
            if len(labels) != x.ndim:
                raise ShapeError(f"{term!r} must name each axis of {shape_text(x.dims)}.")
        if not arrow:
            right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
        if any(c.isalpha() and (c not in left or right.count(c) > 1) for c in right):
            self.refuse(f"each letter of the result {right!r} must be an operand's, and only once.")
        wanted = _spelled_out(right, max(spare))
        result, *rest = (operand.without_repeats() for operand in operands)
        for position, operand in enumerate(rest, 1):
            needed = set(wanted).union(*(later.labels for later in rest[position:]))
            result = _product(result, operand, needed)
        return result.summed_but(wanted).ordered(wanted)


@op_dataclass
class TensorDot(CompositeOp):
    """Sums products over pairs of axes. The result has the other axes of a, then those of b."""

    op_name = "tensordot"

    axes_a: tuple[int, ...] = i_arg(0)
    axes_b: tuple[int, ...] = i_arg(1)

    def decompose(self, a: SDVariable, b: SDVariable) -> SDVariable:
        left, right = self.require_axes(self.axes_a, a.dims), self.require_axes(self.axes_b, b.dims)
        if not may_match([a.dims[axis] for axis in left], [b.dims[axis] for axis in right]):
            raise ShapeError(
                f"axes {list(left)} of {shape_text(a.dims)} must match axes {list(right)} of "
                f"{shape_text(b.dims)}, one by one."
            )
        a = a.permute([*(axis for axis in range(a.ndim) if axis not in left), *left])
        b = b.permute([*right, *(axis for axis in range(b.ndim) if axis not in right)])
        return Contract(0, len(left))(a, b)
