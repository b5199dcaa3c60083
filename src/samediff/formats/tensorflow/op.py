"""The op that stands for a TensorFlow node whose translation has to wait."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from samediff.core.types import TensorType, ValueType
from samediff.formats.importers import ForeignOp
from samediff.formats.tensorflow import translations  # noqa: F401  (fills the table)
from samediff.formats.tensorflow.table import IMPORTERS
from samediff.graph.variable import SDVariable

_SETTING_INPUTS = {
    **dict.fromkeys(("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"), (3, 4)),
    **dict.fromkeys(("FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel"), (1, 2)),
    **{f"QuantizeAndDequantizeV{version}": (1, 2) for version in (2, 3, 4)},
    "SoftmaxCrossEntropyWithLogits": (1,),
}


@dataclass(frozen=True)
class TensorFlowOp(ForeignOp):
    """The TensorFlow op of this `name`."""

    op_name = "tensorflow"

    @property
    def needs_declared_types(self) -> bool:  # type: ignore[override]
        return self.name == "Bitcast"

    def validate(self) -> None:
        if self.name not in IMPORTERS:
            self.refuse(f"the TensorFlow op {self.name!r} is not supported.")

    @property
    def setting_inputs(self) -> tuple[int, ...]:  # type: ignore[override]
        return _SETTING_INPUTS.get(self.name, ())

    def decompose(self, *inputs: SDVariable) -> Sequence[SDVariable]:
        return IMPORTERS[self.name].apply(inputs, dict(self.attributes))

    def infer_unexpanded(self, *inputs: ValueType) -> Sequence[ValueType]:
        dtypes = IMPORTERS[self.name].output_types(inputs, dict(self.attributes))
        return [TensorType(dtype, None) for dtype in dtypes]
