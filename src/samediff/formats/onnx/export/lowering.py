"""A graph that turns each op into ONNX's as it is added."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from samediff.core.dtypes import FLOAT64, INT64, Array, is_float
from samediff.core.errors import NotKnownYetError
from samediff.core.types import ABSENT, TensorType, ValueType
from samediff.formats.onnx.export import exporters  # noqa: F401  (fills EXPORTERS)
from samediff.formats.onnx.export.native import (
    EXPORTERS,
    NotExportableError,
    Onnx,
    OpsetGraph,
    Written,
)
from samediff.graph.contract.composite import CompositeOp
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.graph import nodes_needed_for
from samediff.graph.variable import Node, SDVariable
from samediff.ops.control.conditional import ControlFlow, If
from samediff.ops.primitives.sources import Absent, IsTraining, Literal, RunNumber, StringLiteral

LITERALS = (Literal, StringLiteral)


class ExportGraph(OpsetGraph):
    """Holds ONNX nodes, literals, conditionals, loops, and the ops that have no ONNX form.

    Those last are in `failures`, and are an error only if an output turns out to need them.
    """

    def __init__(self, opset: int, domains: Sequence[str] = ()) -> None:
        super().__init__(opset, domains)
        self.failures: dict[Node, NotExportableError] = {}

    def settled(self, variable: SDVariable) -> SDVariable:
        return variable  # `_folded` decides, since a small weight must stay a weight

    def remove(self, nodes: Iterable[Node] = (), variables: Iterable[SDVariable] = ()) -> None:
        """Nothing is taken back: what no output needs is never written."""

    def can_never_write(self, outputs: Iterable[SDVariable], given: Iterable[SDVariable]) -> bool:
        """Whether an op on the way from `given` to `outputs` has no form in any opset."""
        failures = map(self.failures.get, nodes_needed_for(outputs, given))
        return any(failure is not None and not failure.later for failure in failures)

    def _rewritten(self, op: DynamicCustomOp, inputs: Sequence[SDVariable]) -> Sequence[SDVariable]:
        if isinstance(op, If) and (condition := inputs[0].tensor_type.constant) is not None:
            return op.branch(bool(condition.item())).inline(self, inputs[1:])
        if isinstance(op, (Written, Absent, ControlFlow, *LITERALS)):
            return self.add_as_is(op, inputs)
        if isinstance(op, IsTraining):
            return [self.literal(False)]
        kinds = self.infer_node(op, inputs, None)
        if isinstance(op, RunNumber):  # a runtime counts no runs, but it can draw a fresh number
            draw = Onnx("RandomUniformLike", np.float64(0), high=2.0**53)
            return [draw.like(self.literal(0, FLOAT64)).cast_to(INT64)]
        if (literals := self._folded(kinds, inputs)) is not None:
            return literals
        try:
            return self._translated(op, inputs, kinds)
        except NotKnownYetError:
            failure = NotExportableError(
                "it needs a rank, a size or a value that is not known until the graph runs. "
                "Declare the shapes of the inputs, and make axes and the like constants"
            )
        except NotExportableError as error:
            failure = error
        outputs = self.add_as_is(op, inputs)
        self.failures.update({y.producer: failure for y in outputs if y.producer})
        return outputs

    def _folded(
        self, kinds: Sequence[ValueType], inputs: Sequence[SDVariable]
    ) -> list[SDVariable] | None:
        values = list(map(_known_value, kinds))
        if any(value is None for value in values):
            return None
        reads_weights = any(is_float(x.dtype) and not is_literal(x) for x in inputs)
        if reads_weights and any(v is not None and v.size and is_float(v.dtype) for v in values):
            return None
        return list(map(self.literal, values))

    def _translated(
        self, op: DynamicCustomOp, inputs: Sequence[SDVariable], kinds: Sequence[ValueType]
    ) -> Sequence[SDVariable]:
        try:
            if (function := EXPORTERS.get(type(op))) is not None:
                result = function(op, *(None if x.type == ABSENT else x for x in inputs))
                if isinstance(result, Onnx):
                    return result.giving(self, kinds)
                if result is not None:
                    return [result] if isinstance(result, SDVariable) else result
        except (NotExportableError, NotKnownYetError):
            if not isinstance(op, CompositeOp):
                raise
        if not isinstance(op, CompositeOp):
            raise NotExportableError("ONNX has no such op")
        return op.definition([x.type for x in inputs]).inline(self, inputs)


def _known_value(kind: ValueType) -> Array | None:
    if not isinstance(kind, TensorType):
        return None
    shape = kind.static_shape
    return np.empty(shape, kind.dtype) if shape and 0 in shape else kind.constant


def is_literal(x: SDVariable) -> bool:
    return x.producer is not None and isinstance(x.producer.op, LITERALS)
