"""Training a quantised weight: a float copy takes its place, until the model is written again.

The copy is quantised in the graph, so training sees the rounding, and the model's own nodes stay.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from samediff.core.dtypes import INT32, UINT8, Array, DataType, is_float
from samediff.graph.editing import replace_inputs, rewire, stored_type, transaction
from samediff.graph.graph import Graph, nodes_needed_for
from samediff.graph.relaxation import may_hold_codes
from samediff.graph.subgraph import Subgraph
from samediff.graph.variable import Node, SDVariable, VariableType, Weight
from samediff.ops.nn.quantization import Quantize
from samediff.ops.nn.requantization import PackedLayer, Requantize, Rescale
from samediff.transforms.quantized_weights import (
    Place,
    QuantizedWeight,
    is_own_bias,
    is_stored,
    quantized_weights,
    stored_value,
)


def make_float_copies(graph: Graph, weights: Iterable[SDVariable]) -> None:
    """For those that are quantised. A layer's matrix and its int32 bias go together."""
    wanted, found = set(weights), quantized_weights(graph)
    biases = {x: _biases_of(weight, found) for x, weight in found.items() if x.dtype != INT32}
    wanted |= {x for x, own in biases.items() if not wanted.isdisjoint(own)}
    if not (chosen := [x for x in found if x in wanted]):
        return
    with transaction(graph):
        for x in (x for x in chosen if x in biases):
            _give_copy(x, found[x], biases[x])
        for x in (x for x in chosen if x.dtype == INT32):  # a bias whose layer's scale stays
            _give_copy(x, found[x]._replace(may_be_rescaled=False), {})


def _biases_of(
    weight: QuantizedWeight, found: dict[SDVariable, QuantizedWeight]
) -> dict[SDVariable, QuantizedWeight | Place]:
    """Each int32 bias, with its own readings or else the scale of the layer's input."""
    biases: dict[SDVariable, QuantizedWeight | Place] = {}
    for reading in weight.readings:
        if reading.bias is not None:
            biases[reading.bias[0].value] = reading.bias[1]
            continue
        layers = (node for node in reading.codes.node.outputs[0].consumers if len(node.inputs) == 3)
        for node in filter(None, (layer.inputs[2].producer for layer in layers)):
            bias = next(iter(node.inputs), None)
            if bias in found and bias.dtype == INT32:
                own = found[bias].readings[0].scale
                if stored_value(own.value).size == stored_value(reading.scale.value).size:
                    biases[bias] = found[bias]
    return biases


def _give_copy(
    x: SDVariable, weight: QuantizedWeight, biases: dict[SDVariable, QuantizedWeight | Place]
) -> None:
    graph, reading = x.graph, weight.readings[0]
    scale, zero = reading.scale.value, reading.zero and reading.zero.value
    can_follow = all(_can_follow(*entry) for entry in biases.items())
    op = _requantizer(x, weight._replace(may_be_rescaled=weight.may_be_rescaled and can_follow))
    if may_hold_codes(x.type):
        shape = reading.form.packed[1:] or x.tensor_type.static_shape or ()
        _, fitted, moved = _replace_codes(x, op, shape, scale, zero)
    elif op.moves_scale:
        # What the file's range cuts off must not widen it.
        codes = stored_value(reading.codes.node.outputs[0])
        rounded = _dequantized(op, codes.shape, codes, scale, zero)
        is_cut = np.isin(codes.astype(np.float32), Quantize(op.dtype).ends)
        x.value = np.where(is_cut & (abs(x.value) > abs(rounded)), rounded, x.value)
        _, fitted, moved = op.outputs(x, scale, zero, name=graph.unused_name(f"{x.name}/codes"))
    else:
        return
    for each in weight.readings if op.moves_scale else ():
        graph.replace_input(*each.scale, fitted)
        if op.moves_zero and each.zero:
            graph.replace_input(*each.zero, moved)
    for node in (each.codes.node for each in weight.readings if op.bits):
        node.op = PackedLayer(node.op)
        rewire(node, (*node.inputs, x))
    for bias, source in biases.items():
        if _can_follow(bias, source):
            _give_bias_copy(bias, source, fitted, scale)


def _can_follow(bias: SDVariable, source: QuantizedWeight | Place) -> bool:
    if isinstance(source, Place):
        return is_own_bias(bias, source.value)
    return source.may_be_rescaled and is_own_bias(bias, source.readings[0].scale.value)


def _give_bias_copy(
    bias: SDVariable, source: QuantizedWeight | Place, fitted: SDVariable, old: SDVariable
) -> None:
    graph, op = bias.graph, Requantize(INT32, -1, moves_scale=False)
    name, shape = graph.unused_name(f"{bias.name}/scale"), bias.value.shape
    if isinstance(source, Place):
        _replace_codes(bias, op, shape, Rescale()(source.value, fitted, name=name), None)
    else:
        (reading,) = source.readings
        scale = Rescale()(reading.scale.value, fitted, old, name=name)
        _replace_codes(bias, op, shape, scale, reading.zero and reading.zero.value)
        graph.replace_input(*reading.scale, scale)


def _requantizer(x: SDVariable, weight: QuantizedWeight) -> Requantize:
    reading = weight.readings[0]
    form, zero = reading.form, reading.zero and stored_value(reading.zero.value)
    dtype = x.dtype if may_hold_codes(x.type) else reading.codes.node.outputs[0].dtype
    bits = form.packed[0] if form.packed else 0
    moves_zero = zero is not None and _is_asymmetric(zero, dtype, bits)
    if bits:
        limits: tuple[int, ...] = (0, 2**bits - 1)
    else:
        is_symmetric = dtype == x.dtype == np.int8 and (zero is None or not zero.any())
        limits = _symmetric_limits(x.value) if is_symmetric else ()
    op = Requantize(UINT8 if bits else dtype, form.axis, form.block_size, limits, bits=bits)
    moves = weight.may_be_rescaled and is_float(reading.scale.value.dtype)
    return op.replace(moves_scale=moves, moves_zero=moves and moves_zero)


def _is_asymmetric(zero: Array, dtype: DataType, bits: int) -> bool:
    """Runtimes may need zero points that are all alike, or in the middle, to stay so."""
    if is_float(zero.dtype):
        return False
    values, (low, high) = np.unique(zero.astype(INT32)), Quantize(dtype).ends
    is_off_centre = zero.size == 1 and abs(values[0] - (low + high) / 2) > 1
    return bool(bits or len(values) > 1 or is_off_centre)


def _symmetric_limits(codes: Array) -> tuple[int, ...]:
    """A file keeps to 7 bits so that the sums of runtimes do not saturate."""
    low, high = int(codes.min()), int(codes.max())
    if max(-low, high) in (63, 64):
        return -64, 64
    return min(low, -127), 127


def _dequantized(
    op: Requantize, shape: tuple[int, ...], codes: Array, *grid: SDVariable | None
) -> Array:
    arrays = [codes, *(stored_value(x) for x in grid if x is not None)]
    graph = Graph.scratch()
    xs = [graph.add_input(stored_type(array, VariableType.VARIABLE)) for array in arrays]
    weight = op.dequantized(shape, xs[0], xs[1], xs[2] if xs[2:] else None)
    value: Array = Subgraph.between(xs, [weight]).evaluate(arrays)[0]
    return value


def _replace_codes(
    x: SDVariable,
    op: Requantize,
    shape: tuple[int, ...],
    scale: SDVariable,
    zero: SDVariable | None,
) -> list[SDVariable]:
    graph, readers = x.graph, list(x.consumers)
    _store(x, _dequantized(op, shape, x.value, scale, zero))
    outputs = op.outputs(x, scale, zero, name=graph.unused_name(f"{x.name}/codes"))
    replace_inputs(
        graph, {n: tuple(outputs[0] if v is x else v for v in n.inputs) for n in readers}
    )
    graph.version += 1
    return outputs


def _store(x: SDVariable, array: Array) -> None:
    """Give it another type, without a look at its readers: they are about to change."""
    x.weight, x.variable_type = Weight(array), VariableType.CONSTANT
    x.type = stored_type(array, x.variable_type)


def float_copies_in(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if isinstance(node.op, Requantize | Rescale)]


def store_codes(graph: Graph) -> None:
    """Put codes and scales where the float copies are. The graph is then fit only to be written."""
    for node in graph.nodes:
        if isinstance(node.op, PackedLayer):
            node.op = node.op.op
            rewire(node, node.inputs[:-1])
    folded = [node for node in float_copies_in(graph) if all(map(is_stored, node.inputs))]
    kept = set(nodes_needed_for(graph.outputs)).difference(folded)
    results = [
        (y, home, stored_value(y))
        for node in folded
        for y, home in zip(node.outputs, node.inputs)
        if not kept.isdisjoint(y.consumers)
    ]
    unchanged = {y for y, home, array in results if _are_same(stored_value(home), array)}
    taken = {x for node in kept for x in node.inputs}.union(graph.outputs)
    taken.update(home for y, home, _ in results if y in unchanged)
    for y, home, array in results:
        if y not in unchanged and (home.weight is None or home in taken):
            home = graph.constant(graph.unused_name(home.name), array)
        elif y not in unchanged:
            _store(home, array)
            taken.add(home)
        for node in kept.intersection(y.consumers):
            rewire(node, tuple(home if x is y else x for x in node.inputs))


def _are_same(a: Array, b: Array) -> bool:
    return a.dtype == b.dtype and np.array_equal(a, b)
