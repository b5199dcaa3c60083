"""Puts the fitted layers into the model, in the spellings that runtimes have kernels for."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto

from samediff.core.dtypes import FLOAT32, Array
from samediff.formats.onnx.datatypes import dtype_to_onnx
from samediff.formats.onnx.table import MICROSOFT
from samediff.graph.graph import Graph
from samediff.graph.variable import SDVariable
from samediff.quantizing.activations import along
from samediff.quantizing.draft import Draft
from samediff.quantizing.fitting import Fitted
from samediff.quantizing.layers import Kind, Layer, Matrix, attributes_of, op_type_of, proto_of
from samediff.quantizing.planning import Plan
from samediff.quantizing.rounding import FLOAT, Codes

# It lets a runtime round a block of activations to 8 bits, and multiply integers.
_INT8_ACCURACY = 4


def write_layers(
    draft: Draft, graph: Graph, layers: Sequence[Layer], plan: Plan, fitted: Fitted
) -> None:
    """`graph` is the draft as it was."""
    writer = _Writer(draft, plan, fitted)
    results = {(x.y if x in plan.outputs else x.sums).name: x for x in layers}
    # The graph has the order. Its own copies of the nodes number their tensors otherwise.
    nodes = {tuple(node.output): node for node in draft.model.graph.node}
    computed = {node: nodes.pop(tuple(proto_of(node).output), None) for node in graph.nodes}
    writer.nodes += nodes.values()
    for node, proto in computed.items():
        if layer := results.get(node.outputs[0].name):
            writer.write(layer, node.outputs[0])
        elif proto is not None:
            writer.nodes.append(proto)
    draft.set_nodes(writer.nodes)


class _Writer:
    """Its methods add nodes, and return the names of their results."""

    def __init__(self, draft: Draft, plan: Plan, fitted: Fitted) -> None:
        self.nodes: list[NodeProto] = []
        self._draft, self._plan, self._fitted = draft, plan, fitted
        # The codes, step and zero point of each tensor that has been rounded, for a kind of layer.
        self._rounded: dict[tuple[SDVariable, Kind], list[str]] = {}
        self._blocks = functools.cache(self._new_blocks)
        self._bytes = functools.cache(self._new_bytes)
        self._floats = functools.cache(self._new_floats)

    def write(self, layer: Layer, result: SDVariable) -> None:
        if layer.kind is Kind.LOOKUP:
            y = self._lookup(layer)
        elif layer in self._plan.outputs:
            y = self._integer_convolution(layer)
        elif layer in self._plan.inputs:
            y = self._integer_product(layer)
        else:
            y = self._float_layer(layer)
        if result.dtype != FLOAT32:
            self._add("Cast", [y], y, to=dtype_to_onnx(result.dtype))
        self.nodes[-1].output[0] = result.name

    def _add(self, op_type: str, inputs: Sequence[str], base: str, **settings: Any) -> str:
        name = self._draft.fresh_name(base)
        self.nodes.append(self._draft.node(op_type, inputs, [name], **settings))
        return name

    def _main(self, op_type: str, inputs: Sequence[str], layer: Layer, **settings: Any) -> str:
        """It has the name of the layer's node, by which adapters are placed."""
        if layer.kind is Kind.CONVOLUTION:
            settings |= {k: value for k, value in attributes_of(layer.node).items() if value != []}
        return self._add(op_type, inputs, layer.y.name, name=proto_of(layer.node).name, **settings)

    def _scaled(self, x: str, factors: Array | None, layer: Layer) -> str:
        if factors is None:
            return x
        shaped = along(factors.astype(FLOAT32), layer.axis, 2 + len(layer.matrix.kernel))
        return self._add("Mul", [x, self._draft.constant(f"{x}_factors", shaped)], x)

    def _input(self, layer: Layer) -> str:
        name = layer.x.name
        return name if layer.x.dtype == FLOAT32 else self._widened(name)

    def _widened(self, x: str) -> str:
        return self._add("Cast", [x], x, to=TensorProto.FLOAT)

    def _bias(self, layer: Layer, bias: Array | None = None) -> str:
        bias = self._fitted.biases[layer] if bias is None else bias
        return self._draft.constant(f"{layer.matrix.name}_bias", bias)

    # Layers that multiply integers

    def _grid(self, x: SDVariable, step: float, zero: int) -> list[str]:
        return [
            self._draft.constant(f"{x.name}_scale", np.array(step, FLOAT32)),
            self._draft.constant(f"{x.name}_zero", np.array(zero, np.uint8)),
        ]

    def _codes_of_input(self, layer: Layer) -> list[str]:
        if (key := (layer.x, layer.kind)) not in self._rounded:
            grid, name = self._plan.inputs[layer], layer.x.name
            inverses = None if grid.factors is None else 1 / grid.factors
            x = self._scaled(self._input(layer), inverses, layer)
            if grid.is_dynamic:
                found = [
                    self._draft.fresh_name(name + end) for end in ("_codes", "_scale", "_zero")
                ]
                self.nodes.append(self._draft.node("DynamicQuantizeLinear", [x], found))
            else:
                found = self._grid(layer.x, grid.step, grid.zero)
                found.insert(0, self._add("QuantizeLinear", [x, *found], f"{name}_codes"))
            self._rounded[key] = found
        return self._rounded[key]

    def _integer_convolution(self, layer: Layer) -> str:
        matrix, grid = layer.matrix, self._plan.outputs[layer]
        scales = self._fitted.codes[matrix].scales.ravel()
        units = scales.astype(np.float64) * self._plan.inputs[layer].step
        bias = np.rint(self._fitted.biases[layer] / units).clip(-(2**30), 2**30).astype(np.int32)
        scales = scales if grid.factors is None else scales / grid.factors
        weights = [
            self._bytes(matrix),
            self._draft.constant(f"{matrix.name}_scale", scales),
            self._draft.constant(f"{matrix.name}_zero", np.zeros((), np.int8)),
        ]
        own = self._grid(layer.y, grid.step, grid.zero)
        inputs = [*self._codes_of_input(layer), *weights, *own, self._bias(layer, bias)]
        codes = [self._main("QLinearConv", inputs, layer), *own]
        self._rounded[layer.y, layer.kind] = codes
        return self._scaled(self._add("DequantizeLinear", codes, layer.y.name), grid.factors, layer)

    def _integer_product(self, layer: Layer) -> str:
        """As ONNX Runtime spells it, and fuses it into one kernel."""
        matrix, name = layer.matrix, layer.y.name
        (x, x_scale, x_zero), w = self._codes_of_input(layer), self._bytes(matrix)
        w = self._add("Transpose", [w], w) if matrix.is_table else w
        scales = self._fitted.codes[matrix].scales.ravel()
        w_scale = self._draft.constant(f"{matrix.name}_scale", scales)
        w_zero = self._draft.constant(f"{matrix.name}_zero", np.zeros((), np.int8))
        sums = self._widened(self._main("MatMulInteger", [x, w, x_zero, w_zero], layer))
        scale = self._add("Mul", [x_scale, w_scale], x_scale)
        return self._add("Add", [self._add("Mul", [sums, scale], name), self._bias(layer)], name)

    # Layers that take floats

    def _float_layer(self, layer: Layer) -> str:
        matrix, x, bias = layer.matrix, self._input(layer), self._bias(layer)
        format, (_, depth, count) = self._plan.formats[matrix], matrix.values.shape
        if layer.kind is Kind.CONVOLUTION:
            return self._main("Conv", [x, self._floats(matrix), bias], layer)
        if format.block:
            w, scales, zeros = self._blocks(matrix)
            w = self._reshaped(w, count, depth // format.block, -1) if matrix.is_table else w
            settings = block_settings(self._fitted.codes[matrix])
            return self._main("MatMulNBits", [x, w, scales, zeros, "", bias], layer, **settings)
        w = self._floats(matrix)
        w = self._add("Transpose", [w], w) if matrix.is_table else w
        if op_type_of(layer.node) == "Gemm":
            return self._main("Gemm", [x, w, bias], layer)
        return self._add("Add", [self._main("MatMul", [x, w], layer), bias], layer.y.name)

    def _lookup(self, layer: Layer) -> str:
        matrix, ids, name = layer.matrix, layer.x.name, layer.y.name
        codes = self._fitted.codes[matrix]
        if codes.format == FLOAT:
            return self._main("Gather", [self._floats(matrix), ids], layer)
        if codes.format.block:
            return self._looked_up_in_blocks(matrix, ids, name)
        rows = self._widened(self._main("Gather", [self._bytes(matrix), ids], layer))
        scales = self._draft.constant(f"{matrix.name}_scale", codes.scales.reshape(-1, 1))
        return self._add("Mul", [rows, self._add("Gather", [scales, ids], scales)], name)

    def _looked_up_in_blocks(self, matrix: Matrix, ids: str, name: str) -> str:
        (table, *grid), format = self._blocks(matrix), self._plan.formats[matrix]
        settings = {"domain": MICROSOFT, "bits": format.bits, "block_size": format.block}
        return self._add("GatherBlockQuantized", [table, ids, *grid], name, **settings)

    # Weights. What turns them into floats reads only constants, so runtimes do it as they load.

    def _reshaped(self, x: str, *shape: int) -> str:
        sizes = self._draft.constant(f"{x}_shape", np.array(shape, np.int64))
        return self._add("Reshape", [x, sizes], x)

    def _new_bytes(self, matrix: Matrix) -> str:
        codes = _laid_out(matrix, self._fitted.codes[matrix].codes)
        return self._draft.constant(f"{matrix.name}_quantized", codes)

    def _new_floats(self, matrix: Matrix) -> str:
        codes, name = self._fitted.codes[matrix], matrix.name
        count, rank = codes.codes[:, 0].size, 2 + len(matrix.kernel)
        if codes.format == FLOAT:
            return self._draft.constant(name, _laid_out(matrix, codes.codes))
        if codes.format.block:  # no convolution takes blocks, so every filter is looked up
            every = self._draft.constant(f"{name}_filters", np.arange(count, dtype=np.int32))
            rows = self._looked_up_in_blocks(matrix, every, name)
            filters = self._reshaped(rows, count, *matrix.kernel, -1)
            return self._add("Transpose", [filters], name, perm=[0, rank - 1, *range(1, rank - 1)])
        scales = codes.scales.ravel()
        if matrix.kernel or matrix.is_table:
            scales = along(scales, 0, rank)
        steps = self._widened(self._bytes(matrix))
        return self._add("Mul", [steps, self._draft.constant(f"{name}_scale", scales)], name)

    def _new_blocks(self, matrix: Matrix) -> list[str]:
        codes, is_looked_up = self._fitted.codes[matrix], matrix.is_table or bool(matrix.kernel)
        names, cast = stored_blocks(self._draft, matrix.name, codes, is_looked_up)
        self.nodes.append(cast)
        return names


def stored_blocks(
    draft: Draft, name: str, codes: Codes, is_looked_up: bool = False
) -> tuple[list[str], NodeProto]:
    """The packed codes, the scales and the zero points, and the node that widens the scales."""
    format, *parts = codes
    rows, scales, zeros = (x.transpose(0, 2, 1).reshape(-1, x.shape[1]) for x in parts)
    packed = _packed(rows, format.bits)
    packed = packed if is_looked_up else packed.reshape(*scales.shape, -1)
    halves = draft.constant(f"{name}_scale", scales.astype(np.float16))
    floats = draft.fresh_name(halves)
    names = [
        draft.constant(f"{name}_quantized", packed),
        floats,
        draft.constant(f"{name}_zero", _packed(zeros.astype(np.uint8), format.bits)),
    ]
    return names, draft.node("Cast", [halves], [floats], to=TensorProto.FLOAT)


def block_settings(codes: Codes) -> dict[str, Any]:
    """Those of the `MatMulNBits` that reads them."""
    (_, depth, count), format = codes.codes.shape, codes.format
    layout = {"K": depth, "N": count, "bits": format.bits, "block_size": format.block}
    return layout | {"domain": MICROSOFT, "accuracy_level": _INT8_ACCURACY}


def _laid_out(matrix: Matrix, values: Array) -> Array:
    if matrix.kernel:
        return matrix.as_filters(values)
    return np.asarray(values[0].T if matrix.is_table else values[0])


def _packed(rows: Array, bits: int) -> Array:
    if bits == 8:
        return rows
    rows = np.pad(rows, [(0, 0), (0, rows.shape[1] % 2)])
    return np.asarray(rows[:, ::2] | rows[:, 1::2] << 4)
