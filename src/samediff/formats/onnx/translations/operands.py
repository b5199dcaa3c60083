"""Readings of inputs and attributes that many translations share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

from samediff.core.errors import ArgumentError, UnsupportedError, quoted
from samediff.graph.variable import SDVariable
from samediff.ops.shapes import Identity

T = TypeVar("T")


def integers(x: SDVariable) -> list[int]:
    """The elements of an input that must be known before its op can be decomposed."""
    Identity().require_integer(x.dtype)
    return [int(item) for item in x.fixed_value.flat]


def integer(x: SDVariable) -> int:
    if len(values := integers(x)) != 1:
        raise ArgumentError(f"an axis must be one integer, not {values}.")
    return values[0]


def is_given(x: SDVariable | None) -> bool:
    """Exporters also leave an input out by passing an empty tensor."""
    return x is not None and all(x.fixed_dim(axis) for axis in range(x.ndim))


def axis_of(x: SDVariable, axis: int) -> int:
    """`axis` counted from the front."""
    return Identity().require_axis(axis, x.dims)


def require_rank(layout: str, *inputs: SDVariable | None) -> None:
    """Each input that is given has an axis for each name in `layout`."""
    for x in inputs:
        if x is not None:
            Identity().require_rank(x.dims, layout)


def chosen(attribute: str, value: str, choices: Mapping[str, T]) -> T:
    if value not in choices:
        raise ArgumentError(f"{attribute} cannot be {value!r}. Use {quoted(choices)}.")
    return choices[value]


def require_unused(**features: object) -> None:
    """Refuse the first of these attributes and inputs that is in use."""
    for name, value in features.items():
        if isinstance(value, SDVariable) or value:
            raise UnsupportedError(f"its {name} is not supported. Export the model without it.")


def along(vector: SDVariable, axis: int, x: SDVariable) -> SDVariable:
    """A vector, shaped to broadcast along one axis of `x`."""
    return vector.reshape([-1] + [1] * (x.ndim - 1 - axis_of(x, axis)))
