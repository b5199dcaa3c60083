"""Ops that need a rank, after a squeeze that leaves it open: one branch for each that may come."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TypeAlias

from samediff.core.errors import SameDiffError
from samediff.core.types import TensorType, ValueType
from samediff.formats.importers import ForeignOp
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.inference import infer_types
from samediff.graph.variable import Node, SDVariable
from samediff.ops.control.assertions import After, Assert
from samediff.ops.control.conditional import build_if
from samediff.ops.primitives.shapes import Squeeze, shape_of

# A rank for each of a node's inputs that has no known one, by position.
Case: TypeAlias = Mapping[int, int]

_MOST_CASES = 64


class PossibleRanks:
    """Is shown the nodes of a graph in order."""

    def __init__(self) -> None:
        self._ranks: dict[SDVariable, set[int]] = {}

    def cases_of(self, node: Node) -> list[Case]:
        """Those that `node` accepts. There are none if an input may have any rank at all."""
        if _squeezes_all(node) and (shape := node.inputs[0].shape) is not None:
            least = sum(isinstance(size, int) and size != 1 for size in shape)
            self._ranks[node.outputs[0]] = set(range(least, len(shape) - shape.count(1) + 1))
        results = list(self._results(node))
        for y, kinds in zip(node.outputs, zip(*(kinds for _, kinds in results))):
            shapes = [getattr(kind, "shape", None) for kind in kinds]
            if None not in shapes:
                self._ranks[y] = {len(shape or ()) for shape in shapes}
        return [case for case, _ in results]

    def _results(self, node: Node) -> Iterator[tuple[Case, Sequence[ValueType]]]:
        unknown = [i for i, x in enumerate(node.inputs) if _lacks_rank(x)]
        choices = itertools.product(*(sorted(self._ranks.get(node.inputs[i], ())) for i in unknown))
        all_ranks = list(itertools.islice(choices, _MOST_CASES + 1))
        for ranks in all_ranks if unknown and len(all_ranks) <= _MOST_CASES else ():
            case, kinds = dict(zip(unknown, ranks)), [x.type for x in node.inputs]
            for i, rank in case.items():
                kinds[i] = TensorType.with_dynamic_dims(kinds[i].dtype, [None] * rank)
            with suppress(SameDiffError):
                yield case, infer_types(node.op, kinds)


def by_cases(op: DynamicCustomOp, cases: Sequence[Case], *inputs: SDVariable) -> list[SDVariable]:
    """What `op` gives, if the ranks are those of one of the cases. Any other is an error."""
    case, *others = cases
    ranks_match = (shape_of(shape_of(inputs[i])).sum().eq(rank) for i, rank in case.items())
    holds = functools.reduce(SDVariable.__and__, ranks_match)

    def applied() -> list[SDVariable]:
        ranked = list(inputs)
        for i, rank in case.items():
            sizes = shape_of(inputs[i]) if others else After()(shape_of(inputs[i]), Assert()(holds))
            ranked[i] = inputs[i].reshape(sizes.reshape(rank))
        return list(holds.graph.add_node(op, ranked).outputs)

    return build_if(holds, applied, lambda: by_cases(op, others, *inputs)) if others else applied()


def _lacks_rank(x: SDVariable) -> bool:
    return isinstance(x.type, TensorType) and x.shape is None


def _squeezes_all(node: Node) -> bool:
    op = node.op
    is_squeeze = isinstance(op, Squeeze) or (isinstance(op, ForeignOp) and op.name == "Squeeze")
    return is_squeeze and len(node.inputs) == 1 and _lacks_rank(node.outputs[0])
