"""Dropout."""

from __future__ import annotations

from samediff.core.dtypes import BOOL, FLOAT32, DataType, working_type
from samediff.graph.variable import SDVariable
from samediff.ops.control.conditional import build_if
from samediff.ops.math.checked import Checked
from samediff.ops.math.randomness import RandomUniform, Seeded
from samediff.ops.nn.normalization import training_flag
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.shapes import shape_of, stop_gradient

_RATE_RULE = "the rate must be at least 0 and below 1"


def checked_rate(rate: SDVariable) -> SDVariable:
    return Checked(_RATE_RULE)(rate, ~((rate >= 0) & (rate < 1)))


class Dropout(Seeded):
    """In training, zeroes each element with probability `rate` and divides the rest by 1 - rate.

    Otherwise it changes nothing. It also gives which elements it kept. Without a `training` input
    it asks the run.
    """

    op_name = "dropout"
    same_type_inputs = (0,)

    def calculate_output_data_types(self, x: DataType, *_: DataType) -> list[DataType]:
        return [self.require_float(x), BOOL]

    def decompose(
        self, x: SDVariable, rate: SDVariable, training: SDVariable | None = None
    ) -> list[SDVariable]:
        wide = working_type(self.require_float(x.dtype))
        known = rate.tensor_type.constant
        if known is not None and not ((known >= 0) & (known < 1)).all():
            self.refuse(f"{_RATE_RULE}, not {known}.")
        rate = stop_gradient(rate).reshape(())

        def dropping() -> list[SDVariable]:
            share = checked_rate(rate) if known is None else rate
            kept = RandomUniform(self.seed)(shape_of(x)) >= share.cast_to(FLOAT32)
            scaled = x.cast_to(wide) * (1 / (1 - share.cast_to(wide)))
            return [where(kept, scaled.cast_to(x.dtype), 0), kept]

        def keeping() -> list[SDVariable]:
            return [x, x.graph.literal(True).broadcast_to(shape_of(x))]

        return build_if(training_flag(x, training), dropping, keeping)
