"""How a node of an ONNX or TensorFlow file becomes an op, in terms that suit either format."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from samediff.core.errors import FileError, UnsupportedError, quoted
from samediff.graph.contract.arguments import properties_of
from samediff.graph.plumbing import HidesPlumbing
from samediff.graph.variable import SDVariable


class Attributes(HidesPlumbing):
    """A foreign node's attributes, read as `attrs.size`, `attrs["size"]` or `attrs.get("size")`.

    It records what is read, so that an importer can refuse what was overlooked. `defaults` are the
    format's own, for attributes that the file leaves out.
    """

    _plumbing = ("operands", "require_all_read", "unread")

    def __init__(
        self,
        op_type: str,
        values: Mapping[str, Any],
        defaults: Mapping[str, Any] | None = None,
        inputs: Sequence[SDVariable | None] = (),
    ) -> None:
        self.op_type = op_type
        self._values = {**(defaults or {}), **values}
        self._unread = dict.fromkeys(values)
        self._inputs = inputs
        self._used_inputs: set[int] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def __getitem__(self, name: str) -> Any:
        if name not in self._values:
            found = quoted(self._values) or "none"
            raise FileError(f"it lacks the attribute {name!r}. Its attributes are {found}.")
        return self.get(name)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]

    def get(self, name: str, default: Any = None) -> Any:
        self._unread.pop(name, None)
        return self._values.get(name, default)

    def ignore(self, *names: str) -> None:
        """Count these as read: they have no bearing on the result."""
        for name in names:
            self._unread.pop(name, None)

    def input_value(self, position: int) -> Any:
        """A constant input as a number or a list (None if left out). It is then no operand."""
        self._used_inputs.add(position)
        x = self._inputs[position] if position < len(self._inputs) else None
        if x is None:
            return None
        if (constant := x.tensor_type.constant) is None:
            raise UnsupportedError(f"input {position}, {x.name!r}, must be a small constant.")
        return constant.tolist()

    @property
    def operands(self) -> list[SDVariable | None]:
        """The node's inputs, less those that became properties."""
        return [x for position, x in enumerate(self._inputs) if position not in self._used_inputs]

    @property
    def unread(self) -> list[str]:
        return list(self._unread)

    def require_all_read(self) -> None:
        if self._unread:
            raise UnsupportedError(
                f"the attributes {quoted(self._unread)} are not understood, and ignoring them "
                "could give wrong results. Remove them, or write an op class that has them."
            )


@dataclass(frozen=True)
class Input:
    """In a mapping: the property is the value of a constant input, optionally converted."""

    position: int
    convert: Callable[[Any], Any] | None = None


class FormatMapping(HidesPlumbing):
    """Where an op's properties come from, for the named foreign op types or else for all.

    A keyword gives an attribute's name, an `Input`, a function of the `Attributes`, or a fixed
    value. A property that is not listed reads the attribute of its own name, if there is one.
    """

    _plumbing = ("format", "op_types", "sources")
    format: ClassVar[str]

    def __init__(self, *op_types: str, **sources: Any) -> None:
        self.op_types = op_types
        self.sources = sources

    def __repr__(self) -> str:
        keywords = (f"{name}={source!r}" for name, source in self.sources.items())
        return f"{type(self).__name__}({', '.join([*map(repr, self.op_types), *keywords])})"


class Onnx(FormatMapping):
    """Where an op's properties come from in an ONNX node."""

    format = "onnx"


class TensorFlow(FormatMapping):
    """Where an op's properties come from in a TensorFlow node."""

    format = "tensorflow"


def mapped_properties(
    op_class: type, mappings: Sequence[FormatMapping], format: str, attrs: Attributes
) -> dict[str, Any]:
    """The properties of `op_class` that a foreign node gives."""
    fields = {field.name: field for field in properties_of(op_class)}
    sources: dict[str, Any] = {name: name for name in fields}
    for mapping in mappings:
        if mapping.format == format and attrs.op_type in (mapping.op_types or [attrs.op_type]):
            sources |= mapping.sources
    properties = {}
    for name, source in sources.items():
        if isinstance(source, str):
            if source in attrs or name not in fields or fields[name].required:
                properties[name] = attrs[source]
        elif isinstance(source, Input):
            if (value := attrs.input_value(source.position)) is not None:
                properties[name] = source.convert(value) if source.convert else value
        else:
            properties[name] = source(attrs) if callable(source) else source
    return properties
