"""Sub-functions: graphs that are kept by name, and used inside others."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from samediff.core.errors import ArgumentError, GraphError, UnknownNameError, quoted
from samediff.facade.running import References, as_list, names_of
from samediff.graph.declarations import checked_name
from samediff.graph.graph import Graph, Reference
from samediff.graph.variable import SDVariable
from samediff.transforms.joining import invoke

GRAD = "grad"
Inputs = Mapping[Any, Reference] | Sequence[Reference]


class SubFunctions(dict[str, Graph]):
    """A graph's sub-functions, by name."""

    def put(self, name: str, function: Graph) -> None:
        if not isinstance(function, Graph):
            raise ArgumentError(f"a sub-function is a graph, not a {type(function).__name__}.")
        if name == GRAD or self.setdefault(checked_name(name), function) is not function:
            raise GraphError(f"the name {name!r} is taken among sub-functions. Choose another.")

    def __missing__(self, name: str) -> Graph:
        raise UnknownNameError.among("sub-function", name, self)


def invoked(
    function: Graph,
    target: Graph,
    inputs: Inputs,
    outputs: References | None,
    scope: str,
    share_weights: bool,
) -> dict[str, SDVariable]:
    if not isinstance(target, Graph):
        raise ArgumentError(f"the target must be a graph, not a {type(target).__name__}.")
    if not isinstance(inputs, Mapping):
        stand_ins = as_list(inputs)
        if len(stand_ins) > len(function.inputs):
            names = quoted(x.name for x in function.inputs) or "none"
            raise ArgumentError(f"found {len(stand_ins)} inputs, but the placeholders are {names}.")
        inputs = dict(zip(function.inputs, stand_ins))
    given = {function[own]: target[stand_in] for own, stand_in in inputs.items()}
    wanted = function.outputs if outputs is None else as_list(outputs)
    results = invoke(target, function.resolve(wanted), given, checked_name(scope), share_weights)
    return dict(zip(names_of(wanted), results))
