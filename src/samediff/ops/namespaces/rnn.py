"""Recurrent cells and layers."""

from __future__ import annotations

from samediff.ops.namespaces.namespace import Namespace, T


class Recurrent(Namespace[T]):
    """Recurrent cells and layers."""
