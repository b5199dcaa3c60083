"""Dropout and random tensors. They draw our numbers, not those of ND4J's generator."""

from __future__ import annotations

from samediff.formats.nd4j.schema import OpType
from samediff.formats.nd4j.table import LEGACY, Call, translates
from samediff.graph.variable import SDVariable
from samediff.ops.math.randomness import RandomNormal, RandomUniform
from samediff.ops.nn.dropout import Dropout


def _inverted_dropout(call: Call, x: SDVariable) -> SDVariable:
    """Its argument is the share that is kept. ND4J drops in every run; we do only in training."""
    return Dropout().outputs(x, 1 - call.t(0))[0]


LEGACY[OpType.RANDOM, 1] = lambda call, x: _inverted_dropout(call, x) * call.t(0)
LEGACY[OpType.RANDOM, 2] = _inverted_dropout


@translates("random_normal")
def normal(call: Call, shape: SDVariable) -> SDVariable:
    return RandomNormal(dtype=call.dtype, mean=call.t(0), stddev=call.t(1))(shape)


@translates("randomuniform")
def uniform(call: Call, shape: SDVariable) -> SDVariable:
    call.i(0, 0)  # the data type
    return RandomUniform(dtype=call.dtype, low=call.t(0, 0), high=call.t(1, 1))(shape)
