"""From the forms in which the namespaces take arguments to those that ops hold."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, overload

from samediff.core.dtypes import BOOL, DataTypeLike, as_array, as_dtype
from samediff.core.errors import ArgumentError
from samediff.graph.contract.calling import Operand
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.variable import Axes, SDVariable

# Says of each element whether it counts. It is given a variable, in eager calls too.
Condition: TypeAlias = Callable[[SDVariable], SDVariable]


@overload
def axes_of(axis: int | Sequence[int]) -> tuple[int, ...]: ...
@overload
def axes_of(axis: Axes) -> tuple[int, ...] | None: ...
def axes_of(axis: Any) -> Any:
    """One axis or several. The op checks them, and makes the tuple; this tells mypy so."""
    return axis


def typed(operand: Operand, dtype: DataTypeLike | None) -> Operand:
    """An operand as `dtype`, if one is given, so that a Python float is rounded only once."""
    if dtype is None:
        return operand
    if isinstance(operand, SDVariable):
        return operand.cast_to(dtype)
    return as_array(operand, as_dtype(dtype))


def mask_of(condition: Condition) -> Condition:
    """`condition`, with a check on what it returns."""

    def checked(x: SDVariable) -> SDVariable:
        mask = condition(x) if callable(condition) else condition
        if not (callable(condition) and isinstance(mask, SDVariable) and mask.dtype == BOOL):
            raise ArgumentError(
                f"a condition must be a function from a variable to booleans, but {mask!r:.60} "
                "was found. Write `lambda x: x > 0`; and `x.eq(y)` to compare two variables."
            )
        return mask

    return checked


def require_pairs(op: DynamicCustomOp, first: Sequence[Operand], second: Sequence[Operand]) -> None:
    if len(first) != len(second):
        op.refuse(f"the two lists must be equally long, not {len(first)} and {len(second)}.")
