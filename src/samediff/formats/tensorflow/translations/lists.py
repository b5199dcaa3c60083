"""Tensor arrays (version 1) and tensor lists (version 2).

An array's handle says nothing here: its flow, which each write replaces, stands for the array.
"""

from __future__ import annotations

from dataclasses import replace

from samediff.core.dtypes import INT32, INT64, DataType
from samediff.formats.tensorflow.table import translation
from samediff.formats.tensorflow.translations.operands import PartialShape
from samediff.graph.variable import SDVariable
from samediff.ops.control.assertions import After, Assert
from samediff.ops.control.tensor_arrays import TensorArray, as_index
from samediff.ops.primitives.gather_scatter import Gather
from samediff.ops.primitives.logic import from_front
from samediff.ops.primitives.shapes import SizeAt, shape_of
from samediff.ops.primitives.slicing import concat


@translation("TensorArrayV3", outputs="handle flow")
def new_array(
    size: SDVariable,
    *,
    dtype: DataType,
    element_shape: PartialShape = None,
    dynamic_size: bool = False,
    clear_after_read: bool = True,
    identical_element_shapes: bool = False,
    tensor_array_name: str = "",
) -> list[TensorArray]:
    return [TensorArray(dtype, as_index(size), element_shape, dynamic_size)] * 2


@translation("TensorArrayWriteV3")
def write(_: TensorArray, index: SDVariable, x: SDVariable, flow: TensorArray) -> TensorArray:
    return flow.written(from_front(index), x)


@translation("TensorArrayScatterV3")
def scatter(_: TensorArray, indices: SDVariable, x: SDVariable, flow: TensorArray) -> TensorArray:
    return flow.scattered(from_front(indices), x)


@translation("TensorArraySplitV3")
def split(_: TensorArray, x: SDVariable, lengths: SDVariable, flow: TensorArray) -> TensorArray:
    return flow.split(x, lengths)


@translation("TensorArrayReadV3")
def read(_: TensorArray, index: SDVariable, flow: TensorArray, *, dtype: DataType) -> SDVariable:
    return flow.read(from_front(index))


@translation("TensorArrayGatherV3")
def gather(
    _: TensorArray,
    indices: SDVariable,
    flow: TensorArray,
    *,
    dtype: DataType,
    element_shape: PartialShape = None,
) -> SDVariable:
    return Gather()(flow.stacked(), from_front(indices))


@translation("TensorArrayConcatV3", outputs="value lengths")
def join(
    _: TensorArray,
    flow: TensorArray,
    *,
    dtype: DataType,
    element_shape_except0: PartialShape = None,
) -> tuple[SDVariable, SDVariable]:
    return flow.joined()


@translation("TensorArraySizeV3")
def array_size(_: TensorArray, flow: TensorArray) -> SDVariable:
    return flow.size.cast_to(INT32)


@translation("TensorArrayCloseV3", outputs="")
def close(_: TensorArray) -> list[SDVariable]:
    return []


def _declared(element_shape: SDVariable) -> PartialShape:
    """What is known of a list's element shape, which is a vector or else the scalar -1."""
    kind = element_shape.tensor_type
    if not kind.is_small or kind.rank != 1:
        return None
    return tuple(size if isinstance(size, int) else -1 for size in kind.elements)


@translation("TensorListReserve")
def reserve(
    element_shape: SDVariable,
    count: SDVariable,
    *,
    element_dtype: DataType,
    shape_type: DataType = INT32,
) -> TensorArray:
    return TensorArray(element_dtype, as_index(count), _declared(element_shape))


@translation("EmptyTensorList")
def empty(
    element_shape: SDVariable,
    most: SDVariable,
    *,
    element_dtype: DataType,
    shape_type: DataType = INT32,
) -> TensorArray:
    return reserve(element_shape, most.graph.literal(0), element_dtype=element_dtype)


@translation("TensorListFromTensor")
def from_tensor(
    x: SDVariable,
    element_shape: SDVariable,
    *,
    element_dtype: DataType,
    shape_type: DataType = INT32,
) -> TensorArray:
    return replace(TensorArray.of(x), element_shape=_declared(element_shape))


@translation("TensorListScatter", "TensorListScatterV2")
def scatter_new(
    x: SDVariable,
    indices: SDVariable,
    element_shape: SDVariable,
    count: SDVariable | None = None,
    *,
    element_dtype: DataType,
    shape_type: DataType = INT32,
) -> TensorArray:
    """A count of -1 asks for as many elements as the indices need."""
    size = x.graph.literal(0) if count is None else count * (count > 0).cast_to(count.dtype)
    blank = reserve(element_shape, size, element_dtype=element_dtype)
    return scatter_into(blank, x, indices, element_dtype=element_dtype)


@translation("TensorListScatterIntoExistingList")
def scatter_into(
    items: TensorArray, x: SDVariable, indices: SDVariable, *, element_dtype: DataType
) -> TensorArray:
    return replace(items, grows=True).scattered(from_front(indices), x)


@translation("TensorListSplit")
def split_new(
    x: SDVariable,
    element_shape: SDVariable,
    lengths: SDVariable,
    *,
    element_dtype: DataType,
    shape_type: DataType = INT32,
) -> TensorArray:
    return reserve(element_shape, SizeAt(0)(lengths), element_dtype=element_dtype).split(x, lengths)


@translation("TensorListSetItem")
def set_item(
    items: TensorArray,
    index: SDVariable,
    x: SDVariable,
    *,
    element_dtype: DataType,
    resize_if_index_out_of_bounds: bool = False,
) -> TensorArray:
    return replace(items, grows=resize_if_index_out_of_bounds).written(from_front(index), x)


@translation("TensorListPushBack")
def push(items: TensorArray, x: SDVariable, *, element_dtype: DataType) -> TensorArray:
    return replace(items, grows=True).written(items.size, x)


@translation("TensorListPopBack", outputs="output_handle tensor")
def pop(
    items: TensorArray, element_shape: SDVariable, *, element_dtype: DataType
) -> tuple[TensorArray, SDVariable]:
    last = items.size - 1
    return items.resized(last), items.read(last, element_shape)


@translation("TensorListResize")
def resize(items: TensorArray, size: SDVariable) -> TensorArray:
    return items.resized(size)


@translation("TensorListGetItem")
def get_item(
    items: TensorArray, index: SDVariable, element_shape: SDVariable, *, element_dtype: DataType
) -> SDVariable:
    return items.read(from_front(index), element_shape)


@translation("TensorListStack")
def stack(
    items: TensorArray,
    element_shape: SDVariable,
    *,
    element_dtype: DataType,
    num_elements: int = -1,
) -> SDVariable:
    rows = items.stacked(element_shape)
    if num_elements < 0 or (rows.shape and rows.shape[0] == num_elements):
        return rows
    return rows.reshape(concat([rows.graph.literal([num_elements], INT64), shape_of(rows)[1:]]))


@translation("TensorListGather")
def gather_items(
    items: TensorArray, indices: SDVariable, element_shape: SDVariable, *, element_dtype: DataType
) -> SDVariable:
    return Gather()(items.stacked(element_shape), from_front(indices))


@translation("TensorListConcat", "TensorListConcatV2", outputs="tensor lengths")
def join_items(
    items: TensorArray,
    _: SDVariable | None = None,
    leading: SDVariable | None = None,
    *,
    element_dtype: DataType,
    element_shape: PartialShape = None,
    shape_type: DataType = INT32,
) -> tuple[SDVariable, SDVariable]:
    """`leading` gives the lengths of unwritten elements. Ours are as long as the written ones."""
    flat, lengths = items.joined()
    if leading is None or leading.shape == (0,):
        return flat, lengths
    check = Assert("an unwritten element of a list cannot have a length of its own, as in")
    given = leading[: SizeAt(0)(lengths)]
    checked = check(lengths[: SizeAt(0)(given)].eq(given), leading)
    return After()(flat, checked), After()(lengths, checked)


@translation("TensorListElementShape")
def declared_shape(items: TensorArray, *, shape_type: DataType) -> SDVariable:
    declared = items.element_shape
    return items.size.graph.literal(-1 if declared is None else declared, shape_type)


@translation("TensorListLength")
def length(items: TensorArray) -> SDVariable:
    return items.size.cast_to(INT32)
