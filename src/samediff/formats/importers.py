"""An importer: a plain function that builds a foreign op from ours.

Its positional parameters are the op's inputs, and its keyword-only ones the attributes, with their
defaults. An attribute that it does not name is an error.
"""

from __future__ import annotations

import functools
import inspect
import operator
import types
import typing
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from samediff.core.errors import (
    ArgumentError,
    DataTypeError,
    FileError,
    SameDiffError,
    UnsupportedError,
)
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.variable import SDVariable
from samediff.ops.control.tensor_arrays import TensorArray


@dataclass(frozen=True)
class Importer:
    function: Callable[..., Any]

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    def bound(self, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> inspect.BoundArguments:
        try:
            return self.signature.bind(*inputs, **keywords)
        except TypeError as error:
            raise ArgumentError(f"its inputs and attributes do not fit: {error}.") from None

    @cached_property
    def _annotations(self) -> dict[str, Any]:
        return typing.get_type_hints(self.function)

    def require_kinds(self, arguments: Mapping[str, Any]) -> None:
        """Each input and attribute must fit its parameter's annotation; by default, a tensor."""
        for name, value in arguments.items():
            if (parameter := self.signature.parameters.get(name)) is None:
                continue
            annotation = self._annotations.get(name, SDVariable | None)
            if parameter.kind is parameter.KEYWORD_ONLY:
                if not _fits([value], annotation):
                    raise FileError(f"its attribute {name!r} cannot be {value!r:.60}.")
            elif not _fits(value if isinstance(value, tuple) else [value], annotation):
                wanted = "a tensor list" if annotation is TensorArray else "a tensor"
                found = ", not a tensor array or list" if isinstance(value, TensorArray) else ""
                raise DataTypeError(f"its input {name!r} must be {wanted}{found}.")


def _fits(values: Sequence[Any], annotation: Any) -> bool:
    """Whether all of `values` are of the annotated type. An int will do for a float."""
    kind, members = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if kind in (types.UnionType, typing.Union):
        return all(any(_fits([value], member) for member in members) for value in values)
    if kind is tuple:
        item = functools.reduce(operator.or_, (m for m in members if m is not ...))
        return all(isinstance(value, tuple) and _fits(value, item) for value in values)
    wanted = int | float if kind is float else kind
    return all(issubclass(found, wanted) for found in {*map(type, values)})


@dataclass(frozen=True)
class ForeignOp(CompositeOp):
    """A file's op, kept whole so that its importer can wait for a rank or a fed value.

    `attributes` holds (name, value) pairs.
    """

    same_type_inputs = ()

    name: str
    attributes: tuple[tuple[str, Any], ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "attributes", _frozen(self.attributes))
        for pair in self.attributes:
            if not (isinstance(pair, tuple) and len(pair) == 2 and isinstance(pair[0], str)):
                self.refuse(f"an attribute is a name and a value, not {pair!r:.60}.")


def _frozen(value: Any) -> Any:
    if not isinstance(value, list | tuple):
        return value
    is_flat = {*map(type, value)} <= {int, float, str}  # a forest lists millions of numbers
    return tuple(value if is_flat else map(_frozen, value))


@contextmanager
def translating() -> Iterator[None]:
    """The last line behind an importer's own checks, for a node too malformed to be foreseen.

    The error keeps its cause, and the fuzzer counts each one as a check that is missing.
    """
    try:
        yield
    except SameDiffError:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise UnsupportedError(
            f"its inputs and attributes could not be translated ({error!r:.200}). If the tool that "
            "wrote the file accepts it, this is a fault in samediff."
        ) from error


def require_read(attributes: Iterable[str], known: Collection[str]) -> None:
    if unread := [name for name in attributes if name not in known]:
        raise UnsupportedError(
            f"its attribute {unread[0]!r} is unknown, and ignoring it could give wrong answers. "
            "Export the model again without it."
        )


def require_supported(format: str, missing: Counter[str], attribute: str) -> None:
    """One error for all the `missing` op types. An op class takes one over by its `attribute`."""
    if missing:
        found = ", ".join(f"{op_type} ({count})" for op_type, count in missing.most_common())
        raise UnsupportedError(
            f"these {format} ops are not supported: {found}. To add one, subclass "
            f"samediff.CompositeOp and set its `{attribute}`. To leave them out, pass "
            "outputs= to load."
        )
