"""NumPy's indexing, as `variable[...]` offers it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Literal

from samediff.core.checks import may_be_equal, shape_text
from samediff.core.dtypes import BOOL, INT64
from samediff.core.errors import ShapeError
from samediff.graph.contract.arguments import i_arg
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import Dim, SDVariable
from samediff.ops.dims import dim_product
from samediff.ops.primitives.gather_scatter import Gather, NonZero
from samediff.ops.primitives.logic import WrapIndex, wrapped_indices
from samediff.ops.primitives.slicing import narrow, slice_axes


@op_dataclass
class Index(CompositeOp):
    """`x[key]`. `pattern` gives the kind of each item of the key.

    After `x`, a "slice" has two inputs (start and stop, each optional) and a "take" has one: an
    integer, an array of integers or a boolean mask.
    """

    op_name = "index"
    same_type_inputs = (0,)

    pattern: tuple[Literal["slice", "take", "new", "ellipsis"], ...] = i_arg(0)
    steps: tuple[int, ...] = i_arg(1, default=())

    def validate(self) -> None:
        if self.pattern.count("ellipsis") > 1:
            self.refuse("an index can hold only one ellipsis.")

    def decompose(self, x: SDVariable, *operands: SDVariable | None) -> SDVariable:
        supply = itertools.chain(operands, itertools.repeat(None))
        items = [
            (kind, [next(supply) for _ in range({"slice": 2, "take": 1}.get(kind, 0))])
            for kind in self.pattern
        ]
        spare = x.ndim - sum(_axes_used(kind, xs) for kind, xs in items)
        if spare < 0:
            raise ShapeError(f"the index names {x.ndim - spare} axes of {shape_text(x.dims)}.")
        bounds: dict[int, tuple[Dim | None, Dim | None, int]] = {}
        taken: dict[int, SDVariable] = {}
        axis, steps = 0, iter(self.steps)
        for kind, xs in items:
            if kind == "new":
                x = x.expand_dims(axis)
            elif kind == "slice":
                for bound in (bound for bound in xs if bound is not None):
                    self.require_integer(bound.dtype)
                bounds[axis] = (xs[0], xs[1], next(steps))
            elif kind == "take" and xs[0] is not None:
                taken.update(enumerate(self._coordinates(x, axis, xs[0]), axis))
            axis += {"new": 1, "ellipsis": spare}.get(kind, _axes_used(kind, xs))
        x = slice_axes(x, bounds) if bounds else x
        if all(index.ndim == 0 for index in taken.values()):
            for axis, index in reversed(taken.items()):
                x = _take_one(x, axis, index)
            return x
        places = [position for position, kind in enumerate(self.pattern) if kind == "take"]
        together = places[-1] - places[0] == len(places) - 1
        return take_points(x, taken, min(taken) if together else 0)

    def _coordinates(self, x: SDVariable, axis: int, index: SDVariable) -> list[SDVariable]:
        if index.dtype != BOOL:
            self.require_integer(index.dtype)
            return [index]
        if not index.ndim or not all(map(may_be_equal, index.dims, x.dims[axis:])):
            raise ShapeError(
                f"mask {shape_text(index.dims)} must fit {shape_text(x.dims)} from axis {axis}."
            )
        return list(NonZero()(index).T)


def _axes_used(kind: str, operands: Sequence[SDVariable | None]) -> int:
    if kind == "take" and operands[0] is not None and operands[0].dtype == BOOL:
        return operands[0].ndim
    return int(kind in ("slice", "take"))


def _take_one(x: SDVariable, axis: int, index: SDVariable) -> SDVariable:
    """A fixed index is a slice, whose gradient is cheaper than a gather's."""
    position, size = index.tensor_type.constant, x.dims[axis]
    if position is None or not isinstance(size, int):
        return Gather(axis)(x, index)
    return narrow(x, axis, int(wrapped_indices(position, size)), 1).squeeze(axis)


def take_points(x: SDVariable, coordinates: dict[int, SDVariable], place: int = 0) -> SDVariable:
    """The slices at `coordinates` (by axis), which broadcast to the axes that stand at `place`."""
    others = [axis for axis in range(x.ndim) if axis not in coordinates]
    sizes = x.sizes
    flat = x.permute([*others[:place], *coordinates, *others[place:]]).reshape(
        [
            *(sizes[axis] for axis in others[:place]),
            dim_product(sizes[axis] for axis in coordinates),
            *(sizes[axis] for axis in others[place:]),
        ]
    )
    offsets = flat_offsets(list(coordinates.values()), [sizes[axis] for axis in coordinates])
    return Gather(place)(flat, offsets)


def flat_offsets(coordinates: Sequence[SDVariable], sizes: Sequence[Dim]) -> SDVariable:
    """Row-major offsets into axes of these sizes. Each coordinate is checked on its own."""
    checked = [WrapIndex()(index.cast_to(INT64), size) for index, size in zip(coordinates, sizes)]
    offsets = checked[0]
    for index, size in zip(checked[1:], sizes[1:]):
        offsets = offsets * size + index
    return offsets
