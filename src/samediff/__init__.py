"""A differentiable graph engine: run, differentiate, edit, tune and write back a model file."""

from samediff import ops
from samediff.core.errors import SameDiffError
from samediff.facade.samediff import SameDiff
from samediff.graph.arguments import b_arg, d_arg, i_arg, t_arg
from samediff.graph.composite import CompositeOp
from samediff.graph.foreign import Attributes, Input, Onnx, TensorFlow
from samediff.graph.identity import OpType
from samediff.graph.op import DynamicCustomOp
from samediff.graph.registry import make_op
from samediff.graph.variable import Node, SDVariable, VariableType
from samediff.loading import load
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
    "Attributes",
    "CompositeOp",
    "DynamicCustomOp",
    "Input",
    "Node",
    "Onnx",
    "OpType",
    "SDVariable",
    "SameDiff",
    "SameDiffError",
    "TensorFlow",
    "VariableType",
    "b_arg",
    "base",
    "bitwise",
    "cnn",
    "d_arg",
    "i_arg",
    "image",
    "linalg",
    "load",
    "loss",
    "make_op",
    "math",
    "nn",
    "ops",
    "random",
    "rnn",
    "t_arg",
]
