"""Finds the products, convolutions and lookups that have constant weights."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import NodeProto, helper

from samediff.core.dtypes import FLOAT32, Array, is_float
from samediff.formats.onnx.protos import domain_of
from samediff.formats.onnx.source import NodeSource
from samediff.graph.graph import Graph, nodes_needed_for
from samediff.graph.subgraph import Subgraph
from samediff.graph.variable import Node, SDVariable
from samediff.ops.nn.convolution import Convolution

# A smaller table holds settings, or too little to matter.
_LEAST_TABLE = 4096


class Kind(enum.Enum):
    PRODUCT = "MatMul"
    CONVOLUTION = "Conv"
    LOOKUP = "Gather"


@dataclass(eq=False)
class Matrix:
    """Weights as [groups, K, N]. K runs over the taps, and within each over the input channels.

    A table has a column for each entry, so that it is the matrix of a head that is tied to it.
    """

    name: str
    values: Array
    kernel: tuple[int, ...]
    layers: list[Layer] = field(default_factory=list)

    @property
    def is_shared(self) -> bool:
        return len(self.layers) > 1

    @property
    def is_table(self) -> bool:
        return any(layer.kind is Kind.LOOKUP for layer in self.layers)

    def along_k(self, channels: Array) -> Array:
        """A number for each input channel, as [groups, K]."""
        return np.tile(channels.reshape(len(self.values), -1), math.prod(self.kernel))

    def as_filters(self, values: Array) -> Array:
        """Numbers that are laid out as `values` are, in the layout of ONNX's `Conv`."""
        groups, _, outputs = values.shape
        rows = values.transpose(0, 2, 1).reshape(groups * outputs, *self.kernel, -1)
        return np.ascontiguousarray(np.moveaxis(rows, -1, 1))


@dataclass(eq=False)
class Layer:
    """`sums` is the product of `x` and the matrix, plus the bias. It may stand for several nodes.

    `y` is `sums`, or a convolution's result after the ReLU or clip from 0 to `ceiling` behind it.
    """

    kind: Kind
    node: Node
    x: SDVariable
    matrix: Matrix
    bias: Array
    sums: SDVariable
    y: SDVariable
    ceiling: float = math.inf

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def axis(self) -> int:
        """That of the channels, in `x` and `y`."""
        return 1 if self.kind is Kind.CONVOLUTION else -1

    @property
    def convolution(self) -> Convolution:
        assert isinstance(self.node.op, Convolution)
        return self.node.op

    @property
    def input_channels(self) -> int:
        groups, depth, _ = self.matrix.values.shape
        return int(groups * depth // math.prod(self.matrix.kernel))

    @property
    def output_channels(self) -> int:
        return len(self.bias)


def proto_of(node: Node) -> NodeProto:
    return node.source.proto if isinstance(node.source, NodeSource) else NodeProto()


def op_type_of(node: Node) -> str:
    return "" if domain_of(proto := proto_of(node)) else proto.op_type


def attributes_of(node: Node) -> dict[str, Any]:
    return {a.name: helper.get_attribute_value(a) for a in proto_of(node).attribute}


class Constants:
    """The values that follow from stored ones and fixed sizes alone."""

    def __init__(self, graph: Graph) -> None:
        self._known = {
            x: value
            for x in graph.variables
            if (value := x.value if x.weight else getattr(x.type, "constant", None)) is not None
        }
        self._fixed = set(self._known)
        for node in graph.nodes:
            if node.op.is_pure and self._fixed.issuperset(node.inputs):
                self._fixed.update(node.outputs)

    def __contains__(self, x: SDVariable) -> bool:
        return x in self._fixed

    def __getitem__(self, x: SDVariable) -> Array:
        known = self.behind(x)
        (value,) = Subgraph.between(known, [x]).evaluate([self._known[v] for v in known])
        return np.asarray(value)

    def behind(self, x: SDVariable) -> list[SDVariable]:
        """The stored and inferred values that `x` is computed from."""
        read = [x, *(v for node in nodes_needed_for([x], self._known) for v in node.inputs)]
        return [v for v in dict.fromkeys(read) if v in self._known]


def find_layers(graph: Graph, constants: Constants) -> list[Layer]:
    """Those of a graph from an ONNX file, in order, with biases and batch norms folded in."""
    finder = _Finder(graph, constants)
    layers = [layer for node in graph.nodes if (layer := finder.layer_at(node))]
    for layer in layers:
        if layer.kind is not Kind.LOOKUP:
            finder.extend(layer)
    return layers


class _Finder:
    def __init__(self, graph: Graph, constants: Constants) -> None:
        self._constants, self._outputs = constants, set(graph.outputs)
        self._matrices: dict[object, list[Matrix]] = {}

    def layer_at(self, node: Node) -> Layer | None:
        op_type = op_type_of(node)
        if op_type not in ("Conv", "MatMul", "Gemm", "Gather"):
            return None
        x, w, *rest = node.inputs[::-1] if op_type == "Gather" else node.inputs
        settings, constants = attributes_of(node), self._constants
        if x in constants or not all(v in constants and is_float(v.dtype) for v in (w, *rest)):
            return None
        array = constants[w].astype(FLOAT32, copy=False)
        kind, kernel = Kind.PRODUCT if op_type == "Gemm" else Kind(op_type), array.shape[2:]
        if not array.size or not np.isfinite(array).all():
            return None
        if kind is Kind.CONVOLUTION:
            if not isinstance(node.op, Convolution):
                return None
            groups = node.op.groups
            rows = np.moveaxis(array, 1, -1).reshape(groups, len(array) // groups, -1)
            values, count = rows.transpose(0, 2, 1), len(array)
        elif array.ndim != 2 or settings.get("transA"):
            return None
        elif kind is Kind.LOOKUP:
            if settings.get("axis", 0) not in (0, -2) or array.size < _LEAST_TABLE:
                return None
            values, count = array.T[None], array.shape[1]
        else:
            array = array * settings["alpha"] if settings.get("alpha", 1) != 1 else array
            values = (array.T if settings.get("transB") else array)[None]
            count = values.shape[2]
        bias = np.zeros(count, FLOAT32)
        if rest:
            given = constants[rest[0]].astype(FLOAT32)
            if math.prod(given.shape[:-1]) != 1:
                return None
            bias += settings.get("beta", 1) * given.ravel()
        matrix, y = self._matrix(constants.behind(w), values, kernel), node.outputs[0]
        matrix.layers.append(layer := Layer(kind, node, x, matrix, bias, y, y))
        return layer

    def _matrix(self, stored: list[SDVariable], values: Array, kernel: tuple[int, ...]) -> Matrix:
        """Equal weights are one matrix, even if the file holds them twice."""
        alike = self._matrices.setdefault((values.shape, kernel, values[0, 0].tobytes()), [])
        for matrix in alike:
            if np.array_equal(matrix.values, values):
                return matrix
        name = max(stored, key=lambda w: self._constants[w].size).name if stored else "weight"
        alike.append(Matrix(name, values, kernel))
        return alike[-1]

    def extend(self, layer: Layer) -> None:
        """Over the nodes that only scale, shift and clip its result."""
        while (node := self._only_reader(layer.y)) and (affine := self._affine(node, layer)):
            (gain, shift), matrix = affine, layer.matrix
            if not np.isfinite([gain, shift]).all():
                break
            if (gain != 1).any():
                if matrix.is_shared:
                    break
                matrix.values = matrix.values * gain.reshape(len(matrix.values), 1, -1)
            layer.bias = layer.bias * gain + shift
            layer.sums = layer.y = node.outputs[0]
        if node and layer.kind is Kind.CONVOLUTION and (ceiling := self._ceiling(node)):
            layer.y, layer.ceiling = node.outputs[0], ceiling

    def _only_reader(self, y: SDVariable) -> Node | None:
        """If its other inputs are constants."""
        if len(y.consumers) != 1 or y in self._outputs:
            return None
        (node,) = y.consumers
        varying = [x for x in node.inputs if x not in self._constants]
        return node if len(varying) == len(node.outputs) == 1 else None

    def _affine(self, node: Node, layer: Layer) -> tuple[Array, Array] | None:
        """The gain and the shift of each channel, if the node is just that."""
        op_type, settings, is_first = (
            op_type_of(node),
            attributes_of(node),
            node.inputs[0] is layer.y,
        )
        if op_type not in ("BatchNormalization", "Add", "Sub", "Mul", "Div"):
            return None
        others = [self._constants[x].astype(FLOAT32) for x in node.inputs if x is not layer.y]
        is_convolution = layer.kind is Kind.CONVOLUTION
        rank = 2 + len(layer.matrix.kernel) if is_convolution else len(layer.y.shape or [0])
        ones = np.ones(layer.output_channels, FLOAT32)
        if op_type == "BatchNormalization":
            if not (is_first and (is_convolution or rank == 2)) or settings.get("training_mode"):
                return None
            gain, shift, mean, variance = others
            gain = gain / np.sqrt(variance + settings.get("epsilon", 1e-5))
            return (gain, shift - mean * gain) if gain.shape == ones.shape else None
        (value,) = others
        shape = (1,) * (rank - value.ndim) + value.shape
        if value.ndim > rank or value.size not in (1, len(ones)) or value.size != shape[layer.axis]:
            return None
        value = value.ravel() * ones
        match op_type:
            case "Add":
                return ones, value
            case "Sub":
                return (ones, -value) if is_first else (-ones, value)
            case "Mul":
                return value, np.zeros_like(ones)
        return (1 / value, np.zeros_like(ones)) if is_first and value.all() else None

    def _ceiling(self, node: Node) -> float | None:
        """If the node cuts off what is below 0."""
        if op_type_of(node) == "Relu":
            return math.inf
        if op_type_of(node) != "Clip" or any(x.shape != () for x in node.inputs[1:]):
            return None
        if node.inputs[0] not in self._constants and node.inputs[1:]:
            low, high, *_ = *(float(self._constants[x]) for x in node.inputs[1:]), math.inf
            return high if low == 0 < high else None
        return None
