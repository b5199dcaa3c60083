"""samediff as an `onnx.backend.base.Backend`, for ONNX's own test suite and tools like it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx import helper
from onnx.backend import base

from samediff.core.dtypes import as_array
from samediff.core.errors import FeedError, UnsupportedError
from samediff.facade.samediff import SameDiff
from samediff.formats.onnx.datatypes import dtype_to_onnx
from samediff.loading import load

__all__ = ["Backend", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class PreparedModel(base.BackendRep):
    """A loaded model."""

    def __init__(self, graph: SameDiff) -> None:
        self.graph = graph

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """The outputs, by position or by name, from inputs in order, by name, or one alone."""
        if not isinstance(inputs, Mapping):
            values = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
            names = [x.name for x in self.graph.inputs]
            if len(values) != len(names):
                raise FeedError(f"the model has {len(names)} inputs, but {len(values)} are given.")
            inputs = dict(zip(names, values))
        results, names = self.graph.output(inputs), [y.name for y in self.graph.outputs]
        outputs: Any = base.namedtupledict("Outputs", names)
        return outputs(*(results[name] for name in names))  # type: ignore[no-any-return]


class Backend(base.Backend):
    """Keyword arguments go to `samediff.load`."""

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> PreparedModel:
        if not cls.supports_device(device):
            raise UnsupportedError(f"device {device!r} is not supported. Use 'CPU'.")
        for tolerance in ("rtol", "atol"):  # the test runner passes its own settings along
            options.pop(tolerance, None)
        return PreparedModel(load(model, **options))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[Any] | None = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        """One node, at `opset_version` or else the newest."""
        opset = options.pop("opset_version", onnx.defs.onnx_opset_version())
        names = [name for name in node.input if name]
        given = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs))
        feeds = {name: as_array(value) for name, value in given.items()}
        graph = helper.make_graph(
            [node],
            node.op_type,
            [
                helper.make_tensor_value_info(n, dtype_to_onnx(x.dtype), x.shape)
                for n, x in feeds.items()
            ],
            [helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid(node.domain, opset)])
        return cls.prepare(model, device, **options).run(feeds)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.split(":")[0].upper() == "CPU"


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
