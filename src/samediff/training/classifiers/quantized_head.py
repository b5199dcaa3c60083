"""What a quantised classifier's last layer needs besides new weights: scales and ranges."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from samediff.core.dtypes import Array, extremes, is_integer
from samediff.graph.variable import Node, SDVariable
from samediff.ops.nn.quantization import Dequantize
from samediff.ops.nn.requantization import Requantize, Rescale
from samediff.transforms.quantized_weights import Place, is_stored, place_in, quantized_inputs

# Logits this far from zero, on either side, say "certain" in float32.
_LARGEST_LOGIT = 16


def real_input(node: Node, x: SDVariable) -> SDVariable:
    """An input of `node` as floats, if the node reads it as codes."""
    for form in quantized_inputs(node.op):
        if node.inputs[form.codes] is x and form.scale and is_integer(x.dtype):
            op, grid = Dequantize(form.axis), node.inputs[form.scale : form.zero + 1]
            earlier = [reader.outputs[0] for reader in x.consumers if reader.op == op]
            return earlier[0] if earlier else op(x, *grid)
    return x


def resized_grid(x: SDVariable, old_count: int, count: int) -> Array | None:
    """If `x` is a weight's scale or zero point for each class, a typical one for each new class."""
    ends = (node for node in x.consumers if isinstance(node.op, Requantize | Rescale))
    if x.value.size != old_count or all(
        x is n.inputs[0] and type(n.op) is Requantize for n in ends
    ):
        return None
    shape = [count if size == old_count else size for size in x.value.shape]
    return np.full(shape, np.sort(x.value, None)[old_count // 2])


def widen_ranges(nodes: Sequence[Node]) -> None:
    """Give what a new head's `nodes` quantise a range for any logits. The old may be one-sided."""
    made = {y for node in nodes for y in node.outputs}
    grids: dict[SDVariable, Array] = {}
    others: set[Place | None] = set()
    for node in nodes:
        for form in (form for form in quantized_inputs(node.op) if form.codes < len(node.inputs)):
            scale, zero = place_in(node, form.scale), place_in(node, form.zero)
            if node.inputs[form.codes] not in made:
                others |= {scale, zero}
            elif scale and zero and is_stored(scale.value) and is_stored(zero.value):
                grids |= _for_logits(scale.value, zero.value)
    for x, array in grids.items():
        places = {Place(n, i) for n in x.consumers for i, v in enumerate(n.inputs) if v is x}
        own = {place for place in places if place.node in nodes} - others
        if own == places and x.weight is not None:
            x.value = array
        else:
            copy = x.graph.constant(x.graph.unused_name(x.name), array)
            for place in own:
                x.graph.replace_input(*place, copy)


def _for_logits(scale: SDVariable, zero: SDVariable) -> dict[SDVariable, Array]:
    if not is_integer(zero.dtype) or scale.shape not in ((), (1,)):
        return {}
    low, high = extremes(zero.dtype)
    values = {scale: 2 * _LARGEST_LOGIT / (high - low + 1), zero: (low + high + 1) // 2}
    return {x: np.full(x.tensor_type.static_shape or (), v, x.dtype) for x, v in values.items()}
