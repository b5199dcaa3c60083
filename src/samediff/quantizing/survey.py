"""Measures, in the float graph, each layer's ranges and what an error there does to the outputs.

If r is noise of variance 1, the square of an output error e is the mean of (r . e)^2. So one
backward pass from such noise gives every tensor at once the gradient g for which a small error d in
it costs (g . d)^2. The squares of g are the *sensitivities*.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from samediff.backends.options import Options
from samediff.core.dtypes import FLOAT32, Array
from samediff.core.errors import GradientError
from samediff.graph.graph import Graph
from samediff.graph.reverse import backpropagate
from samediff.graph.variable import SDVariable
from samediff.ops.primitives.logic import where
from samediff.quantizing.judging import Objective
from samediff.quantizing.layers import Kind, Layer
from samediff.quantizing.programs import program_of, types_of
from samediff.quantizing.rounding import Curvature
from samediff.quantizing.samples import Batch, not_finite
from samediff.transforms.copying import copy_into

_USUALLY_LEFT = 0.5
# The measures that are kept for each batch. The others are summed.
_LISTED = ("positions", "x_low", "x_high", "y_low", "y_high")


@dataclass
class Channels:
    """For each channel of a tensor: its ends in each batch, and its sensitivity."""

    lows: Array
    highs: Array
    sensitivity: Array
    # The part of that which lies at the ends. Before a global max pool, it is all of it.
    at_ends: Array


@dataclass
class Findings:
    """An error of variance v in weight [k, n] costs `depths[k] * shares[n] * v`."""

    depths: Array
    shares: Array
    # As `depths`, but for each pair of input channels. Only tables and shared matrices have it.
    gram: Array | None
    # For each batch, the sensitivity of each position in the result.
    positions: list[Array] = field(default_factory=list)
    # If activations are to be rounded. An input's sensitivity is that through this layer alone.
    x: Channels | None = None
    y: Channels | None = None

    @functools.cached_property
    def uncompensated(self) -> float:
        """The share of that cost that is left once weights make up for each other."""
        return _USUALLY_LEFT if self.gram is None else Curvature(self.gram[None]).uncompensated


def survey(
    layers: Sequence[Layer],
    objective: Objective,
    batches: Sequence[Batch],
    steps: Iterable[int],
    with_ranges: bool,
    options: Options,
) -> dict[Layer, Findings]:
    """`steps` counts off the batches."""
    inputs, keys = list(batches[0]), list[tuple[Layer, str]]()

    def measures(graph: Graph, fed: list[SDVariable]) -> list[SDVariable]:
        wanted = [*objective.outputs, *(layer.y for layer in layers)]
        copies = copy_into(graph, wanted, dict(zip(inputs, fed)), keep_names=False)
        sums, seeds = [copies[layer.sums] for layer in layers], objective.probes(copies)
        try:
            gradients = backpropagate(seeds, sums)
        except GradientError:
            gradients = [None] * len(layers)
        found = {
            (layer, name): value
            for layer, gradient in zip(layers, gradients)
            for name, value in _measures(layer, copies, gradient, with_ranges).items()
        }
        keys.extend(found)
        return list(found.values())

    columns = [[batch[x] for batch in batches] for x in inputs]
    program = program_of(measures, types_of(columns), options)
    totals: dict[Layer, dict[str, Any]] = {layer: {} for layer in layers}
    for step in steps:
        for (layer, name), value in zip(keys, program([c[step] for c in columns], step)):
            if not np.isfinite(value).all():
                raise not_finite(layer.name)
            known = totals[layer]
            if name in _LISTED:
                known.setdefault(name, []).append(value)
            else:
                known[name] = known.get(name, 0) + value.astype(np.float64)
    return {layer: _findings(layer, totals[layer]) for layer in layers}


def _measures(
    layer: Layer,
    copies: Mapping[SDVariable, SDVariable],
    gradient: SDVariable | None,
    with_ranges: bool,
) -> dict[str, SDVariable]:
    x, sums = copies[layer.x], copies[layer.sums]
    if gradient is None:  # it decides something discrete, so let its own relative error count
        gradient = Objective.noise_for(sums) / (sums.cast_to(FLOAT32).norm2() + 1e-20)
        gradient = gradient.cast_to(sums.dtype)
    gradient = where(abs(gradient) < math.inf, gradient, 0)  # as that of a root at 0 is not

    def by_channel(v: SDVariable, count: int) -> SDVariable:
        """With the channels along axis 1."""
        return (v if layer.kind is Kind.CONVOLUTION else v.reshape(-1, count)).cast_to(FLOAT32)

    others = [0, *range(2, 2 + len(layer.matrix.kernel))]
    g = by_channel(gradient, layer.output_channels)
    found = {"y_sensitivity": (g * g).sum(others)}
    if layer.kind is Kind.LOOKUP:
        return found | {"gram": g.T @ g}
    found["positions"] = positions = (g * g).sum(1)
    rows = by_channel(x, layer.input_channels)
    # A convolution's input has other positions than its result, so all of them count alike.
    weights = positions.expand_dims(1) if layer.kind is Kind.PRODUCT else positions.mean()
    share = 1 if layer.kind is Kind.PRODUCT else _count(g, others) / _count(rows, others)
    weighted = rows * (weights * share)
    found |= {"sum": weighted.sum(others), "squares": (weighted * rows).sum(others)}
    if layer.matrix.is_shared and layer.kind is Kind.PRODUCT:
        found["gram"] = weighted.T @ rows
    if with_ranges:
        (back,) = backpropagate([(sums, gradient)], [x], given=[x])
        assert back is not None
        back = by_channel(back, layer.input_channels)
        sides = {"x": (rows, where(rows.eq(0), 0, back * back))}  # 0 is never rounded
        if layer.kind is Kind.CONVOLUTION:
            sides["y"] = copies[layer.y], g * g
        for side, (values, squares) in sides.items():
            low, high = values.min(others, keepdims=True), values.max(others, keepdims=True)
            found |= {f"{side}_low": low.reshape(-1), f"{side}_high": high.reshape(-1)}
            found[f"{side}_sensitivity"] = squares.sum(others)
            found[f"{side}_ends"] = where(values.eq(low) | values.eq(high), squares, 0).sum(others)
    return found


def _count(x: SDVariable, axes: Sequence[int]) -> SDVariable:
    return x.shape_of()[np.array(axes)].prod().cast_to(FLOAT32)


def _findings(layer: Layer, totals: dict[str, Any]) -> Findings:
    sensitivity, gram = totals["y_sensitivity"], totals.get("gram")
    if layer.kind is Kind.LOOKUP:  # other data will look up other entries
        entries = layer.matrix.values.shape[2]
        return Findings(sensitivity, np.full(entries, 1 / entries), gram)
    # The bias takes up the mean error, so only what varies about the mean counts.
    total, sums = sensitivity.sum() or 1, totals["sum"]
    depths = np.maximum(totals["squares"] - sums**2 / total, 1e-4 * totals["squares"])
    gram = None if gram is None else gram - np.outer(sums, sums) / total
    x, y = (
        Channels(
            *(
                np.array(totals[f"{side}_{name}"], np.float64)
                for name in ("low", "high", "sensitivity", "ends")
            )
        )
        if f"{side}_low" in totals
        else None
        for side in "xy"
    )
    return Findings(depths, sensitivity / total, gram, totals["positions"], x, y)
