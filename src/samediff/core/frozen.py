"""Frozen dataclasses that are quick to define, since a process uses few of those it imports."""

import dataclasses
import functools
import inspect
import math
import operator
from collections.abc import Callable
from typing import Any, TypeVar, dataclass_transform, overload

T = TypeVar("T")

# The default of a field that has a factory.
_NEW = object()


@overload
def frozen(cls: type[T], /) -> type[T]: ...
@overload
def frozen(*, eq: bool = True, kw_only: bool = False) -> Callable[[type[T]], type[T]]: ...
@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def frozen(cls: Any = None, /, *, eq: bool = True, kw_only: bool = False) -> Any:
    """`dataclass(frozen=True)`, but it writes no method until the class is first used.

    All classes share one `==`, `hash` and `repr`.
    """
    if cls is None:
        return functools.partial(frozen, eq=eq, kw_only=kw_only)
    # They are not left to inheritance: those of a plain dataclass know only its own fields.
    comparing = {"__eq__": are_equal, "__hash__": hash_of} if eq else {}
    for name, method in {**comparing, "__repr__": text_of}.items():
        if name not in vars(cls):
            setattr(cls, name, method)
    _add_fields(cls, kw_only)
    cls.__init__ = _LateInit(cls)
    cls.__setattr__ = cls.__delattr__ = _refuse_change
    return cls


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Model:
    """It has the settings that `dataclass` looks for in the bases of a frozen class."""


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
    cls.__dataclass_params__ = vars(_Model)["__dataclass_params__"]
    positional = tuple(field.name for field in dataclasses.fields(cls) if not field.kw_only)
    setattr(cls, "__match_args__", positional)  # noqa: B010
    for name in (name for name, x in given.items() if isinstance(x, dataclasses.Field)):
        if name in vars(bare):
            setattr(cls, name, vars(bare)[name])  # its default
        else:
            delattr(cls, name)


class _LateInit:
    """Gives way to the real `__init__` when that is first looked up."""

    def __init__(self, cls: Any) -> None:
        self._class = cls

    def __get__(self, instance: object, kind: type | None = None) -> Any:
        self._class.__init__ = init = _init_for(self._class)
        return init.__get__(instance, kind)


def _init_for(cls: Any) -> Any:
    """`dataclass` would write two more methods with it, which takes four times as long."""
    fields, missing = dataclasses.fields(cls), dataclasses.MISSING
    scope: dict[str, Any] = {"__name__": cls.__module__, "_set": object.__setattr__, "_new": _NEW}
    parameters: dict[bool, list[str]] = {False: ["self"], True: []}
    lines = []
    for field in fields:
        name = parameter = value = field.name
        if field.default is not missing:
            scope[f"_{name}"], parameter = field.default, f"{name}=_{name}"
        elif field.default_factory is not missing:
            scope[f"_{name}"], parameter = field.default_factory, f"{name}=_new"
            value = f"_{name}() if {name} is _new else {name}"
        parameters[field.kw_only is True].append(parameter)
        lines.append(f"_set(self, {name!r}, {value})")
    lines.append("self.__post_init__()" if hasattr(cls, "__post_init__") else "pass")
    listed = [*parameters[False], *["*"] * bool(parameters[True]), *parameters[True]]
    exec(f"def __init__({', '.join(listed)}): {'; '.join(lines)}", scope)
    init = scope["__init__"]
    init.__qualname__ = f"{cls.__qualname__}.__init__"
    init.__annotations__ = {field.name: field.type for field in fields} | {"return": None}
    return init


def _refuse_change(_: object, name: str, *__: object) -> None:
    raise dataclasses.FrozenInstanceError(f"cannot assign to field {name!r}")


def are_equal(a: object, b: object) -> bool:
    """As dataclasses compare, except that 0.0 is not -0.0: a division could tell them apart."""
    kind: type = type(a)
    compared = _compared(kind)
    if type(b) is not kind or a is b:
        return a is b
    mine, theirs = compared(a), compared(b)
    return mine == theirs and _signs(mine) == _signs(theirs)


def hash_of(x: object) -> int:
    kind: type = type(x)
    return hash(_compared(kind)(x))


def text_of(x: Any) -> str:
    shown = (field.name for field in dataclasses.fields(x) if field.repr)
    return f"{type(x).__qualname__}({', '.join(f'{n}={getattr(x, n)!r}' for n in shown)})"


@functools.cache
def _compared(cls: type) -> Callable[[object], Any]:
    names = (field.name for field in dataclasses.fields(cls) if field.compare)
    return operator.attrgetter("__class__", *names)


def _signs(value: object) -> object:
    if type(value) is tuple:
        return [_signs(x) for x in value if type(x) in (tuple, float)]
    return math.copysign(1, value) if type(value) is float else None
