"""How each op is said in ONNX. A composite that has no form here is written as its parts."""

from samediff.formats.onnx.export.forms import (
    activations,
    elementwise,
    gathering,
    layers,
    lists,
    movement,
    linear_algebra,
    others,
    normalization,
    ordering,
    recurrent,
    reductions,
    resampling,
)

__all__ = [
    "activations",
    "elementwise",
    "gathering",
    "layers",
    "lists",
    "movement",
    "linear_algebra",
    "others",
    "normalization",
    "ordering",
    "recurrent",
    "reductions",
    "resampling",
]
