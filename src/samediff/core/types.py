"""What is known about a value before the graph runs: a tensor, a list, a map or an optional."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, cast

import numpy as np

from samediff.core.checks import shape_text
from samediff.core.dtypes import FLOAT32, STRING, Array, DataType, dtype_name
from samediff.core.errors import DataTypeError, NotKnownYetError, ShapeError
from samediff.core.lazy import lazy
from samediff.core.limits import MOST_KNOWN_ELEMENTS
from samediff.core.lists import TensorList, common_sizes
from samediff.core.maps import Maps
from samediff.core.sizes import Shape, Size, Symbol, fresh_size, symbols_in


@dataclass(frozen=True, eq=False)
class TensorType:
    """A data type, a shape (None if even the rank is unknown) and, for a small tensor, elements.

    `known` has the tensor's shape. It has its data type too when every element is a number;
    otherwise it is an object array whose entries are integers, symbolic sizes or None (unknown).
    """

    dtype: DataType
    shape: Shape | None
    known: Array | None = None

    @classmethod
    def of(cls, array: Array, most_known: float = MOST_KNOWN_ELEMENTS) -> TensorType:
        """Elements are copied: types are remembered, and the array may be written to later."""
        return cls(array.dtype, array.shape, array.copy() if array.size <= most_known else None)

    @classmethod
    def with_dynamic_dims(cls, dtype: DataType, shape: Sequence[Size | None] | None) -> TensorType:
        """A type with a fresh symbol for each None in `shape`."""
        if shape is None:
            return cls(dtype, None)
        return cls(dtype, tuple(fresh_size() if size is None else size for size in shape))

    @classmethod
    def holding(cls, dtype: DataType, elements: Array) -> TensorType:
        """The type of an integer or boolean tensor, from an object array of what is known."""
        if all(element is None for element in elements.flat) and elements.size:
            return cls(dtype, elements.shape)
        if all(isinstance(element, int) for element in elements.flat):
            elements = elements.astype(np.int64).astype(dtype)
        return cls(dtype, elements.shape, elements)

    @property
    def dims(self) -> Shape:
        """The shape, for code that cannot go on without the rank."""
        if self.shape is None:
            raise NotKnownYetError("the rank is not known until the graph runs.")
        return self.shape

    @property
    def rank(self) -> int:
        return len(self.dims)

    @lazy
    def static_shape(self) -> tuple[int, ...] | None:
        """The shape, if every size in it is an integer."""
        if self.shape is None or not all(isinstance(size, int) for size in self.shape):
            return None
        return cast("tuple[int, ...]", self.shape)

    @lazy
    def is_small(self) -> bool:
        return self.static_shape is not None and math.prod(self.static_shape) <= MOST_KNOWN_ELEMENTS

    @property
    def constant(self) -> Array | None:
        """The elements, if every one is known as a number."""
        return self.known if self.known is not None and self.known.dtype == self.dtype else None

    @property
    def elements(self) -> Array:
        """An object array of what is known of a small integer or boolean tensor."""
        if self.known is None:
            return np.full(self.static_shape or (), None)
        return self.known if self.constant is None else self.known.astype(np.int64).astype(object)

    def as_sizes(self) -> Shape:
        """The elements of an integer vector, with a fresh symbol for each unknown one."""
        if self.dtype.kind not in "iu":
            raise DataTypeError(f"sizes must be integers, not {dtype_name(self.dtype)}.")
        if self.rank > 1:
            raise ShapeError(f"sizes must be a vector, not {shape_text(self.shape)}.")
        if not self.is_small:
            raise NotKnownYetError("the number of sizes is not known until the graph runs.")
        return tuple(Symbol(signed=True).size if e is None else e for e in self.elements.flat)

    @lazy
    def symbols(self) -> frozenset[Symbol]:
        symbolic = self.known is not None and self.constant is None
        return symbols_in(*(self.shape or ()), *(self.elements.flat if symbolic else ()))

    def fingerprint(self) -> str:
        """For a type without symbols: text that tells it from every other, in any process."""
        return ascii((self.dtype.type, *self._identity[1:]))

    def without_elements(self) -> TensorType:
        return self if self.known is None else TensorType(self.dtype, self.shape)

    @lazy
    def _identity(self) -> tuple[object, ...]:
        if self.known is None:
            return self.dtype, self.shape
        # Bytes tell -0.0 from 0.0, and let NaN equal itself.
        elements = tuple(self.known.flat) if self.known.dtype == STRING else self.known.tobytes()
        return self.dtype, self.shape, elements

    @lazy
    def _hash(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorType) and self._identity == other._identity

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return TensorType, (self.dtype, self.shape, self.known)  # hashes differ between processes

    def __str__(self) -> str:
        return dtype_name(self.dtype) + shape_text(self.shape)


@dataclass(frozen=True)
class ListType:
    """A list of tensors of one data type.

    `element_shape` is None if ranks are unknown, and holds None for a size that may vary. A list
    that `is_empty` says nothing about the elements that it may be given later. At a `depth` above
    one, the elements are lists themselves, as on the tape of a loop that carries a list.
    """

    dtype: DataType
    element_shape: tuple[Size | None, ...] | None = None
    is_empty: bool = False
    depth: int = 1

    @classmethod
    def of(cls, element: TensorType | ListType) -> ListType:
        if isinstance(element, TensorType):
            return cls(element.dtype, element.shape)
        return replace(element, depth=element.depth + 1)

    @property
    def element(self) -> TensorType | ListType:
        """The type of one element, with fresh symbols for the sizes that may vary."""
        if self.depth > 1:
            return replace(self, depth=self.depth - 1)
        return TensorType.with_dynamic_dims(self.dtype, self.element_shape)

    @property
    def symbols(self) -> frozenset[Symbol]:
        return symbols_in(*(self.element_shape or ()))

    def __str__(self) -> str:
        return "list of " * self.depth + f"{dtype_name(self.dtype)}{shape_text(self.element_shape)}"


@dataclass(frozen=True)
class OptionalType:
    """A value or None. Without an `element` type it is always None: an input left out."""

    element: TensorType | ListType | None = None

    @property
    def dtype(self) -> DataType:
        return FLOAT32 if self.element is None else self.element.dtype

    @property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset() if self.element is None else self.element.symbols

    def __str__(self) -> str:
        return "none" if self.element is None else f"optional {self.element}"


@dataclass(frozen=True)
class MapType:
    """A map to scalars of `dtype`, or a list of such maps that have the same keys."""

    key_dtype: DataType
    dtype: DataType
    is_list: bool = False

    @property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset()

    def __str__(self) -> str:
        kind = "list of maps" if self.is_list else "map"
        return f"{kind} from {dtype_name(self.key_dtype)} to {dtype_name(self.dtype)}"


ValueType: TypeAlias = TensorType | ListType | MapType | OptionalType
ABSENT = OptionalType()


def type_of(value: Any, most_known: float = MOST_KNOWN_ELEMENTS) -> ValueType:
    """The type of a run-time value: an array, a `TensorList`, `Maps` or None."""
    if value is None:
        return ABSENT
    if isinstance(value, TensorList):
        return ListType(value.dtype, value.element_shape, value.is_bare, value.depth)
    if isinstance(value, Maps):
        return MapType(value.keys.dtype, value.values.dtype, value.values.ndim > 1)
    return TensorType.of(value, most_known)


def either(a: ValueType, b: ValueType) -> ValueType:
    """The type of a value that may have type `a` or type `b`."""
    if a == b:
        return a
    if isinstance(a, OptionalType) or isinstance(b, OptionalType):
        held = [t.element if isinstance(t, OptionalType) else t for t in (a, b)]
        first, *rest = (element for element in held if element is not None)
        return OptionalType(cast(TensorType | ListType, either(first, rest[0]) if rest else first))
    if a.dtype == b.dtype and isinstance(a, TensorType) and isinstance(b, TensorType):
        return TensorType.with_dynamic_dims(a.dtype, common_sizes(a.shape, b.shape))
    if a.dtype == b.dtype and isinstance(a, ListType) and isinstance(b, ListType):
        if a.is_empty != b.is_empty:
            return b if a.is_empty else a
        return replace(a, element_shape=common_sizes(a.element_shape, b.element_shape))
    raise DataTypeError(f"one value cannot be both {a} and {b}. Convert one with cast_to.")


def with_sizes(kinds: Iterable[ValueType], substitute: Callable[[Any], Any]) -> list[ValueType]:
    """The types after a substitution in their sizes and elements."""

    def one(kind: ValueType) -> ValueType:
        if not kind.symbols:
            return kind
        if isinstance(kind, ListType):
            return replace(kind, element_shape=tuple(map(substitute, kind.element_shape or ())))
        if isinstance(kind, OptionalType) and kind.element is not None:
            return OptionalType(cast(TensorType | ListType, one(kind.element)))
        assert isinstance(kind, TensorType)
        if kind.known is None:
            return TensorType(kind.dtype, tuple(map(substitute, kind.dims)))
        elements = np.array([*map(substitute, kind.known.flat)], object)
        return TensorType.holding(kind.dtype, elements.reshape(kind.known.shape))

    return list(map(one, kinds))


def sizes_in(kind: ValueType) -> Sequence[Size | None]:
    """Its dimensions and its elements, if any is symbolic."""
    if not kind.symbols:
        return ()
    if isinstance(kind, TensorType):
        return kind.dims if kind.known is None else kind.known.ravel().tolist()
    if isinstance(kind, ListType):
        return kind.element_shape or ()
    return sizes_in(cast(ValueType, cast(OptionalType, kind).element))


def forget_symbols_after(serial: int, kind: ValueType) -> ValueType:
    """`kind` as seen from outside a subgraph, whose own symbols are those made after `serial`."""

    def outer(size: Size | None) -> Size | None:
        return None if any(symbol.serial > serial for symbol in symbols_in(size)) else size

    if all(symbol.serial < serial for symbol in kind.symbols):
        return kind
    if isinstance(kind, TensorType):
        return TensorType.with_dynamic_dims(kind.dtype, tuple(map(outer, kind.dims)))
    if isinstance(kind, ListType):
        return replace(kind, element_shape=tuple(map(outer, kind.element_shape or ())))
    assert isinstance(kind, OptionalType) and kind.element is not None
    return OptionalType(cast(TensorType | ListType, forget_symbols_after(serial, kind.element)))
