"""A differentiable graph engine: run, differentiate, edit, tune and write back a model file."""

from samediff import ops
from samediff.core.errors import SameDiffError
from samediff.facade.samediff import SameDiff
from samediff.graph.arguments import b_arg, d_arg, i_arg, t_arg
from samediff.graph.composite import CompositeOp
from samediff.graph.op import DynamicCustomOp
from samediff.graph.registry import make_op
from samediff.graph.variable import Node, SDVariable, VariableType
from samediff.ops.namespaces.eager import (
    base,
    bitwise,
    cnn,
    image,
    linalg,
    loss,
    math,
    nn,
    random,
    rnn,
)

__all__ = [
    "CompositeOp",
    "DynamicCustomOp",
    "Node",
    "SDVariable",
    "SameDiff",
    "SameDiffError",
    "VariableType",
    "b_arg",
    "base",
    "bitwise",
    "cnn",
    "d_arg",
    "i_arg",
    "image",
    "linalg",
    "loss",
    "make_op",
    "math",
    "nn",
    "ops",
    "random",
    "rnn",
    "t_arg",
]
