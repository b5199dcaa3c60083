"""Recognises a group norm that was exported as an instance norm of [batch, groups, rest]."""

from __future__ import annotations

from samediff.core.errors import SameDiffError
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.variable import Node, SDVariable
from samediff.ops.nn.normalization import InstanceNorm
from samediff.ops.primitives.shapes import Reshape


def group_norm_input(op: DynamicCustomOp, x: SDVariable) -> SDVariable | None:
    """What `x` was reshaped from, if `op` on `x` spells out a group norm of that."""
    if not isinstance(op, InstanceNorm) or op.channels_last or x.producer is None:
        return None
    is_grouped = (x.shape is None or x.ndim == 3) and _reshapes_its_input(x.producer)
    return x.producer.inputs[0] if is_grouped else None


def _reshapes_its_input(node: Node) -> bool:
    if not isinstance(node.op, CompositeOp):
        return isinstance(node.op, Reshape)
    try:
        steps = node.op.definition([x.type for x in node.inputs]).steps
    except SameDiffError:
        return False
    return any(isinstance(step.op, Reshape) and step.inputs[0] == 0 for step in steps[-1:])
