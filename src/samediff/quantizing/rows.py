"""A sample of a layer's inputs, as the rows of a weighted least-squares problem."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from samediff.core.dtypes import FLOAT32, Array
from samediff.quantizing.layers import Kind, Layer
from samediff.quantizing.rounding import Curvature
from samediff.quantizing.streams import Values

_ROWS_PER_INPUT, _USUAL_ROWS, _USUAL_NUMBERS = 8, 2**14, 2**23
_LEAST_WEIGHT = 0.2
_MOST_INPUTS_PER_ROW = 32


class Rows:
    """Rows are [groups, count, K], less their mean, and times the root of their weight.

    Those of the even batches come first, so that the two halves have no example in common.
    """

    def __init__(self, layer: Layer, x: Values, positions: Sequence[Array], factors: Array) -> None:
        self._layer = layer
        self._batches = [*range(0, len(positions), 2), *range(1, len(positions), 2)]
        # A rounded number may have decided on another length.
        self._batches = [i for i in self._batches if x.exact[i].shape == x.rounded[i].shape]
        if not self._batches:
            self._batches, x = [0], Values(x.exact, x.exact)
        self._chosen, weights = _sample(layer, [positions[i] for i in self._batches])
        self._half = sum(len(c) for i, c in zip(self._batches, self._chosen) if i % 2 == 0)
        self._weights = (weights / weights.sum()).astype(FLOAT32)

        def read(v: Array, i: int, chosen: Array) -> Array:
            return _patches(layer, v, positions[i].shape, chosen) / factors[:, None]

        self._inputs, self.mean = self._centred(lambda i, chosen: read(x.rounded[i], i, chosen))
        self._errors, self.exact_mean = self._centred(lambda i, chosen: read(x.exact[i], i, chosen))
        self._errors -= self._inputs

    @property
    def are_too_few(self) -> bool:
        """To say anything that would repay a Gram matrix, which is huge after a flattened image."""
        return bool(len(self._weights) * _MOST_INPUTS_PER_ROW < self._inputs.shape[2])

    @functools.cached_property
    def curvature(self) -> Curvature:
        return Curvature(self._inputs.mT @ self._inputs, 1 / float(self._weights @ self._weights))

    def of_results(self, y: Values) -> tuple[Array, Array]:
        """The rows and the mean of the error in a tensor that is shaped as the layer's result."""
        groups, axis = len(self._inputs), self._layer.axis

        def read(i: int, chosen: Array) -> Array:
            error = np.moveaxis(y.exact[i] - y.rounded[i], axis, -1)
            rows = error[np.unravel_index(chosen, error.shape[:-1])]
            rows = rows.reshape(len(chosen), groups, error.shape[-1] // groups)
            return np.asarray(rows.swapaxes(0, 1))

        return self._centred(read)

    def times_error(self, weights: Array, drift: Array | None) -> list[Array]:
        """For each half, the inputs times the error that they cause with these weights."""
        if drift is None and weights.shape[2] >= weights.shape[1]:
            return [products @ weights for products in self._times_own_errors]
        return self._times(self._errors @ weights + (0 if drift is None else drift))

    @functools.cached_property
    def _times_own_errors(self) -> list[Array]:
        return self._times(self._errors)

    def _times(self, errors: Array) -> list[Array]:
        halves = slice(self._half), slice(self._half, None)
        return [self._inputs[:, half].mT @ errors[:, half] for half in halves]

    def _centred(self, read: Callable[[int, Array], Array]) -> tuple[Array, Array]:
        rows = np.concatenate(list(map(read, self._batches, self._chosen)), 1, dtype=FLOAT32)
        mean = self._weights[None] @ rows
        rows -= mean
        rows *= np.sqrt(self._weights)[:, None]
        return rows, mean


def _sample(layer: Layer, positions: Sequence[Array]) -> tuple[list[Array], Array]:
    """The chosen positions of each batch, and the weights of all. Sensitive ones count more."""
    groups, depth, _ = layer.matrix.values.shape
    count = max(_ROWS_PER_INPUT * depth, min(_USUAL_ROWS, _USUAL_NUMBERS // (groups * depth)))
    # One random probe gives only a rough sensitivity, so the weights are evened out.
    weights = np.sqrt(np.concatenate([p.ravel() for p in positions]), dtype=np.float64)
    weights = weights / (weights.mean() or 1) + _LEAST_WEIGHT
    chances = np.minimum(weights * (count / weights.sum()), 1) if count < len(weights) else 1.0
    is_chosen = np.random.default_rng(0).random(len(weights)) < chances
    parts = np.split(is_chosen, np.cumsum([p.size for p in positions])[:-1])
    return list(map(np.flatnonzero, parts)), (weights / chances)[is_chosen]


def _patches(layer: Layer, x: Array, shape: tuple[int, ...], chosen: Array) -> Array:
    """What the layer reads for the chosen positions among those of this shape."""
    if layer.kind is Kind.PRODUCT:
        return np.asarray(x.reshape(-1, x.shape[-1])[chosen][None])
    op, kernel, groups = layer.convolution, layer.matrix.kernel, len(layer.matrix.values)
    example, *places = np.unravel_index(chosen, shape)
    taps = np.unravel_index(np.arange(math.prod(kernel)), kernel)
    indices, is_inside = [], True
    for axis, (place, tap, size) in enumerate(zip(places, taps, x.shape[2:])):
        stride = op.strides[axis] if op.strides else 1
        dilation = op.dilations[axis] if op.dilations else 1
        margins = max((shape[1 + axis] - 1) * stride + (kernel[axis] - 1) * dilation + 1 - size, 0)
        before = (margins + (op.padding == "same_lower")) // 2
        if op.padding == "explicit":
            before = op.pads[axis] if op.pads else 0
        index = place[:, None] * stride + tap * dilation - before
        indices.append(np.clip(index, 0, size - 1))
        is_inside = is_inside & (index == indices[-1])
    patches = np.moveaxis(x, 1, -1)[example[:, None], *indices] * np.expand_dims(is_inside, -1)
    patches = patches.reshape(len(chosen), math.prod(kernel), groups, x.shape[1] // groups)
    depth = layer.matrix.values.shape[1]
    return np.asarray(patches.transpose(2, 0, 1, 3).reshape(groups, len(chosen), depth))
