"""The ops that are methods of the graph itself."""

from __future__ import annotations

from samediff.ops.namespaces.base.conditions import Conditions
from samediff.ops.namespaces.base.indices import Indices
from samediff.ops.namespaces.base.reductions import Reductions
from samediff.ops.namespaces.base.shapes import Shapes
from samediff.ops.namespaces.namespace import T


class Base(Shapes[T], Indices[T], Reductions[T], Conditions[T]):
    """The ops that are methods of the graph itself."""
