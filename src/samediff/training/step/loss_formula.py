"""A loss as a formula of sums over the batch, so that batches combine as if they were one.

A masked mean is sum(losses * mask) / sum(mask). Adding each of the two over the batches, and then
dividing, gives what one large batch would. So it does for a mean, a sum, a Dice loss and any mix.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Sequence

import numpy as np

from samediff.core.dtypes import FLOAT64, INT64, Array, DataType, is_float, is_integer
from samediff.core.errors import SameDiffError
from samediff.core.sizes import symbols_in
from samediff.core.types import TensorType
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.graph import Graph, nodes_needed_for, sources_of
from samediff.graph.reverse import varying_with
from samediff.graph.subgraph import Subgraph
from samediff.graph.variable import Node, SDVariable, VariableType
from samediff.ops.primitives.arithmetic import Add, Divide, Multiply, Negate, Subtract
from samediff.ops.primitives.contraction import Contract
from samediff.ops.primitives.logic import Cast
from samediff.ops.primitives.reductions import ReduceSum
from samediff.ops.primitives.shapes import Identity, Movement
from samediff.ops.primitives.slicing import concat
from samediff.transforms.walking import bodies_of

# More numbers than this are a layer's activations, and no longer a summary of the batch.
_MOST_ELEMENTS = 1024

_LINEAR = Add | Subtract | Negate | Cast | Identity | Movement | ReduceSum


class LossFormulas:
    """The formulas of some losses, in a private graph to which they add nodes.

    A run gives `terms`. `tally` turns those into numbers that add up over batches, and `values`
    gives each loss from such a total. `is_sum` is the configuration's `loss_is_sum`.
    """

    def __init__(self, losses: Sequence[SDVariable], is_sum: bool | None) -> None:
        self._formulas = [_formula_of(loss, is_sum) for loss in losses]
        terms = [(x, x in each.added) for each in self._formulas for x in each.terms]
        self.terms = concat([x.cast_to(FLOAT64).reshape(-1) for x, _ in terms])
        sizes = [_size(x) for x, _ in terms]
        self._is_added = np.repeat([is_added for _, is_added in terms], sizes).tolist()
        self._starts = np.cumsum([0, *sizes])
        self.tally_size = sum(sizes) + 1

        of_data = [each for each in self._formulas if each.reads_data]
        self.is_sum = bool(of_data) and all(x.is_sum for x in of_data) if is_sum is None else is_sum
        # What a batch counts by, if not by its examples: the sum of a mask, say.
        self.divisor = of_data[0].divisor if len(of_data) == 1 and not self.is_sum else None
        self._divisor_at = [at for (x, _), at in zip(terms, self._starts) if x is self.divisor]

    def share(self, terms: Array, examples: int) -> float:
        """What a batch counts for among those of one update."""
        return float(terms[self._divisor_at[0]]) if self._divisor_at else examples

    def tally(self, terms: Array, examples: int) -> list[float]:
        # In plain Python, since NumPy's calls would take longer than a small model's step.
        pairs = zip(terms.tolist(), self._is_added)
        return [x if is_added else x * examples for x, is_added in pairs] + [examples]

    def joined(self, tally: Array) -> Array:
        """The terms that one batch of all the examples would have."""
        return np.where(self._is_added, tally[:-1], tally[:-1] / max(tally[-1], 1))

    def values(self, tally: Array) -> list[float]:
        parts = iter(np.split(self.joined(tally), self._starts[1:-1]))
        return [each.value([next(parts) for _ in each.terms]) for each in self._formulas]


class _Formula:
    """The plainest: the loss is its one term, which is added or else averaged over examples."""

    divisor: SDVariable | None = None

    def __init__(self, total: SDVariable, is_sum: bool) -> None:
        self.terms, self.added = [total], {total} if is_sum else set()
        self.is_sum, self.reads_data = is_sum, any(x.weight is None for x in sources_of([total]))
        if not self.reads_data:
            self.added = set()

    def value(self, terms: Sequence[Array]) -> float:
        return float(terms[0][0])


class _NoFormula(Exception):
    """The loss reads the batch in some other way than through sums."""


def _formula_of(loss: SDVariable, is_sum: bool | None) -> _Formula:
    total = loss if loss.shape == () else loss.cast_to(FLOAT64).sum()
    with contextlib.suppress(_NoFormula, SameDiffError):
        found = _Traced(total)
        if is_sum is None or found.is_sum == is_sum:
            return found
    return _Formula(total, bool(is_sum))


class _Traced(_Formula):
    """Found by going back from the loss, through composites, to the sums over the batch.

    Those and the batch's sizes are added. What does not depend on the batch, such as a penalty on
    the weights, is averaged. Where the batch size is fixed, counts are mere numbers in the formula,
    so the sums are averaged too.
    """

    def __init__(self, total: SDVariable) -> None:
        fed = [x for x in sources_of([total]) if x.weight is None]
        shapes = [x.shape for x in fed if x.shape]
        batch = self._batch_symbols = symbols_in(*(shape[0] for shape in shapes))
        self._other_symbols = symbols_in(*(size for shape in shapes for size in shape)) - batch
        self._is_fixed = not batch and all(x.shape is not None for x in fed)
        if self._is_fixed and all(shape[0] == 1 for shape in shapes):
            raise _NoFormula  # each batch is one example, and nothing tells its sums from a layer's
        self._of_batch = {x for x in fed if self._is_fixed or self._spans_batch(x)}
        self._fed = set(fed)
        self._follow(nodes_needed_for([total]))

        self.terms, self.reads_data = [], True
        self._graph = Graph.scratch()
        self._mirrors: dict[SDVariable, SDVariable] = {}
        self._opened: dict[SDVariable, SDVariable] = {}
        self._sums: list[SDVariable] = []
        self._trace(total)
        if not self._sums:
            raise _NoFormula
        inputs, result = [self._mirrors[x] for x in self.terms], self._mirrors[total]
        self._body, self._kinds = Subgraph.between(inputs, [result]), [x.type for x in inputs]
        self.added = set() if self._is_fixed else set(self._sums)
        self._classify(result)

    def value(self, terms: Sequence[Array]) -> float:
        inputs = [x.reshape(k.shape).astype(k.dtype) for x, k in zip(terms, self._kinds)]  # type: ignore[union-attr, arg-type]
        return float(self._body.evaluate(inputs)[0])

    def _spans_batch(self, x: SDVariable) -> bool:
        return x.shape is None or bool(symbols_in(*x.shape) - self._other_symbols)

    def _follow(self, nodes: Iterable[Node]) -> None:
        """Note which outputs depend on the examples, or on how many they are."""
        for node in nodes:
            if not self._of_batch.isdisjoint(node.inputs):
                self._of_batch.update(
                    y
                    for y in node.outputs
                    if not _is_size(y) or y.type.symbols - self._other_symbols
                )

    def _trace(self, total: SDVariable) -> None:
        pending = [total]
        while pending:
            x = pending.pop()
            if x not in self._mirrors and (needed := self._mirror(x)):
                pending += [x, *needed]

    def _mirror(self, x: SDVariable) -> list[SDVariable]:
        """Put `x` into the formula, or else return what has to be there first."""
        node, constant = x.producer, x.tensor_type.constant
        if constant is not None and not (x.weight and x.is_differentiable):
            self._mirrors[x] = self._graph.literal(constant.astype(_widest(x.dtype)))
        elif x in self._fed:
            raise _NoFormula  # it may be a count, a factor or a label
        elif x not in self._of_batch or node is None:
            self._add_term(x)
        elif _is_size(x) or self._is_sum_over_batch(node):
            self._add_term(x)
            self._sums.append(x)
        elif isinstance(node.op, CompositeOp):
            if x not in self._opened:
                self._open(node)
            if self._opened[x] not in self._mirrors:
                return [self._opened[x]]
            self._mirrors[x] = self._mirrors[self._opened[x]]
        elif not node.op.is_pure or not all(map(self._is_summary, node.inputs)):
            raise _NoFormula
        elif needed := [y for y in node.inputs if y not in self._mirrors]:
            return needed
        else:
            op = Cast(_widest(x.dtype)) if isinstance(node.op, Cast) else node.op
            outputs = op.outputs(*(self._mirrors[y] for y in node.inputs))
            self._mirrors.update(zip(node.outputs, outputs))
        return []

    def _is_sum_over_batch(self, node: Node) -> bool:
        if not isinstance(node.op, ReduceSum | Contract):
            return False
        if self._is_fixed:
            return not all(map(self._is_summary, node.inputs))
        return any(map(self._spans_batch, node.inputs))

    def _is_summary(self, x: SDVariable) -> bool:
        is_one = self._is_fixed and x in self._of_batch
        return _size(x) <= (1 if is_one else _MOST_ELEMENTS)

    def _add_term(self, x: SDVariable) -> None:
        if _size(x) > _MOST_ELEMENTS:
            raise _NoFormula
        self.terms.append(x)
        self._mirrors[x] = self._graph.add_input(TensorType(_widest(x.dtype), x.shape))

    def _open(self, node: Node) -> None:
        (body,), mark = bodies_of(node.op, [x.type for x in node.inputs]), node.graph.mark()
        self._opened.update(zip(node.outputs, body.subgraph.inline(node.graph, node.inputs)))
        self._follow(node.graph.nodes_since(mark))

    def _classify(self, result: SDVariable) -> None:
        """Tell whether the loss is linear in its sums, and which of them it divides by."""
        reads = {self._mirrors[x]: {x} for x in self._sums}
        divisors: set[SDVariable] = set()
        is_linear = True
        for node in nodes_needed_for([result]):
            sums = [reads.get(x, set()) for x in node.inputs]
            reads.update(dict.fromkeys(node.outputs, set().union(*sums)))
            if isinstance(node.op, Divide):
                divisors |= sums[1]
            elif isinstance(node.op, Multiply):
                is_linear &= not all(sums)
            elif any(sums):
                is_linear &= isinstance(node.op, _LINEAR)
        self.is_sum = is_linear and not divisors and not self._is_fixed
        if self.is_sum and self._is_normalised_within():
            raise _NoFormula
        if len(divisors) == 1 and self._is_count(divisor := divisors.pop()):
            self.divisor = divisor

    def _is_normalised_within(self) -> bool:
        """As sum(losses / count) is, which only looks like a sum."""
        if any(map(_is_size, self._sums)):
            return True
        summands = [y for x in self._sums if x.producer for y in x.producer.inputs]
        return any(
            x in self._of_batch and x.is_differentiable and not self._spans_batch(x)
            for node in nodes_needed_for(summands)
            for x in node.inputs
        )

    def _is_count(self, x: SDVariable) -> bool:
        """Whether it is one number that training cannot move, and says more than the batch size."""
        if _is_size(x):
            return _size(x) == 1 and not x.type.symbols <= self._batch_symbols
        trained = [w for w in sources_of([x]) if w.variable_type is VariableType.VARIABLE]
        return _size(x) == 1 and x not in varying_with(trained, nodes_needed_for([x]))


def _is_size(x: SDVariable) -> bool:
    kind = x.type
    is_known = isinstance(kind, TensorType) and is_integer(kind.dtype) and kind.known is not None
    return is_known and None not in x.tensor_type.elements.flat


def _size(x: SDVariable) -> int:
    shape = x.tensor_type.static_shape
    return _MOST_ELEMENTS + 1 if shape is None else math.prod(shape)


def _widest(dtype: DataType) -> DataType:
    """A whole data set's sums may not fit the type of a batch's."""
    return FLOAT64 if is_float(dtype) else INT64 if is_integer(dtype) else dtype
