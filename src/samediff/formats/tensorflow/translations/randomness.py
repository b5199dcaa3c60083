"""Random ops. They draw from the same distributions as TensorFlow's, but not the same numbers."""

from __future__ import annotations

from samediff.core.dtypes import FLOAT64, INT64, DataType
from samediff.formats.tensorflow.table import translation
from samediff.graph.seeds import seed_or_drawn
from samediff.graph.variable import SDVariable
from samediff.ops.math import randomness
from samediff.ops.math.sorting import ArgSort
from samediff.ops.primitives.gather_scatter import Gather
from samediff.ops.primitives.shapes import shape_of


def _seed(seed: int, seed2: int) -> int:
    return seed_or_drawn((seed << 32 ^ seed2) % 2**63 if seed or seed2 else None)


def _enter(op_type: str, op_class: type[randomness.RandomOp]) -> None:
    @translation(op_type, outputs="output:dtype")
    def draw(shape: SDVariable, *, dtype: DataType, seed: int = 0, seed2: int = 0) -> SDVariable:
        return op_class(_seed(seed, seed2), dtype)(shape)


_enter("RandomUniform", randomness.RandomUniform)
_enter("RandomStandardNormal", randomness.RandomNormal)
_enter("TruncatedNormal", randomness.RandomTruncatedNormal)


@translation("RandomUniformInt")
def draw_integers(
    shape: SDVariable, low: SDVariable, high: SDVariable, *, seed: int = 0, seed2: int = 0
) -> SDVariable:
    return randomness.RandomUniform(_seed(seed, seed2), low.dtype)(shape, low, high)


@translation("Multinomial")
def draw_classes(
    logits: SDVariable,
    count: SDVariable,
    *,
    seed: int = 0,
    seed2: int = 0,
    output_dtype: DataType = INT64,
) -> SDVariable:
    return randomness.RandomCategorical(_seed(seed, seed2), output_dtype)(logits, count)


@translation("RandomShuffle")
def shuffle(x: SDVariable, *, seed: int = 0, seed2: int = 0) -> SDVariable:
    if x.shape == ():
        return x
    keys = randomness.RandomUniform(_seed(seed, seed2), FLOAT64)(shape_of(x)[:1])
    return Gather()(x, ArgSort()(keys))
