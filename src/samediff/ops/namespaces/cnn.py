"""Convolution, pooling and the rearranging of images."""

from __future__ import annotations

from samediff.ops.namespaces.namespace import Namespace, T


class Convolutional(Namespace[T]):
    """Convolution, pooling and the rearranging of images."""
