"""Ranks that depend on sizes, as after a squeeze of dynamic dimensions.

No kernel takes a tensor of unknown rank. So a task that has such ranks gets a program for each
choice of fed sizes that are 1, and lowering assumes that the others are as large as usual.
"""

from __future__ import annotations

from collections.abc import Iterable

from samediff.compiler.ir.buffers import estimate
from samediff.core.checks import assume_nonzero, assumed_equal, collecting_checks
from samediff.core.sizes import Size, symbols_in
from samediff.core.types import TensorType, ValueType
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.graph import nodes_needed_for
from samediff.graph.task import Task
from samediff.graph.variable import SDVariable
from samediff.ops.control.conditional import If
from samediff.ops.primitives.shapes import Squeeze
from samediff.transforms.rewriting import Replacement, Rule
from samediff.transforms.walking import steps_within


def has_ranks_from_sizes(task: Task) -> bool:
    def loses_rank(op: DynamicCustomOp, outputs: Iterable[ValueType]) -> bool:
        return (isinstance(op, If) or op == Squeeze()) and any(map(_lacks_rank, outputs))

    for node in nodes_needed_for(task.results):
        if any(map(_lacks_rank, outputs := [y.type for y in node.outputs])):
            inside = steps_within(node.op, [x.type for x in node.inputs])
            if loses_rank(node.op, outputs) or any(loses_rank(x.op, x.outputs) for x in inside):
                return True
    return False


def rules_for_usual_ranks(feeds: Iterable[ValueType]) -> list[Rule]:
    """They assume nothing about a size that comes from data, for which no other program helps."""
    fed = frozenset[object]().union(*(kind.symbols for kind in feeds))

    def is_fed(*sizes: Size | None) -> bool:
        return all(size is not None and symbols_in(size) <= fed for size in sizes)

    def squeeze(op: Squeeze, x: SDVariable) -> Replacement:
        if op.axes is not None or not is_fed(*x.dims):
            return None
        with collecting_checks(x.graph.checks):
            for size in x.dims:
                assume_nonzero(size - 1)
        return Squeeze(tuple(axis for axis, size in enumerate(x.dims) if size == 1))(x)

    def branch(op: If, condition: SDVariable, *inputs: SDVariable) -> Replacement:
        """PyTorch exports `x.squeeze(axis)` as a branch on that size."""
        kind = op.require_condition(condition.type)
        if not kind.is_small or not is_fed(holds := kind.elements.item()):
            return None
        if not any(map(_lacks_rank, op.infer(kind, *(x.type for x in inputs)))):
            return None
        with collecting_checks(condition.graph.checks):
            assumed_equal(holds, usual := estimate(holds))
        return op.branch(bool(usual)).inline(condition.graph, inputs)

    return [Rule((Squeeze,), squeeze), Rule((If,), branch)]


def _lacks_rank(kind: ValueType) -> bool:
    return isinstance(kind, TensorType) and kind.shape is None
