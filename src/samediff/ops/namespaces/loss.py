"""Loss functions."""

from __future__ import annotations

from samediff.ops.namespaces.namespace import Namespace, T


class Loss(Namespace[T]):
    """Loss functions."""
