"""Telling a model's weights from its other constants, by what each is used for."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from samediff.core.dtypes import FLOAT32, Array, is_float
from samediff.core.errors import SameDiffError
from samediff.core.types import TensorType, ValueType
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.editing import redirect
from samediff.graph.graph import Graph
from samediff.graph.relaxation import may_hold_codes
from samediff.graph.variable import Node, SDVariable, VariableType, Weight
from samediff.ops.control.conditional import If
from samediff.ops.control.loop import While
from samediff.ops.nn.activations import PRelu
from samediff.ops.nn.losses import WeightedLoss
from samediff.ops.nn.quantization import Quantize
from samediff.ops.primitives.arithmetic import Add, Divide, Multiply, Subtract
from samediff.ops.primitives.contraction import Contract
from samediff.ops.primitives.elementwise import Elementwise
from samediff.ops.primitives.gather_scatter import Gather
from samediff.ops.primitives.logic import Cast, Where
from samediff.ops.primitives.reductions import ReduceSum
from samediff.ops.primitives.shapes import Identity, Movement, ShapeOf
from samediff.ops.primitives.slicing import Concat
from samediff.ops.primitives.transcendental import Cos, Sin, Sqrt
from samediff.ops.primitives.windows import Sliding
from samediff.transforms.globs import matching
from samediff.transforms.group_norms import group_norm_input
from samediff.transforms.quantized_weights import is_own_bias, quantized_weights
from samediff.transforms.tables import computed_tables, is_ladder
from samediff.transforms.walking import Body, bodies_of

# Attention masks are made with -10000 or anything lower, and no trained value comes near that.
_MASKING = -1e4


def find_weights(
    graph: Graph, match: str | Iterable[str] | None = None, *, with_codes: bool = False
) -> list[SDVariable]:
    """The stored values that are weights, or those among them whose names fit a glob in `match`.

    They are floats or, `with_codes`, also the integers of quantised weights.

    Where an exporter merged equal weights into one and its `Identity`s, the graph is edited so
    that each is stored by itself. So it is where a weight was merged with an op's setting.
    """
    copies = _merged_copies(graph)
    stored = {x: x.weight.array for x in graph.variables if x.weight and is_float(x.dtype)}
    quantized = quantized_weights(graph)
    for reading in (reading for weight in quantized.values() for reading in weight.readings):
        stored.pop(reading.scale.value, None)
    if with_codes:
        pairs = (each.bias for w in quantized.values() for each in w.readings if each.bias)
        biases = (bias.value for bias, scale in pairs if is_own_bias(bias.value, scale.value))
        stored |= {x: x.weight.array for x in (*quantized, *biases) if x.weight}
    if (declared := getattr(graph.source, "trainable", None)) is not None:
        found = {x for x in stored if x.weight in declared}
    else:
        found = _Uses(stored | {y: stored[x] for y, x in copies.items() if x in stored}).weights_of(
            graph
        )
    found.update(x for x in graph.variables if x.variable_type is VariableType.VARIABLE)
    weights = matching({x: [x.name] for x in graph.variables if x in found}, match, "weight")
    shared = {copies.get(x, x) for x in weights}
    apart = {y: _stored_apart(y, stored[x]) for y, x in copies.items() if x in shared}
    weights = [apart.get(x, x) for x in weights]
    for x in (x for x in weights if x.variable_type is VariableType.CONSTANT):
        _part_from_settings(x)
    return weights


def _part_from_settings(weight: SDVariable) -> None:
    """Give a copy to each layer that reads the weight as a setting, such as a batch norm's mean."""
    graph = weight.graph
    uses = [
        (node, i) for node in weight.consumers for i, x in enumerate(node.inputs) if x is weight
    ]
    # A primitive that reads it so, as in w / sqrt(sum(w ** 2)), is part of a formula of the weight.
    settings = [
        (n, i) for n, i in uses if isinstance(n.op, CompositeOp) and i in n.op.setting_inputs
    ]
    for node, position in settings if len(settings) < len(uses) else ():
        name = graph.unused_name(weight.name)
        copy = graph.add_stored(Weight(weight.value), VariableType.CONSTANT, name)
        graph.replace_input(node, position, copy)


def _merged_copies(graph: Graph) -> dict[SDVariable, SDVariable]:
    """Each `Identity` of a float constant, with that constant, if the format merges them so."""
    if not getattr(graph.source, "merges_equal_weights", False):
        return {}
    return {
        node.outputs[0]: x
        for node in graph.nodes
        if type(node.op) is Identity and node.source is not None
        if (x := node.inputs[0]).variable_type is VariableType.CONSTANT and is_float(x.dtype)
        if len(x.consumers) > 1
    }


def _stored_apart(copy: SDVariable, array: Array) -> SDVariable:
    """Put a constant of the same name in the place of an `Identity`."""
    graph, name, identity = copy.graph, copy.name, copy.producer
    assert identity is not None
    graph.rename_variable(copy, graph.unused_name(name))
    constant = graph.add_stored(Weight(array.copy()), VariableType.CONSTANT, name)
    redirect(copy.consumers, copy, constant)
    if copy in (outputs := graph.outputs):
        graph.outputs = [constant if y is copy else y for y in outputs]
    graph.remove([identity])
    return constant


class _Value(NamedTuple):
    """What the search knows of a value."""

    type: ValueType
    # Whether its elements depend on those of a feed.
    is_data: bool = False
    # The stored values that it is made from, if it is no data: a transposed or cast weight, say.
    made_from: frozenset[SDVariable] = frozenset()
    # Whether it comes straight from a layer with one output, whose bias is a single number.
    awaits_bias: bool = False
    # Whether it is data that has met a weight, as a model's raw input has not.
    is_hidden: bool = False
    # The vectors that have just been subtracted from it: means, if it is now divided by a spread.
    centred_by: frozenset[SDVariable] = frozenset()
    # Whether it is made from the square root of a constant, or from a division by one.
    is_spread: bool = False
    # The vectors that it has just been scaled by, or looked up in.
    scaled_by: frozenset[SDVariable] = frozenset()
    # Whether it is what a loss gave.
    is_loss: bool = False


class _Uses:
    """Follows stored floats, through composites and subgraphs, to where they meet the data."""

    def __init__(self, arrays: dict[SDVariable, Array]) -> None:
        self.arrays = arrays
        self.weights: set[SDVariable] = set()
        self.subtracted: set[SDVariable] = set()
        self.means: set[SDVariable] = set()
        self.class_weights: set[SDVariable] = set()
        self.angles: dict[type, set[SDVariable]] = {Sin: set(), Cos: set()}

    def weights_of(self, graph: Graph) -> set[SDVariable]:
        values = {x: _Value(x.type, True) for x in graph.inputs}
        own = {x: _Value(x.type, False, frozenset([x])) for x in self.arrays}

        def read(node: Node) -> list[_Value]:
            found = [own.get(x) or values.get(x) or _Value(x.type) for x in node.inputs]
            if self._normalizes_groups(node, found):
                found[1:] = [_Value(x.type) for x in found[1:]]
            return found

        for node in graph.nodes:
            if node not in graph.gradient_nodes:
                kinds = [y.type for y in node.outputs]
                values.update(zip(node.outputs, self._through(node.op, read(node), kinds)))
        angles = self.angles[Sin] & self.angles[Cos]
        frequencies = {
            x for x in angles if _is_vector(self.arrays[x]) and is_ladder(self.arrays[x])
        }
        found = (self.weights | (self.subtracted - self.means)) - self.class_weights - frequencies
        return found - computed_tables({x: self.arrays[x] for x in found if is_float(x.dtype)})

    def _normalizes_groups(self, node: Node, inputs: Sequence[_Value]) -> bool:
        """Whether the node is an exported group norm, whose ones and zeros only fill a place."""
        if not node.inputs or group_norm_input(node.op, node.inputs[0]) is None:
            return False
        return all(
            (self.arrays[x] == neutral).all()
            for value, neutral in zip(inputs[1:], (1, 0))
            for x in value.made_from
        )

    def _inside(self, body: Body, inputs: Sequence[_Value]) -> list[_Value]:
        return body.propagate(inputs, lambda step, xs: self._through(step.op, xs, step.outputs))

    def _through(
        self, op: DynamicCustomOp, inputs: list[_Value], kinds: Sequence[ValueType]
    ) -> list[_Value]:
        self._note_class_weights_and_angles(op, inputs)
        is_loss = op.is_loss or any(x.is_loss for x in inputs)
        for position in op.setting_inputs:
            if position < len(inputs):
                inputs[position] = inputs[position]._replace(made_from=frozenset())
        centred_by = self._take_subtracted(op, inputs)
        is_centred = any(x.centred_by for x in inputs)
        is_data = any(x.is_data for x in inputs) and not isinstance(op, ShapeOf)
        made_from = frozenset().union(*(x.made_from for x in inputs))
        if isinstance(op, Quantize):
            return [inputs[0]._replace(type=kinds[0])]
        if isinstance(op, PRelu):
            self.weights |= inputs[1].made_from
        scaled_by = frozenset().union(*(x.scaled_by for x in inputs))
        if (made_from or is_centred or scaled_by) and isinstance(op, CompositeOp | If | While):
            try:
                results = self._opened(op, inputs, kinds)
                return [y._replace(type=kind, is_loss=is_loss) for y, kind in zip(results, kinds)]
            except SameDiffError:
                pass  # ranks are missing, or a branch does not fit these sizes
        if made_from and (is_data or isinstance(op, Contract)):
            self.weights.update(
                x
                for position, value in enumerate(inputs)
                for x in value.made_from
                if _is_learned(self.arrays[x], op, position, inputs)
            )
        if isinstance(op, Contract):
            awaits_bias = any(_has_one_output(op, i, x) for i, x in enumerate(inputs))
        else:
            only_moves = isinstance(op, Movement | Sliding | Cast | Identity)
            awaits_bias = only_moves and inputs[0].awaits_bias
        is_hidden = any(x.is_hidden for x in inputs) or not self.weights.isdisjoint(made_from)
        is_spread = isinstance(op, Sqrt | Divide) or any(x.is_spread for x in inputs)
        if not is_data or not isinstance(op, Movement | Concat | Cast | Identity | ReduceSum):
            scaled_by = frozenset()
        if is_data and isinstance(op, Multiply | Contract | Gather):
            own = frozenset(x for x in made_from if _is_vector(self.arrays[x]))
            is_rescaled = not own and not all(x.is_data for x in inputs)
            scaled_by = own.union(*(x.scaled_by for x in inputs if is_rescaled))
        has_codes = not isinstance(op, ShapeOf) and any(
            x.made_from and may_hold_codes(x.type) for x in inputs
        )
        return [
            _Value(
                kind,
                is_data and getattr(kind, "known", None) is None,
                made_from if (is_float(kind.dtype) or has_codes) and not is_data else frozenset(),
                awaits_bias,
                is_hidden and is_data,
                centred_by,
                is_spread and not is_data,
                scaled_by,
                is_loss,
            )
            for kind in kinds
        ]

    def _note_class_weights_and_angles(self, op: DynamicCustomOp, inputs: list[_Value]) -> None:
        if isinstance(op, WeightedLoss):
            self.class_weights |= inputs[1].scaled_by
        elif isinstance(op, Multiply) and any(x.is_loss for x in inputs):
            self.class_weights.update(*(x.made_from | x.scaled_by for x in inputs if not x.is_loss))
        elif type(op) in self.angles:
            self.angles[type(op)] |= inputs[0].made_from | inputs[0].scaled_by

    def _take_subtracted(self, op: DynamicCustomOp, inputs: list[_Value]) -> frozenset[SDVariable]:
        """A subtracted vector is a mean, unless it shifts hidden values and no spread follows."""
        if isinstance(op, Divide) or (
            isinstance(op, Multiply) and any(x.is_spread for x in inputs)
        ):
            self.means.update(*(x.centred_by for x in inputs))
        if not isinstance(op, Subtract):
            return frozenset()
        given = inputs[1].made_from
        vectors = frozenset(x for x in given if _is_vector(self.arrays[x]))
        if inputs[0].is_hidden and len(given) == 1:
            self.subtracted.update(x for x in vectors if _is_learned(self.arrays[x], op, 1, inputs))
        inputs[1] = inputs[1]._replace(made_from=given - vectors)
        return vectors

    def _opened(
        self, op: CompositeOp | If | While, inputs: list[_Value], kinds: Sequence[ValueType]
    ) -> list[_Value]:
        bodies = bodies_of(op, [x.type for x in inputs])
        if isinstance(op, CompositeOp):
            return self._inside(bodies[0], inputs)
        if isinstance(op, If):
            branches = [self._inside(body, inputs[1:]) for body in bodies]
            return [
                _Value(
                    a.type,
                    a.is_data or b.is_data,
                    a.made_from | b.made_from,
                    is_hidden=a.is_hidden or b.is_hidden,
                )
                for a, b in zip(*branches)
            ]
        state = [_Value(kind, True, is_hidden=any(x.is_hidden for x in inputs)) for kind in kinds]
        self._inside(bodies[0], [*state, *inputs[1 + op.state_count :]])
        for start in inputs[1 : 1 + op.state_count]:
            self.weights.update(x for x in start.made_from if _varies(self.arrays[x]))
        return state


def _has_one_output(op: Contract, position: int, value: _Value) -> bool:
    if not (value.made_from and isinstance(value.type, TensorType) and value.type.static_shape):
        return False
    shape = value.type.static_shape[op.batch_axes :]
    free = shape[op.summed_axes :] if position else shape[: len(shape) - op.summed_axes]
    return math.prod(free) == 1


def _is_learned(array: Array, op: DynamicCustomOp, position: int, inputs: list[_Value]) -> bool:
    """Whether a stored array is a weight, given that this input of `op` is made from it."""
    is_alone = len(inputs[position].made_from) == 1
    if array.size <= 1:  # an epsilon, a scale or a bound, unless a layer has just one of its kind
        is_bias = isinstance(op, Add) and inputs[1 - position].awaits_bias
        return array.size == 1 and array.ndim > 0 and is_alone and (is_bias or type(op) is Contract)
    if isinstance(op, Contract | Gather):
        return True
    values = array if array.dtype.kind == "f" else array.astype(FLOAT32)
    if is_float(array.dtype) and (values.min() <= _MASKING or not np.isfinite(values).all()):
        return False
    if isinstance(op, Multiply):
        return not (_varies(values) and ((values == 0) | (values == 1)).all())
    if isinstance(op, Add | Subtract | Divide | CompositeOp):
        return True
    # Among the data, as a class token is. What is the same throughout is only a filler.
    return (isinstance(op, Where) or not isinstance(op, Elementwise)) and _varies(values)


def _is_vector(array: Array) -> bool:
    return array.size in array.shape


def _varies(array: Array) -> bool:
    return array.size > 1 and bool((array != array.flat[0]).any())


def trainable(graph: Graph) -> list[SDVariable]:
    """The stored values that are not frozen."""
    return [x for x in graph.variables if x.variable_type is VariableType.VARIABLE]
