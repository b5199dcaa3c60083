"""Readings of inputs and attributes that the translations of several formats share."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TypeAlias, TypeVar

from samediff.core.checks import shape_text
from samediff.core.dtypes import is_float
from samediff.core.errors import ArgumentError, ShapeError
from samediff.graph.variable import SDVariable
from samediff.ops.primitives.arithmetic import TruncateDivide
from samediff.ops.primitives.shapes import Identity

T = TypeVar("T")
Ints: TypeAlias = tuple[int, ...]
Floats: TypeAlias = tuple[float, ...]
Strings: TypeAlias = tuple[str, ...]


def integers(x: SDVariable) -> list[int]:
    """The elements of an input that has to be known before the op can be built, such as axes."""
    Identity().require_integer(x.dtype)
    return [int(element) for element in x.fixed_value.flat]


def integer(x: SDVariable) -> int:
    if len(values := integers(x)) != 1:
        raise ShapeError(f"{x.name!r} must be one integer, not {shape_text(x.shape)}.")
    return values[0]


def axis_of(x: SDVariable, axis: int | SDVariable) -> int:
    """An axis of `x`, counted from the front."""
    return Identity().require_axis(axis if isinstance(axis, int) else integer(axis), x.dims)


def require_rank(layout: str, *inputs: SDVariable | None) -> None:
    """Each input that is given has an axis for each name in `layout`."""
    for x in inputs:
        if x is not None:
            Identity().require_rank(x.dims, layout)


def require_among(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ArgumentError(f"{name} cannot be {value!r}. Use {' or '.join(map(repr, choices))}.")


def chosen(name: str, value: str, choices: Mapping[str, T]) -> T:
    require_among(name, value, choices)
    return choices[value]


def quotient(a: SDVariable, b: SDVariable) -> SDVariable:
    """Division as in C: that of integers rounds towards zero."""
    return a / b if is_float(a.dtype) else TruncateDivide()(a, b)


def by_rows(condition: SDVariable, x: SDVariable) -> SDVariable:
    """A condition as TensorFlow 1 and ND4J read it: a vector chooses whole rows of `x`."""
    is_vector = condition.ndim == 1 and x.ndim > 1
    return condition.expand_dims(range(1, x.ndim)) if is_vector else condition
