"""Recognises layers by what their ops are made of, whichever format they came from."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable
from typing import Any

from samediff.core.dtypes import is_integer
from samediff.core.errors import NotKnownYetError
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.graph import sources_of
from samediff.graph.relaxation import may_hold_codes
from samediff.graph.variable import Node, SDVariable
from samediff.ops.nn.convolution import Convolving
from samediff.ops.nn.requantization import Requantize
from samediff.ops.primitives.contraction import Contract, MatMul
from samediff.ops.primitives.shapes import Reshape
from samediff.transforms.walking import steps_within


def op_within(node: Node, classes: Any) -> DynamicCustomOp | None:
    """The first op of these classes that the node's op is, or holds."""
    if issubclass(type(node.op), classes):
        return node.op
    steps = steps_within(node.op, [x.type for x in node.inputs])
    is_layer = isinstance(node.op, CompositeOp)  # a branch or a loop is not one
    return next((s.op for s in steps if isinstance(s.op, classes)), None) if is_layer else None


def contraction_in(node: Node) -> DynamicCustomOp | None:
    return op_within(node, Convolving | MatMul | Contract)


def operands_of(node: Node) -> list[SDVariable]:
    """The floats and codes that a node computes with, as against its sizes and settings."""
    settings = node.op.setting_inputs
    return [
        x
        for i, x in enumerate(node.inputs)
        if x.is_differentiable or (may_hold_codes(x.type) and x.dtype.itemsize <= 2)
        if i not in settings
    ]


def layers_reading(weight: SDVariable) -> list[Node]:
    """The matmuls and convolutions that read a weight, as it is or transposed, cast or the like."""
    layers = []
    for node in weight.consumers:
        if contraction_in(node):
            layers.append(node)
        elif all(x is weight for x in operands_of(node)):
            for y in node.outputs[: 1 if isinstance(node.op, Requantize) else None]:
                if y.shape is not None and y.tensor_type.static_shape and _size(y) == _size(weight):
                    layers += layers_reading(y)
    return layers


def store_target_shapes(nodes: Iterable[Node]) -> None:
    """Give each reshape to a fixed shape a constant of its own, which can then be changed."""
    for node in nodes:
        if len(node.inputs) != 2 or not is_integer((target := node.inputs[1]).dtype):
            continue
        is_own = target.weight is not None and len(target.consumers) == 1
        if not is_own and op_within(node, Reshape) and all(x.weight for x in sources_of([target])):
            with contextlib.suppress(NotKnownYetError):
                name = node.graph.unused_name(f"{node.name}/shape")
                node.graph.replace_input(node, 1, node.graph.constant(name, target.fixed_value))


def _size(x: SDVariable) -> int:
    return math.prod(x.tensor_type.static_shape or ())
