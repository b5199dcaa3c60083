"""The primitives that are there for one ONNX op each: signals, boxes, optionals and text."""

from __future__ import annotations

from samediff.core.dtypes import FLOAT32, FLOAT64, INT64, STRING, is_integer
from samediff.core.types import OptionalType
from samediff.formats.onnx.datatypes import dtype_to_onnx
from samediff.formats.onnx.export.native import Exported, NotExportableError, Onnx, exporter
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.variable import SDVariable
from samediff.ops.control.optionals import GetElement, HasElement, MakeOptional
from samediff.ops.dims import as_number
from samediff.ops.image.suppression import BatchedNonMaxSuppression
from samediff.ops.math.fourier import Fourier
from samediff.ops.ml.labels import TakeLabels
from samediff.ops.primitives.gather_scatter import Gather
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.shapes import move_axis
from samediff.ops.text import strings


@exporter(Fourier)
def fourier(op: Fourier, x: SDVariable) -> Exported:
    # The second axis of three is the default of every version of the op.
    moved = move_axis(x, op.axis, -2)
    signals = moved.reshape([-1, *moved.sizes[-2:]])
    result = Onnx("DFT", signals, inverse=op.inverse).like(signals).reshape(moved.sizes)
    result = result * as_number(x.dim(op.axis), x) if op.inverse else result
    return move_axis(result, -2, op.axis)


@exporter(BatchedNonMaxSuppression)
def suppression(
    op: BatchedNonMaxSuppression,
    boxes: SDVariable,
    scores: SDVariable,
    limit: SDVariable,
    *thresholds: SDVariable | None,
) -> Exported:
    tensors = boxes.cast_to(FLOAT32), scores.cast_to(FLOAT32), limit.cast_to(INT64).reshape(1)
    bounds = (x.cast_to(FLOAT32).reshape(1) for x in thresholds if x is not None)
    return Onnx("NonMaxSuppression", *tensors, *bounds, center_point_box=op.center_boxes)


@exporter(MakeOptional)
def make_optional(op: DynamicCustomOp, x: SDVariable | None = None) -> Exported:
    if x is None:
        raise NotExportableError(
            "an empty optional is written only as part of the file that it came from"
        )
    return Onnx("Optional", x)


@exporter(HasElement)
def has_element(op: DynamicCustomOp, x: SDVariable) -> Exported:
    return Onnx("OptionalHasElement", x)


@exporter(GetElement)
def get_element(op: DynamicCustomOp, x: SDVariable) -> Exported:
    return Onnx("OptionalGetElement", x) if isinstance(x.type, OptionalType) else x


@exporter(strings.FormatNumbers)
def format_numbers(op: DynamicCustomOp, x: SDVariable) -> Exported:
    return Onnx("Cast", x, to=dtype_to_onnx(STRING))


@exporter(strings.ParseNumbers)
def parse_numbers(op: strings.ParseNumbers, x: SDVariable) -> Exported:
    floats, integers = (Onnx("Cast", x, to=dtype_to_onnx(t)).like(x, t) for t in (FLOAT64, INT64))
    if not is_integer(op.dtype):
        return floats.cast_to(op.dtype)
    # ONNX Runtime reads an integer only up to its exponent, and a float rounds a long one.
    return where(abs(floats) < 2**53, floats.cast_to(INT64), integers).cast_to(op.dtype)


@exporter(strings.JoinStrings)
def join_strings(op: DynamicCustomOp, a: SDVariable, b: SDVariable) -> Exported:
    return Onnx("StringConcat", a, b)


@exporter(strings.SplitStrings)
def split_strings(op: strings.SplitStrings, x: SDVariable) -> Exported:
    most = None if op.most < 0 else op.most
    return Onnx("StringSplit", x, delimiter=op.delimiter or None, maxsplit=most)


@exporter(strings.MatchStrings)
def match_strings(op: strings.MatchStrings, x: SDVariable) -> Exported:
    return Onnx("RegexFullMatch", x, pattern=op.pattern)


@exporter(TakeLabels)
def take_labels(op: TakeLabels, positions: SDVariable) -> Exported:
    return Gather()(positions.graph.literal(op.array), positions)
