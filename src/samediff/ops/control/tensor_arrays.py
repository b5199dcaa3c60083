"""The tensor arrays and tensor lists of TensorFlow and ND4J, in terms of stacks and gathers.

Such an array is written and read at any index. Writes are only logged, and put in their places
when the array is read, so a loop that fills one takes linear time, and so does its gradient.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from samediff.core.dtypes import INT64, STRING, DataType
from samediff.core.errors import ShapeError
from samediff.core.types import TensorType
from samediff.graph.variable import Dim, SDVariable
from samediff.ops.control.conditional import build_if
from samediff.ops.control.lists import (
    Pop,
    Push,
    StackList,
    UnstackList,
    empty_list_for,
    require_list,
)
from samediff.ops.control.loop import build_while
from samediff.ops.dims import as_scalar
from samediff.ops.primitives.arithmetic import maximum
from samediff.ops.primitives.gather_scatter import Gather, Scatter
from samediff.ops.primitives.shapes import SizeAt, shape_of
from samediff.ops.primitives.slicing import concat
from samediff.ops.primitives.sources import Iota


@dataclass(frozen=True)
class TensorArray:
    """An immutable array of `size` tensors. An element that was never written is zero.

    It holds the rows of `base` or else the `log`, and on top of either, the `writes`.
    """

    dtype: DataType
    size: SDVariable  # a scalar int64
    # As far as the file declares it: -1 for an unknown size, None for an unknown rank.
    element_shape: tuple[int, ...] | None = None
    # Whether a write past the end makes it longer.
    grows: bool = False
    base: SDVariable | None = None
    # A list of indices and a list of elements: the form in which it passes through control flow.
    log: tuple[SDVariable, SDVariable] | None = None
    writes: tuple[tuple[SDVariable, SDVariable], ...] = ()

    @classmethod
    def of(cls, rows: SDVariable) -> TensorArray:
        return cls(rows.dtype, SizeAt(0)(rows), base=rows)

    @property
    def is_blank(self) -> bool:
        return self.base is None and self.log is None and not self.writes

    # Writing

    def written(self, index: SDVariable, element: SDVariable) -> Self:
        index = as_index(index)
        size = maximum(self.size, index + 1) if self.grows else self.size
        return replace(self, size=size, writes=(*self.writes, (index, element)))

    def scattered(self, indices: SDVariable, rows: SDVariable) -> Self:
        indices = indices.cast_to(INT64)
        size = maximum(self.size, indices.max() + 1) if self.grows else self.size
        if not self.is_blank:
            return self._holding(Scatter()(self.resized(size).stacked(), indices, rows))
        return self._holding(_placed(rows, indices, size))

    def split(self, joined: SDVariable, lengths: SDVariable) -> Self:
        """The array whose elements are consecutive pieces of `joined`, of these lengths."""
        array, start = self, joined.graph.literal(0)
        for index, length in enumerate(lengths.cast_to(INT64)):
            array = array.written(joined.graph.literal(index), joined[start : start + length])
            start = start + length
        return array

    def resized(self, size: SDVariable) -> Self:
        if self.is_blank or size is self.size:
            return replace(self, size=as_index(size))
        kept = self.stacked()[:size]
        return self._holding(_placed(kept, Iota()(SizeAt(0)(kept)), as_index(size)))

    def _holding(self, rows: SDVariable) -> Self:
        return replace(self, size=SizeAt(0)(rows), base=rows, log=None, writes=())

    # Reading

    def read(self, index: SDVariable, element_shape: SDVariable | None = None) -> SDVariable:
        index = as_index(index)
        wanted = index.tensor_type.constant
        for position, element in reversed(self.writes):
            if wanted is None or (known := position.tensor_type.constant) is None:
                break
            if known == wanted:
                return element
        if self._may_be_ragged():
            return _searched(*self._logged(), index)
        return Gather()(self.stacked(element_shape), index)

    def stacked(self, element_shape: SDVariable | None = None) -> SDVariable:
        """All elements along a new first axis. `element_shape` is needed if none was written."""
        graph, declared = self.size.graph, self.element_shape
        is_declared = declared is not None and all(size >= 0 for size in declared)
        if self.base is not None and not self.writes:
            return self.base
        if not self.is_blank:
            indices, elements = self._logged()
            # A loop may run no step, and only a shape that is known beforehand serves then.
            inferred = require_list(elements.type).element_shape
            is_fixed = inferred is not None and all(isinstance(size, int) for size in inferred)
            shape: Any = declared if is_declared else inferred if is_fixed else None
            rows = StackList()(elements, shape)
            return _placed(rows, StackList()(indices, ()), self.size)
        if is_declared:
            element_shape = graph.literal(declared, INT64)
        if element_shape is None or element_shape.shape == ():
            raise ShapeError("nothing was written to the array, and its elements have no shape.")
        if declared and not is_declared:  # each may know sizes that the other leaves at -1
            element_shape = maximum(element_shape.cast_to(INT64), graph.literal(declared, INT64))
        return _zeros(self.size, element_shape, self.dtype)

    def joined(self) -> tuple[SDVariable, SDVariable]:
        """All elements along their first axis, and how long each is."""
        graph, count, declared = self.size.graph, self.size.tensor_type.constant, self.element_shape
        if count or not declared or declared[0] >= 0 or -1 in declared[1:]:
            return self._joined()
        # An empty array has no element to show a length, and joining needs none.
        tail = graph.literal(declared[1:], INT64)
        nothing = _zeros(0, tail, self.dtype), graph.literal([], INT64)
        if count is not None:
            return nothing
        flat, lengths = build_if(self.size > 0, self._joined, lambda: nothing)
        return flat, lengths

    def _joined(self) -> tuple[SDVariable, SDVariable]:
        graph, count = self.size.graph, self.size.tensor_type.constant
        if self.writes and count is not None and 0 < count <= len(self.writes):
            elements = [self.read(graph.literal(index)) for index in range(int(count))]
            return concat(elements), concat([shape_of(x)[:1] for x in elements])
        if self._may_be_ragged():
            return self._joined_one_by_one()
        rows = self.stacked()
        shape = shape_of(rows)
        flat = rows.reshape(concat([shape[:1] * shape[1:2], shape[2:]]))
        return flat, shape[1].broadcast_to(shape[:1])

    def _joined_one_by_one(self) -> tuple[SDVariable, SDVariable]:
        def step(index: SDVariable, flat: SDVariable, lengths: SDVariable) -> list[SDVariable]:
            element = self.read(index)
            longer = concat([flat, element]), concat([lengths, shape_of(element)[:1]])
            return [index + 1 < self.size, index + 1, *longer]

        first = self.read(self.size.graph.literal(0))
        start = [first.graph.literal(1), first, shape_of(first)[:1]]
        _, flat, lengths = build_while(self.size > 1, start, step)
        return flat, lengths

    def _may_be_ragged(self) -> bool:
        """Whether elements were written that nothing shows to share one shape."""
        declared = self.element_shape
        if (self.log is None and not self.writes) or (declared is not None and -1 not in declared):
            return False
        kind = require_list(self._logged()[1].type)
        return kind.element_shape is None or None in kind.element_shape

    def _logged(self) -> tuple[SDVariable, SDVariable]:
        if self.log is not None:
            indices, elements = self.log
        elif self.base is not None:
            indices = UnstackList()(Iota()(SizeAt(0)(self.base)))
            elements = UnstackList()(self.base)
        else:
            indices = empty_list_for(self.size.graph, TensorType(INT64, ()))
            elements = empty_list_for(self.size.graph, TensorType(self.dtype, None))
        for index, element in self.writes:
            indices, elements = Push()(indices, index), Push()(elements, element)
        return indices, elements

    # Passing through control flow

    def parts(self) -> list[SDVariable]:
        return [self.size, *self._logged()]

    def with_parts(self, parts: Iterator[SDVariable]) -> Self:
        return replace(self, size=next(parts), base=None, log=(next(parts), next(parts)), writes=())


def as_index(x: SDVariable) -> SDVariable:
    return (x if x.shape == () else x.reshape(())).cast_to(INT64)


def _searched(indices: SDVariable, elements: SDVariable, wanted: SDVariable) -> SDVariable:
    """The latest element to be logged with the `wanted` index, which there must be."""

    def step(indices: SDVariable, elements: SDVariable) -> list[SDVariable]:
        rest, index = Pop().outputs(indices)
        return [index.neq(wanted), rest, Pop().outputs(elements)[0]]

    rest, latest = Pop().outputs(indices)
    return Pop().outputs(build_while(latest.neq(wanted), [rest, elements], step)[1])[1]


def _placed(rows: SDVariable, indices: SDVariable, size: SDVariable) -> SDVariable:
    """`size` rows: each the last of `rows` to have its index, or else zeros."""
    order, count = indices.tensor_type.constant, size.tensor_type.constant
    if order is not None and order.size == count and np.array_equal(order, np.arange(order.size)):
        return rows
    unwritten = rows.graph.literal(-1).broadcast_to([size])
    latest = Scatter(mode="maximum")(unwritten, indices, Iota()(SizeAt(0)(indices)))
    return Gather()(concat([rows, _zeros(1, shape_of(rows)[1:], rows.dtype)]), latest)


def _zeros(count: Dim, element_shape: SDVariable, dtype: DataType) -> SDVariable:
    shape = concat([as_scalar(count, element_shape).reshape(1), element_shape.cast_to(INT64)])
    return shape.graph.literal("" if dtype == STRING else 0, dtype).broadcast_to(shape)
