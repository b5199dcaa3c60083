"""ND4J's ops in terms of ours. Importing this package fills the table."""

from samediff.formats.nd4j.translations import (
    elementwise,
    indexing,
    layers,
    lists,
    matrices,
    randomness,
    recurrent,
    reductions,
    shapes,
)

__all__ = [
    "elementwise",
    "indexing",
    "layers",
    "lists",
    "matrices",
    "randomness",
    "recurrent",
    "reductions",
    "shapes",
]
