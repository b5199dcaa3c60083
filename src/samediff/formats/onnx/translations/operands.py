"""Readings of inputs and attributes that are particular to ONNX."""

from __future__ import annotations

from samediff.core.errors import UnsupportedError
from samediff.formats.operands import axis_of
from samediff.graph.variable import SDVariable


def is_given(x: SDVariable | None) -> bool:
    """Exporters also leave an input out by passing an empty tensor."""
    return x is not None and all(x.fixed_dim(axis) for axis in range(x.ndim))


def require_unused(**features: object) -> None:
    """Refuse the first of these attributes and inputs that is in use."""
    for name, value in features.items():
        if isinstance(value, SDVariable) or value:
            raise UnsupportedError(f"its {name} is not supported. Export the model without it.")


def along(vector: SDVariable, axis: int, x: SDVariable) -> SDVariable:
    """A vector, shaped to broadcast along one axis of `x`."""
    return vector.reshape([-1] + [1] * (x.ndim - 1 - axis_of(x, axis)))
