"""Readings of inputs and attributes that are particular to TensorFlow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from samediff.core.dtypes import INT64
from samediff.formats.operands import require_among
from samediff.graph.variable import Dim, SDVariable
from samediff.ops.logic import WrapIndex, where
from samediff.ops.shapes import Identity, stop_gradient

# A shape attribute: -1 for an unknown size, None for an unknown rank.
PartialShape: TypeAlias = tuple[int, ...] | None


def from_front(indices: SDVariable) -> SDVariable:
    """`indices`, of which a negative one is an error. Our ops would count it from the end."""
    Identity().require_integer(indices.dtype)
    if (known := indices.tensor_type.constant) is not None and (known >= 0).all():
        return indices
    # No index fits an empty axis. Unlike an `Assert`, this check compiles with what reads it.
    wide = indices.cast_to(INT64)
    return WrapIndex()(wide, where(wide < 0, 0, np.iinfo(INT64).max))


def is_channels_last(data_format: str) -> bool:
    require_among("data_format", data_format, ["NHWC", "NCHW", "NDHWC", "NCDHW"])
    return data_format.endswith("C")


def filled(like: SDVariable, value: object, shape: Sequence[Dim] | SDVariable) -> SDVariable:
    """A tensor of one value, of the type of `like`."""
    return like.graph.literal(value, like.dtype).broadcast_to(shape)


def with_gradient_of(value: SDVariable, other: SDVariable) -> SDVariable:
    """`value`, through which gradients go to a finite `other` as if it were that."""
    return stop_gradient(value) + (other - stop_gradient(other))
