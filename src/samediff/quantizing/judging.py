"""What counts as a model's error."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np

from samediff.core.dtypes import FLOAT32, Array
from samediff.core.types import TensorType
from samediff.graph.graph import Graph, nodes_needed_for
from samediff.graph.variable import SDVariable
from samediff.ops.builder import Builder
from samediff.ops.nn.activations import Softmax
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.transcendental import Sqrt
from samediff.quantizing.layers import Layer

# Beyond these, a model has more in common with noise than with its original.
_MOST_ERROR, _MOST_DIVERGENCE, _LEAST_AGREEMENT = 0.5, 2.0, 0.5


class Verdict(NamedTuple):
    """`error` is relative and in L2 or, for tokens, a divergence.

    `agreement` is the share of rows of scores whose highest is the same, if there are such rows.
    """

    error: float
    agreement: float | None
    is_useless: bool


@dataclass(frozen=True)
class Objective:
    """The `outputs` that are to stay as they are. Each counts relative to its usual `norms`."""

    outputs: Sequence[SDVariable]
    are_tokens: bool
    norms: Sequence[float] = ()

    @classmethod
    def of(cls, graph: Graph, layers: Sequence[Layer]) -> Objective:
        """Scores for tokens stand alone if no other output has a layer of its own.

        That is so of a decoder's cache, but not of a detector's boxes.
        """
        outputs = list(filter(_holds_floats, graph.outputs))
        for y in outputs:
            if y.name == "logits" and len(shape := y.shape or ()) == 3 and shape[-1] != 1:
                others = set(nodes_needed_for(outputs)).difference(nodes_needed_for([y]))
                if others.isdisjoint(layer.node for layer in layers):
                    return cls([y], are_tokens=True)
        if not outputs:  # they are labels, so the scores behind them serve
            inner = set(nodes_needed_for(layer.x for layer in layers))
            outputs = [layer.y for layer in layers if layer.node not in inner]
        return cls(outputs or _last_floats(graph), are_tokens=False)

    @staticmethod
    def noise_for(y: SDVariable) -> SDVariable:
        draws = cast(Builder, y.graph).random.uniform(shape=y.shape_of(), seed=y.graph.mark())
        return where(draws < 0.5, np.float32(-1), np.float32(1))

    def probes(
        self, copies: Mapping[SDVariable, SDVariable]
    ) -> list[tuple[SDVariable, SDVariable]]:
        """Random cotangents, whose covariance is the curvature of the error."""
        probes = []
        for y, norm in zip(map(copies.__getitem__, self.outputs), self.norms):
            noise = self.noise_for(y)
            if self.are_tokens:
                shares = Softmax(-1)(y.cast_to(FLOAT32))
                noise = Sqrt()(shares) * noise
                noise = noise - shares * noise.sum(-1, keepdims=True)
            probes.append((y, (noise if self.are_tokens else noise / (norm or 1)).cast_to(y.dtype)))
        return probes

    def verdict(self, batches: Iterable[tuple[Sequence[Array], Sequence[Array]]]) -> Verdict:
        """From the outputs that were found and those that were expected, for each batch.

        A batch is left out if a rounded number has decided on another length for it.
        """
        errors, scales = np.zeros((2, len(self.outputs)))
        spread, hits, count = 0.0, [], 0
        for found, expected in batches:
            if any(a.shape != b.shape for a, b in zip(found, expected)):
                continue
            count += 1
            for i, pair in enumerate(zip(found, expected)):
                a, b = (y.astype(FLOAT32, copy=False) for y in pair)
                if not self.are_tokens:  # an infinity that both have is a mask
                    a, b = (np.where(np.isinf(b) & (a == b), 0, y) for y in (a, b))
                errors[i] += _divergence(a, b) if self.are_tokens else _squares(a - b)
                scales[i] += math.prod(b.shape[:-1]) if self.are_tokens else _squares(b)
                if i == 0 and (self.are_tokens or b.ndim == 2) and b.shape[-1] > 1:
                    hits.append((a.argmax(-1) == b.argmax(-1)).ravel())
                    spread += 0 if self.are_tokens else _squares(b - b.mean(-1, keepdims=True))
        error = float(np.mean(errors / np.where(scales == 0, 1, scales))) if count else math.nan
        agreement = float(np.concatenate(hits).mean()) if hits else None
        if self.are_tokens:
            return Verdict(error, agreement, not error <= _MOST_DIVERGENCE)
        # Scores that are nearly tied may change places without harm.
        disagrees = agreement is not None and agreement < _LEAST_AGREEMENT
        is_lost = disagrees and errors[0] > _MOST_ERROR**2 * spread
        return Verdict(error**0.5, agreement, bool(is_lost or not error <= _MOST_ERROR**2))


def _last_floats(graph: Graph) -> list[SDVariable]:
    """The computed float tensors that only steps without floats separate from the outputs."""
    floats = [y for y in graph.variables if _holds_floats(y)]
    read = (x for node in nodes_needed_for(graph.outputs, given=floats) for x in node.inputs)
    return [x for x in dict.fromkeys(read) if _holds_floats(x) and x.producer]


def _holds_floats(y: SDVariable) -> bool:
    return isinstance(y.type, TensorType) and y.is_differentiable


def _squares(x: Array) -> float:
    return float(np.square(x, dtype=np.float64).sum())


def _divergence(found: Array, expected: Array) -> float:
    """Kullback and Leibler's, summed over the rows."""

    def log_shares(logits: Array) -> Array:
        logits = np.maximum(logits - logits.max(-1, keepdims=True), -1e4)
        return np.asarray(logits - np.log(np.exp(logits).sum(-1, keepdims=True)))

    p, q = log_shares(expected), log_shares(found)
    return float((np.exp(p) * (p - q)).sum(dtype=np.float64))
