"""Reads from a graph whether it scales its own pixels, and from what range."""

from __future__ import annotations

import numpy as np

from samediff.core.dtypes import Array
from samediff.core.errors import SameDiffError
from samediff.graph.graph import Graph, nodes_needed_for, sources_of
from samediff.graph.variable import SDVariable
from samediff.training.layers import contraction_in

# As shares of white: what the usual normalisations subtract, and what they divide by.
_MEANS, _DEVIATIONS = (0.1, 0.7), (0.1, 1.01)


def white_level(x: SDVariable, example_shape: tuple[int, ...]) -> int | None:
    """255 or 1, if the ops before the first layer normalise pixels that run up to that."""
    if (scaled := _first_layers_input(x.graph, x)) is None or scaled is x:
        return None
    batch = x.dims[0] if isinstance(x.dims[0], int) else 1
    try:
        black, grey, white = (
            scaled.eval({x: np.full((batch, *example_shape), level, x.dtype)}).astype(np.float64)
            for level in (0, 0.5, 1)
        )
    except SameDiffError:  # running on the data will say why
        return None
    gain = white - black
    is_read = gain != 0  # and so no padding
    if not is_read.any() or not np.allclose(2 * (grey - black), gain, rtol=0.1):
        return None
    mean, deviation = -black[is_read] / gain[is_read], 1 / gain[is_read]
    if _within(deviation / 255, _DEVIATIONS) or _within(mean / 255, _MEANS):
        return 255
    is_standardised = _within(mean, _MEANS) and _within(deviation, _DEVIATIONS)
    return 1 if is_standardised or np.allclose(deviation * 255, 1, rtol=0.01) else None


def _first_layers_input(graph: Graph, x: SDVariable) -> SDVariable | None:
    """What the first convolution or matmul reads of `x`, if no other input has a part in it."""
    for node in filter(contraction_in, nodes_needed_for(graph.outputs)):
        for operand in node.inputs:
            if x in (fed := [y for y in sources_of([operand]) if y.weight is None]):
                return operand if len(fed) == 1 else None
    return None


def _within(values: Array, bounds: tuple[float, float]) -> bool:
    return bool(bounds[0] <= values.min() and values.max() <= bounds[1])
