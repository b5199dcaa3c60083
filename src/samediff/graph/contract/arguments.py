"""An op's fields, and their places in ND4J's four positional argument lists.

A field's annotation decides how it is checked and how it is spelled in its list:

| Annotation | Spelling |
|---|---|
| `int`, `float`, `bool`, `DataType` | the value |
| an `Enum`, a `Literal[...]` | the member's value, the choice's position |
| `tuple[X, ...]`, `bytes`, `str` | the length, then the items; no length when last in the list |
| an op | its record, as JSON text |
| `X \\| None` | 0, or 1 and then the value |
| the same, last in `i_args` and None by default | the value, or nothing, as ND4J spells axes |
"""

import dataclasses
import enum
import functools
import inspect
import json
import math
import operator
import sys
import types
import typing
from collections import deque
from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from samediff.core.dtypes import as_dtype
from samediff.core.errors import ArgumentError
from samediff.graph.contract import records
from samediff.graph.subgraph import Subgraph

ListName: TypeAlias = Literal["i_args", "t_args", "b_args", "d_args"]
LIST_NAMES: tuple[ListName, ...] = typing.get_args(ListName)
_REQUIRED: Any = dataclasses.MISSING


def i_arg(slot: int, *, default: Any = _REQUIRED) -> Any:
    """A field that stands at `slot` among the integer arguments."""
    return dataclasses.field(default=default, metadata={"list": "i_args", "slot": slot})


def t_arg(slot: int, *, default: Any = _REQUIRED) -> Any:
    """A field that stands at `slot` among the float arguments."""
    return dataclasses.field(default=default, metadata={"list": "t_args", "slot": slot})


def b_arg(slot: int, *, default: Any = _REQUIRED) -> Any:
    """A field that stands at `slot` among the boolean arguments."""
    return dataclasses.field(default=default, metadata={"list": "b_args", "slot": slot})


def d_arg(slot: int, *, default: Any = _REQUIRED) -> Any:
    """A field that stands at `slot` among the data type arguments."""
    return dataclasses.field(default=default, metadata={"list": "d_args", "slot": slot})


class Codec:
    """Checks the values of one annotation, and spells them as numbers. This one takes any value."""

    def check(self, value: Any) -> Any:
        if not isinstance(value, Hashable):
            raise TypeError("an op is immutable, so use a tuple, or pass an array as an input")
        return value

    def write(self, value: Any, last: bool) -> list[Any]:
        return [value]

    def read(self, numbers: deque[Any], last: bool) -> Any:
        return numbers.popleft()


@dataclasses.dataclass
class _Scalar(Codec):
    convert: typing.Callable[[Any], Any]

    def check(self, value: Any) -> Any:
        return self.convert(value)


@dataclasses.dataclass
class _Choice(Codec):
    numbers: dict[Any, int]

    def check(self, value: Any) -> Any:
        for choice, number in self.numbers.items():
            name = choice.name if isinstance(choice, enum.Enum) else str(choice)
            if value == choice or str(value).lower() == name.lower():
                return choice
            if isinstance(choice, enum.Enum) and value == number:
                return choice
        names = (getattr(choice, "name", choice) for choice in self.numbers)
        raise ValueError(f"the choices are {', '.join(map(repr, names))}")

    def write(self, value: Any, last: bool) -> list[Any]:
        return [self.numbers[value]]

    def read(self, numbers: deque[Any], last: bool) -> Any:
        number = numbers.popleft()
        return next((choice for choice, own in self.numbers.items() if own == number), number)


@dataclasses.dataclass
class _Tuple(Codec):
    item: Codec

    def check(self, value: Any) -> Any:
        items = value if isinstance(value, (tuple, list, Sequence)) or np.ndim(value) else [value]
        return tuple(map(self.item.check, items))

    def write(self, value: Any, last: bool) -> list[Any]:
        items = [number for item in value for number in self.item.write(item, False)]
        return items if last else [len(value), *items]

    def read(self, numbers: deque[Any], last: bool) -> Any:
        if not last:
            return [self.item.read(numbers, False) for _ in range(int(numbers.popleft()))]
        items = []
        while numbers:
            items.append(self.item.read(numbers, False))
        return items


@dataclasses.dataclass
class _Instance(Codec):
    kind: type

    def check(self, value: Any) -> Any:
        if not isinstance(value, self.kind):
            raise TypeError(f"it must be {self.kind.__name__}")
        return value


class _Text(_Instance):
    def write(self, value: Any, last: bool) -> list[Any]:
        return _Tuple(Codec()).write(value.encode() if self.kind is str else value, last)

    def read(self, numbers: deque[Any], last: bool) -> Any:
        data = bytes(_Tuple(Codec()).read(numbers, last))
        return data.decode() if self.kind is str else data


class _Nested(_Instance):
    def write(self, value: Any, last: bool) -> list[Any]:
        return _Text(str).write(json.dumps(records.op_to_record(value)), last)

    def read(self, numbers: deque[Any], last: bool) -> Any:
        return records.op_from_record(json.loads(_Text(str).read(numbers, last)))


@dataclasses.dataclass
class _Optional(Codec):
    item: Codec

    def check(self, value: Any) -> Any:
        return None if value is None else self.item.check(value)

    def write(self, value: Any, last: bool) -> list[Any]:
        return [0] if value is None else [1, *self.item.write(value, last)]

    def read(self, numbers: deque[Any], last: bool) -> Any:
        return self.item.read(numbers, last) if numbers.popleft() else None


class _Axes(_Optional):
    """ND4J gives no axes to mean all, so an empty tuple needs a spelling of its own."""

    ALL, NONE = 2**31 - 1, -(2**31)

    def write(self, value: Any, last: bool) -> list[Any]:
        return [] if value is None else self.item.write(value, last) or [self.NONE]

    def read(self, numbers: deque[Any], last: bool) -> Any:
        if list(numbers) in ([self.ALL], [self.NONE]):
            return None if numbers.popleft() == self.ALL else self.item.read(numbers, last)
        return self.item.read(numbers, last)


def _integer(value: Any) -> int:
    return int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)


def _real(value: Any) -> float:
    """Every NaN becomes the same object, so that an op that holds one equals its copy."""
    return math.nan if math.isnan(value) else float(value)


def _codec(annotation: Any) -> Codec:
    origin, members = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation in (int, float, bool):
        return _Scalar({int: _integer, float: _real, bool: bool}[annotation])
    if annotation in (str, bytes):
        return _Text(annotation)
    if np.dtype in (origin, annotation):
        return _Scalar(as_dtype)
    if origin is Literal:
        return _Choice({choice: position for position, choice in enumerate(members)})
    if isinstance(annotation, enum.EnumMeta):
        return _Choice({member: member.value for member in annotation.__members__.values()})  # type: ignore[var-annotated]
    if members and (origin in (list, Sequence) or (origin is tuple and members[-1] is Ellipsis)):
        return _Tuple(_codec(members[0]))
    if origin in (types.UnionType, typing.Union) and members[1:] == (types.NoneType,):
        return _Optional(_codec(members[0]))
    if annotation is Subgraph:
        return _Instance(Subgraph)
    return _Nested(annotation) if hasattr(annotation, "from_dict") else Codec()


class Property(NamedTuple):
    """One field of an op class."""

    name: str
    codec: Codec
    list_name: ListName | None
    slot: int
    required: bool


@functools.cache
def properties_of(op_class: type) -> tuple[Property, ...]:
    """The fields of an op class, in the order in which it declares them."""
    name = op_class.__name__
    if not hasattr(op_class, "op_name"):
        raise ArgumentError(f'{name} needs a name: add op_name = "{name.lower()}" to the class.')
    if any(isinstance(value, dataclasses.Field) for value in vars(op_class).values()):
        raise ArgumentError(f"{name} has properties, so put @dataclass(frozen=True) above it.")
    if not (fields := dataclasses.fields(op_class)):
        return ()  # without evaluating the annotations of the class variables, which is slow
    hints = {field.name: _annotation(op_class, field.name) for field in fields}
    return tuple(
        Property(
            field.name,
            _codec(hints[field.name]),
            field.metadata.get("list"),
            field.metadata.get("slot", 0),
            field.default is _REQUIRED and field.default_factory is _REQUIRED,
        )
        for field in fields
    )


def _annotation(op_class: type, name: str) -> Any:
    """`typing.get_type_hints` would evaluate those of all the class variables too."""
    owner = next(c for c in op_class.__mro__ if name in inspect.get_annotations(c))
    alone = types.SimpleNamespace(__annotations__={name: inspect.get_annotations(owner)[name]})
    module = getattr(sys.modules.get(owner.__module__), "__dict__", {})
    return typing.get_type_hints(alone, dict(vars(owner)), module)[name]


def properties_in(op_class: type, list_name: ListName) -> list[Property]:
    """The fields that one argument list holds, in slot order."""
    held = (field for field in properties_of(op_class) if field.list_name == list_name)
    fields = sorted(held, key=lambda field: field.slot)
    for last in fields[-1:] if list_name == "i_args" else []:
        if isinstance(last.codec, _Optional) and getattr(op_class, last.name, _REQUIRED) is None:
            fields[-1] = last._replace(codec=_Axes(last.codec.item))
    return fields


def write_list(op: object, list_name: ListName) -> tuple[Any, ...]:
    """One of an op's argument lists."""
    fields = properties_in(type(op), list_name)
    numbers = [
        number
        for field in fields
        for number in field.codec.write(getattr(op, field.name), field is fields[-1])
    ]
    kind = {"i_args": int, "t_args": float, "b_args": bool, "d_args": lambda d: d}[list_name]
    return tuple(map(kind, numbers))  # type: ignore[call-overload]


def least_length(op_class: type, list_name: ListName) -> int:
    """How long an argument list must be, to reach its last field without a default."""
    fields = properties_in(op_class, list_name)
    needed = [
        field.required and not (field is fields[-1] and isinstance(field.codec, _Tuple | _Text))
        for field in fields
    ]
    return max((count for count, is_needed in enumerate(needed, 1) if is_needed), default=0)


def read_list(
    op_class: type, list_name: ListName, arguments: Sequence[Any], least: int = 0
) -> dict[str, Any]:
    """The properties that an argument list gives. Trailing ones with defaults may be left out."""
    fields, numbers = properties_in(op_class, list_name), deque(arguments)
    properties: dict[str, Any] = {}
    try:
        for field in fields:
            takes_the_rest = field is fields[-1] and isinstance(field.codec, _Tuple | _Text)
            exact = takes_the_rest and (len(arguments) > 0 or not fields[:-1])
            if numbers or field.required or (exact and len(properties) == len(fields) - 1):
                properties[field.name] = field.codec.read(numbers, field is fields[-1])
        problem = "too many" if numbers else "too few" if len(arguments) < least else ""
    except IndexError:
        problem = "too few"
    except (TypeError, ValueError):
        problem = "malformed"
    if problem:
        names = ", ".join(field.name for field in fields)
        raise ArgumentError(f"{list_name} {list(arguments)} are {problem}: it takes [{names}].")
    return properties
