"""The table of what each ONNX op means, at each version.

A meaning is a plain function. Its positional parameters are the op's inputs, and its keyword-only
ones the attributes, with their defaults; an attribute that it does not name is an error. An
attribute that later became an input is a positional parameter, and always arrives as a variable.
A parameter named `output_count` gets the number of outputs that the node lists.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

MICROSOFT = "com.microsoft"


@dataclass(frozen=True)
class Meaning:
    """A function, and the opset from which it holds."""

    function: Callable[..., Any]
    since: int

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @cached_property
    def attribute_names(self) -> frozenset[str]:
        return frozenset(self.signature.parameters) - {"output_count"}

    @cached_property
    def input_names(self) -> list[str]:
        parameters = self.signature.parameters.values()
        return [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    def keywords(self, attributes: Mapping[str, Any], **context: Any) -> dict[str, Any]:
        """The attributes, and as much of the context as the function asks for."""
        asked = {key: value for key, value in context.items() if key in self.signature.parameters}
        return {**attributes, **asked}


class Table:
    """Meanings by domain, op type and opset."""

    def __init__(self) -> None:
        self._meanings: dict[tuple[str, str], list[Meaning]] = {}

    def __call__(self, *op_types: str, since: int = 1, domain: str = "") -> Callable[[F], F]:
        """A decorator that enters a function."""

        def enter(function: F) -> F:
            for op_type in op_types:
                self._meanings.setdefault((domain, op_type), []).append(Meaning(function, since))
            return function

        return enter

    def find(self, domain: str, op_type: str, opset: int) -> Meaning | None:
        held = [m for m in self._meanings.get((domain, op_type), ()) if m.since <= opset]
        return max(held, key=lambda meaning: meaning.since, default=None)


# Functions from attributes alone to the one op of ours that does the same with the same inputs.
# One may give None, and the node then goes to its translation.
equivalent = Table()
# Functions from inputs and attributes to outputs, which run when the node is decomposed.
translation = Table()
