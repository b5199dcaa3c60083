"""Builds the expression for one element of a value, down to the values that are in memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from samediff.compiler.ir.buffers import Buffer
from samediff.compiler.ir.expressions import Constant, Expr, Load
from samediff.compiler.ir.indexing import Index
from samediff.compiler.passes.primitives import primitive_of
from samediff.core.sizes import Size
from samediff.graph.variable import Node, SDVariable


class Elements:
    """`supplied` gives the values that the kernel computes by other means, whatever the index."""

    def __init__(
        self,
        buffers: Mapping[SDVariable, Buffer],
        supplied: Mapping[SDVariable, Expr] | None = None,
    ) -> None:
        self._buffers, self._supplied = buffers, supplied or {}
        self._built: dict[tuple[SDVariable, Index], Expr] = {}

    def at(self, x: SDVariable, index: Sequence[Size]) -> Expr:
        key = (x, tuple(index))
        if key not in self._built:
            self._built[key] = self._build(*key)
        return self._built[key]

    def _build(self, x: SDVariable, index: Index) -> Expr:
        constant = x.tensor_type.constant
        if constant is not None and constant.size == 1:
            return Constant(x.dtype, constant.item())
        if x in self._supplied:
            return self._supplied[x]
        if (buffer := self._buffers.get(x)) is not None:
            return Load(x.dtype, buffer, buffer.offset(index))
        assert x.producer is not None
        return self.computed(x.producer, index)

    def computed(self, node: Node, index: Index) -> Expr:
        """An element of the output of `node`, from those of its inputs."""
        element = primitive_of(node.op).element
        assert element is not None, f"{node.op} is not computed element by element"
        return element(node.op, self.at, index, node.outputs[0], *node.inputs)
