"""Finds the layers that can take an adapter, in branches and loops too."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import cast

from samediff.core.dtypes import is_float
from samediff.core.errors import NotKnownYetError, SameDiffError
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.graph import Graph
from samediff.graph.subgraph import Subgraph, SubgraphStep
from samediff.graph.variable import Node, SDVariable, Weight
from samediff.ops.nn.convolution import Convolution, Convolving
from samediff.ops.primitives.contraction import MatMul
from samediff.ops.primitives.shapes import Permute
from samediff.training.adapters.ops import LowRankAdapter, LowRankUpdate
from samediff.training.layers import contraction_in, layers_reading, op_within
from samediff.transforms.copying import copy_into
from samediff.transforms.walking import bodies_of
from samediff.transforms.weights import find_weights

_MOVES = ("Transpose", "Cast", "Identity", "Reshape")


@dataclass(frozen=True)
class Layer:
    """A stored weight, and what its adapter needs to know of the layers that read it."""

    weight: SDVariable
    # Exporters often give a matrix a number for a name, and the meaningful one to its node.
    names: tuple[str, ...]
    # That of a @ b.
    shape: tuple[int, int]
    # Whether the rows of a @ b are the layer's outputs, as in PyTorch.
    has_outputs_first: bool
    kernel: tuple[int, ...] = ()
    is_quantized: bool = False
    # The node of its adapter, if it has one. That may lie in a copy of a branch.
    adapter: Node | None = None

    @property
    def is_free(self) -> bool:
        """Neither adapted, nor a factor of an adapter that was saved beside a quantised weight."""
        return self.adapter is None and ".lora_" not in self.weight.name


@dataclass(frozen=True)
class QuantizedUse:
    """A node gives what a layer with a quantised `weight` makes of `x`."""

    x: SDVariable
    weight: SDVariable
    shape: tuple[int, int]
    product: Node
    convolution: Convolution | None = None
    kernel: tuple[int, ...] = ()


def layers_in(graph: Graph) -> list[Layer]:
    """In the order in which their weights are stored."""
    floats = {w.weight for w in find_weights(graph) if w.ndim > 1}
    stored: dict[Weight | None, SDVariable] = {x.weight: x for x in graph.variables if x.weight}
    found: dict[Weight | None, Layer] = {}
    factors: set[Weight | None] = set()
    for part in _with_bodies(graph):
        for layer in (*_quantized_layers(part), *_float_layers(part, floats)):
            key = layer.weight.weight
            names = (stored[key].name, *(found[key].names if key in found else ()), *layer.names)
            found[key] = replace(
                found.get(key, layer), weight=stored[key], names=tuple(dict.fromkeys(names))
            )
            factors.update(x.weight for x in (layer.adapter.inputs[-2:] if layer.adapter else ()))
    return [found[key] for key in stored if key in found and key not in factors]


def holds_subgraphs(op: DynamicCustomOp) -> bool:
    values = [*op.properties_for_function().values(), *dict(getattr(op, "attributes", ())).values()]
    return any(isinstance(value, Subgraph) for value in values)


def quantized_use(node: Node) -> QuantizedUse | None:
    """Recognises the last node of a layer that takes floats and gives floats."""
    name, attributes = _onnx_name(node), dict(getattr(node.op, "attributes", ()))
    if name == "MatMulNBits" and node.inputs[1].weight:
        x, weight = node.inputs[:2]
        return QuantizedUse(x, weight, (attributes["K"], attributes["N"]), node)
    if name == "Mul" and (converted := _made_by(node.inputs[0], "Cast")):
        sums = converted.inputs[0]
        sums = biased.inputs[0] if (biased := _made_by(sums, "Add")) else sums
        product = _made_by(sums, "MatMulInteger", "ConvInteger")
        return _use_in(product, _unquantized(product.inputs[0])) if product else None
    if name == "MatMulIntegerToFloat":
        return _use_in(node, _unquantized(node.inputs[0]))
    is_plain = attributes.get("alpha", 1) == 1 and not attributes.get("transA")
    if name in ("MatMul", "Gemm", "Conv", "DynamicQuantizeMatMul") and is_plain:
        return _use_in(node, node.inputs[0])
    return None


def _use_in(product: Node, x: SDVariable | None) -> QuantizedUse | None:
    read = weight = product.inputs[1]
    while node := _made_by(weight, "DequantizeLinear", *_MOVES):
        weight = node.inputs[0]
    if x is None or not is_float(x.dtype) or weight.weight is None:
        return None
    shape = read.tensor_type.static_shape
    is_dequantized = any(_onnx_name(node) == "DequantizeLinear" for node in weight.consumers)
    if shape is None or (is_float(weight.dtype) and not is_dequantized):
        return None
    if len(shape) == 2:
        rows, columns = shape[::-1] if _transposes_weight(product) else shape
        return QuantizedUse(x, weight, (rows, columns), product)
    inner = op_within(product, Convolving) if len(shape) > 2 else None
    if not isinstance(inner, Convolving) or inner.groups > 1:
        return None
    convolution = Convolution(**inner.properties_for_function())
    sides = shape[0], math.prod(shape[1:])
    return QuantizedUse(x, weight, sides, product, convolution, shape[2:])


def _quantized_layers(graph: Graph) -> Iterator[Layer]:
    for node in graph.nodes:
        if use := quantized_use(node):
            (y,) = node.outputs
            update = next((n for n in y.consumers if isinstance(n.op, LowRankUpdate)), None)
            # An update has taken the place and the name of the layer's last node.
            names = (update if update and use.product is node else use.product).name, y.name
            is_convolution = use.convolution is not None
            yield Layer(use.weight, names, use.shape, is_convolution, use.kernel, True, update)


def _float_layers(graph: Graph, weights: set[Weight | None]) -> Iterator[Layer]:
    for w in (x for x in graph.variables if x.weight in weights):
        adapters = (n for n in w.consumers if isinstance(n.op, LowRankAdapter) and n.inputs[0] is w)
        adapter, shape = next(adapters, None), cast(tuple[int, ...], w.dims)
        for node in layers_reading(adapter.outputs[0] if adapter else w):
            inner, kernel = contraction_in(node), cast(tuple[int, ...], ())
            if quantized_use(node) or holds_subgraphs(node.op):
                continue
            if isinstance(inner, Convolving):
                is_first, kernel = not inner.kernel_first, shape[2:]
                # Filters are one side of the matrix, and all that each of them reads is the other.
                split = 1 if is_first else -1
            else:
                is_first, split = _is_transposed_for(node), -1
            sides = math.prod(shape[:split]), math.prod(shape[split:])
            names = node.name, node.outputs[0].name
            yield Layer(w, names, sides, is_first, kernel, False, adapter)


def _is_transposed_for(layer: Node) -> bool:
    is_transposed, x = _transposes_weight(layer), layer.inputs[-1 if len(layer.inputs) < 2 else 1]
    while (node := x.producer) is not None and len(node.inputs) == 1:
        is_transposed, x = is_transposed ^ bool(op_within(node, Permute)), node.inputs[0]
    return is_transposed


def _transposes_weight(layer: Node) -> bool:
    return bool(getattr(op_within(layer, MatMul), "transpose_b", False))


def _with_bodies(graph: Graph) -> Iterator[Graph]:
    """The graph, and a copy of each branch and loop in it, which shares its stored values."""
    yield graph
    for node in graph.nodes:
        if holds_subgraphs(node.op) and node not in graph.gradient_nodes:
            bodies = []
            with contextlib.suppress(NotKnownYetError):
                bodies = bodies_of(node.op, [x.type for x in node.inputs])
            for body in bodies:
                inner, outer = Graph.scratch(), node.inputs[-len(body.inputs) :]
                copies = copy_into(inner, filter(_is_stored, outer))
                given = [
                    copies[x] if x in copies and x.type == kind else inner.add_input(kind)
                    for x, kind in zip(outer, body.inputs)
                ]
                with contextlib.suppress(SameDiffError):  # a branch that these sizes never take
                    body.subgraph.replay(given, functools.partial(add_step, inner))
                yield from _with_bodies(inner)


def add_step(graph: Graph, step: SubgraphStep, inputs: list[SDVariable]) -> tuple[SDVariable, ...]:
    """Under its own name, or one like it."""
    return graph.add_node(step.op, inputs, default_name=step.name, source=step.source).outputs


def _is_stored(x: SDVariable) -> bool:
    """Or made from a stored value by an adapter, a transpose or the like."""
    while (node := x.producer) is not None and node.inputs:
        is_decoded = isinstance(node.op, LowRankAdapter) or _made_by(x, "DequantizeLinear")
        if len(node.inputs) > 1 and not is_decoded:
            return False
        x = node.inputs[0]
    return x.weight is not None


def _unquantized(codes: SDVariable) -> SDVariable | None:
    node = _made_by(codes, "DynamicQuantizeLinear", "QuantizeLinear")
    return node.inputs[0] if node else None


def _made_by(x: SDVariable, *names: str) -> Node | None:
    return x.producer if x.producer and _onnx_name(x.producer) in names else None


def _onnx_name(node: Node) -> str | None:
    """Quantised layers come only from ONNX files, whose nodes are kept as they came."""
    return getattr(getattr(node.source, "proto", None), "op_type", None) or (
        getattr(node.op, "name", None) if node.op.op_name == "onnx" else None
    )
