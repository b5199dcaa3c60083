"""The forgiving spellings of window geometry that `cnn` takes, as the ops' own properties."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from samediff.core.errors import ArgumentError, quoted

# One number for every spatial axis, or one for each.
PerAxis: TypeAlias = int | Sequence[int]
# The same amount on both sides, a (before, after) pair for each axis, or a rule.
Margins: TypeAlias = PerAxis | Sequence[Sequence[int]] | Literal["same", "valid"]


def per_axis(role: str, value: Any, rank: int) -> tuple[Any, ...]:
    values = tuple(value) if np.iterable(value) else (value,) * rank
    if len(values) != rank:
        raise ArgumentError(f"{role} must be one number or {rank} of them, not {value!r}.")
    return values


def choice(role: str, value: str, choices: Sequence[str]) -> int:
    """The position of `value` among the choices, in whichever case it is written."""
    for position, known in enumerate(choices):
        if str(value).lower() == known.lower():
            return position
    raise ArgumentError(f"{role} cannot be {value!r}. The choices are {quoted(choices)}.")


def geometry(
    rank: int, stride: PerAxis, padding: Margins, dilation: PerAxis, data_format: str
) -> dict[str, Any]:
    """The properties that convolutions and poolings share."""
    is_same = isinstance(padding, str) and choice("padding", padding, ["valid", "same"]) == 1
    amounts = per_axis("padding", 0 if isinstance(padding, str) else padding, rank)
    before, after = zip(*(per_axis("an axis's padding", amount, 2) for amount in amounts))
    if any(amount < 0 for amount in before + after):
        raise ArgumentError(f"padding cannot be negative, as in {padding!r}.")
    spatial = "DHW"[-rank:]
    return {
        "strides": per_axis("stride", stride, rank),
        "dilations": per_axis("dilation", dilation, rank),
        "pads": before + after,
        "padding": "same" if is_same else "explicit",
        "channels_last": choice("data_format", data_format, [f"NC{spatial}", f"N{spatial}C"]) == 1,
    }
