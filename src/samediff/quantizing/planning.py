"""Decides how wide each matrix is, which layers multiply integers, and their activations' grids.

Each choice has an error, which the survey predicts, and a price in time or in bytes. A little of
both is spent where it removes most error.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from samediff.core.dtypes import Array
from samediff.graph.variable import SDVariable
from samediff.quantizing.activations import ELEMENTWISE, Grid, Ranges, grid_for, telling_range
from samediff.quantizing.layers import Kind, Layer, Matrix, op_type_of
from samediff.quantizing.rounding import BYTES, FLOAT, PAIRED_BYTES, Format
from samediff.quantizing.survey import Findings

# The bits that a weight takes on average, with its share of the scales.
_BITS_FOR_4, _SPARE_BYTES_FOR_8 = 5.4, 0.03
_BLOCKED = (Format(4, 128), Format(4, 64), Format(4, 32), Format(8, 64), Format(8, 32))
# The nodes and names that turn codes into weights.
_OVERHEAD_BYTES = 200

# Times are counted in float multiply-adds, and follow ONNX Runtime's on a CPU with AVX2.
_INTEGER_TIME = 0.5
# For each element: of any layer's result, of one more pass over a tensor, and of the changes of
# layout around a float convolution.
_RESULT_TIME, _PASS_TIME, _LAYOUT_TIME = 20, 10, 18
_SPARE_TIME = 0.14
# Where integers are quicker still, as with VNNI, more than this would show.
_MOST_FLOAT_WORK = 0.15
# A hundredth of the time must remove at least this share of the error.
_LEAST_GAIN = 0.003

_SAMPLED_OUTPUTS = 256


class Sizes(NamedTuple):
    """How many numbers a layer reads and gives for one batch."""

    x: int
    y: int


def multiply_adds(layer: Layer, sizes: Sizes) -> int:
    return 0 if layer.kind is Kind.LOOKUP else sizes.y * int(layer.matrix.values.shape[1])


@dataclass
class Plan:
    formats: dict[Matrix, Format] = field(default_factory=dict)
    # The grids of the layers that multiply integers. Only a convolution's result is rounded.
    inputs: dict[Layer, Grid] = field(default_factory=dict)
    outputs: dict[Layer, Grid] = field(default_factory=dict)
    # As predicted, and only to be compared with each other.
    errors: dict[Layer, float] = field(default_factory=dict)

    def multiplies_integers(self, layer: Layer) -> bool:
        is_blocked = layer.kind is Kind.PRODUCT and self.formats[layer.matrix].block > 0
        return is_blocked or layer in self.inputs


def make_plan(findings: Mapping[Layer, Findings], sizes: Mapping[Layer, Sizes], bits: int) -> Plan:
    plan = Plan(errors=dict.fromkeys(findings, 0.0))
    if bits == 8:
        _Activations(findings, sizes).add_to(plan)
    choices = {layer.matrix: _formats(layer.matrix, bits) for layer in findings}
    choices |= {layer.matrix: [PAIRED_BYTES] for layer in plan.inputs}
    if bits == 8:
        budget = (1 + _SPARE_BYTES_FOR_8) * sum(_bytes(matrix, BYTES) for matrix in choices)
    else:
        budget = _BITS_FOR_4 / 8 * sum(matrix.values.size for matrix in choices)
    errors = {
        (layer, format): _weight_error(layer, found, format, _factors(plan.inputs.get(layer)))
        for layer, found in findings.items()
        for format in choices[layer.matrix]
    }
    offers = {
        matrix: {
            format: (sum(errors[layer, format] for layer in matrix.layers), _bytes(matrix, format))
            for format in formats
        }
        for matrix, formats in choices.items()
    }
    plan.formats = _within(budget, offers)
    for layer in findings:
        plan.errors[layer] += errors[layer, plan.formats[layer.matrix]]
    return plan


def _factors(grid: Grid | None) -> Array | None:
    return grid.factors if grid else None


def _formats(matrix: Matrix, bits: int) -> list[Format]:
    depth = matrix.values.shape[1]
    blocked = [format for format in _BLOCKED if bits == 4 and depth % format.block == 0]
    return [*(blocked or [BYTES]), FLOAT]


def _bytes(matrix: Matrix, format: Format) -> float:
    bits = matrix.values.size * format.bits_per_weight(matrix.values.shape[1])
    return bits / 8 + _OVERHEAD_BYTES * (format != FLOAT)


def _weight_error(layer: Layer, found: Findings, format: Format, factors: Array | None) -> float:
    if format == FLOAT:
        return 0.0
    matrix = layer.matrix
    groups, _, count = matrix.values.shape
    some = slice(None, None, math.ceil(count / _SAMPLED_OUTPUTS))
    weights, depths = matrix.values[:, :, some], matrix.along_k(found.depths)
    if factors is not None:
        factors = matrix.along_k(factors)
        weights, depths = weights * factors[..., None], depths / factors**2
    shares = found.shares.reshape(groups, 1, count)[:, :, some]
    shares = shares / shares.sum() if shares.any() else shares
    steps = format.steps(weights).astype(np.float64)
    depths = depths.reshape(groups, steps.shape[1], -1).sum(2, keepdims=True)
    return float((steps**2 * depths * shares).sum()) / 12 * found.uncompensated


def _within(
    budget: float, offers: Mapping[Matrix, Mapping[Format, tuple[float, float]]]
) -> dict[Matrix, Format]:
    """Each offer is an error and a size. From the smallest, the best bargains that still fit."""
    chosen = {matrix: min(own, key=lambda format: own[format][1]) for matrix, own in offers.items()}
    budget -= sum(offers[matrix][format][1] for matrix, format in chosen.items())
    while True:
        bargains = []
        for matrix, own in offers.items():
            error, size = own[chosen[matrix]]
            bargains += [
                ((error - less) / (more - size + 1), more - size, matrix, format)
                for format, (less, more) in own.items()
                if less < error and more - size <= budget
            ]
        if not bargains:
            return chosen
        _, price, matrix, chosen[matrix] = max(bargains, key=lambda bargain: bargain[0])
        budget -= price


@dataclass(eq=False)
class _Site:
    """A tensor that has to be rounded if its producer or one of its readers multiplies integers."""

    x: SDVariable
    kind: Kind
    size: int
    producer: Layer | None = None
    readers: list[Layer] = field(default_factory=list)

    @property
    def layers(self) -> list[Layer]:
        return [self.producer, *self.readers] if self.producer else self.readers

    @functools.cached_property
    def has_other_readers(self) -> bool:
        nodes = {layer.node for layer in self.readers}
        return not nodes.issuperset(self.x.consumers) or self.x in self.x.graph.outputs


class _Outcome(NamedTuple):
    error: float
    time: float
    grid: Grid | None = None
    # The part of the error that is the activations' own.
    rounding: float = 0.0


# A layer that is left to floats, or a site that may spend a pass on factors for its channels.
_Favour = Layer | _Site


class _Activations:
    """Starts from integers everywhere, and grants favours while there is time for them."""

    def __init__(self, findings: Mapping[Layer, Findings], sizes: Mapping[Layer, Sizes]) -> None:
        self._findings, self._sizes = findings, sizes
        self._layers = [layer for layer in findings if layer.kind is not Kind.LOOKUP]
        sites: dict[tuple[SDVariable, Kind], _Site] = {}
        for layer in self._layers:
            site = _Site(layer.x, layer.kind, sizes[layer].x)
            sites.setdefault((layer.x, layer.kind), site).readers.append(layer)
            if layer.kind is Kind.CONVOLUTION:
                sites[layer.y, layer.kind] = _Site(layer.y, layer.kind, sizes[layer].y, layer)
        self._sites = list(sites.values())
        self._sites_of: dict[_Favour, list[_Site]] = {site: [site] for site in self._sites}
        for site in self._sites:
            for layer in site.layers:
                self._sites_of.setdefault(layer, []).append(site)
        self._outcome = functools.cache(self._new_outcome)
        self._choices = functools.cache(self._new_choices)

    def add_to(self, plan: Plan) -> None:
        favours = self._granted()
        for site in self._sites:
            outcome = self._at(site, favours)
            if outcome.grid is not None:
                integers = [layer for layer in site.layers if layer not in favours]
                plan.errors[self._most_affected(site, integers)] += outcome.rounding
                for layer in integers:
                    (plan.outputs if layer is site.producer else plan.inputs)[layer] = outcome.grid

    def _most_affected(self, site: _Site, integers: Sequence[Layer]) -> Layer:
        """The layer under whose name the error of rounding this tensor is reported."""
        if site.producer in integers:
            return integers[0]
        totals = {
            layer: x.sensitivity.sum() for layer in integers if (x := self._findings[layer].x)
        }
        return max(totals, key=totals.__getitem__)

    def _granted(self) -> set[_Favour]:
        favours: set[_Favour] = set()
        error, time = self._total([*self._layers, *self._sites], favours)
        time += _PASS_TIME * self._elementwise_work()
        spare_time = _SPARE_TIME * time
        spare_work = _MOST_FLOAT_WORK * self._work(self._layers)
        # Rounding between two layers goes only when both are left to floats.
        moves: list[Sequence[_Favour]] = [[x] for x in self._sites_of]
        moves += [site.layers for site in self._sites if len(site.layers) > 1]
        while True:
            bargains = []
            for move in moves:
                new = [x for x in move if x not in favours]
                before, after = (self._total(new, each) for each in (favours, favours.union(new)))
                gain, price = before[0] - after[0], max(after[1] - before[1], 1)
                is_worth_it = gain > _LEAST_GAIN * error * min(price / time * 100, 1)
                if is_worth_it and price <= spare_time and self._work(new) <= spare_work:
                    bargains.append((gain / price, gain, price, new))
            if not bargains:
                return favours
            _, gain, price, new = max(bargains, key=lambda bargain: bargain[0])
            favours.update(new)
            error -= gain
            spare_time -= price
            spare_work -= self._work(new)

    def _elementwise_work(self) -> int:
        """How many numbers the activation functions and shortcuts between the layers give."""
        sizes, total = {layer.y: self._sizes[layer].y for layer in self._layers}, 0
        for node in next(iter(sizes)).graph.nodes if sizes else ():
            if op_type_of(node) in ELEMENTWISE and node.outputs[0] not in sizes:
                sizes[node.outputs[0]] = max(sizes.get(x, 0) for x in node.inputs)
                total += sizes[node.outputs[0]]
        return total

    def _work(self, parts: Sequence[_Favour]) -> int:
        return sum(multiply_adds(x, self._sizes[x]) for x in parts if isinstance(x, Layer))

    def _total(self, parts: Sequence[_Favour], favours: set[_Favour]) -> tuple[float, float]:
        """The error and the time that these layers and sites have a say in."""
        sites = dict.fromkeys(site for part in parts for site in self._sites_of[part])
        outcomes = [self._at(site, favours) for site in sites]
        time = sum(outcome.time for outcome in outcomes)
        for layer in (part for part in parts if isinstance(part, Layer)):
            time += self._work([layer]) * (1 if layer in favours else _INTEGER_TIME)
            time += _RESULT_TIME * self._sizes[layer].y
            if layer in favours:
                sizes, is_product = self._sizes[layer], layer.kind is Kind.PRODUCT
                time += _PASS_TIME * sizes.x if is_product else _LAYOUT_TIME * sum(sizes)
        return sum(outcome.error for outcome in outcomes), time

    def _at(self, site: _Site, favours: Collection[_Favour]) -> _Outcome:
        integers = tuple(layer for layer in site.layers if layer not in favours)
        return self._outcome(site, integers, site in favours)

    def _new_outcome(self, site: _Site, integers: tuple[Layer, ...], may_spend: bool) -> _Outcome:
        floats = [layer for layer in site.readers if layer not in integers]
        error = sum(_weight_error(x, self._findings[x], BYTES, None) for x in floats)
        if not integers:
            return _Outcome(error, 0)
        # Codes that go straight from one layer to the next have their factors in the weights.
        is_direct = site.producer in integers and not (floats or site.has_other_readers)
        choices = self._choices(site, integers)
        best = min(choices, key=lambda x: x.error) if is_direct or may_spend else choices[0]
        passes = 0 if is_direct else 1 if _factors(best.grid) is None else 2
        if passes == 1 and site.producer in integers:  # ONNX Runtime dequantises for each reader
            passes = max(len(site.x.consumers) - len(integers) + 1, 1)
        return best._replace(error=error + best.error, time=passes * _PASS_TIME * site.size)

    def _new_choices(self, site: _Site, integers: tuple[Layer, ...]) -> list[_Outcome]:
        """First the grid without factors."""
        readers = [layer for layer in integers if layer is not site.producer]
        channels = self._ranges(site, integers)
        is_shared = any(layer.matrix.is_shared for layer in readers)
        choices = []
        for evenness in (0,) if is_shared else (0, 0.5, 0.75, 1):
            grid = grid_for(channels, evenness, is_dynamic=site.kind is Kind.PRODUCT)
            steps = grid.step * (1 if grid.factors is None else grid.factors.astype(np.float64))
            rounding = float(np.sum(channels.sensitivity * steps**2)) / 12
            weights = sum(
                _weight_error(x, self._findings[x], PAIRED_BYTES, grid.factors) for x in readers
            )
            choices.append(_Outcome(rounding + weights, 0, grid, rounding))
        return choices

    def _ranges(self, site: _Site, integers: Sequence[Layer]) -> Ranges:
        if (producer := site.producer) and producer in integers:
            found = self._findings[producer].y
            assert found is not None
            ranges = Ranges.expected(found, site.size)
            if producer.y is not producer.sums:
                return ranges._replace(ceiling=producer.ceiling)
            ends = telling_range(site.x, ranges.low.min(), ranges.high.max())
            return ranges._replace(low=ranges.low.clip(*ends), high=ranges.high.clip(*ends))
        inputs = [x for layer in integers if (x := self._findings[layer].x)]
        found = replace(inputs[0], sensitivity=np.sum([x.sensitivity for x in inputs], 0))
        if site.kind is Kind.PRODUCT:  # a dynamic grid cuts nothing off
            return Ranges(found.lows.min(0), found.highs.max(0), found.sensitivity)
        return Ranges.expected(found, site.size)
