"""Ops that read or write at indices."""

from __future__ import annotations

from samediff.formats.onnx.table import equivalent
from samediff.graph.op import DynamicCustomOp
from samediff.ops.gathering import Gather


@equivalent("Gather")
def gather(*, axis: int = 0) -> DynamicCustomOp:
    return Gather(axis)
