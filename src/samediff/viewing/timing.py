"""From the time of each kernel to that of each node."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, field

from samediff.backends.plan import Plan


@dataclass
class NodeTime:
    seconds: float = 0.0
    # The other nodes that its kernels compute. With any, `seconds` is a share and no measurement.
    fused_with: dict[str, None] = field(default_factory=dict)
    kinds: dict[str, None] = field(default_factory=dict)


def node_times(plan: Plan, products: Container[str]) -> dict[str, NodeTime]:
    """Shares out each kernel among the nodes that it computes, so that the times add up.

    A kernel that holds one of the `products` (matrix products, convolutions) goes to that node,
    since what is fused into its store is all but free. Any other is split evenly.
    """
    times = defaultdict[str, NodeTime](NodeTime)
    for step in plan.steps:
        names = step.nodes
        shares = [int(name in products) for name in names]
        shares = shares if any(shares) else [1] * len(names)
        for name, share in zip(names, shares):
            times[name].seconds += step.seconds * share / sum(shares)
            times[name].fused_with.update((other, None) for other in names if other != name)
            times[name].kinds[step.kind] = None
    return dict(times)
