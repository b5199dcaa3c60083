"""Calling an op: on variables it adds a node, and on arrays it computes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import numpy as np
import numpy.typing as npt

from samediff.core.dtypes import (
    BOOL,
    FLOAT16,
    FLOAT32,
    INT64,
    Array,
    DataType,
    as_array,
    as_dtype,
    is_integer,
)
from samediff.core.errors import ArgumentError, DataTypeError, SameDiffError, ShapeError
from samediff.core.lists import TensorList
from samediff.core.types import type_of
from samediff.graph.contract.registry import evaluate_eagerly, op_named
from samediff.graph.inference import located
from samediff.graph.variable import Node, SDVariable

if TYPE_CHECKING:
    from samediff.graph.contract.op import DynamicCustomOp
    from samediff.graph.graph import Graph

# A sequence of integers and scalar variables stands for the vector that they make up.
Operand: TypeAlias = SDVariable | npt.ArrayLike | Sequence["int | SDVariable"] | None

# Below the first, a float16 is off by more than 1%.
_LEAST_HALF, _MOST_HALF = 3e-6, 65504


def call(
    op: DynamicCustomOp,
    operands: Sequence[Any],
    *,
    graph: Graph | None = None,
    name: str | None = None,
    out: Array | Sequence[Array] | None = None,
) -> list[Any]:
    """Apply `op` in `graph`, or in that of the variables among the operands, or else eagerly."""
    operands = list(operands)
    while operands and operands[-1] is None:
        operands.pop()
    graph = graph_of(operands) if graph is None else graph
    if graph is None:
        arrays = _harmonised(op, operands, name)
        return _computed(op.for_one_use(type_of(x, -1) for x in arrays), arrays, out)
    if out is not None:
        op.refuse("out= is for arrays. In a graph, the compiler decides where results go.")
    if {*map(type, operands)} <= {SDVariable}:
        node = _added(graph, op, operands, name)
    else:
        with graph.undoing_on_error():
            variables = [as_variable(graph, x) for x in _harmonised(op, operands, name)]
            node = _added(graph, op, variables, name)
    if op.is_loss:
        graph.add_loss_variable(node.outputs[0])
    return list(node.outputs)


def check(op: DynamicCustomOp, operands: Sequence[Any]) -> None:
    """Raise what `call` would before it computes, and leave no node behind."""
    graph = graph_of(operands)
    if graph is None:
        with located(op.op_name):
            op.check_input_count(len(operands))
            op.infer(*map(type_of, _harmonised(op, list(operands), None)))
        return
    mark = graph.mark()
    call(op, operands)
    graph.remove(graph.nodes_since(mark))


def _added(
    graph: Graph, op: DynamicCustomOp, inputs: Sequence[SDVariable], name: str | None
) -> Node:
    used = op.for_one_use(x.type for x in inputs)
    return graph.add_node(used, inputs, name, default_name=op.op_name)


def _computed(
    op: DynamicCustomOp, inputs: list[Any], out: Array | Sequence[Array] | None
) -> list[Any]:
    if out is None:
        return [_owned(result, inputs) for result in evaluate_eagerly(op, inputs)]
    if inputs and out is inputs[0] and not op.runs_in_place and op.is_exec_special:
        op.refuse("it cannot overwrite its input. Give out= another array, or leave it out.")
    return _written(op, evaluate_eagerly(op, inputs), out)


def graph_of(operands: Sequence[Any]) -> Graph | None:
    for operand in operands:
        if isinstance(operand, SDVariable):
            return operand.graph
        if _holds_variables(operand):
            return graph_of(operand)
    return None


def as_variable(graph: Graph, operand: Any) -> SDVariable:
    if isinstance(operand, SDVariable):
        return operand
    if operand is None:
        return graph.add_node(op_named("absent"), []).outputs[0]
    if _holds_variables(operand):
        return op_named("size_vector").outputs(*map(_as_size, operand))[0]
    return graph.literal(operand)


def _as_size(item: Any) -> Any:
    return item if isinstance(item, SDVariable) else as_array(item, INT64)


def _holds_variables(operand: Any) -> bool:
    return isinstance(operand, (list, tuple)) and SDVariable in map(type, operand)


def _harmonised(op: DynamicCustomOp, operands: list[Any], name: str | None) -> list[Any]:
    """The operands with scalars and arrays cast to the type of the tensors beside them."""
    try:
        return _cast_to_peers(op, operands)
    except SameDiffError as error:
        error.where = f"{op.op_name} {name!r}" if name else op.op_name
        raise


def _cast_to_peers(op: DynamicCustomOp, operands: list[Any]) -> list[Any]:
    positions = range(len(operands)) if op.same_type_inputs is None else op.same_type_inputs
    peers = {
        position: operands[position]
        for position in positions
        if position < len(operands) and _is_tensor_like(operands[position])
    }
    dtype = _common_type(list(peers.values()))
    has_variable = any(isinstance(peer, SDVariable) for peer in peers.values())
    promotes = dtype == FLOAT32 and any(isinstance(peer, float) for peer in peers.values())
    result: list[Any] = []
    for position, operand in enumerate(operands):
        if isinstance(operand, SDVariable):
            is_promoted = promotes and position in peers and _is_whole(operand.dtype)
            result.append(operand.cast_to(FLOAT32) if is_promoted else operand)
        elif not _is_tensor_like(operand):
            result.append(operand)
        elif position not in peers:
            is_empty_list = isinstance(operand, list | tuple) and not operand
            result.append(as_array(operand, INT64 if is_empty_list else None))
        elif has_variable and _is_lost_in(dtype, operand):
            wide = as_variable(cast("Graph", graph_of(operands)), as_array(operand, FLOAT32))
            result.append(op_named("implicit_cast", dtype=dtype)(wide))
        elif has_variable or not isinstance(operand, np.ndarray):
            result.append(as_array(operand, dtype))
        else:  # eagerly, arrays play the part of variables: they keep their types
            result.append(
                as_array(operand, dtype if promotes and _is_whole(operand.dtype) else None)
            )
    return result


def _common_type(peers: Sequence[Any]) -> DataType | None:
    for kind in (SDVariable, np.ndarray, np.generic):
        if typed := [peer for peer in peers if isinstance(peer, kind)]:
            dtype = as_dtype(typed[0].dtype)
            has_float = any(isinstance(peer, float) for peer in peers)
            return FLOAT32 if _is_whole(dtype) and has_float else dtype
    dtypes = [as_array(peer).dtype for peer in peers]
    return FLOAT32 if FLOAT32 in dtypes else INT64 if INT64 in dtypes else None


def _is_lost_in(dtype: DataType | None, operand: Any) -> bool:
    """Whether `operand` is a number, such as 1e-8 or 100000, that a float16 cannot come near."""
    if dtype != FLOAT16 or isinstance(operand, bool) or not isinstance(operand, int | float):
        return False
    return 0 < abs(operand) < _LEAST_HALF or _MOST_HALF < abs(operand) < math.inf


def _is_whole(dtype: DataType) -> bool:
    return is_integer(dtype) or dtype == BOOL


def _is_tensor_like(operand: Any) -> bool:
    return not (operand is None or isinstance(operand, TensorList) or _holds_variables(operand))


def _owned(result: Any, inputs: Sequence[Any]) -> Any:
    """A result that the caller may write to without changing an input."""
    if not isinstance(result, np.ndarray):
        return result
    shared = any(isinstance(x, np.ndarray) and np.may_share_memory(result, x) for x in inputs)
    return result.copy() if shared or not result.flags.writeable else result


def _written(op: DynamicCustomOp, results: list[Any], out: Array | Sequence[Array]) -> list[Any]:
    targets: list[Any] = list(out) if isinstance(out, list | tuple) else [out]
    if len(targets) != len(results):
        op.refuse(f"it has {len(results)} outputs, but out= holds {len(targets)} arrays.")
    for target, result in zip(targets, results):
        if not isinstance(target, np.ndarray) or not target.flags.writeable:
            raise ArgumentError("out= must be a writable NumPy array.", op.op_name)
        if (target.shape, target.dtype) != (result.shape, result.dtype):
            kind = ShapeError if target.shape != result.shape else DataTypeError
            raise kind(
                f"the result is {result.dtype}{list(result.shape)}, but out= is "
                f"{target.dtype}{list(target.shape)}. They must agree.",
                op.op_name,
            )
    for target, result in zip(targets, [_owned(result, targets) for result in results]):
        target[...] = result
    return targets
