"""Evaluates ops with NumPy: for eager calls, the reference back end and host steps."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from samediff.core.dtypes import STRING, DataType
from samediff.core.errors import OutOfMemoryError, SameDiffError, ShapeError
from samediff.core.limits import MOST_AXES, MOST_KNOWN_ELEMENTS
from samediff.core.stopping import stop_if_asked
from samediff.core.types import TensorType, ValueType, type_of

if TYPE_CHECKING:
    from samediff.graph.contract.op import DynamicCustomOp

# A branch takes every value that it reads, and dozens of types would bury an error's reason.
_MOST_INPUTS_SHOWN = 6


class Run(NamedTuple):
    """What sets one run apart from another with the same feeds."""

    number: int  # random ops draw from it
    training: bool


_run: ContextVar[Run | None] = ContextVar("run", default=None)


def current_run() -> Run:
    """The run in progress. An eager call counts as the first run, in inference mode."""
    return _run.get() or Run(0, training=False)


@contextmanager
def running(run: Run) -> Iterator[None]:
    token = _run.set(run)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        _run.reset(token)


def evaluate_op(op: DynamicCustomOp, inputs: Sequence[Any], name: str | None = None) -> list[Any]:
    """The outputs of one op, with the checks that inference makes when a node is added."""
    stop_if_asked()
    try:
        expected = _expected(op, inputs)
        results = _reference(op, inputs)
        results = results if isinstance(results, list | tuple) else [results]
        outputs = [np.asarray(r) if isinstance(r, np.generic) else r for r in results]
        if expected is not None:
            _verify(outputs, expected)
    except SameDiffError as error:
        error.where = place_of(op, name, [type_of(value, 0) for value in inputs])
        raise
    return outputs


def place_of(op: DynamicCustomOp, name: str | None, inputs: Sequence[ValueType]) -> str:
    """A step of a run, as an error message names it."""
    found = ", ".join(map(str, inputs[:_MOST_INPUTS_SHOWN]))
    if len(inputs) > _MOST_INPUTS_SHOWN:
        found += f" and {len(inputs) - _MOST_INPUTS_SHOWN} more"
    return op.op_name + (f" {name!r}" if name else "") + (f" of {found}" if found else "")


def _reference(op: DynamicCustomOp, inputs: Sequence[Any]) -> Any:
    try:
        with np.errstate(all="ignore"):
            return op.reference(*inputs)
    except (MemoryError, ValueError) as error:
        if "maximum supported dimension" in str(error):
            raise ShapeError(f"its result would pass the limit of {MOST_AXES} axes.") from None
        # For a size that it cannot even count, NumPy raises a plain ValueError.
        is_size = isinstance(error, MemoryError) or re.search("is too (big|large)", str(error))
        if isinstance(error, SameDiffError) or not is_size:
            raise
        raise OutOfMemoryError(
            "there is no memory for its result. Try a smaller batch or input."
        ) from None


def _expected(op: DynamicCustomOp, inputs: Sequence[Any]) -> Sequence[ValueType] | None:
    kind: type = type(op)
    op.check_input_count(len(inputs))
    if has_ops_inside(op):
        return None  # it is checked through those
    if not inputs or not all(type(x) is np.ndarray and x.dtype != STRING for x in inputs):
        return op.infer(*map(type_of, inputs))
    # Elements count only where the op says so, or where its own rule might read any of them.
    sizes = op.size_inputs or (range(len(inputs)) if op.infers_from_types() else ())
    outlines = [
        (x.dtype, x.shape, x.tobytes() if i in sizes and x.size <= MOST_KNOWN_ELEMENTS else None)
        for i, x in enumerate(inputs)
    ]
    return _inferred(kind, op, *outlines)


def has_ops_inside(op: DynamicCustomOp) -> bool:
    """Whether the op is a composite, or owns subgraphs."""
    return hasattr(type(op), "decompose") or hasattr(type(op), "subgraphs")


@functools.lru_cache(maxsize=8192)
def _inferred(
    op_class: type, op: DynamicCustomOp, *outlines: tuple[DataType, tuple[int, ...], bytes | None]
) -> Sequence[ValueType]:
    """Inference costs more than NumPy does on small arrays, and loops repeat it."""
    return op.infer(
        *(
            TensorType(d, shape, None if data is None else np.frombuffer(data, d).reshape(shape))
            for d, shape, data in outlines
        )
    )


def _verify(outputs: Sequence[Any], expected: Sequence[ValueType]) -> None:
    """Compiled code trusts inference, so a `reference` that departs from it must not get far."""

    def agrees(value: Any, kind: ValueType) -> bool:
        if not isinstance(kind, TensorType):
            return True
        if not isinstance(value, np.ndarray) or value.dtype != kind.dtype:
            return False
        return kind.shape in (value.shape, None) or (
            value.ndim == kind.rank
            and all(a == b for a, b in zip(value.shape, kind.shape) if isinstance(b, int))
        )

    if len(outputs) != len(expected) or not all(map(agrees, outputs, expected)):
        found = (type_of(x, 0) if isinstance(x, np.ndarray) else type(x).__name__ for x in outputs)
        raise ShapeError(
            f"its `reference` returned {', '.join(map(str, found))}, but it declares "
            f"{', '.join(map(str, expected))}. Make `calculate_output_shape` and "
            "`calculate_output_data_types` agree with it."
        )
