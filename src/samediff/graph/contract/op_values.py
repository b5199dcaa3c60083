"""Ops as values: they compare, hash and print by their fields."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from typing import Any, TypeVar, dataclass_transform, overload

from samediff.core.errors import ArgumentError

T = TypeVar("T")


@overload
def op_dataclass(cls: type[T], /) -> type[T]: ...
@overload
def op_dataclass(*, kw_only: bool) -> Callable[[type[T]], type[T]]: ...
@dataclass_transform(frozen_default=True)
def op_dataclass(cls: Any = None, /, *, kw_only: bool = False) -> Any:
    """`dataclass(frozen=True)`, but with one `==`, `hash` and `repr` for all classes.

    Writing those again for each of our ops would take a tenth of the package's import.
    """
    if cls is None:
        return functools.partial(op_dataclass, kw_only=kw_only)
    # They are not left to inheritance: those of a plain dataclass know only its own fields.
    for name, method in (("__eq__", are_equal), ("__hash__", hash_of), ("__repr__", text_of)):
        if name not in vars(cls):
            setattr(cls, name, method)
    return dataclasses.dataclass(cls, frozen=True, eq=False, repr=False, kw_only=kw_only)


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


def are_equal(a: object, b: object) -> bool:
    """As dataclasses compare, except that 0.0 is not -0.0: a division could tell them apart."""
    kind: type = type(a)
    if type(b) is not kind or a is b:
        return a is b
    compared = _compared(kind)
    mine, theirs = compared(a), compared(b)
    return mine == theirs and _signs(mine) == _signs(theirs)


def hash_of(op: object) -> int:
    kind: type = type(op)
    return hash(_compared(kind)(op))


def text_of(op: Any) -> str:
    shown = (field.name for field in dataclasses.fields(op) if field.repr)
    return f"{type(op).__qualname__}({', '.join(f'{n}={getattr(op, n)!r}' for n in shown)})"


@functools.cache
def _compared(op_class: type) -> Callable[[object], Any]:
    names = (field.name for field in dataclasses.fields(op_class) if field.compare)
    return operator.attrgetter("__class__", *names)


def _signs(value: object) -> object:
    if type(value) is tuple:
        return [_signs(x) for x in value if type(x) in (tuple, float)]
    return math.copysign(1, value) if type(value) is float else None
