"""Activations, normalisation, attention and other layers."""

from __future__ import annotations

from samediff.graph.calling import Operand
from samediff.ops import activations
from samediff.ops.namespaces.namespace import Namespace, T


class NeuralNetwork(Namespace[T]):
    """Activations, normalisation, attention and other layers."""

    def relu(self, x: Operand, *, name: str | None = None) -> T:
        """max(x, 0)."""
        return self._apply(activations.Relu(), x, name=name)

    def log_softmax(self, x: Operand, axis: int = -1, *, name: str | None = None) -> T:
        """The logarithm of the softmax along `axis`, accurate where that underflows."""
        return self._apply(activations.LogSoftmax(axis), x, name=name)
