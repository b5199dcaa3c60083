"""Random ops. Each draws afresh on every run; a node without a `seed` is given one on import."""

from __future__ import annotations

import struct

from samediff.core.dtypes import FLOAT32, DataType, working_type
from samediff.formats.onnx.datatypes import dtype_from_onnx
from samediff.formats.onnx.table import translation
from samediff.graph.variable import SDVariable
from samediff.ops.control.conditional import build_if
from samediff.ops.math.randomness import RandomCategorical, RandomNormal, RandomUniform
from samediff.ops.nn.dropout import checked_rate
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.shapes import full_like, shape_of


def _whole(seed: float) -> int:
    """Most ops spell their seed as a float."""
    return seed if isinstance(seed, int) else int.from_bytes(struct.pack(">d", seed), signed=True)


def _type(dtype: int | None, like: SDVariable) -> DataType:
    return like.dtype if dtype is None else dtype_from_onnx(dtype)


@translation("RandomNormal")
def normal(
    shape: SDVariable, *, seed: float, dtype: int = 1, mean: float = 0, scale: float = 1
) -> SDVariable:
    return RandomNormal(_whole(seed), dtype_from_onnx(dtype), mean, scale)(shape)


@translation("RandomNormalLike")
def normal_like(
    x: SDVariable, *, seed: float, dtype: int | None = None, mean: float = 0, scale: float = 1
) -> SDVariable:
    return RandomNormal(_whole(seed), _type(dtype, x), mean, scale)(shape_of(x))


@translation("RandomUniform")
def uniform(
    shape: SDVariable, *, seed: float, dtype: int = 1, low: float = 0, high: float = 1
) -> SDVariable:
    return RandomUniform(_whole(seed), dtype_from_onnx(dtype), low, high)(shape)


@translation("RandomUniformLike")
def uniform_like(
    x: SDVariable, *, seed: float, dtype: int | None = None, low: float = 0, high: float = 1
) -> SDVariable:
    return RandomUniform(_whole(seed), _type(dtype, x), low, high)(shape_of(x))


@translation("Bernoulli")
def bernoulli(p: SDVariable, *, seed: float, dtype: int | None = None) -> SDVariable:
    wide = p.cast_to(working_type(p.dtype))
    return (uniform_like(wide, seed=seed) < wide).cast_to(_type(dtype, p))


@translation("Multinomial")
def multinomial(
    logits: SDVariable, *, seed: float, dtype: int = 6, sample_size: int = 1
) -> SDVariable:
    return RandomCategorical(_whole(seed), dtype_from_onnx(dtype))(logits, sample_size)


@translation("Dropout", since=10)
def dropout(
    x: SDVariable, ratio: SDVariable | None = None, training: SDVariable | None = None, *, seed: int
) -> list[SDVariable]:
    """The file alone says whether it is in training."""

    def unchanged() -> list[SDVariable]:
        return [x, x.graph.literal(True).broadcast_to(shape_of(x))]

    def thinned() -> list[SDVariable]:
        rate = x.graph.literal(0.5) if ratio is None else ratio.reshape(()).cast_to(FLOAT32)
        rate = checked_rate(rate)
        kept = RandomUniform(seed)(shape_of(x)) >= rate
        return [where(kept, x / (1 - rate).cast_to(x.dtype), 0), kept]

    return unchanged() if training is None else build_if(training, thinned, unchanged)


@translation("Dropout")
def dropout_with_float_mask(x: SDVariable, *, ratio: float = 0.5) -> list[SDVariable]:
    return [x, full_like(x, 1)]
