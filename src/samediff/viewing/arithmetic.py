"""Counts multiply-adds as papers do: those of matrix products and convolutions, computed directly.

Biases, activations and normalisation are left out, and Winograd's savings are not taken off.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from samediff.core.errors import SameDiffError
from samediff.core.sizes import Size, Symbol, maximum, product, symbols_in
from samediff.core.types import TensorType, ValueType
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.graph import Graph
from samediff.graph.variable import Node
from samediff.ops.control.conditional import If
from samediff.ops.control.loop import While
from samediff.ops.nn.convolution import ConvolutionTranspose
from samediff.ops.nn.recurrent import RecurrentLayer
from samediff.ops.primitives.contraction import Contract
from samediff.transforms.walking import Body, bodies_of
from samediff.viewing.sizes import PlainSizes

# How often a loop goes round, where no shape says so.
STEPS = Symbol("loop_steps").size


class Count(NamedTuple):
    """Where some sizes are dynamic or depend on data, `total` counts only the other products."""

    total: Size = 0
    is_partial: bool = False

    @classmethod
    def sum(cls, counts: Iterable[Count]) -> Count:
        totals, partial = zip(cls(), *counts)
        return cls(sum(totals), any(partial))


class MultiplyAdds:
    """Calling it counts one node. A conditional counts as its dearer branch."""

    def __init__(self, graph: Graph, feeds: Mapping[str, Any] | None = None) -> None:
        self._sizes = PlainSizes(graph, feeds, names_all=True)
        self._counts: dict[object, Count] = {}

    def __call__(self, node: Node) -> Count:
        return self._of_op(node.op, tuple(x.type for x in node.inputs), STEPS)

    def _of_op(self, op: DynamicCustomOp, kinds: tuple[ValueType, ...], steps: Size) -> Count:
        if (key := (op, kinds, steps)) not in self._counts:
            try:
                self._counts[key] = self._counted(op, kinds, steps)
            except SameDiffError:  # a rank is open, or a branch does not fit these sizes
                self._counts[key] = Count(0, _may_multiply(op))
        return self._counts[key]

    def _counted(self, op: DynamicCustomOp, kinds: tuple[ValueType, ...], steps: Size) -> Count:
        match op, kinds:
            case Contract(), (TensorType() as a, TensorType() as b):
                return self._product([*a.dims, *b.dims[op.batch_axes + op.summed_axes :]])
            case ConvolutionTranspose(), (TensorType() as x, TensorType() as w, *_):
                # Each input element meets each of its filters' taps, however that is computed.
                return self._product([*x.dims, *(w.dims[:-1] if op.kernel_first else w.dims[1:])])
            case RecurrentLayer(), (TensorType() as x, *_):
                steps = x.dims[0]
            case While(), _:
                each = self._of_body(bodies_of(op, kinds)[0], STEPS)
                whole = self._product([each.total, steps])
                return Count(whole.total, whole.is_partial or each.is_partial)
            case If(), (TensorType(constant=fixed), *_):
                bodies = bodies_of(op, kinds)
                taken = bodies if fixed is None else [bodies[0 if fixed.item() else 1]] * 2
                a_count, b_count = (self._of_body(body, steps) for body in taken)
                is_partial = a_count.is_partial or b_count.is_partial
                return Count(maximum(a_count.total, b_count.total), is_partial)
        return Count.sum(self._of_body(body, steps) for body in bodies_of(op, kinds))

    def _of_body(self, body: Body, steps: Size) -> Count:
        return Count.sum(self._of_op(step.op, step.inputs, steps) for step in body.steps())

    def _product(self, sizes: Iterable[Size]) -> Count:
        total = product(map(self._sizes, sizes))
        is_open = any(symbol.name == "?" for symbol in symbols_in(total))
        return Count(0, True) if is_open else Count(total)


def _may_multiply(op: DynamicCustomOp) -> bool:
    """Of an op that cannot be looked into, only its name tells."""
    name = str(getattr(op, "name", op.op_name)).lower()
    words = "conv", "mul", "gemm", "einsum", "contract", "attention", "lstm", "gru", "rnn"
    return isinstance(op, If | While) or any(word in name for word in (*words, "loop", "scan"))
