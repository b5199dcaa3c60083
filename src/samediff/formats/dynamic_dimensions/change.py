"""The dimensions of a model's inputs that the file fixes and the user wants otherwise."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

from samediff.core.sizes import Size, Substitution, Symbol, fresh_size, symbols_in
from samediff.core.types import TensorType, ValueType

Types: TypeAlias = Mapping[str, ValueType]

# A file does not say what a dimension is for, but its name may.
_BATCH = re.compile(r".*batch.*|b|bs|bsz", re.IGNORECASE)
_LENGTH = re.compile(
    r".*(len|seq|time|step|token|frame|height|width|depth|node|point).*|[hwlst]", re.IGNORECASE
)


class Dimension(NamedTuple):
    """One axis of an input: its size in the file, and the one that is wanted."""

    old: Size
    new: Size

    @property
    def is_changed(self) -> bool:
        return isinstance(self.old, int) and self.old != self.new

    def is_named(self, pattern: re.Pattern[str]) -> bool:
        return any(pattern.fullmatch(str(size)) for size in self)


class ShapeChange:
    """`symbolic` has the wanted types, with a symbol for each change. `old_sizes` undoes those."""

    def __init__(self, declared: Types, wanted: Types) -> None:
        self._wanted = wanted
        self._inputs = {
            name: list(map(Dimension, old.shape, new.shape))
            for name, new in wanted.items()
            if isinstance(old := declared[name], TensorType) and old.shape is not None
            if isinstance(new, TensorType) and new.shape is not None and new.rank == old.rank
        }
        self._symbols = {
            dim: fresh_size(str(dim.new)) if isinstance(dim.new, int) else dim.new
            for dims in self._inputs.values()
            for dim in dims
            if dim.is_changed
        }
        self._join_batches()
        self.symbolic = self._with(self._symbols.__getitem__)
        self.old_sizes: dict[Symbol, int] = {
            symbol: dim.old
            for dim, size in self._symbols.items()
            if isinstance(dim.old, int)
            for symbol in symbols_in(size)
        }
        self.as_in_file = Substitution(self.old_sizes)

    def grown(self) -> Types:
        """The inputs, with some other number for each change."""
        return self._with(lambda d: d.new if isinstance(d.new, int) else 2 * d.old + (d.old == 0))

    def shrunk(self) -> Types:
        return self._with(lambda d: d.new if isinstance(d.new, int) else d.old // 2 or 2)

    def batches(self, with_units: bool) -> list[dict[str, int]]:
        """Each batch that changes, as its axis in each input that has it.

        `with_units` adds every dimension that was 1, since a reshape takes that for a batch.
        """
        groups: dict[tuple[int, Size], dict[str, int]] = {}
        for name, dims in self._inputs.items():
            batch = _batch_axis(dims)
            units = [axis for axis, dim in enumerate(dims) if with_units and dim.old == 1]
            changed = [i for i in dict.fromkeys([batch, *units]) if i is not None]
            for place, axis in enumerate(i for i in changed if dims[i].is_changed):
                groups.setdefault((place, dims[axis].old), {})[name] = axis
        return [axes for axes in groups.values() if not all(map(self._is_signal, axes))]

    def _is_signal(self, name: str) -> bool:
        """A vector by itself is one example, but beside other inputs it may be their labels."""
        first, *others = self._inputs[name]
        return not others and first.old != 1 and not first.is_named(_BATCH)

    def _join_batches(self) -> None:
        """An input whose batch is dynamic in the file may be given the new size of another's."""
        leading = [dims[0] for dims in self._inputs.values() if dims]
        symbols = {dim.new: self._symbols[dim] for dim in leading if dim.is_changed}
        for dim in leading:
            if not isinstance(dim.old, int) and isinstance(dim.new, int) and dim.new in symbols:
                self._symbols[dim] = symbols[dim.new]

    def _with(self, choose: Callable[[Dimension], Size]) -> Types:
        sizes = {dim: choose(dim) for dim in self._symbols}
        return {**self._wanted} | {
            name: TensorType(self._wanted[name].dtype, tuple(sizes.get(d, d.new) for d in dims))
            for name, dims in self._inputs.items()
        }


def _batch_axis(dims: list[Dimension]) -> int | None:
    """The axis that is named so, or else the first, or a 1 behind the steps of a sequence."""
    for axis, dim in enumerate(dims):
        if dim.is_named(_BATCH):
            return axis
    candidates = [axis for axis, dim in enumerate(dims[:2]) if not dim.is_named(_LENGTH)]
    if 0 in candidates and (dims[0].is_changed or dims[0].old == 1):
        return 0
    is_unit_after_steps = 1 in candidates and dims[1].old == 1 and isinstance(dims[0].old, int)
    return 1 if is_unit_after_steps else None
