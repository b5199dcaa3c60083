"""Sub-functions: graphs that are kept by name, and used inside others."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

from samediff.core.errors import ArgumentError, GraphError, UnknownNameError, quoted
from samediff.facade.differentiating import Differentiating
from samediff.facade.running import References, as_list, names_of
from samediff.graph.declarations import checked_name
from samediff.graph.graph import Graph, Reference
from samediff.graph.variable import SDVariable, VariableType
from samediff.transforms.joining import invoke

GRAD = "grad"
Inputs = Mapping[Any, Reference] | Sequence[Reference]


class Functions(Differentiating):
    """The part of `SameDiff` that joins graphs."""

    def invoke_graph_on(
        self,
        target: Graph,
        inputs: Inputs = (),
        outputs: References | None = None,
        *,
        scope: str = "graph",
    ) -> dict[str, SDVariable]:
        """Copy this graph into `target`, under `scope/`, and return the copies of `outputs`.

        `inputs` gives variables of `target` for this graph's placeholders, in order, or maps any
        of its variables to them. Placeholders that are left over become the target's.
        """
        return _invoked(self, target, inputs, outputs, scope, share_weights=False)

    def define_function(
        self, name: str, body: Callable[..., Any], inputs: Sequence[Reference] = ()
    ) -> Self:
        """Keep what `body(function, *parameters)` builds in a new graph, `function`.

        The parameters have the types of `inputs`. What `body` returns becomes the outputs.
        """
        function = type(self)(**dataclasses.asdict(self._options))
        function.seed_scope = f"{self.seed_scope}{name}/"
        parameters = [
            function.add_input(x.type if x.shape is None else x.tensor_type.without_elements())
            for x in self.resolve(inputs)
        ]
        function.outputs = body(function, *parameters)
        self.put_sub_function(name, function)
        return function

    def put_sub_function(self, name: str, function: Graph) -> None:
        """Keep a graph under `name`."""
        if not isinstance(function, Graph):
            raise ArgumentError(f"a sub-function is a graph, not a {type(function).__name__}.")
        if name == GRAD or self._functions.setdefault(checked_name(name), function) is not function:
            raise GraphError(f"the name {name!r} is taken among sub-functions. Choose another.")

    def get_function(self, name: str) -> Graph:
        if name not in self._functions:
            raise UnknownNameError.among("sub-function", name, self._functions)
        return self._functions[name]

    @property
    def defined_function_names(self) -> list[str]:
        return list(self._functions)

    def invoke_function_on(
        self, name: str, target: Graph, inputs: Inputs = (), outputs: References | None = None
    ) -> dict[str, SDVariable]:
        """`invoke_graph_on` for a sub-function. All its uses in `target` share stored values."""
        return _invoked(self.get_function(name), target, inputs, outputs, name, share_weights=True)

    def create_grad_function(self, wrt: References | None = None) -> Self:
        """A copy of the graph whose outputs are the gradients of its loss, for `wrt` or else for
        all trained variables. It is kept as the sub-function "grad" until the next edit.
        """
        self._functions.pop(GRAD, None)
        trained = (x for x in self.variables if x.variable_type is VariableType.VARIABLE)
        names = names_of(trained if wrt is None else self.resolve(wrt))
        function = self.dup()
        function.outputs = function.grad(None, names)
        self._functions[GRAD] = function
        return function

    @contextmanager
    def _editing(self) -> Iterator[None]:
        with super()._editing():
            yield
        self._functions.pop(GRAD, None)


def _invoked(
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
