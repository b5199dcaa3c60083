"""Ops that no namespace offers: importers, gradients and other ops put them in a graph."""

import numpy as np
from ops.harness import case, checks, normal
from scipy import special

from samediff.ops.math.reseeding import Reseeded
from samediff.ops.nn.activations import Softmax
from samediff.ops.nn.grouped_attention import GroupedAttention
from samediff.ops.primitives.contraction import RoundingMatMul
from samediff.ops.widening import ImplicitCast


def filters_gradient(graph, x, w, grad):
    y = graph.cnn.conv1d(x, w.reshape((3, 3, 4)))  # only the images may have dynamic dimensions
    return graph.grad((y * grad).sum(), [w])[0]


def filters_gradient_by_hand(x, w, grad):
    windows = np.lib.stride_tricks.sliding_window_view(x, len(w), axis=2)
    return np.einsum("nitk,not->kio", windows, grad)


def attention_by_hand(queries, keys, values, starts, ends):
    scores = queries @ keys.repeat(2, 1).swapaxes(2, 3) / np.sqrt(keys.shape[-1])
    at = np.arange(keys.shape[2])
    is_seen = (at >= starts[:, None, :, None]) & (at < ends[:, None, :, None])
    return special.softmax(np.where(is_seen, scores, -np.inf), -1) @ values.repeat(2, 1)


RUNS = [np.array([[0, 0, 2]]), np.array([[3, 4, 5]])]
CASES = [
    case(lambda g, x: ImplicitCast(x.dtype)(x), [normal(3, 4)], np.array, id="implicit_cast"),
    case(Reseeded(Softmax(), 1), [normal(3, 4)], lambda x: special.softmax(x, -1)),
    case(RoundingMatMul(), [normal(3, 4), normal(4, 5)], np.matmul),
    case(
        filters_gradient,
        [normal(2, 3, 7), normal(3, 3, 4), normal(2, 4, 5)],
        filters_gradient_by_hand,
        id="filters_gradient",
    ),
    case(
        GroupedAttention(),
        [normal(2, 4, 3, 6), normal(2, 2, 5, 6), normal(2, 2, 5, 6), *RUNS],
        attention_by_hand,
    ),
]

TestCases = checks(CASES)
