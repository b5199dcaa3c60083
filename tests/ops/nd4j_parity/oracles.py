"""im2col, pooling, LRN and upsampling3d as plain loops. Nothing here imports samediff."""

import itertools
import math
from typing import NamedTuple

import numpy as np


class Geometry(NamedTuple):
    """The nine leading integer arguments of every windowed op."""

    kh: int
    kw: int
    sh: int = 1
    sw: int = 1
    ph: int = 0
    pw: int = 0
    dh: int = 1
    dw: int = 1
    same: bool = False

    def axis(self, which, size):
        """How many windows there are along height (0) or width (1), and the padding before."""
        kernel, stride, padding, dilation = self[which:8:2]
        extent = (kernel - 1) * dilation + 1
        if not self.same:
            return (size + 2 * padding - extent) // stride + 1, padding
        count = math.ceil(size / stride)
        return count, max((count - 1) * stride + extent - size, 0) // 2

    def windows(self, shape):
        """For each result position, the (tap, pixel) pairs inside the image, in row-major order."""
        (rows, top), (columns, left) = self.axis(0, shape[2]), self.axis(1, shape[3])
        for n, c, a, b in np.ndindex(*shape[:2], rows, columns):
            taps = []
            for i, j in np.ndindex(self.kh, self.kw):
                row, column = a * self.sh - top + i * self.dh, b * self.sw - left + j * self.dw
                if 0 <= row < shape[2] and 0 <= column < shape[3]:
                    taps.append(((n, c, i, j, a, b), (n, c, row, column)))
            yield (n, c, a, b), taps

    def pooled_shape(self, shape):
        return (*shape[:2], self.axis(0, shape[2])[0], self.axis(1, shape[3])[0])


def im2col(x, geometry, pad_value=0):
    n, c, rows, columns = geometry.pooled_shape(x.shape)
    result = np.full((n, c, geometry.kh, geometry.kw, rows, columns), pad_value, x.dtype)
    for _, taps in geometry.windows(x.shape):
        for tap, pixel in taps:
            result[tap] = x[pixel]
    return result


def col2im(columns, shape, geometry):
    result = np.zeros(shape, columns.dtype)
    for _, taps in geometry.windows(shape):
        for tap, pixel in taps:
            result[pixel] += columns[tap]
    return result


def pool(x, geometry, kind, extra):
    result = np.empty(geometry.pooled_shape(x.shape), x.dtype)
    for place, taps in geometry.windows(x.shape):
        values = [x[pixel] for _, pixel in taps]
        if kind == "MAX":
            result[place] = max(values)
        elif kind == "AVG":
            result[place] = sum(values) / (geometry.kh * geometry.kw if extra else len(values))
        else:
            result[place] = sum(abs(value) ** extra for value in values) ** (1 / extra)
    return result


def pool_gradient(x, g, geometry, kind, extra):
    result, y = np.zeros_like(x), pool(x, geometry, kind, extra)
    for place, taps in geometry.windows(x.shape):
        for _, pixel in taps:
            if kind == "MAX" and x[pixel] == y[place]:
                result[pixel] += g[place]
                break
            if kind == "AVG":
                result[pixel] += g[place] / (geometry.kh * geometry.kw if extra else len(taps))
            if kind == "PNORM" and x[pixel] != 0:
                share = (abs(x[pixel]) / y[place]) ** (extra - 1)
                result[pixel] += g[place] * np.sign(x[pixel]) * share
    return result


def _neighbours(place, channels, below, above):
    *pixel, c = place
    return [(*pixel, j) for j in range(max(c - below, 0), min(c + above, channels - 1) + 1)]


def _lrn_scale(x, below, above, bias, alpha):
    scale = np.empty_like(x)
    for place in np.ndindex(x.shape):
        window = _neighbours(place, x.shape[-1], below, above)
        scale[place] = bias + alpha * sum(x[j] ** 2 for j in window)
    return scale


def lrn(x, below, above, bias, alpha, beta):
    return x * _lrn_scale(x, below, above, bias, alpha) ** -beta


def lrn_gradient(x, g, below, above, bias, alpha, beta):
    scale, result = _lrn_scale(x, below, above, bias, alpha), np.empty_like(x)
    for c in np.ndindex(x.shape):
        readers = _neighbours(c, x.shape[-1], above, below)  # whose windows hold channel c
        echo = sum(g[j] * x[j] * scale[j] ** (-beta - 1) for j in readers)
        result[c] = g[c] * scale[c] ** -beta - 2 * alpha * beta * x[c] * echo
    return result


def _sources(shape, scales):
    """Each voxel of the upsampled [N, C, D, H, W] volume, with the one that it copies."""
    factors = (1, 1, *scales)
    for place in itertools.product(*(range(n * k) for n, k in zip(shape, factors))):
        yield place, tuple(i // k for i, k in zip(place, factors))


def upsample(x, scales):
    result = np.empty(np.multiply(x.shape, (1, 1, *scales)), x.dtype)
    for place, source in _sources(x.shape, scales):
        result[place] = x[source]
    return result


def upsample_gradient(x, g, scales):
    result = np.zeros_like(x)
    for place, source in _sources(x.shape, scales):
        result[source] += g[place]
    return result
