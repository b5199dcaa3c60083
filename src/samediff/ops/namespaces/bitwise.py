"""Operations on the bits of integers."""

from __future__ import annotations

from samediff.ops.namespaces.namespace import Namespace, T


class Bitwise(Namespace[T]):
    """Operations on the bits of integers."""
