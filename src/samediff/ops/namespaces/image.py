"""Resizing, cropping and colour."""

from __future__ import annotations

from samediff.ops.namespaces.namespace import Namespace, T


class Image(Namespace[T]):
    """Resizing, cropping and colour."""
