"""Ops as values: they never change, and compare, hash and print by their fields."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar, dataclass_transform, overload

from samediff.core.errors import ArgumentError
from samediff.core.frozen import frozen

T = TypeVar("T")


@overload
def op_dataclass(cls: type[T], /) -> type[T]: ...
@overload
def op_dataclass(*, kw_only: bool) -> Callable[[type[T]], type[T]]: ...
@dataclass_transform(frozen_default=True)
def op_dataclass(cls: Any = None, /, *, kw_only: bool = False) -> Any:
    """`dataclass(frozen=True)` for an op, but quicker to import."""
    if cls is None:
        return functools.partial(op_dataclass, kw_only=kw_only)
    frozen(kw_only=kw_only)(cls)
    cls.__setattr__ = cls.__delattr__ = _refuse_change
    return cls


def _refuse_change(op: Any, name: str, *_: object) -> None:
    if is_built_in(type(op)) or name in op.__dataclass_fields__:
        raise dataclasses.FrozenInstanceError(f"cannot assign to field {name!r}")
    Immutable.__setattr__(op, name, None)


class Immutable:
    """A frozen dataclass lets a plain subclass keep other attributes, which `==` would miss."""

    def __setattr__(self, name: str, value: object) -> None:
        raise ArgumentError(
            f"{type(self).__name__} sets {name!r}, but an op is immutable. Make that a property: "
            "declare it as a field, and put @dataclass(frozen=True) above the class."
        )


def is_built_in(op_class: type) -> bool:
    """Whether an op class is one of ours, and not a user's."""
    return op_class.__module__.startswith("samediff.")
