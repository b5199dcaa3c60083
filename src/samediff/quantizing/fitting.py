"""Fits each layer in turn to give the float model's results from the rounded model's inputs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from samediff.core.dtypes import FLOAT32, Array
from samediff.graph.subgraph import Subgraph, SubgraphStep
from samediff.quantizing.activations import Grid
from samediff.quantizing.layers import Kind, Layer, Matrix, op_type_of
from samediff.quantizing.planning import Plan
from samediff.quantizing.programs import Programs
from samediff.quantizing.rounding import Codes, Curvature, nearest
from samediff.quantizing.rows import Rows
from samediff.quantizing.samples import Batch
from samediff.quantizing.streams import Streams, Values
from samediff.quantizing.survey import Findings

# An int32 bias has room for this many steps, with the sums beside it.
_MOST_BIAS_STEPS = 2**29
# For a matrix of which only the survey knows the inputs.
_EXTRA_DAMPING = 0.15


class Fitted(NamedTuple):
    """The codes are those for inputs that have been divided by their grid's factors."""

    codes: dict[Matrix, Codes]
    biases: dict[Layer, Array]


def siblings_in(layers: Sequence[Layer], plan: Plan) -> list[list[Layer]]:
    """Layers that read the same rows, as the three projections before attention do."""
    groups: dict[object, list[Layer]] = {}
    for layer in layers:
        key = (layer.x, layer in plan.inputs) if layer.kind is Kind.PRODUCT else layer
        groups.setdefault(key, []).append(layer)
    return list(groups.values())


class Fitter:
    def __init__(
        self,
        findings: Mapping[Layer, Findings],
        plan: Plan,
        batches: Sequence[Batch],
        programs: Programs,
    ) -> None:
        self._findings, self._plan, self._programs = findings, plan, programs
        self._streams = Streams(list(findings), batches, programs)
        self._fitted = Fitted({}, {})

    def fit(self, groups: Iterable[Sequence[Layer]]) -> Fitted:
        for siblings in groups:
            self._fit(siblings)
        return self._fitted

    def _fit(self, siblings: Sequence[Layer]) -> None:
        first, codes = siblings[0], self._fitted.codes
        x = self._inputs_of(first)
        for matrix in (layer.matrix for layer in siblings):
            if matrix not in codes and (matrix.is_shared or matrix.is_table):
                codes[matrix] = self._rounded_for_all_readers(matrix)
        if first.kind is not Kind.LOOKUP:
            each = zip(*(self._findings[layer].positions for layer in siblings))
            positions = [np.sum(sensitivities, 0) for sensitivities in each]
            rows = Rows(first, x, positions, _factors(first, self._plan.inputs.get(first)))
            for layer in siblings:
                self._fit_to(rows, layer)
            del rows
        for layer in siblings:
            results = self._results(layer, x) if self._streams.is_needed(layer.y) else None
            self._streams.finish(layer, results)

    def _inputs_of(self, layer: Layer) -> Values:
        x = self._streams[layer.x]
        if layer.kind is Kind.LOOKUP:
            return x
        x = Values(*([v.astype(FLOAT32, copy=False) for v in column] for column in x))
        if grid := self._plan.inputs.get(layer):
            return x._replace(rounded=[grid.rounded(v, layer.axis) for v in x.rounded])
        return x

    def _rounded_for_all_readers(self, matrix: Matrix) -> Codes:
        """From the survey, since the first reader needs the codes before the others have inputs."""
        findings = [self._findings[layer] for layer in matrix.layers]
        depths = matrix.along_k(np.sum([found.depths for found in findings], 0))
        gram = depths[..., None] * np.eye(depths.shape[1]) * _EXTRA_DAMPING
        gram += sum(found.gram for found in findings if found.gram is not None)
        least = np.max([self._least_scale(layer, layer.bias) for layer in matrix.layers], 0)
        return Curvature(gram).rounded(matrix.values, self._plan.formats[matrix], least)

    def _least_scale(self, layer: Layer, bias: Array) -> Array:
        groups, _, count = layer.matrix.values.shape
        if layer not in self._plan.outputs:
            return np.zeros((groups, 1, count), FLOAT32)
        most = self._plan.inputs[layer].step * _MOST_BIAS_STEPS
        return abs(bias).reshape(groups, 1, count) / most

    def _fit_to(self, rows: Rows, layer: Layer) -> None:
        matrix, codes = layer.matrix, self._fitted.codes
        weights = matrix.values * _factors(layer, self._plan.inputs.get(layer))[..., None]
        aim, drift = rows.exact_mean @ weights, None
        if shortcut := self._shortcut_of(layer):
            drift, mean = rows.of_results(shortcut)
            aim += mean
        least = self._least_scale(layer, abs(layer.bias) + abs(aim).ravel())
        if matrix not in codes and rows.are_too_few:
            codes[matrix] = nearest(weights, self._plan.formats[matrix], least)
        elif matrix not in codes:
            wanted = weights + rows.curvature.correction(*rows.times_error(weights, drift))
            codes[matrix] = rows.curvature.rounded(wanted, self._plan.formats[matrix], least)
        shortfall = aim - rows.mean @ codes[matrix].values
        self._fitted.biases[layer] = layer.bias + shortfall.ravel()

    def _shortcut_of(self, layer: Layer) -> Values | None:
        """What the result is added to. The layer can take back some of that tensor's error."""
        readers = list(layer.y.consumers)
        if layer.y is not layer.sums or [op_type_of(node) for node in readers] != ["Add"]:
            return None
        if layer.y in layer.y.graph.outputs:
            return None
        for other in filter(self._streams.has, readers[0].inputs):
            values, positions = self._streams[other], self._findings[layer].positions
            if all(_is_like_result(layer, *each) for each in zip(*values, positions)):
                return values
        return None

    def _results(self, layer: Layer, x: Values) -> Values:
        matrix, grid = layer.matrix, self._plan.outputs.get(layer)
        weights = self._fitted.codes[matrix].values
        weights = weights / _factors(layer, self._plan.inputs.get(layer))[..., None]
        exact = self._applied(layer, x.exact, matrix.values, layer.bias)
        bias = self._fitted.biases.get(layer, layer.bias)
        rounded = self._applied(layer, x.rounded, weights, bias)
        if grid:
            rounded = (grid.rounded(y, layer.axis) for y in rounded)
        dtype = layer.y.dtype
        return Values(*([y.astype(dtype, copy=False) for y in ys] for ys in (exact, rounded)))

    def _applied(
        self, layer: Layer, xs: list[Array], weights: Array, bias: Array
    ) -> Iterable[Array]:
        if layer.kind is Kind.LOOKUP:
            return (weights[0].T[x] for x in xs)
        if layer.kind is Kind.PRODUCT:
            return (np.tensordot(x, weights[0], 1) + bias for x in xs)
        body = Subgraph(3, (SubgraphStep(layer.convolution, (0, 1, 2), 1),), (3,))
        stored = layer.matrix.as_filters(weights), bias
        results = self._programs.run(body, [xs, *([w] * len(xs) for w in stored)], len(xs))
        is_clipped = layer.y is not layer.sums
        return (y.clip(0, layer.ceiling, out=y) if is_clipped else y for (y,) in results)


def _is_like_result(layer: Layer, exact: Array, rounded: Array, positions: Array) -> bool:
    count, rank = layer.output_channels, 2 + len(layer.matrix.kernel)
    is_alike = exact.shape == rounded.shape and exact.size == positions.size * count
    return is_alike and exact.ndim >= rank and exact.shape[layer.axis] == count


def _factors(layer: Layer, grid: Grid | None) -> Array:
    """Those of the layer's input, as [groups, K]."""
    if grid is None or grid.factors is None:
        return np.ones(layer.matrix.values.shape[:2], FLOAT32)
    return layer.matrix.along_k(grid.factors)
