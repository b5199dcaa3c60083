"""The op that stands for a TensorFlow node whose translation has to wait."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from samediff.core.types import TensorType, ValueType
from samediff.formats.meanings import ForeignOp
from samediff.formats.tensorflow import translations  # noqa: F401  (fills the table)
from samediff.formats.tensorflow.table import MEANINGS
from samediff.graph.variable import SDVariable


@dataclass(frozen=True)
class TensorFlowOp(ForeignOp):
    """The TensorFlow op of this `name`."""

    op_name = "tensorflow"

    @property
    def needs_declared_types(self) -> bool:  # type: ignore[override]
        return self.name == "Bitcast"

    def validate(self) -> None:
        if self.name not in MEANINGS:
            self.refuse(f"the TensorFlow op {self.name!r} is not supported.")

    def decompose(self, *inputs: SDVariable) -> Sequence[SDVariable]:
        return MEANINGS[self.name].apply(inputs, dict(self.attributes))

    def infer_unexpanded(self, *inputs: ValueType) -> Sequence[ValueType]:
        dtypes = MEANINGS[self.name].output_types(inputs, dict(self.attributes))
        return [TensorType(dtype, None) for dtype in dtypes]
