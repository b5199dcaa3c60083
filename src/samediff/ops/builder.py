"""A graph with the namespaces, and with constants of common kinds."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from samediff.core.dtypes import DataTypeLike
from samediff.core.errors import ShapeError
from samediff.graph.contract import registry
from samediff.graph.declarations import fixed_shape
from samediff.graph.graph import Graph, Reference
from samediff.graph.reverse import backpropagate, or_zeros
from samediff.graph.variable import SDVariable
from samediff.ops.namespaces.base import Base
from samediff.ops.namespaces.bitwise import Bitwise
from samediff.ops.namespaces.cnn import Convolutional
from samediff.ops.namespaces.control_flow import ControlFlow
from samediff.ops.namespaces.image import Image
from samediff.ops.namespaces.linalg import LinearAlgebra
from samediff.ops.namespaces.loss import Loss
from samediff.ops.namespaces.math import Math
from samediff.ops.namespaces.nn import NeuralNetwork
from samediff.ops.namespaces.random import Random
from samediff.ops.namespaces.rnn import Recurrent
from samediff.ops.primitives.shapes import full_like


@registry.register_builder
class Builder(ControlFlow, Base[SDVariable]):
    """All of `SameDiff` that adds nodes. A `decompose` or a `do_diff` finds it as `x.graph`."""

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

    def grad(
        self, loss: Reference | Iterable[Reference] | None, wrt: Reference | Iterable[Reference]
    ) -> list[SDVariable]:
        """Add the gradients of `loss`."""
        losses, variables = (
            self.loss_variables if loss is None else self.resolve(loss),
            self.resolve(wrt),
        )
        found = backpropagate([(y, full_like(y, 1)) for y in losses], variables)
        return list(map(or_zeros, found, variables))

    def scalar(self, name: str | None, value: Any, dtype: DataTypeLike | None = None) -> SDVariable:
        """A constant of rank 0."""
        if np.ndim(value):
            raise ShapeError(
                f"{name!r} must be one value, not {list(np.shape(value))}. Use constant."
            )
        return self.constant(name, value, dtype)

    def zero(
        self, name: str | None, shape: int | Sequence[int], dtype: DataTypeLike = "float32"
    ) -> SDVariable:
        """A constant full of zeros."""
        return self.constant(name, np.zeros(fixed_shape(shape), bool), dtype)

    def one(
        self, name: str | None, shape: int | Sequence[int], dtype: DataTypeLike = "float32"
    ) -> SDVariable:
        """A constant full of ones."""
        return self.constant(name, np.ones(fixed_shape(shape), bool), dtype)
