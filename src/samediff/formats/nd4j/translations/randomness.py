"""Dropout and random tensors. They draw our numbers, not those of ND4J's generator."""

from __future__ import annotations

from samediff.formats.nd4j.schema import OpType
from samediff.formats.nd4j.table import LEGACY, OpContext, translates
from samediff.graph.variable import SDVariable
from samediff.ops.math.randomness import RandomNormal, RandomUniform
from samediff.ops.nn.dropout import Dropout


def _inverted_dropout(context: OpContext, x: SDVariable) -> SDVariable:
    """Its argument is the share that is kept. ND4J drops in every run; we do only in training."""
    return Dropout().outputs(x, 1 - context.t(0))[0]


LEGACY[OpType.RANDOM, 1] = lambda context, x: _inverted_dropout(context, x) * context.t(0)
LEGACY[OpType.RANDOM, 2] = _inverted_dropout


@translates("random_normal")
def normal(context: OpContext, shape: SDVariable) -> SDVariable:
    return RandomNormal(dtype=context.dtype, mean=context.t(0), stddev=context.t(1))(shape)


@translates("randomuniform")
def uniform(context: OpContext, shape: SDVariable) -> SDVariable:
    context.i(0, 0)  # the data type
    return RandomUniform(dtype=context.dtype, low=context.t(0, 0), high=context.t(1, 1))(shape)
