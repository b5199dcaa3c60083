"""Infers one op's output types, and the elements of small results along with them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from samediff.core.checks import assume_nonnegative, collecting_checks
from samediff.core.dtypes import BOOL, INT32, INT64, STRING, Array, DataType
from samediff.core.errors import SameDiffError
from samediff.core.limits import MOST_FOLDED_CHARACTERS, require_possible
from samediff.core.sizes import (
    Size,
    SizeExpr,
    Symbol,
    fresh_size,
    next_serial,
    symbols_in,
    terms_of,
)
from samediff.core.types import TensorType, ValueType
from samediff.graph.evaluation import evaluate_op, has_ops_inside

if TYPE_CHECKING:
    from samediff.graph.contract.op import DynamicCustomOp

SIZE_TYPES = (INT64, INT32, BOOL)

_MOST_REMEMBERED = 2**15
_remembered: dict[object, tuple[Sequence[ValueType], list[Size]]] = {}


def infer_types(
    op: DynamicCustomOp, inputs: Sequence[ValueType], checks: list[Size] | None = None
) -> Sequence[ValueType]:
    """The output types. `checks`, if a list, gains the sizes that a run must find non-negative.

    Models repeat their layers and passes copy whole graphs, so most answers have been given before.
    """
    key = (type(op), op, *inputs)
    answer = _remembered.get(key)
    if answer is None:
        serial = next_serial()
        needed: list[Size] = []
        with collecting_checks(needed):
            answer = _inferred(op, inputs), needed
        symbols = symbols_in(*needed).union(*[kind.symbols for kind in answer[0]])
        # A size that depends on data needs a symbol of its own in each node.
        if own := {symbol for symbol in symbols if symbol.serial > serial}:
            answer = _with_plain_dimensions(answer[0], own), needed
        elif inputs or _is_tiny(answer[0]):
            if len(_remembered) >= _MOST_REMEMBERED:
                _remembered.clear()
            _remembered[key] = answer
    if checks is not None:
        checks += answer[1]
    return answer[0]


def _with_plain_dimensions(outputs: Sequence[ValueType], own: set[Symbol]) -> Sequence[ValueType]:
    """A dimension that was read from data is not negative, whatever else the data might have held.

    Each later reshape would otherwise allow for a -1, in an expression that grows with the network.
    """
    signed = {symbol for symbol in own if symbol.signed}
    plain: defaultdict[Size, Size] = defaultdict(fresh_size)
    return [
        replace(kind, shape=tuple(plain[n] if signed & symbols_in(n) else n for n in kind.shape))
        if isinstance(kind, TensorType) and kind.shape and signed & kind.symbols
        else kind
        for kind in outputs
    ]


def _is_tiny(outputs: Sequence[ValueType]) -> bool:
    """A large literal should not outlive its graph."""
    return all(not isinstance(kind, TensorType) or kind.is_small for kind in outputs)


def _inferred(op: DynamicCustomOp, inputs: Sequence[ValueType]) -> Sequence[ValueType]:
    op.check_input_count(len(inputs))
    outputs = op.infer(*inputs)
    for kind in outputs:
        if isinstance(kind, TensorType) and kind.shape:
            require_possible(kind.shape)
    if has_ops_inside(op) or not op.is_pure:
        # What is inside has been through here already, op by op; and a loop might never end.
        return outputs
    tensors = [kind for kind in inputs if isinstance(kind, TensorType)]
    results = [kind for kind in outputs if isinstance(kind, TensorType) and kind.is_small]
    if len(tensors) < len(inputs) or len(results) < len(outputs):
        return outputs
    if all(kind.constant is not None for kind in tensors):
        return _folded(op, tensors) or outputs
    if len(results) == 1 and results[0].dtype in SIZE_TYPES:
        elements = op.known_elements(*tensors)
        if elements is not None:
            elements = np.array(elements, object).reshape(results[0].static_shape or ())
            if not any(map(_may_overflow, elements.flat)):
                dtype = results[0].dtype
                return [TensorType.holding(dtype, _within_range(dtype, elements))]
    return outputs


def _folded(op: DynamicCustomOp, inputs: Sequence[TensorType]) -> list[TensorType] | None:
    texts = (text for kind in inputs if kind.dtype == STRING for text in kind.known.flat)  # type: ignore[union-attr]
    if sum(map(len, texts)) > MOST_FOLDED_CHARACTERS:
        return None
    try:
        results = evaluate_op(op, [kind.constant for kind in inputs])
    except SameDiffError:
        return None  # the op may sit in a branch that is never taken
    return [TensorType.of(result) for result in results]


def _may_overflow(element: object) -> bool:
    """Whether it is so large that it is better computed as data, which wraps around."""
    if isinstance(element, int):
        return not -(2**63) <= element < 2**63
    return element is not None and any(
        abs(coefficient) >= 2**31 or len(monomial) > 8
        for monomial, coefficient in terms_of(element).items()  # type: ignore[arg-type]
    )


def _within_range(dtype: DataType, elements: Array) -> Array:
    """Numbers wrap around as the machine's do. Symbolic ones cannot, and are assumed not to."""
    if dtype == BOOL:
        return elements
    # In int64, the check itself needs a bit to spare.
    limit = 2**31 if dtype == INT32 else 2**62
    for place, element in np.ndenumerate(elements):
        if isinstance(element, SizeExpr):
            assume_nonnegative(limit - 1 - element)
            assume_nonnegative(limit + element)
        elif element is not None and dtype == INT32:
            elements[place] = (element + limit) % (2 * limit) - limit
    return elements


@contextmanager
def located(where: str) -> Iterator[None]:
    """Tell an error that passes where it arose. The outermost place, the user's own, wins."""
    try:
        yield
    except SameDiffError as error:
        error.where = where
        raise


@contextmanager
def located_within(kind: str, name: str | None) -> Iterator[None]:
    """`located`, around code of the user's own, whose places are the better ones."""
    try:
        yield
    except SameDiffError as error:
        error.where = error.where or (f"{kind} {name!r}" if name else kind)
        raise
