"""Tensor arrays as TensorFlow builds them: each op takes the `flow` that the last write gave."""

from __future__ import annotations

from collections.abc import Sequence

from samediff.formats.nd4j.table import OpContext, translates
from samediff.graph.variable import SDVariable
from samediff.ops.control.tensor_arrays import TensorArray, as_index
from samediff.ops.primitives.gather_scatter import Gather

CREATING = ("tensorarrayv3", "create_list")
# For each op that writes, which input holds what is written.
WRITING = {"tensorarraywritev3": 2, "tensorarrayscatterv3": 2, "tensorarraysplitv3": 1}


def _current(context: OpContext, flow: TensorArray) -> TensorArray:
    context.all_of("i_args")  # they repeat the index
    return flow


@translates(*CREATING)
def create(context: OpContext, size: SDVariable) -> Sequence[TensorArray]:
    context.all_of("i_args")
    return [TensorArray(context.dtype, as_index(size), grows=True)] * 2


@translates("tensorarraywritev3")
def write(
    context: OpContext,
    handle: TensorArray,
    index: SDVariable,
    element: SDVariable,
    flow: TensorArray,
) -> TensorArray:
    return _current(context, flow).written(index, element)


@translates("tensorarrayscatterv3")
def scatter(
    context: OpContext,
    handle: TensorArray,
    indices: SDVariable,
    rows: SDVariable,
    flow: TensorArray,
) -> TensorArray:
    return _current(context, flow).scattered(indices, rows)


@translates("tensorarraysplitv3")
def split(
    context: OpContext,
    handle: TensorArray,
    joined: SDVariable,
    lengths: SDVariable,
    flow: TensorArray,
) -> TensorArray:
    return _current(context, flow).split(joined, lengths)


@translates("tensorarrayreadv3")
def read(
    context: OpContext, handle: TensorArray, index: SDVariable, flow: TensorArray
) -> SDVariable:
    return _current(context, flow).read(index)


@translates("tensorarraygatherv3")
def gather(
    context: OpContext, handle: TensorArray, indices: SDVariable, flow: TensorArray
) -> SDVariable:
    rows, known = _current(context, flow).stacked(), indices.tensor_type.constant
    is_all = known is not None and known.ravel().tolist() == [-1]  # as Java's `stack` asks for them
    return rows if is_all else Gather()(rows, indices)


@translates("tensorarrayconcatv3")
def concat(context: OpContext, handle: TensorArray, flow: TensorArray) -> Sequence[SDVariable]:
    return _current(context, flow).joined()


@translates("tensorarraysizev3")
def size(context: OpContext, handle: TensorArray, flow: TensorArray) -> SDVariable:
    return _current(context, flow).size
