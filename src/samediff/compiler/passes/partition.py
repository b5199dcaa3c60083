"""The passes that divide a lowered region among kernels, in their order."""

from __future__ import annotations

from collections.abc import Sequence, Set
from typing import NamedTuple

from samediff.compiler.backend import Backend
from samediff.compiler.ir.printing import dump, graph_text
from samediff.compiler.passes.fusion import Group, fuse
from samediff.compiler.passes.hoisting import Level, Levels
from samediff.compiler.passes.placement import needs_host
from samediff.compiler.passes.tiled_fusion import Chain, find_chains
from samediff.core.sizes import Symbol
from samediff.graph.variable import Node


class Partition(NamedTuple):
    on_host: set[Node]
    # For each node that becomes a step, in order, the ops that are computed with it.
    groups: dict[Node, Group]
    # For each group that is a stage of tiled fusion, its chain.
    chains: dict[Node, Chain]


def partition(
    nodes: Sequence[Node], backend: Backend, levels: Levels, invariant: Set[Symbol], is_nested: bool
) -> Partition:
    """`levels` gains those of the nodes. `invariant` are the symbols that a loop leaves alone."""
    on_host = {node for node in nodes if needs_host(node, backend)}
    dump("lowering", lambda: graph_text(nodes, lambda node: "on the host" * (node in on_host)))

    levels.propagate(nodes, on_host, invariant, is_nested)
    dump("hoisting", lambda: graph_text(nodes, lambda node: levels.of(node).name))

    groups = fuse(nodes, on_host, levels.of)
    dump("fusion", lambda: "\n\n".join(graph_text(g.in_order(n)) for n, g in groups.items()))

    chains = find_chains(groups, lambda n: n not in on_host and levels.of(n) is Level.ALWAYS)
    each = dict.fromkeys(chains.values())
    dump("tiled fusion", lambda: "\n\n".join(graph_text(chain.stages) for chain in each))
    return Partition(on_host, groups, chains)
