"""Random tensors."""

from __future__ import annotations

from samediff.ops.namespaces.namespace import Namespace, T


class Random(Namespace[T]):
    """Random tensors."""
