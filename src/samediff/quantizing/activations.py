"""The 8-bit grids that activations are rounded to."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from samediff.core.dtypes import FLOAT32, Array
from samediff.graph.graph import sources_of
from samediff.graph.subgraph import Subgraph
from samediff.graph.variable import Node, SDVariable
from samediff.quantizing.layers import op_type_of
from samediff.quantizing.survey import Channels

TOP_CODE = 255
ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Neg", "Min", "Max", "Clip", "Relu", "LeakyRelu", "Elu", "Erf"),
    *("Gelu", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "Softplus", "Mish", "Swish"),
}
# What an activation function may still change by, beyond the point where it counts as flat. It is
# small, since nearly all of a detector's scores lie on the flat end of a sigmoid.
_FLATNESS = 1e-4
# A channel that was quiet in these few examples may be louder in the next. So its range is at least
# this share of the median channel's, and of the widest one's.
_QUIETEST, _LEAST_FACTOR = 0.2, 1 / 64
# Neighbours are alike, so where one number is cut off, about so many are.
_CUT_TOGETHER = 4


class Grid(NamedTuple):
    """Each channel is divided by its factor, and all are then rounded to (code - zero) * step.

    A dynamic grid finds its own step and zero point in each run. Its `step` is only typical.
    """

    step: float
    zero: int
    factors: Array | None
    is_dynamic: bool

    def rounded(self, x: Array, axis: int) -> Array:
        factors = 1.0 if self.factors is None else along(self.factors, axis, x.ndim)
        step, zero = self.step, self.zero
        if self.is_dynamic:
            scaled = x / factors
            low, high = float(scaled.min(initial=0)), float(scaled.max(initial=0))
            step = (high - low) / TOP_CODE or 1
            zero = round(-low / step)
        steps = x / np.asarray(factors * step, FLOAT32)
        np.clip(np.rint(steps, out=steps), -zero, TOP_CODE - zero, out=steps)
        return np.asarray(steps * np.asarray(factors * step, FLOAT32))


def along(channels: Array, axis: int, rank: int) -> Array:
    """Shaped to broadcast along this axis."""
    return channels.reshape(-1, *[1] * (rank - 1 - axis % rank))


class Ranges(NamedTuple):
    """For each channel."""

    low: Array
    high: Array
    sensitivity: Array
    ceiling: float = math.inf

    @classmethod
    def expected(cls, channels: Channels, size: int) -> Ranges:
        """What was seen in batches of `size` numbers, and a margin for the data to come.

        The ends of the batches follow Gumbel's distribution, so each further `spread` of margin
        cuts off e times less. It stops where coarser steps would cost more than that saves.
        """
        low, high = channels.lows.min(0), channels.highs.max(0)
        width, total = np.maximum(high, 0) - np.minimum(low, 0), channels.sensitivity.sum() or 1
        # Of the sensitivity in a batch, that of the number which may be cut off.
        share = max(channels.at_ends.sum() / total / 2, len(low) / size)

        def margin(ends: Array) -> Array:
            spread = ends.std(0) * math.sqrt(6) / math.pi
            odds = 12 * TOP_CODE**2 * _CUT_TOGETHER * share * spread / (len(ends) * width + 1e-30)
            return np.asarray(spread * np.log(np.maximum(odds, 1)))

        # What has kept to one side of 0 is likely to have come through a ReLU.
        return cls(
            np.maximum(low - margin(channels.lows), -math.inf if low.min() < 0 else 0),
            high + margin(channels.highs),
            channels.sensitivity,
        )


def grid_for(channels: Ranges, evenness: float, is_dynamic: bool) -> Grid:
    """At an `evenness` of 0 all channels have one step. At 1, each fills the range of the codes."""
    below, above = np.maximum(-channels.low, 0), np.maximum(channels.high, 0)
    below, above = (np.maximum(x, _QUIETEST * np.median(x)) for x in (below, above))
    above = np.minimum(above, channels.ceiling)
    if not (below.any() or above.any()):
        return Grid(min(channels.ceiling, 1) / TOP_CODE, 0, None, is_dynamic)
    zeros = np.arange(1, TOP_CODE)[:, None] if below.any() else np.zeros((1, 1), int)
    needs = np.maximum(below / np.maximum(zeros, 1), above / (TOP_CODE - zeros))
    steps = needs.max(1, keepdims=True)
    factors = np.maximum(needs / steps, _LEAST_FACTOR) ** evenness
    sensitivity = channels.sensitivity + (channels.sensitivity.mean() or 1) / 100
    best = np.argmin((factors * steps) ** 2 @ sensitivity)
    # Factors around 1 leave the weights at their usual size, which tuning's rates are meant for.
    middle = np.median(factors[best])
    chosen = (factors[best] / middle).astype(FLOAT32) if evenness else None
    return Grid(float(np.float32(steps[best, 0] * middle)), int(zeros[best, 0]), chosen, is_dynamic)


def telling_range(x: SDVariable, low: float, high: float) -> tuple[float, float]:
    """The part of a range outside which the activation function that reads `x` is flat.

    The function may be spelled out in several nodes, as a hard swish or a GELU often is.
    """
    made, nodes, result = {x}, set[Node](), x
    while True:
        readers = {node for y in made for node in y.consumers} - nodes
        ready = [
            node
            for node in readers
            if op_type_of(node) in ELEMENTWISE
            and all(v in made or _is_one_number(v) for v in node.inputs)
        ]
        if not ready:
            break
        nodes.add(node := min(ready, key=lambda node: node.position))
        made.update(node.outputs)
        inner = made.difference(node.outputs)
        if all(nodes.issuperset(y.consumers) for y in inner) and inner.isdisjoint(x.graph.outputs):
            result = node.outputs[0]
    if result is x or not low < high:
        return -math.inf, math.inf
    points, stored = np.linspace(low, high, 4096).astype(x.dtype), sources_of([result], given=[x])
    stored = [w for w in stored if w is not x]
    function = Subgraph.between([x, *stored], [result])
    values = function.evaluate([points, *(w.value for w in stored)])[0].ravel().astype(FLOAT32)
    tolerance = _FLATNESS * min(float(np.ptp(values)), 1)
    from_low, from_high = (np.flatnonzero(~(abs(values - values[i]) <= tolerance)) for i in (0, -1))
    if not (from_low.size and from_high.size):
        return -math.inf, math.inf
    first, last = max(from_low[0] - 1, 0), min(from_high[-1] + 1, len(points) - 1)
    return (
        float(points[first]) if first > 1 else -math.inf,
        float(points[last]) if last < len(points) - 2 else math.inf,
    )


def _is_one_number(x: SDVariable) -> bool:
    return x.weight is not None and x.weight.array.size == 1
