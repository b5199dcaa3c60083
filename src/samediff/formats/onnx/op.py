"""The op that stands for an ONNX node with no single equivalent among ours."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

from samediff.core.errors import ArgumentError, UnsupportedError
from samediff.core.limits import require_output_count
from samediff.core.types import ABSENT, ListType, MapType, OptionalType, TensorType, ValueType
from samediff.formats.importers import ForeignOp, require_read, translating
from samediff.formats.onnx.datatypes import type_from_onnx, type_to_onnx
from samediff.formats.onnx.quantized_inputs import quantized_inputs_of
from samediff.formats.onnx.settings import settings_of
from samediff.formats.onnx.table import OnnxImporter, translation
from samediff.graph.contract.composite import require_present
from samediff.graph.graph import Graph
from samediff.graph.seeds import is_drawn
from samediff.graph.subgraph import Subgraph
from samediff.graph.variable import SDVariable
from samediff.ops.nn.quantization import QuantizedInput, ReadsCodes
from samediff.ops.primitives.sources import Literal, StringLiteral


@dataclass(frozen=True)
class OnnxOp(ForeignOp, ReadsCodes):
    """The ONNX op of this `name`, as it is defined at `opset`.

    An attribute's value is a number, a string, a tuple of those, a
    literal op (for a tensor) or a `Subgraph`, which also takes the last `captured_count` inputs.
    """

    op_name = "onnx"

    domain: str
    opset: int
    output_count: int
    captured_count: int = 0

    def validate(self) -> None:
        self.require_at_least(0, "captured_count", "opset")
        self.require_at_least(1, "output_count")
        require_output_count(self.output_count)

    @property
    def needs_declared_types(self) -> bool:  # type: ignore[override]
        return self.name in ("BitCast", "CastLike", "RandomUniformLike")

    @property
    def importer(self) -> OnnxImporter | None:
        return translation.find(self.domain, self.name, self.opset)

    @property
    def setting_inputs(self) -> tuple[int, ...]:  # type: ignore[override]
        grids = (i for each in self.quantized_inputs for i in (each.scale, each.zero) if i)
        return (*settings_of(self.domain, self.name), *grids)

    @property
    def quantized_inputs(self) -> tuple[QuantizedInput, ...]:
        return quantized_inputs_of(self.name, dict(self.attributes)) if self.importer else ()

    def decompose(self, *inputs: SDVariable) -> list[SDVariable]:
        return self.expand(inputs)

    def expand(self, inputs: Sequence[SDVariable]) -> list[SDVariable]:
        """A node without inputs is given an absent one, so that there is a graph to be found."""
        importer, given = self.importer, [None if x.type == ABSENT else x for x in inputs]
        if importer is None:
            raise UnsupportedError(f"{self!r:.80} is not supported. Upgrade samediff.")
        if not inputs:
            raise ArgumentError("it needs an input, even if that is an absent one.")
        if all(x is None for x in given):
            given.clear()
        with translating():
            result = importer.function(*given, **self._keywords(importer, inputs[0].graph, given))
        outputs = [result] if isinstance(result, SDVariable) else list(result)
        if len(outputs) < self.output_count:
            raise ArgumentError(f"it gives {len(outputs)} outputs, not {self.output_count}.")
        return outputs[: self.output_count]

    def _keywords(
        self, importer: OnnxImporter, graph: Graph, inputs: Sequence[Any]
    ) -> dict[str, Any]:
        require_read(attributes := dict(self.attributes), importer.attribute_names)
        for name in attributes.keys() & importer.input_names:
            value = attributes[name]
            attributes[name] = graph.literal(value, np.int64 if value == () else None)
        keywords = importer.keywords(
            attributes,
            graph=graph,
            output_count=self.output_count,
            captured_count=self.captured_count,
        )
        require_present(importer.bound(inputs, keywords))
        return keywords

    def infer_unexpanded(self, *inputs: ValueType) -> Sequence[ValueType]:
        """ONNX's own inference knows the data types."""
        if not onnx.defs.has(self.name, self.opset, self.domain):
            return [TensorType(inputs[0].dtype, None)] * self.output_count
        node, schema = self.proto(inputs), self.schema()
        kinds = {name: type_to_onnx(_bare(kind)) for name, kind in zip(node.input, inputs)}
        try:
            found = onnx.shape_inference.infer_node_outputs(schema, node, kinds)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
            found = {}
        return [
            _bare(type_from_onnx(found[name]) if name in found else inputs[0])
            for name in node.output
        ]

    def schema(self) -> onnx.defs.OpSchema:
        if not onnx.defs.has(self.name, self.opset, self.domain):
            raise UnsupportedError(f"the installed onnx does not know {self!r:.80}. Upgrade onnx.")
        return onnx.defs.get_schema(self.name, self.opset, self.domain)

    def proto(self, inputs: Sequence[ValueType]) -> NodeProto:
        """A node of this op, without its subgraphs, on inputs named x0, x1, ..."""
        names = ["" if kind == ABSENT else f"x{i}" for i, kind in enumerate(inputs)]
        outputs = [f"y{i}" for i in range(self.output_count)]
        node = helper.make_node(self.name, names, outputs, domain=self.domain)
        for name, value in self.attributes:
            if isinstance(value, Literal | StringLiteral):
                value = numpy_helper.from_array(value.reference()[0])
            if not isinstance(value, Subgraph) and value != () and not is_drawn(value):
                node.attribute.append(helper.make_attribute(name, value))
        return node

    def __repr__(self) -> str:
        attributes = ", ".join(f"{name}={value!r}" for name, value in self.attributes)
        return f"{self.domain or 'onnx'}.{self.name}({attributes})"


def _bare(kind: ValueType) -> ValueType:
    """Only the data type."""
    if isinstance(kind, OptionalType | MapType):
        return kind
    return ListType(kind.dtype) if isinstance(kind, ListType) else TensorType(kind.dtype, None)
