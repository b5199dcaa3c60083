"""How each op is said in ONNX. A composite that has no form here is written as its parts."""

from samediff.formats.onnx.export.forms import (
    elementwise,
    gathering,
    layers,
    lists,
    movement,
    reductions,
)

__all__ = ["elementwise", "gathering", "layers", "lists", "movement", "reductions"]
