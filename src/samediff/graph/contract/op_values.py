"""Ops as values: they compare, hash and print by their fields."""

import dataclasses
import functools
import inspect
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
    """`dataclass(frozen=True)`, but it writes no method until the class is first used.

    Writing those of all our ops would take a third of the package's import. All classes share one
    `==`, `hash` and `repr`.
    """
    if cls is None:
        return functools.partial(op_dataclass, kw_only=kw_only)
    # They are not left to inheritance: those of a plain dataclass know only its own fields.
    for name, method in (("__eq__", are_equal), ("__hash__", hash_of), ("__repr__", text_of)):
        if name not in vars(cls):
            setattr(cls, name, method)
    if not hasattr(cls, "__dataclass_fields__"):  # the root of the ops
        return dataclasses.dataclass(cls, frozen=True, eq=False, repr=False)
    _add_fields(cls, kw_only)
    cls.__init__ = _LateInit(cls)
    cls.__setattr__ = cls.__delattr__ = _refuse_change
    return cls


def _add_fields(cls: Any, kw_only: bool) -> None:
    """`dataclass` reads them off a bare class, for which it need write no method."""
    annotations = inspect.get_annotations(cls)
    given = {name: getattr(cls, name) for name in annotations if hasattr(cls, name)}
    about = {"__annotations__": annotations, "__module__": cls.__module__, "__doc__": "Fields."}
    bare = type(cls.__name__, (), given | about)
    dataclasses.dataclass(bare, init=False, eq=False, repr=False, kw_only=kw_only)
    fields: dict[str, dataclasses.Field[Any]] = {}
    for base in (*reversed(cls.__mro__[1:]), bare):
        fields |= getattr(base, "__dataclass_fields__", {})
    cls.__dataclass_fields__ = fields
    positional = tuple(field.name for field in dataclasses.fields(cls) if not field.kw_only)
    setattr(cls, "__match_args__", positional)  # noqa: B010
    for name in (name for name, x in given.items() if isinstance(x, dataclasses.Field)):
        if name in vars(bare):
            setattr(cls, name, vars(bare)[name])  # its default
        else:
            delattr(cls, name)


class _LateInit:
    """Gives way to the `__init__` that `dataclass` writes for a subclass with no more fields."""

    def __init__(self, op_class: Any) -> None:
        self._class = op_class

    def __get__(self, op: object, kind: type | None = None) -> Any:
        about = {"__module__": self._class.__module__, "__doc__": "The same."}
        twin: Any = type(self._class.__name__, (self._class,), about)
        dataclasses.dataclass(twin, frozen=True, eq=False, repr=False)
        self._class.__init__ = twin.__init__
        return twin.__init__.__get__(op, kind)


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


def are_equal(a: object, b: object) -> bool:
    """As dataclasses compare, except that 0.0 is not -0.0: a division could tell them apart."""
    kind: type = type(a)
    compared = _compared(kind)
    if type(b) is not kind or a is b:
        return a is b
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
