"""Putting adapters into a graph, and merging them into its weights."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from samediff.core.dtypes import FLOAT32, Array, working_type
from samediff.core.errors import ArgumentError, NotKnownYetError
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.editing import replace_inputs
from samediff.graph.graph import Graph
from samediff.graph.subgraph import SubgraphStep, trace
from samediff.graph.variable import Node, SDVariable, Weight
from samediff.training.adapters.layers import (
    Layer,
    add_step,
    holds_subgraphs,
    layers_in,
    quantized_use,
)
from samediff.training.adapters.ops import Distributed, LowRankAdapter, LowRankUpdate, opened
from samediff.training.settings import checked_count, is_number
from samediff.transforms.globs import matching

Inputs = tuple[SDVariable, ...]


class Factors(NamedTuple):
    """An adapter adds scale * a @ b."""

    a: Array
    b: Array
    scale: float


def add_adapters(
    graph: Graph, match: str | Iterable[str] | None, rank: int, alpha: float | None, seed: int
) -> list[SDVariable]:
    """`SameDiff.add_lora` explains the arguments."""
    names = {layer: layer.names for layer in layers_in(graph) if layer.adapter is None}
    kind = "matmul or convolution without an adapter"
    layers = matching(names, "*" if match is None else match, kind)
    return attach(graph, initial_factors(layers, rank, alpha, seed))


def initial_factors(
    layers: Sequence[Layer], rank: int, alpha: float | None, seed: int
) -> dict[Layer, Factors]:
    """Adapters that change nothing yet."""
    rank, rng = checked_count("rank", rank), np.random.default_rng(checked_count("seed", seed, 0))
    if alpha is not None and not is_number(alpha):
        raise ArgumentError(f"alpha cannot be {alpha!r}. Use a number, or None for the rank.")

    def start(rows: int, columns: int) -> Factors:
        a = rng.uniform(-1, 1, (rows, rank)) / math.sqrt(rows)
        return Factors(a, np.zeros((rank, columns)), 1.0 if alpha is None else alpha / rank)

    return {layer: start(*layer.shape) for layer in layers}


def attach(graph: Graph, factors: Mapping[Layer, Factors]) -> list[SDVariable]:
    """Freeze the layers' weights and give each an adapter. Returns the factors as variables."""
    graph.convert_to_constants(layer.weight for layer in factors)
    added: list[SDVariable] = []
    adapted, updates = {}, _Updates(graph)
    readers = {node for layer in factors for node in layer.weight.consumers}
    for layer, (*arrays, scale) in factors.items():
        w = layer.weight
        dtype = FLOAT32 if layer.is_quantized else working_type(w.dtype)
        a, b = (
            graph.var(graph.unused_name(f"{w.name}.lora_{side}"), np.array(x, dtype, order="C"))
            for side, x in zip("ab", arrays)
        )
        if layer.is_quantized:
            updates.factors[w.weight] = a, b, scale
        else:
            adapted[w] = LowRankAdapter(scale)(w, a, b, name=graph.unused_name(f"{w.name}.lora"))
        added += a, b
    with graph._editing():
        replace_inputs(graph, _substituted(readers, adapted))
        if updates.factors:
            replace_inputs(graph, updates.insert())
    return added


def adapters_in(graph: Graph) -> list[Node]:
    """Those that can be merged, which are the ones on float weights."""
    return [node for node in graph.nodes if isinstance(node.op, LowRankAdapter)]


def merge_adapters(graph: Graph) -> None:
    """Add each adapter of a float weight into it, and take the adapter out of the graph."""
    nodes = adapters_in(graph)
    for node in nodes:
        node.inputs[0].value = node.op(*(x.value for x in node.inputs))
    weights = {node.outputs[0]: node.inputs[0] for node in nodes}
    with graph._editing():
        replace_inputs(graph, _substituted({n for y in weights for n in y.consumers}, weights))
    factors = {x for node in nodes for x in node.inputs[1:]}
    graph.convert_to_constants(factors)  # which drops their updater state
    graph.remove(nodes, [x for x in factors if x.consumers.keys() <= set(nodes)])


def _substituted(
    nodes: Iterable[Node], others: Mapping[SDVariable, SDVariable]
) -> dict[Node, Inputs]:
    ordered = sorted(nodes, key=lambda node: node.position)
    return {node: tuple(others.get(x, x) for x in node.inputs) for node in ordered}


class _Updates:
    """Adds a `LowRankUpdate` to the result of each layer whose weight is among `factors`."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.factors: dict[Weight | None, tuple[SDVariable, SDVariable, float]] = {}

    def insert(self) -> dict[Node, Inputs]:
        """The new inputs of the nodes that it gives other ops. So a result keeps its variable."""
        graph, edits = self._graph, {}
        for node in [node for node in graph.nodes if node not in graph.gradient_nodes]:
            if update := self._update_for(node):
                name = graph.unused_name(f"{node.outputs[0].name}/frozen")
                layer = graph.add_node(node.op, node.inputs, name, source=node.source)
                edits[node] = update[0], (*layer.outputs, *update[1])
            elif holds_subgraphs(node.op) and (rebuilt := self._rebuilt(node)):
                edits[node] = rebuilt
        for node, (op, _) in edits.items():
            node.op, node.source = op, None
        return {node: inputs for node, (_, inputs) in edits.items()}

    def _update_for(self, node: Node) -> tuple[DynamicCustomOp, Inputs] | None:
        if (use := quantized_use(node)) is None or use.weight.weight not in self.factors:
            return None
        a, b, scale = self.factors[use.weight.weight]
        if (a.dims[0], b.dims[1]) != use.shape:
            return None  # another layer, which reads the same weight the other way round
        return LowRankUpdate(scale, use.convolution, use.kernel), (use.x, a, b)

    def _rebuilt(self, node: Node) -> tuple[DynamicCustomOp, Inputs] | None:
        step = SubgraphStep(node.op, (), len(node.outputs), node.name)
        traced = trace(self._graph, [], lambda: self._apply(step, list(node.inputs)))
        if not any(a in traced.captured for a, _, _ in self.factors.values()):
            return None
        if len((body := traced.subgraph()).steps) == 1:
            return body.steps[0].op, tuple(traced.captured[i] for i in body.steps[0].inputs)
        return Distributed(body), tuple(traced.captured)

    def _apply(self, step: SubgraphStep, inputs: list[SDVariable]) -> Sequence[SDVariable]:
        graph = self._graph
        if holds_subgraphs(step.op):
            with contextlib.suppress(NotKnownYetError):  # then no layer was found in it either
                if results := opened(graph, step.op, inputs, inputs, self._apply):
                    return results
        ys = add_step(graph, step, inputs)
        update = self._update_for(ys[0].producer) if ys and ys[0].producer else None
        return ys if update is None else update[0].outputs(*ys, *update[1])
