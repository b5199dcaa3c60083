"""ONNX nodes as ops, and the table of exporters: how each of our ops is said in them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
import onnx

from samediff.core.dtypes import INT64, DataType, dtype_name
from samediff.core.errors import UnsupportedError
from samediff.core.types import TensorType, ValueType
from samediff.formats.onnx.export.kernels import can_cast_to, running_type
from samediff.graph.contract.calling import as_variable
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.graph import Graph
from samediff.graph.subgraph import Subgraph
from samediff.graph.variable import SDVariable
from samediff.transforms.rewriting import RewritingGraph

NEWEST_OPSET = onnx.defs.onnx_opset_version()


class NotExportableError(UnsupportedError):
    """An op cannot be written in the opset at hand. With `later`, a higher one may hold it."""

    def __init__(self, reason: str, later: bool = False) -> None:
        super().__init__(reason)
        self.later = later


class OpsetGraph(RewritingGraph):
    """A graph on its way into a file of one opset. It may keep the ops of other `domains`."""

    def __init__(self, opset: int, domains: Sequence[str] = ()) -> None:
        super().__init__(())
        self.opset, self.domains = opset, ("", *domains)


@dataclass(frozen=True)
class Written(DynamicCustomOp):
    """One node of the file. It is named for its ONNX op, and is told the types of its outputs."""

    is_pure = False  # it has no `reference` to be folded with

    op_name: str  # type: ignore[misc]
    kinds: tuple[ValueType, ...]

    def __post_init__(self) -> None:
        """It lives only while a graph is written, so it is neither registered nor checked."""

    def infer(self, *inputs: ValueType) -> Sequence[ValueType]:
        return self.kinds


@dataclass(frozen=True)
class Native(Written):
    """A node that an exporter made."""

    attributes: tuple[tuple[str, Any], ...]


class Onnx:
    """An ONNX op about to be applied. Inputs that are None are left out.

    A keyword is an attribute or an input, whichever the opset makes it; None omits it. Operands of
    a type that the op does not run in are widened, and its results narrowed again.
    """

    def __init__(self, op_type: str, *inputs: Any, **keywords: Any) -> None:
        self.op_type, self.inputs = op_type, inputs
        self.keywords = {name: value for name, value in keywords.items() if value is not None}

    def like(self, x: SDVariable, dtype: DataType | None = None) -> SDVariable:
        """The one result, which has the shape of `x` and, by default, its type."""
        return self.giving(x.graph, [TensorType(x.dtype if dtype is None else dtype, x.shape)])[0]

    def giving(self, graph: Graph, kinds: Sequence[ValueType]) -> Sequence[SDVariable]:
        opset = opset_of(graph)
        if not onnx.defs.has(self.op_type, opset):
            raise NotExportableError(f"opset {opset} has no {self.op_type}", later=True)
        schema = onnx.defs.get_schema(self.op_type, opset)
        operands, attributes = self._placed(schema, opset)
        inputs = [as_variable(graph, operand) for operand in operands]
        if opset < 11:
            attributes |= self._axes_from_the_front(attributes, inputs, kinds)
        if self.op_type == "Cast" and not can_cast_to(kinds[0].dtype, opset):
            reason = f"ONNX's Cast does not give {dtype_name(kinds[0].dtype)}"
            raise NotExportableError(reason, later=can_cast_to(kinds[0].dtype, NEWEST_OPSET))
        wide = self._running_types(schema, opset, inputs)
        inputs = [
            x.cast_to(wide[key]) if (key := _variable(schema.inputs, i)) in wide and at else x
            for i, (x, at) in enumerate(zip(inputs, (o is not None for o in operands)))
        ]
        computed = [
            TensorType(wide[key], cast(TensorType, kind).shape)
            if (key := _variable(schema.outputs, i)) in wide
            else kind
            for i, kind in enumerate(kinds)
        ]
        native = Native(self.op_type, tuple(computed), tuple(attributes.items()))
        outputs = graph.add_node(native, inputs).outputs
        return [y if y.dtype == k.dtype else y.cast_to(k.dtype) for y, k in zip(outputs, kinds)]

    def _placed(self, schema: Any, opset: int) -> tuple[list[Any], dict[str, Any]]:
        operands, attributes = list(self.inputs), {}
        positions = {parameter.name: i for i, parameter in enumerate(schema.inputs)}
        for name, value in self.keywords.items():
            if name in positions:
                operands += [None] * (positions[name] + 1 - len(operands))
                is_list = isinstance(value, list | tuple) and all(type(v) is int for v in value)
                operands[positions[name]] = np.array(value, INT64) if is_list else value
            elif name in schema.attributes and (fixed := _fixed(value)) is not None:
                is_float = schema.attributes[name].type == onnx.defs.OpSchema.AttrType.FLOAT
                attributes[name] = float(fixed) if is_float else fixed
            else:
                raise NotExportableError(
                    f"{self.op_type} of opset {opset} takes no such {name}", True
                )
        while operands and operands[-1] is None:
            operands.pop()
        return operands, attributes

    def _axes_from_the_front(
        self, attributes: dict[str, Any], inputs: Sequence[SDVariable], kinds: Sequence[ValueType]
    ) -> dict[str, Any]:
        """Negative axes came with opset 11. Those of Unsqueeze are the result's."""
        name = "axis" if "axis" in attributes else "axes"
        if np.min(axes := np.array(attributes.get(name, 0)), initial=0) == 0:
            return {}
        kind = kinds[0] if self.op_type == "Unsqueeze" else inputs[0].type
        if not isinstance(kind, TensorType) or kind.shape is None:
            raise NotExportableError(
                "a negative axis needs a known rank before opset 11", later=True
            )
        return {name: _fixed(np.asarray(axes % kind.rank))}

    def _running_types(
        self, schema: Any, opset: int, inputs: Sequence[SDVariable]
    ) -> dict[str, DataType]:
        """The wider type that stands in for the op's type variable, if one is needed."""
        position = int(self.op_type == "Where")
        if not inputs or not isinstance(inputs[position].type, TensorType):
            return {}
        dtype = inputs[position].dtype
        if (wide := running_type(self.op_type, opset, position, dtype)) is None:
            raise NotExportableError(
                f"ONNX's {self.op_type} does not run on {dtype_name(dtype)}",
                later=running_type(self.op_type, NEWEST_OPSET, position, dtype) is not None,
            )
        return {} if wide == dtype else {_variable(schema.inputs, position): wide}


def opset_of(graph: Graph) -> int:
    return cast(OpsetGraph, graph).opset


def with_control_flow(
    function: Callable[..., Sequence[SDVariable]], *inputs: SDVariable
) -> list[SDVariable]:
    """Call `function` in a plain graph, where it can trace branches and loops, and copy it over."""
    graph = Graph.scratch()
    parameters = [graph.add_input(x.type) for x in inputs]
    return Subgraph.between(parameters, function(*parameters)).inline(inputs[0].graph, inputs)


def native_producer(x: SDVariable, op_type: str) -> tuple[dict[str, Any], SDVariable] | None:
    """The attributes and the first input of the node that gives `x`, if it is of this type."""
    if x.producer and isinstance(op := x.producer.op, Native) and op.op_name == op_type:
        return dict(op.attributes), x.producer.inputs[0]
    return None


def _variable(parameters: Sequence[Any], position: int) -> str:
    """The type variable of an input or output. The last one may stand for many."""
    return str(parameters[min(position, len(parameters) - 1)].type_str)


def _fixed(value: Any) -> Any:
    """An attribute's value in a hashable form, or None if it is not known until the graph runs."""
    if isinstance(value, SDVariable):
        value = value.tensor_type.constant
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, list | tuple):
        items = tuple(map(_fixed, value))
        return None if None in items else items
    return value


# What stands for an op: an ONNX op with the same outputs, or those outputs. None declines, and a
# composite is then taken apart.
Exported: TypeAlias = Onnx | SDVariable | Sequence[SDVariable] | None
F = TypeVar("F", bound=Callable[..., Exported])

EXPORTERS: dict[type[DynamicCustomOp], Callable[..., Exported]] = {}


def exporter(*op_classes: type[DynamicCustomOp]) -> Callable[[F], F]:
    """Declares that `function(op, *inputs)` says these ops in ONNX's, or in simpler ones."""

    def register(function: F) -> F:
        EXPORTERS.update(dict.fromkeys(op_classes, function))
        return function

    return register
