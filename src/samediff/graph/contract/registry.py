"""Ops by name. A class enters when it is defined, by declaring an `op_name`."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar

from samediff.core.errors import GraphError, UnknownNameError

if TYPE_CHECKING:
    from samediff.graph.contract.op import DynamicCustomOp
    from samediff.graph.graph import Graph

# No op's source was read before this time.
BEGUN_AT = time.time()

_classes: dict[str, type[DynamicCustomOp]] = {}
REGISTRY: Mapping[str, type[DynamicCustomOp]] = MappingProxyType(_classes)
# What ND4J, and saved files, may call an op.
OTHER_NAMES = {"self_adjoint_eig": "eigh"}

Format: TypeAlias = Literal["onnx", "tensorflow"]
_overrides: dict[tuple[Format, str], type[DynamicCustomOp]] = {}
_builders: list[type[Graph]] = []

Evaluator: TypeAlias = "Callable[[DynamicCustomOp, Sequence[Any]], list[Any]]"
_evaluators: list[Evaluator] = []

# Equal values of these types mean the same, which 0.0 and -0.0 do not.
_EXACT = (int, bool, str)

B = TypeVar("B", bound="type[Graph]")


def register_builder(graph_class: B) -> B:
    """The graph that offers the ops as functions. It is defined and found as they are."""
    _builders.append(graph_class)
    return graph_class


def new_builder() -> Graph:
    (graph_class,) = _builders
    return graph_class()


def register_evaluator(evaluator: Evaluator) -> Evaluator:
    """The function that computes an op which is called on arrays."""
    _evaluators.append(evaluator)
    return evaluator


def evaluate_eagerly(op: DynamicCustomOp, inputs: Sequence[Any]) -> list[Any]:
    (evaluator,) = _evaluators
    return evaluator(op, inputs)


def register(op_class: type[DynamicCustomOp]) -> None:
    """A user's op may be defined again, as in a notebook; one of samediff's may not."""
    earlier = _classes.get(op_class.op_name)
    if earlier is not None and earlier.__module__.startswith("samediff."):
        raise GraphError(
            f"{op_class.__name__} cannot be named {op_class.op_name!r}: samediff's "
            f"{earlier.__name__} has that name. Choose another op_name."
        )
    _classes[op_class.op_name] = op_class
    for key in [key for key, override in _overrides.items() if override is earlier]:
        del _overrides[key]
    _overrides.update({("onnx", name): op_class for name in op_class.onnx_names})
    _overrides.update({("tensorflow", name): op_class for name in op_class.tensorflow_names})


def override_for(format: Format, op_type: str) -> type[DynamicCustomOp] | None:
    """The class that a foreign op type imports as. The latest override wins, so a user's does."""
    return _overrides.get((format, op_type))


def overriding_classes() -> set[type[DynamicCustomOp]]:
    return set(_overrides.values())


def op_class(name: str) -> type[DynamicCustomOp]:
    lower = str(name).lower()
    found = _classes.get(name) or _classes.get(OTHER_NAMES.get(lower, lower))
    if found is None:
        raise UnknownNameError.among("op", name, _classes)
    return found


def op_named(name: str, /, **properties: Any) -> DynamicCustomOp:
    """An op from its properties, for the layers that cannot import its class."""
    if all(type(value) in _EXACT for value in properties.values()):
        return _shared(name, **properties)
    return _classes[name](**properties)


@functools.lru_cache(maxsize=1024, typed=True)
def _shared(name: str, /, **properties: Any) -> DynamicCustomOp:
    return _classes[name](**properties)
