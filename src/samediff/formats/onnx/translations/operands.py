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
    return [int(item) for item in x.fixed_value.flat]


def is_given(x: SDVariable | None) -> bool:
    """Exporters also leave an input out by passing an empty tensor."""
    return x is not None and all(x.fixed_dim(axis) for axis in range(x.ndim))


def axis_of(x: SDVariable, axis: int) -> int:
    """`axis` counted from the front."""
    return Identity().require_axis(axis, x.dims)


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
