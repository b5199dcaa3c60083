"""The base of the immutable values that describe training, and their JSON form."""

from __future__ import annotations

import dataclasses
import json
import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn, Self

from samediff.core.errors import ArgumentError, FileError, UnknownNameError, UnsupportedError
from samediff.graph.plumbing import HidesPlumbing
from samediff.graph.variable import SDVariable

_CLASSES: dict[str, type[Setting]] = {}


@dataclass(frozen=True)
class Setting(HidesPlumbing):
    """A frozen dataclass that checks its fields. A subclass is saved under its name."""

    _plumbing: ClassVar[tuple[str, ...]] = ("validate",)

    def __init_subclass__(cls) -> None:
        _CLASSES[cls.__name__] = cls

    def __post_init__(self) -> None:
        self.validate()

    def validate(self) -> None:
        """Refuse fields that make no sense."""

    def replace(self, **fields: Any) -> Self:
        """The same setting with some fields changed."""
        known = [field.name for field in dataclasses.fields(self)]
        for name in fields.keys() - known:
            raise UnknownNameError.among(f"field of {type(self).__name__}", name, known)
        return dataclasses.replace(self, **fields)

    def to_json(self) -> str:
        return json.dumps(encoded(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        try:
            result = decoded(json.loads(text))
        except json.JSONDecodeError as error:
            raise FileError(f"the text is no JSON: {error}.", cls.__name__) from None
        if not isinstance(result, cls):
            raise FileError(f"the text holds a {type(result).__name__}.", cls.__name__)
        return result

    def _refuse(self, name: str, advice: str) -> NoReturn:
        raise ArgumentError(
            f"{name} cannot be {getattr(self, name)!r:.60}. {advice}", type(self).__name__
        )

    def _require_numbers(self, *names: str, least: float = 0, below: float = math.inf) -> None:
        for name in names:
            if not is_number(value := getattr(self, name)) or not least <= value < below:
                span = f" from {least}" if least > -math.inf else ""
                span += f" to less than {below}" if below < math.inf else ""
                self._refuse(name, f"Use a finite number{span}.")
            object.__setattr__(self, name, float(value))

    def _require_counts(self, *names: str, least: int = 1) -> None:
        for name in names:
            count = checked_count(name, getattr(self, name), least, type(self).__name__)
            object.__setattr__(self, name, count)


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and math.isfinite(value)


def checked_count(name: str, value: Any, least: int = 1, where: str = "") -> int:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise ArgumentError(f"{name} cannot be {value!r:.60}. Use an integer from {least}.", where)
    return int(value)


def encoded(value: Any) -> Any:
    """`value` as what JSON can hold. A variable becomes its name."""
    if isinstance(value, Setting):
        fields = {f.name: encoded(getattr(value, f.name)) for f in dataclasses.fields(value)}
        return {"class": type(value).__name__, **fields}
    if isinstance(value, tuple | list):
        return list(map(encoded, value))
    if isinstance(value, Mapping):  # as pairs, since their order counts
        return {"items": encoded(list(value.items()))}
    if isinstance(value, SDVariable):
        return value.name
    if value is None or isinstance(value, str | int | float):
        return value
    raise UnsupportedError(
        f"the training configuration holds {value!r:.60}, which cannot be saved. "
        "Write it as a dataclass that derives from samediff.Schedule."
    )


def decoded(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(decoded, value))
    if not isinstance(value, dict):
        return value
    fields = {name: decoded(item) for name, item in value.items()}
    if fields.keys() == {"items"}:
        try:
            return dict(fields["items"])
        except (TypeError, ValueError):
            raise FileError(f"the training configuration is damaged: {value!r:.60}.") from None
    name = fields.pop("class", None)
    if name not in _CLASSES:
        raise FileError(
            f"the training configuration uses {name!r}, which is not defined. "
            "If it is a class of your own, import it first."
        )
    try:
        return _CLASSES[name](**fields)
    except TypeError as error:
        raise FileError(f"the saved {name} has other fields than the class: {error}.") from None
