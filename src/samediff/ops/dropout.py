"""Random changes to a layer's input: dropout, and a crop."""

from __future__ import annotations

from dataclasses import dataclass

from samediff.core.checks import may_be_nonnegative, shape_text
from samediff.core.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DataType, working_type
from samediff.core.errors import ShapeError
from samediff.graph.arguments import i_arg
from samediff.graph.composite import CompositeOp
from samediff.graph.variable import SDVariable
from samediff.ops.branching import build_if
from samediff.ops.dense import require_shape
from samediff.ops.logic import where
from samediff.ops.normalization import training_flag
from samediff.ops.randomness import RandomUniform, seed_or_drawn
from samediff.ops.shapes import shape_of, stop_gradient
from samediff.ops.slicing import Slice


@dataclass(frozen=True)
class Seeded(CompositeOp):
    """An op that draws other values on each run. Equal seeds give equal values."""

    is_pure = False
    same_type_inputs = (0,)

    seed: int = i_arg(0, default=None)

    def __post_init__(self) -> None:
        object.__setattr__(self, "seed", seed_or_drawn(self.seed))
        super().__post_init__()

    def uniform(self, shape: SDVariable, dtype: DataType) -> SDVariable:
        return RandomUniform(self.seed, dtype)(shape)


class Dropout(Seeded):
    """In training, zeroes each element with probability `rate` and divides the rest by 1 - rate.

    Otherwise it changes nothing. It also gives which elements it kept. Without a `training` input
    it asks the run.
    """

    op_name = "dropout"

    def calculate_output_data_types(self, x: DataType, *_: DataType) -> list[DataType]:
        return [self.require_float(x), BOOL]

    def decompose(
        self, x: SDVariable, rate: SDVariable, training: SDVariable | None = None
    ) -> list[SDVariable]:
        wide = working_type(self.require_float(x.dtype))
        if (known := rate.tensor_type.constant) is not None and not (
            (known >= 0) & (known < 1)
        ).all():
            self.refuse(f"the rate must be at least 0 and below 1, not {known}.")
        rate = stop_gradient(rate).reshape(())

        def dropping() -> list[SDVariable]:
            kept = self.uniform(shape_of(x), FLOAT32) >= rate.cast_to(FLOAT32)
            scaled = x.cast_to(wide) * (1 / (1 - rate.cast_to(wide)))
            return [where(kept, scaled.cast_to(x.dtype), 0), kept]

        def keeping() -> list[SDVariable]:
            return [x, x.graph.literal(True).broadcast_to(shape_of(x))]

        return build_if(training_flag(x, training), dropping, keeping)


class RandomCrop(Seeded):
    """A block of the given shape, from a uniformly random place."""

    op_name = "random_crop"

    def decompose(self, x: SDVariable, shape: SDVariable) -> SDVariable:
        require_shape("the shape", shape, x.ndim, layout="a size for each axis")
        sizes = shape.tensor_type.as_sizes()
        if not all(may_be_nonnegative(old - new) for old, new in zip(x.dims, sizes)):
            raise ShapeError(f"a crop of {shape_text(sizes)} does not fit in {shape_text(x.dims)}.")
        places = (shape_of(x) - shape.cast_to(INT64) + 1).cast_to(FLOAT64)
        starts = (self.uniform(shape_of(places), FLOAT64) * places).cast_to(INT64)
        return Slice((1,) * x.ndim)(x, starts, shape.cast_to(INT64))
