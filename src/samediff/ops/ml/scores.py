"""What linear models, support vector machines and trees share: rows in, and scores out."""

from __future__ import annotations

import math
from typing import Literal, TypeAlias

from samediff.core.checks import shape_text
from samediff.core.dtypes import DataType
from samediff.core.errors import ShapeError
from samediff.graph.variable import SDVariable
from samediff.ops.nn.activations import Sigmoid, Softmax
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.shapes import Identity
from samediff.ops.primitives.slicing import concat
from samediff.ops.primitives.transcendental import Log, Sqrt

Transform: TypeAlias = Literal["none", "softmax", "logistic", "softmax_zero", "probit"]

# A score within this of zero stands for a class that nothing voted for.
_NO_SCORE = 1e-7
# The constant of Winitzki's approximation of the inverse error function.
_WINITZKI = 0.147


def as_rows(x: SDVariable, dtype: DataType) -> SDVariable:
    """[row, feature], in `dtype`. A vector is one row."""
    Identity().require_numeric(x.dtype)
    if x.ndim not in (1, 2):
        raise ShapeError(f"it needs [rows, features] or [features], not {shape_text(x.dims)}.")
    return (x if x.ndim == 2 else x.expand_dims(0)).cast_to(dtype)


def transformed(scores: SDVariable, transform: Transform) -> SDVariable:
    """As in ONNX Runtime, a single column takes no transform but "probit"."""
    if transform == "probit":
        return _probit(scores)
    if transform == "none" or scores.fixed_dim(1) == 1:
        return scores
    if transform == "logistic":
        return Sigmoid()(scores)
    if transform == "softmax_zero":
        scores = where(abs(scores) > _NO_SCORE, scores, -math.inf)
    return Softmax(1)(scores)


def for_both_classes(score: SDVariable, transform: Transform, is_share: bool) -> SDVariable:
    """Two columns, from the second class's. The first is its negative, or the rest of a share."""
    other = 1 - score if is_share and transform != "logistic" else -score
    both = concat([other, score], 1)
    return transformed(both, transform) if transform in ("logistic", "probit") else both


def _probit(p: SDVariable) -> SDVariable:
    """The approximation with which ONNX's reference defines it. It is good to three digits."""
    x = 2 * p - 1
    logarithm = Log()((1 - x) * (1 + x))
    middle = 2 / (math.pi * _WINITZKI) + logarithm / 2
    size = Sqrt()(2 * (Sqrt()(middle * middle - logarithm / _WINITZKI) - middle))
    return where(x < 0, -size, size)
