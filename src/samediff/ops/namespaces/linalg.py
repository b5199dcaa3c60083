"""Products, factorisations and solvers."""

from __future__ import annotations

from samediff.ops.namespaces.namespace import Namespace, T


class LinearAlgebra(Namespace[T]):
    """Products, factorisations and solvers."""
