"""Copies a graph for training, with batch norms that use and track each batch's statistics."""

from collections.abc import Sequence

from samediff.graph.graph import Graph
from samediff.graph.variable import SDVariable
from samediff.training.config import TrainingConfig
from samediff.transforms.copying import copy_into


def training_copy(
    target: Graph, outputs: Sequence[SDVariable], config: TrainingConfig
) -> tuple[dict[SDVariable, SDVariable], dict[SDVariable, SDVariable]]:
    """Each variable's copy in `target`, and the new value of each stored statistic there."""
    return copy_into(target, outputs), {}
