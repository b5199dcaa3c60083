"""Low-rank adapters: a frozen weight plus the product of two thin trainable matrices."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from samediff.core.dtypes import working_type
from samediff.core.errors import ArgumentError
from samediff.graph.contract.arguments import t_arg
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.editing import redirect
from samediff.graph.graph import Graph
from samediff.graph.variable import Node, SDVariable
from samediff.ops.nn.convolution import Convolving
from samediff.training.layers import contraction_in, layers_reading
from samediff.training.settings import checked_count, is_number
from samediff.transforms.globs import matching
from samediff.transforms.weights import find_weights


@dataclass(frozen=True)
class LowRankAdapter(CompositeOp):
    """weight + scale * (a @ b), with the product read in the weight's shape."""

    op_name = "low_rank_adapter"
    same_type_inputs = (1, 2)

    scale: float = t_arg(0, default=1.0)

    def decompose(self, weight: SDVariable, a: SDVariable, b: SDVariable) -> SDVariable:
        change = ((a * self.scale) @ b).reshape(weight.sizes)
        return (weight.cast_to(change.dtype) + change).cast_to(weight.dtype)


def add_adapters(
    graph: Graph, match: str | Iterable[str] | None, rank: int, alpha: float | None, seed: int
) -> list[SDVariable]:
    """`SameDiff.add_lora` explains the arguments."""
    rank, rng = checked_count("rank", rank), np.random.default_rng(checked_count("seed", seed, 0))
    if alpha is not None and not is_number(alpha):
        raise ArgumentError(f"alpha cannot be {alpha!r}. Use a number, or None for the rank.")
    op, added = LowRankAdapter(1.0 if alpha is None else alpha / rank), []
    layers = _matching_layers(graph, match)
    graph.convert_to_constants(layers)
    for w, layer in layers.items():
        shape, inner = w.value.shape, contraction_in(layer)
        # Filters are one side of the matrix, and all that each of them reads is the other.
        split = 1 if isinstance(inner, Convolving) and not inner.kernel_first else -1
        rows, columns, dtype = math.prod(shape[:split]), math.prod(shape[split:]), w.dtype
        a, b = rng.uniform(-1, 1, (rows, rank)) / math.sqrt(rows), np.zeros((rank, columns))
        factors = [
            graph.var(graph.unused_name(f"{w.name}.lora_{side}"), x.astype(working_type(dtype)))
            for side, x in (("a", a), ("b", b))
        ]
        readers = list(w.consumers)
        redirect(readers, w, op(w, *factors, name=graph.unused_name(f"{w.name}.lora")))
        added += factors
    return added


def adapters_in(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if isinstance(node.op, LowRankAdapter)]


def merge_adapters(graph: Graph) -> None:
    """Add each adapter into its weight, and take it out of the graph."""
    for node in adapters_in(graph):
        (w, *factors), (adapted,) = node.inputs, node.outputs
        w.value = node.op(*(x.value for x in node.inputs))
        redirect(adapted.consumers, adapted, w)
        graph.convert_to_constants(factors)  # which drops their updater state
        graph.remove([node], [x for x in factors if list(x.consumers) == [node]])


def _matching_layers(graph: Graph, match: str | Iterable[str] | None) -> dict[SDVariable, Node]:
    adapted = {x for node in adapters_in(graph) for x in node.inputs}
    matrices = [w for w in find_weights(graph) if w.ndim > 1 and w not in adapted]
    layers = {w: readers[0] for w in matrices if (readers := layers_reading(w))}
    # Exporters often give a matrix a number for a name, and the meaningful one to its node.
    names = {w: (w.name, layer.name, layer.outputs[0].name) for w, layer in layers.items()}
    kind = "matmul or convolution without an adapter"
    return {w: layers[w] for w in matching(names, "*" if match is None else match, kind)}
