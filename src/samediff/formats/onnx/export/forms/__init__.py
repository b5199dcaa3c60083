"""How each op is said in ONNX. A composite that has no form here is written as its parts."""

from samediff.formats.onnx.export.forms import (
    activations,
    elementwise,
    gathering,
    layers,
    linear_algebra,
    lists,
    movement,
    normalization,
    ordering,
    others,
    recurrent,
    reductions,
    resampling,
)

__all__ = [
    "activations",
    "elementwise",
    "gathering",
    "layers",
    "linear_algebra",
    "lists",
    "movement",
    "normalization",
    "ordering",
    "others",
    "recurrent",
    "reductions",
    "resampling",
]
