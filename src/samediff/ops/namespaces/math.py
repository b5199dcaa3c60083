"""Elementwise functions, distances and statistics."""

from __future__ import annotations

from samediff.ops.namespaces.namespace import Namespace, T


class Math(Namespace[T]):
    """Elementwise functions, distances and statistics."""
