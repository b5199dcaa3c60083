"""Reading the inputs and attributes that many ops share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from samediff.core.checks import shape_text
from samediff.core.dtypes import INT64
from samediff.core.errors import ArgumentError, ShapeError
from samediff.graph.variable import Dim, SDVariable
from samediff.ops.logic import WrapIndex, where
from samediff.ops.shapes import Identity, stop_gradient
from samediff.ops.sources import Iota

Ints: TypeAlias = tuple[int, ...]
# A shape attribute: -1 for an unknown size, None for an unknown rank.
PartialShape: TypeAlias = tuple[int, ...] | None


def integers(x: SDVariable) -> list[int]:
    """The elements of an input that has to be known before the op can be built, such as axes."""
    Identity().require_integer(x.dtype)
    return [int(element) for element in x.fixed_value.flat]


def integer(x: SDVariable) -> int:
    values = integers(x)
    if len(values) != 1:
        raise ShapeError(f"{x.name!r} must be one integer, not {shape_text(x.shape)}.")
    return values[0]


def axis_of(x: SDVariable, axis: int | SDVariable) -> int:
    """An axis of `x`, counted from the front."""
    return Identity().require_axis(axis if isinstance(axis, int) else integer(axis), x.dims)


def from_front(indices: SDVariable) -> SDVariable:
    """`indices`, of which a negative one is an error. Our ops would count it from the end."""
    Identity().require_integer(indices.dtype)
    if (known := indices.tensor_type.constant) is not None and (known >= 0).all():
        return indices
    # No index fits an empty axis. Unlike an `Assert`, this check compiles with what reads it.
    wide = indices.cast_to(INT64)
    return WrapIndex()(wide, where(wide < 0, 0, np.iinfo(INT64).max))


def require_rank(x: SDVariable, layout: str) -> None:
    Identity().require_rank(x.dims, layout)


def one_of(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ArgumentError(f"{name} cannot be {value!r}. Use {' or '.join(map(repr, choices))}.")


def is_channels_last(data_format: str) -> bool:
    one_of("data_format", data_format, ["NHWC", "NCHW", "NDHWC", "NCDHW"])
    return data_format.endswith("C")


def count_to(like: SDVariable, count: Dim) -> SDVariable:
    """0, 1, ..., count - 1, in the graph of `like`."""
    return Iota()(like.graph.literal(count) if isinstance(count, int) else count)


def filled(like: SDVariable, value: object, shape: Sequence[Dim] | SDVariable) -> SDVariable:
    """A tensor of one value, of the type of `like`."""
    return like.graph.literal(value, like.dtype).broadcast_to(shape)


def with_gradient_of(value: SDVariable, other: SDVariable) -> SDVariable:
    """`value`, through which gradients go to a finite `other` as if it were that."""
    return stop_gradient(value) + (other - stop_gradient(other))
