"""Lists of tensors, used as stacks: for a loop's inputs, its results and its tape.

The gradient of a list is a list that lines up with it at the *end*, and may be shorter or longer:
what it lacks at the front is zero. So the zero gradient is the empty list, and costs nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from samediff.core.checks import shape_text
from samediff.core.dtypes import INT64, Array, DataType
from samediff.core.errors import DataTypeError, IndexRangeError, ShapeError
from samediff.core.lists import TensorList
from samediff.core.sizes import fresh_size
from samediff.core.types import ListType, TensorType, ValueType, either
from samediff.graph.contract.arguments import d_arg, i_arg
from samediff.graph.contract.op import DynamicCustomOp, Gradients
from samediff.graph.contract.op_values import op_dataclass
from samediff.graph.graph import Graph
from samediff.graph.variable import Node, SDVariable
from samediff.ops.primitives.padding import pad_axis
from samediff.ops.primitives.shapes import shape_of


def require_list(kind: ValueType) -> ListType:
    if not isinstance(kind, ListType):
        raise DataTypeError(f"it needs a list, not {kind}.")
    return kind


def require_element(kind: ValueType) -> TensorType | ListType:
    if not isinstance(kind, TensorType | ListType):
        raise DataTypeError(f"a list cannot hold {kind}.")
    return kind


@op_dataclass
class EmptyList(DynamicCustomOp):
    """A list with no elements yet."""

    op_name = "empty_list"

    dtype: DataType = d_arg(0)
    depth: int = i_arg(0, default=1)

    def infer(self) -> Sequence[ValueType]:
        return [ListType(self.dtype, None, is_empty=True, depth=self.depth)]

    def reference(self) -> list[TensorList]:
        return [TensorList(self.dtype, self.depth)]


def empty_list_for(graph: Graph, element: ValueType) -> SDVariable:
    kind = ListType.of(require_element(element))
    return graph.add_node(EmptyList(kind.dtype, kind.depth), []).outputs[0]


class Push(DynamicCustomOp):
    """The list with one more element at its end."""

    op_name = "list_push"

    def infer(self, items: ValueType, element: ValueType) -> Sequence[ValueType]:
        return [either(require_list(items), ListType.of(require_element(element)))]

    def reference(self, items: TensorList, element: Any) -> list[TensorList]:
        return [items.pushed(element)]

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        return Pop().outputs(grad, node.inputs[1])


class Pop(DynamicCustomOp):
    """The list without its last element, and that element.

    An empty list is an error, unless `like` is given: then the element is zeros of its shape.
    """

    op_name = "list_pop"

    def infer(self, items: ValueType, like: ValueType | None = None) -> Sequence[ValueType]:
        if like is None:
            return [items, require_list(items).element]
        element = like.without_elements() if isinstance(like, TensorType) else like
        return [require_list(items), element]

    def reference(self, items: TensorList, like: Any = None) -> list[Any]:
        if items.rest is not None:
            return [items.rest, items.last]
        if like is None:
            raise IndexRangeError("the list is empty.")
        nested = isinstance(like, TensorList)
        return [items, TensorList(like.dtype, like.depth) if nested else np.zeros_like(like)]

    def do_diff(self, node: Node, rest: SDVariable, element: SDVariable) -> Gradients:
        return [Push()(rest, element)]


class ListLength(DynamicCustomOp):
    """The number of elements, as an int64."""

    op_name = "list_length"

    def infer(self, items: ValueType) -> Sequence[ValueType]:
        require_list(items)
        return [TensorType(INT64, ())]

    def reference(self, items: TensorList) -> list[Array]:
        return [np.array(len(items), INT64)]


class StackList(DynamicCustomOp):
    """The elements, which share one shape, along a new first axis.

    If the list may be empty, `element_shape` must say what that shape is.
    """

    op_name = "stack_list"
    same_type_inputs = ()
    size_inputs = (1,)

    def infer(
        self, items: ValueType, element_shape: TensorType | None = None
    ) -> Sequence[ValueType]:
        element = require_list(items).element
        if not isinstance(element, TensorType):
            raise DataTypeError(f"only tensors can be stacked, not {element}.")
        given = element_shape is not None and element_shape.is_small
        shape = element_shape.as_sizes() if element_shape and given else element.shape
        return [TensorType(items.dtype, None if shape is None else (fresh_size(), *shape))]

    def reference(self, items: TensorList, element_shape: Array | None = None) -> list[Array]:
        shapes = list(dict.fromkeys(x.shape for x in items))
        if element_shape is not None:
            shapes = list(dict.fromkeys([tuple(element_shape.tolist()), *shapes]))
        if len(shapes) != 1:
            found = " and ".join(map(shape_text, shapes[:2])) or "none"
            raise ShapeError(f"the elements need one shape to be stacked, but found {found}.")
        return [np.stack(list(items)) if items else np.empty((0, *shapes[0]), items.dtype)]

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        return [UnstackList()(grad)]


class UnstackList(DynamicCustomOp):
    """The slices along the first axis, as a list."""

    op_name = "unstack_list"

    def infer(self, x: TensorType) -> Sequence[ValueType]:
        if x.shape is not None:
            self.require_axis(0, x.shape)
        return [ListType(x.dtype, None if x.shape is None else x.shape[1:])]

    def reference(self, x: Array) -> list[TensorList]:
        return [TensorList.of(x.dtype, (x[i, ...] for i in range(len(x))))]

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        (x,) = node.inputs
        stacked = StackList()(grad, shape_of(x)[1:])
        return [pad_axis(stacked, 0, x.dim(0) - stacked.dim(0), 0)]


class AddLists(DynamicCustomOp):
    """The sum of two gradients of one list."""

    op_name = "add_lists"

    def infer(self, a: ValueType, b: ValueType) -> Sequence[ValueType]:
        return [either(require_list(a), require_list(b))]

    def reference(self, a: TensorList, b: TensorList) -> list[TensorList]:
        sums = []
        while a.rest is not None and b.rest is not None:
            x, y = a.last, b.last
            sums.append(self.reference(x, y)[0] if a.depth > 1 else np.asarray(x + y))
            a, b = a.rest, b.rest
        total = a if a else b
        for element in reversed(sums):
            total = total.pushed(element)
        return [total]

    def do_diff(self, node: Node, grad: SDVariable) -> Gradients:
        return [grad, grad]
