"""Infers one op's output types, and the elements of small results along with them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from samediff.core.dtypes import BOOL, INT32, INT64
from samediff.core.errors import SameDiffError
from samediff.core.sizes import terms_of
from samediff.core.types import TensorType, ValueType

if TYPE_CHECKING:
    from samediff.graph.op import DynamicCustomOp

SIZE_TYPES = (INT64, INT32, BOOL)


def infer_types(op: DynamicCustomOp, inputs: Sequence[ValueType]) -> Sequence[ValueType]:
    op.check_input_count(len(inputs))
    outputs = op.infer(*inputs)
    if hasattr(op, "decompose") or not op.is_pure:
        return outputs  # a decomposition has been through here already, op by op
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
                return [TensorType.holding(results[0].dtype, elements)]
    return outputs


def _folded(op: DynamicCustomOp, inputs: Sequence[TensorType]) -> list[TensorType] | None:
    try:
        with np.errstate(all="ignore"):
            results = op.reference(*(kind.constant for kind in inputs))
    except SameDiffError:
        return None  # the op may sit in a branch that is never taken
    return [TensorType.of(np.asarray(result)) for result in results]


def _may_overflow(element: object) -> bool:
    """Machine integers wrap around and symbolic ones do not, so those are kept to modest sizes."""
    if isinstance(element, int):
        return not -(2**63) <= element < 2**63
    return element is not None and any(
        abs(coefficient) >= 2**31 or len(monomial) > 8
        for monomial, coefficient in terms_of(element).items()  # type: ignore[arg-type]
    )


@contextmanager
def located(where: str) -> Iterator[None]:
    """Tell an error that passes where it arose. The outermost place, the user's own, wins."""
    try:
        yield
    except SameDiffError as error:
        error.where = where
        raise
