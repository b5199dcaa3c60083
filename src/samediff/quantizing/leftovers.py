"""Shrinks the weights of no layer that can be fitted, such as an LSTM's or those in a branch."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np
from onnx import GraphProto, NodeProto

from samediff.core.dtypes import FLOAT32, Array
from samediff.formats.onnx.datatypes import dtype_to_onnx
from samediff.formats.onnx.protos import domain_of, keep_only, nested_nodes, subgraphs_of
from samediff.formats.onnx.source import own_tensors, stored_number
from samediff.graph.graph import Graph
from samediff.quantizing.draft import Draft
from samediff.quantizing.layers import Constants
from samediff.quantizing.rounding import BYTES, Format, nearest
from samediff.quantizing.writing import block_settings, stored_blocks
from samediff.transforms.weights import find_weights

_LEAST_SIZE, _LEAST_PER_SCALE = 4096, 16
_BLOCKS = Format(4, 32)


def fold_reductions(draft: Draft, graph: Graph, constants: Constants) -> None:
    """Store the result where a large constant is only made smaller, as a table of positions is."""
    reduced = {}
    for y in graph.variables:
        results = (v for reader in y.consumers for v in reader.outputs)
        if y.producer and y in constants and not all(v in constants for v in results):
            size = sum(w.value.size for w in constants.behind(y) if w.weight)
            if size >= _LEAST_SIZE and 4 * (value := constants[y]).size <= size:
                reduced[y.name,] = value
    draft.set_nodes(
        [
            draft.node("Identity", [draft.constant(key[0], reduced[key])], key)
            if (key := tuple(node.output)) in reduced
            else node
            for node in draft.model.graph.node
        ]
    )


def large_weights(draft: Draft, graph: Graph) -> set[int]:
    """Their numbers in the draft, which has just filled the graph."""
    large = (w for w in find_weights(graph) if w.ndim > 1 and w.value.size >= _LEAST_SIZE)
    return draft.numbers_of(w for w in large if np.isfinite(w.value).all())


def narrow_leftovers(draft: Draft, numbers: Collection[int], bits: int) -> int:
    """Round those of these weights that the draft still holds, and return how many there were."""
    bodies = list(_bodies(draft.model.graph))
    return sum(_narrow(draft, body, numbers, bits) for body in bodies)


def _narrow(draft: Draft, body: GraphProto, numbers: Collection[int], bits: int) -> int:
    found = {
        name: draft.arrays[number]
        for name, tensor in own_tensors(body)
        if (number := stored_number(tensor)) is not None and number in numbers
    }
    keep_only(body.initializer, lambda tensor: tensor.name not in found)
    keep_only(body.node, lambda node: found.keys().isdisjoint(node.output))
    for name, array in found.items():
        nodes = _in_blocks(draft, body, name, array) if bits == 4 else []
        for node in reversed(nodes or _in_bytes(draft, name, array)):
            body.node.insert(0, node)
    return len(found)


def _bodies(body: GraphProto) -> Iterator[GraphProto]:
    """The innermost first."""
    for node in body.node:
        for inner in subgraphs_of(node):
            yield from _bodies(inner)
    yield body


def _in_blocks(draft: Draft, body: GraphProto, name: str, array: Array) -> list[NodeProto]:
    """If only products read the matrix, they now read its codes. Returns what those need first."""
    readers = [node for node in nested_nodes(body.node) if name in node.input]
    if not all(n.op_type == "MatMul" and not domain_of(n) and n.input[0] != name for n in readers):
        return []
    if array.dtype != FLOAT32 or array.ndim != 2 or len(array) % _BLOCKS.block:
        return []
    codes = nearest(array[None], _BLOCKS)
    inputs, cast = stored_blocks(draft, name, codes)
    for node in readers:
        settings = block_settings(codes) | {"name": node.name}
        node.CopyFrom(draft.node("MatMulNBits", [node.input[0], *inputs], node.output, **settings))
    return [cast]


def _in_bytes(draft: Draft, name: str, array: Array) -> list[NodeProto]:
    """The nodes that make the weight from its codes."""
    scales = _scales(values := array.astype(FLOAT32)).astype(array.dtype)
    scales[scales == 0] = 1
    codes = np.rint(values / scales).clip(*BYTES.ends).astype(np.int8)
    stored, steps = draft.constant(f"{name}_quantized", codes), draft.fresh_name(name)
    return [
        draft.node("Cast", [stored], [steps], to=dtype_to_onnx(array.dtype)),
        draft.node("Mul", [steps, draft.constant(f"{name}_scale", scales)], [name]),
    ]


def _scales(values: Array) -> Array:
    """Nothing says which axis has the outputs, so they lie along that which makes them finest."""
    axes = set(range(values.ndim))
    kept = [{axis} for axis in axes if values.size >= _LEAST_PER_SCALE * values.shape[axis]]
    largest = (abs(values).max(tuple(axes - each), keepdims=True) for each in kept or [set()])
    return np.asarray(min(largest, key=lambda x: np.square(x).mean()) / BYTES.ends[1])
