"""The table of each ONNX op's importer, at each version.

An attribute that later became an input is a positional parameter of the importer, and arrives as a
variable. An importer may also ask for its node's `graph`, `output_count` and `captured_count`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from samediff.formats.importers import Importer

F = TypeVar("F", bound=Callable[..., Any])

MICROSOFT = "com.microsoft"
ML = "ai.onnx.ml"


@dataclass(frozen=True)
class OnnxImporter(Importer):
    """A function, and the opset from which it holds."""

    since: int
    # The attributes that it takes through `**`.
    further: tuple[str, ...] = ()

    @cached_property
    def attribute_names(self) -> frozenset[str]:
        parameters = self.signature.parameters.values()
        named = (p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
        return frozenset([*named, *self.further]) - {"graph", "output_count", "captured_count"}

    @cached_property
    def input_names(self) -> list[str]:
        parameters = self.signature.parameters.values()
        return [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    def keywords(self, attributes: Mapping[str, Any], **context: Any) -> dict[str, Any]:
        """The attributes, and as much of the context as the function asks for."""
        self.require_kinds(attributes)  # not every node has a schema to be checked against
        asked = {key: value for key, value in context.items() if key in self.signature.parameters}
        return {**attributes, **asked}


class Table:
    """Importers by domain, op type and opset."""

    def __init__(self) -> None:
        self._importers: dict[tuple[str, str], list[OnnxImporter]] = {}

    def __call__(
        self, *op_types: str, since: int = 1, domain: str = "", attributes: Sequence[str] = ()
    ) -> Callable[[F], F]:
        """A decorator that enters a function."""

        def enter(function: F) -> F:
            importer = OnnxImporter(function, since, tuple(attributes))
            for op_type in op_types:
                self._importers.setdefault((domain, op_type), []).append(importer)
            return function

        return enter

    def __iter__(self) -> Iterator[tuple[str, str]]:
        """Each domain and op type."""
        return iter(self._importers)

    def find(self, domain: str, op_type: str, opset: int) -> OnnxImporter | None:
        held = [m for m in self._importers.get((domain, op_type), ()) if m.since <= opset]
        return max(held, key=lambda importer: importer.since, default=None)


# Functions from attributes alone to the one op of ours that does the same with the same inputs.
# One may give None, and the node then goes to its translation.
equivalent = Table()
# Functions from inputs and attributes to outputs, which run when the node is decomposed.
translation = Table()
