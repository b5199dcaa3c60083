"""Runs that differ from the graph as it stands: with inner tensors fed, or as in training."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from samediff.backends.feeds import Feeds
from samediff.core.errors import FeedError
from samediff.core.types import TensorType, ValueType
from samediff.graph.graph import Graph
from samediff.graph.variable import SDVariable


def inner_keys(graph: Graph, feeds: Feeds) -> dict[SDVariable, Any]:
    """The computed variables that are fed, each with its key."""
    found: dict[SDVariable, Any] = {}
    for key in feeds:
        if key in graph and (x := graph[key]).producer and found.setdefault(x, key) is not key:
            raise FeedError(f"{x.name!r} is fed twice, as {found[x]!r} and {key!r}.")
    return found


def without(feeds: Feeds, inner: Mapping[SDVariable, Any]) -> Feeds:
    """The feeds of placeholders."""
    keys = set(inner.values())
    return {key: value for key, value in feeds.items() if key not in keys} if keys else feeds


def inputs_for(private: Graph, inner: Iterable[SDVariable]) -> dict[SDVariable, SDVariable]:
    """Placeholders that take the place of computed variables in a copy."""
    return {x: private.add_input(feedable(x), x.name) for x in inner}


def feedable(y: SDVariable) -> ValueType:
    """The type of what may stand for `y`: its fixed sizes, and any others."""
    if y.shape is None:
        return y.type
    return TensorType.with_dynamic_dims(
        y.dtype, [s if isinstance(s, int) else None for s in y.shape]
    )


def as_in_training(
    variables: Sequence[SDVariable], batch_statistics: bool
) -> dict[SDVariable, SDVariable]:
    """Copies of `variables` and what they need, in which batch norms are those of a step."""
    from samediff.training.config import TrainingConfig
    from samediff.training.step.batch_statistics import TrainingCopy

    return TrainingCopy(variables, TrainingConfig(batch_statistics=batch_statistics), {}).copies
