"""The linear models and support vector machines of ai.onnx.ml, and what converters add to them."""

from __future__ import annotations

import typing

import numpy as np

from samediff.core.checks import may_be_equal, shape_text
from samediff.core.dtypes import FLOAT32, INT64, STRING, Array
from samediff.core.errors import ArgumentError, ShapeError
from samediff.formats.onnx.table import MICROSOFT, ML, equivalent, translation
from samediff.formats.onnx.translations.ml.features import one_of
from samediff.formats.operands import Floats, Ints, Strings, chosen, require_among, require_rank
from samediff.graph.variable import SDVariable
from samediff.ops.linalg.linear_systems import Inverse
from samediff.ops.ml import support_vectors as svm
from samediff.ops.ml.lookups import taken
from samediff.ops.ml.scores import Transform, as_rows, for_both_classes, transformed
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.transcendental import Exp, Sqrt, Tanh

TRANSFORMS: dict[str, Transform] = {name.upper(): name for name in typing.get_args(Transform)}


def _matrix(name: str, numbers: Floats, rows: int, columns: int | None = None) -> Array:
    width = len(numbers) // max(rows, 1) if columns is None else columns
    if rows < 1 or len(numbers) != rows * width:
        shape = shape_text((rows, columns))
        raise ArgumentError(f"its {name} must be {shape}, but are {len(numbers)} numbers.")
    return np.array(numbers, FLOAT32).reshape(rows, width)


def _rows_for(x: SDVariable, vectors: Array) -> SDVariable:
    rows = as_rows(x, FLOAT32)
    if not may_be_equal(rows.dims[1], count := vectors.shape[1]):
        raise ShapeError(f"the model takes {count} features, but found {shape_text(x.dims)}.")
    return rows


def _linear(x: SDVariable, coefficients: Floats, intercepts: Floats, count: int) -> SDVariable:
    weights = _matrix("coefficients", coefficients, count)
    scores = _rows_for(x, weights) @ weights.T
    return scores + _matrix("intercepts", intercepts, 1, count) if intercepts else scores


@translation("LinearRegressor", domain=ML)
def linear_regressor(
    x: SDVariable,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    post_transform: str = "NONE",
    targets: int = 1,
) -> SDVariable:
    transform = chosen("post_transform", post_transform, TRANSFORMS)
    return transformed(_linear(x, coefficients, intercepts, targets), transform)


@translation("LinearClassifier", domain=ML)
def linear_classifier(
    x: SDVariable,
    *,
    coefficients: Floats,
    classlabels_ints: Ints = (),
    classlabels_strings: Strings = (),
    intercepts: Floats = (),
    multi_class: int = 0,  # tells only how it was trained
    post_transform: str = "NONE",
) -> list[SDVariable]:
    labels = one_of("labels", (classlabels_ints, INT64), (classlabels_strings, STRING))
    transform = chosen("post_transform", post_transform, TRANSFORMS)
    scores = _linear(x, coefficients, intercepts, count := len(intercepts) or len(labels))
    if (count, len(labels)) == (1, 2):
        winners = (scores[:, 0] > 0).cast_to(INT64)
        return [taken(labels, winners), for_both_classes(scores, transform, is_share=True)]
    if count != len(labels):
        raise ArgumentError(f"{len(labels)} labels need as many intercepts, not {count}.")
    return [taken(labels, scores.argmax(1)), transformed(scores, transform)]


def _kernel(x: SDVariable, vectors: Array, kind: str, parameters: Floats) -> SDVariable:
    """[row, vector]."""
    require_among("kernel_type", kind, ("LINEAR", "POLY", "RBF", "SIGMOID"))
    gamma, offset, degree = map(float, _matrix("kernel_params", parameters or (0, 0, 0), 1, 3)[0])
    rows = _rows_for(x, vectors)
    if kind == "RBF":
        return Exp()(-gamma * svm.squared_distances(rows, x.graph.literal(vectors)))
    products: SDVariable = rows @ vectors.T
    if kind == "LINEAR":
        return products
    shifted = gamma * products + offset
    return shifted**degree if kind == "POLY" else Tanh()(shifted)


@translation("SVMRegressor", domain=ML)
def svm_regressor(
    x: SDVariable,
    *,
    coefficients: Floats,
    rho: Floats,
    kernel_params: Floats = (),
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    support_vectors: Floats = (),
) -> SDVariable:
    if n_supports:
        vectors = _matrix("support_vectors", support_vectors, n_supports)
        x = _kernel(x, vectors, kernel_type, kernel_params)
    scores = _linear(x, coefficients, rho[:1], 1)
    if one_class:
        return where(scores > 0, np.float32(1), np.float32(-1))
    return transformed(scores, chosen("post_transform", post_transform, TRANSFORMS))


@translation("SVMClassifier", domain=ML)
def svm_classifier(
    x: SDVariable,
    *,
    coefficients: Floats,
    rho: Floats,
    classlabels_ints: Ints = (),
    classlabels_strings: Strings = (),
    kernel_params: Floats = (),
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: Floats = (),
    prob_b: Floats = (),
    support_vectors: Floats = (),
    vectors_per_class: Ints = (),
) -> list[SDVariable]:
    """Without `prob_a` and `prob_b`, the scores are the decisions between each two classes."""
    labels = one_of("labels", (classlabels_ints, INT64), (classlabels_strings, STRING))
    transform = chosen("post_transform", post_transform, TRANSFORMS)
    classes, count = len(labels), sum(vectors_per_class)
    if not count:
        scores = _linear(x, coefficients, rho[:1] * classes, classes)
        return [taken(labels, scores.argmax(1)), transformed(scores, transform)]
    if len(vectors_per_class) != classes or min(vectors_per_class) < 0:
        raise ArgumentError(f"{classes} classes cannot have {vectors_per_class!r:.60} vectors.")
    pairs = classes * (classes - 1) // 2
    offsets = _matrix("rho", rho, 1, pairs)
    weights = _matrix("coefficients", coefficients, classes - 1, count)
    vectors = _matrix("support_vectors", support_vectors, count)
    kernel = _kernel(x, vectors, kernel_type, kernel_params)
    scores = svm.decisions_by_pair(kernel, weights, vectors_per_class) + offsets
    winners = taken(labels, svm.votes(scores, classes).argmax(1))
    if prob_a or prob_b:
        slopes, shifts = _matrix("prob_a", prob_a, 1, pairs), _matrix("prob_b", prob_b, 1, pairs)
        scores = svm.coupled_probabilities(-(scores * slopes + shifts), classes)
    elif pairs == 1:
        return [winners, for_both_classes(scores, transform, is_share=transform != "none")]
    return [winners, transformed(scores, transform)]


equivalent("Inverse", domain=MICROSOFT)(lambda: Inverse())


@translation("CDist", domain=MICROSOFT)
def distances(a: SDVariable, b: SDVariable, *, metric: str = "sqeuclidean") -> SDVariable:
    require_among("metric", metric, ("euclidean", "sqeuclidean"))
    require_rank("rows, features", a, b)
    squares = svm.squared_distances(a, b)
    if metric == "sqeuclidean":
        return squares
    # The root has no derivative at zero, where two rows are equal.
    return where(squares.eq(0), 0, Sqrt()(where(squares.eq(0), 1, squares)))
