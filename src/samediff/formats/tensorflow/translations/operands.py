"""Readings of inputs and attributes that are particular to TensorFlow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from samediff.formats.operands import require_among
from samediff.graph.variable import Dim, SDVariable
from samediff.ops.math.functions import IsFinite
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.shapes import stop_gradient

# A shape attribute: -1 for an unknown size, None for an unknown rank.
PartialShape: TypeAlias = tuple[int, ...] | None


def is_channels_last(data_format: str) -> bool:
    require_among("data_format", data_format, ["NHWC", "NCHW", "NDHWC", "NCDHW"])
    return data_format.endswith("C")


def filled(like: SDVariable, value: object, shape: Sequence[Dim] | SDVariable) -> SDVariable:
    """A tensor of one value, of the type of `like`."""
    return like.graph.literal(value, like.dtype).broadcast_to(shape)


def with_gradient_of(value: SDVariable, other: SDVariable) -> SDVariable:
    """`value`, through which gradients go to a finite `other` as if it were that."""
    return stop_gradient(value) + where(IsFinite()(other), other - stop_gradient(other), 0)
