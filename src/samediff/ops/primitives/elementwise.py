"""What the elementwise primitives share: broadcasting, and undoing it for the gradient."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from samediff.core.checks import broadcast_shapes
from samediff.core.dtypes import Array, DataType, working_type
from samediff.core.errors import GradientError
from samediff.core.sizes import Shape, Size
from samediff.core.types import TensorType
from samediff.graph.contract.op import DynamicCustomOp, Gradients
from samediff.graph.contract.registry import op_named
from samediff.graph.variable import Node, SDVariable


class Elementwise(DynamicCustomOp):
    """A primitive whose every output element depends on one element of each input."""

    # The C library's name for the function, if compiled code is to call that.
    c_function: ClassVar[str | None] = None

    @property
    def is_exec_special(self) -> bool:
        return False

    def calculate_output_shape(self, *inputs: Any, **_: Any) -> list[Shape]:
        return [broadcast_shapes(*map(tuple, inputs))]

    def calculate_output_data_types(self, *inputs: Any, **_: Any) -> list[DataType]:
        return [self.require_numeric(*inputs)]

    def on_sizes(self, *sizes: Any, **_: Any) -> Size | None:
        """The op on symbolic integers (booleans are 0 and 1), if it has such a form."""
        return None

    def known_elements(self, *inputs: TensorType) -> Array | None:
        if any(kind.known is None or kind.dtype.kind not in "ib" for kind in inputs):
            return None
        arrays = np.broadcast_arrays(*(kind.elements for kind in inputs))
        columns = zip(*(array.flat for array in arrays))
        return np.array([None if None in c else self.on_sizes(*c) for c in columns], object)

    def partials(self, grad: SDVariable, y: SDVariable, *inputs: Any, **_: Any) -> Gradients:
        """The gradient for each input, still in the shape of the output `y`."""
        raise GradientError("it has no gradient.")

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        partials = self.partials(grad, *node.outputs, *node.inputs)
        if len(node.inputs) == 1:
            return partials
        return [None if p is None else sum_like(p, x) for p, x in zip(partials, node.inputs)]


def sum_like(grad: SDVariable, x: SDVariable) -> SDVariable:
    """The gradient of `x`, from that of a broadcast of `x`."""
    if grad.shape is not None and grad.shape == x.shape:
        return grad
    return op_named("sum_to")(grad, op_named("shape_of")(x))


def _in_working_type(function: Callable[..., Any], *inputs: Array) -> Sequence[Array]:
    """Apply a NumPy function, computing narrow floats in float32, and keep the inputs' type."""
    dtype = inputs[0].dtype
    result = function(*(x.astype(working_type(dtype), copy=False) for x in inputs))
    return [np.asarray(result).astype(dtype, copy=False)]


class Unary(Elementwise):
    """A function of one number, of the same type."""

    function: ClassVar[Callable[..., Any]]

    def reference(self, x: Array) -> Sequence[Array]:
        return _in_working_type(type(self).function, x)


class FloatUnary(Unary):
    """A function of one float."""

    def calculate_output_data_types(self, x: DataType) -> list[DataType]:
        return [self.require_float(x)]


class Binary(Elementwise):
    """A function of two numbers, all of one type."""

    function: ClassVar[Callable[..., Any]]

    def reference(self, a: Array, b: Array) -> Sequence[Array]:
        return _in_working_type(type(self).function, a, b)
