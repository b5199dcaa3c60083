"""Ops that pass a value on, decide a branch or make a check."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from samediff.core.checks import may_be_equal, shape_text
from samediff.core.dtypes import BOOL, STRING, DataType
from samediff.core.errors import GradientError, ShapeError
from samediff.formats.tensorflow.table import translation
from samediff.formats.tensorflow.translations.operands import PartialShape
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op import Gradients
from samediff.graph.reverse import or_zeros
from samediff.graph.subgraph import Subgraph
from samediff.graph.variable import Node, SDVariable
from samediff.ops.control.assertions import After, Assert
from samediff.ops.control.tensor_arrays import TensorArray
from samediff.ops.primitives.shapes import shape_of, stop_gradient

Value = SDVariable | TensorArray


@dataclass(frozen=True)
class CustomGradient(CompositeOp):
    """Its first `count` inputs, with another gradient than their own.

    `backward` takes their cotangents and the other inputs, and gives the gradients of the `targets`
    among those others. Without it, differentiating is an error that gives the `refusal`.
    """

    op_name = "tensorflow_custom_gradient"
    same_type_inputs = ()

    count: int
    refusal: str
    backward: Subgraph | None = None
    targets: tuple[int, ...] = ()

    def decompose(self, *inputs: SDVariable) -> Sequence[SDVariable]:
        return inputs[: self.count]

    def do_diff(self, node: Node, *grads: SDVariable | None) -> Gradients:
        if self.backward is None:
            raise GradientError(self.refusal)
        others = node.inputs[self.count :]
        cotangents = map(or_zeros, grads, node.outputs)
        found = dict(zip(self.targets, self.backward.inline(node.graph, [*cotangents, *others])))
        return [None] * self.count + [
            found[i].cast_to(x.dtype) if i in found else None for i, x in enumerate(others)
        ]


@translation("IdentityN", outputs="output*inputs")
def identities(*inputs: Value) -> tuple[Value, ...]:
    return inputs


@translation("StopGradient")
def without_gradient(x: Value) -> Value:
    return stop_gradient(x) if isinstance(x, SDVariable) else x


@translation("PreventGradient")
def refusing_gradient(x: Value, *, message: str = "") -> Value:
    refusal = f"the file forbids it with PreventGradient: {message or 'it gives no reason'}"
    return CustomGradient(1, refusal.rstrip(".") + ".")(x) if isinstance(x, SDVariable) else x


@translation("PlaceholderWithDefault")
def default(x: SDVariable, *, dtype: DataType, shape: PartialShape = None) -> SDVariable:
    return x


@translation("EnsureShape")
def ensure_shape(x: SDVariable, *, shape: PartialShape) -> SDVariable:
    if shape is None:
        return x
    if x.shape is not None and x.ndim == len(shape):
        pairs = [(size, found) for size, found in zip(shape, x.shape) if size >= 0]
        if all(size == found for size, found in pairs):
            return x
        is_possible = all(may_be_equal(size, found) for size, found in pairs)
    else:
        is_possible = x.shape is None
    if not is_possible:
        raise ShapeError(f"found {shape_text(x.shape)}, but it must be {shape_text(shape)}.")
    found, wanted = shape_of(x).reshape(len(shape)), x.graph.literal(shape, np.int64)
    checked = Assert(f"the shape must be {shape_text(shape)}, but it is")(
        found.eq(wanted) | (wanted < 0), found
    )
    sizes = [found[axis] if size < 0 else size for axis, size in enumerate(shape)]
    return After()(x, checked).reshape(sizes)


@translation("Print")
def printed(
    x: SDVariable,
    *_: SDVariable,
    U: tuple[DataType, ...] = (),
    message: str = "",
    first_n: int = -1,
    summarize: int = 3,
) -> SDVariable:
    return x


@translation("Assert", outputs="")
def check(condition: SDVariable, *data: SDVariable, summarize: int = 3) -> list[SDVariable]:
    """It has no outputs in TensorFlow. Ours is what control edges make results wait for."""
    if (known := condition.tensor_type.constant) is not None and known.all():
        return []
    return [Assert("an assertion in the model failed:")(condition, *data)]


@translation("CheckNumerics", "CheckNumericsV2")
def check_numerics(x: SDVariable, *, message: str) -> SDVariable:
    return After()(x, Assert(f"{message}: the tensor holds NaN or infinity.")(abs(x) < np.inf))


@translation("ToBool", outputs="output:bool")
def truth(x: SDVariable) -> SDVariable:
    """A scalar is true if it is not zero, and any other tensor if it has elements."""
    if x.ndim:
        return shape_of(x).prod() > 0
    return x.neq("") if x.dtype == STRING else x.cast_to(BOOL)


@translation("@IsBranch", outputs="output:bool")
def is_branch(index: SDVariable, *, start: int, stop: int) -> SDVariable:
    return (index >= start) & (index < stop)
