"""Fully connected layers, and biases."""

from __future__ import annotations

from collections.abc import Sequence

from samediff.core.checks import shape_text
from samediff.core.errors import ShapeError
from samediff.graph.contract.arguments import b_arg
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.variable import SDVariable
from samediff.ops.nn.activations import Relu
from samediff.ops.shape_checks import may_match, require_shape


def along_axes(role: str, values: SDVariable, x: SDVariable, axes: Sequence[int]) -> SDVariable:
    """One value for each position on the ascending `axes` of `x`, shaped to broadcast against it.

    `values` may also be a scalar, or have further axes of size 1.
    """
    if values.ndim == 0:
        return values
    wanted = [x.dims[axis] for axis in axes]
    found = values.dims if values.ndim == len(axes) else [n for n in values.dims if n != 1]
    needed = wanted if values.ndim == len(axes) else [n for n in wanted if n != 1]
    if not may_match(found, needed):
        raise ShapeError(
            f"{role} must be {shape_text(wanted)}, to match axes {list(axes)} of "
            f"{shape_text(x.dims)}, not {shape_text(values.dims)}."
        )
    if list(axes) == list(range(x.ndim - values.ndim, x.ndim)):
        return values
    return values.reshape([x.dim(i) if i in axes else 1 for i in range(x.ndim)])


@op_dataclass
class BiasAdd(CompositeOp):
    """Adds one value to each channel. Channels are the last axis or, if `nchw`, axis 1."""

    op_name = "biasadd"

    nchw: bool = b_arg(0, default=False)

    def decompose(self, x: SDVariable, bias: SDVariable) -> SDVariable:
        axis = self.require_axis(1 if self.nchw else -1, x.dims)
        return x + along_axes("the bias", bias, x, [axis])


class Linear(CompositeOp):
    """x @ w + bias, for weights [in, out]."""

    op_name = "xw_plus_b"

    def decompose(self, x: SDVariable, w: SDVariable, bias: SDVariable | None = None) -> SDVariable:
        self.require_rank(w.dims, "in, out")
        features = x.dims[self.require_axis(-1, x.dims)]
        require_shape("the weights", w, features, w.dims[1], layout="in, out")
        return x @ w if bias is None else BiasAdd()(x @ w, bias)


class ReluLayer(CompositeOp):
    """relu(x @ w + bias)."""

    op_name = "relu_layer"

    def decompose(self, x: SDVariable, w: SDVariable, bias: SDVariable | None = None) -> SDVariable:
        return Relu()(Linear()(x, w, bias))
