"""Building a graph: namespaces and control flow."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from samediff.facade.running import Running
from samediff.graph.calling import Operand, as_variable
from samediff.graph.graph import Graph
from samediff.graph.variable import SDVariable
from samediff.ops.branching import build_if
from samediff.ops.looping import build_while
from samediff.ops.namespaces.base import Base
from samediff.ops.namespaces.bitwise import Bitwise
from samediff.ops.namespaces.cnn import Convolutional
from samediff.ops.namespaces.image import Image
from samediff.ops.namespaces.linalg import LinearAlgebra
from samediff.ops.namespaces.loss import Loss
from samediff.ops.namespaces.math import Math
from samediff.ops.namespaces.nn import NeuralNetwork
from samediff.ops.namespaces.random import Random
from samediff.ops.namespaces.rnn import Recurrent


class Building(Running, Base[SDVariable]):
    """The part of `SameDiff` that adds to the graph."""

    @property
    def _graph(self) -> Graph:  # type: ignore[override]
        return self

    @property
    def math(self) -> Math[SDVariable]:
        return Math(self)

    @property
    def nn(self) -> NeuralNetwork[SDVariable]:
        return NeuralNetwork(self)

    @property
    def cnn(self) -> Convolutional[SDVariable]:
        return Convolutional(self)

    @property
    def rnn(self) -> Recurrent[SDVariable]:
        return Recurrent(self)

    @property
    def loss(self) -> Loss[SDVariable]:
        return Loss(self)

    @property
    def image(self) -> Image[SDVariable]:
        return Image(self)

    @property
    def linalg(self) -> LinearAlgebra[SDVariable]:
        return LinearAlgebra(self)

    @property
    def random(self) -> Random[SDVariable]:
        return Random(self)

    @property
    def bitwise(self) -> Bitwise[SDVariable]:
        return Bitwise(self)

    def if_cond(
        self,
        condition: Operand,
        true_body: Callable[[], Any],
        false_body: Callable[[], Any],
        name: str | None = None,
    ) -> Any:
        """What `true_body` builds if the condition holds, else what `false_body` does.

        Each returns a variable or a sequence of them, and may read outer variables.
        """
        with self.undoing_on_error():
            outputs = build_if(
                as_variable(self, condition),
                lambda: self._as_variables(true_body()),
                lambda: self._as_variables(false_body()),
                name,
            )
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def while_loop(
        self,
        loop_vars: Sequence[Operand],
        cond: Callable[..., SDVariable],
        body: Callable[..., Any],
        name: str | None = None,
    ) -> tuple[SDVariable, ...]:
        """The loop variables after `body` has replaced them for as long as `cond` of them holds."""

        def step(*state: SDVariable) -> list[SDVariable]:
            results = self._as_variables(body(*state))
            return [cond(*results), *results]

        with self.undoing_on_error():
            state = self._as_variables(loop_vars)
            return tuple(build_while(cond(*state), state, step, name))

    def _as_variables(self, values: Any) -> list[SDVariable]:
        return [
            as_variable(self, x) for x in (values if isinstance(values, list | tuple) else [values])
        ]
