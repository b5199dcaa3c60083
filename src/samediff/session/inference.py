"""A loaded model, behind the methods of ONNX Runtime's session."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from samediff.backends.feeds import require_mapping
from samediff.core.errors import ArgumentError, FileError, quoted
from samediff.core.types import OptionalType, TensorType, ValueType
from samediff.facade.samediff import SameDiff
from samediff.loading import load
from samediff.session.descriptions import (
    ModelMetadata,
    NodeArg,
    described_input,
    described_model,
    described_outputs,
    inputs_with_defaults,
    size_as_declared,
)
from samediff.session.options import CPU_PROVIDER, RunOptions, SessionOptions
from samediff.transforms.copying import copy_into

Providers = Sequence[str | tuple[str, Mapping[str, Any]]] | None


class InferenceSession:
    """Runs a model as ONNX Runtime's class of this name does.

    It takes the bytes of an ONNX file, or any path that `samediff.load` takes. Whatever the
    `providers`, the model runs on the CPU; asking for another one gives a warning.
    """

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        self._options = options = SessionOptions() if sess_options is None else sess_options
        # ONNX Runtime's own options serve too, for a script that changes only this class.
        if not hasattr(options, "intra_op_num_threads"):
            raise ArgumentError(
                f"sess_options cannot be {options!r:.60}. Pass a SessionOptions, and providers=."
            )
        _check_providers(providers)
        self._threads = options.intra_op_num_threads or None
        self._graph = graph = load(_source(path_or_bytes), threads=self._threads)
        if options.optimized_model_filepath:
            graph.save(options.optimized_model_filepath)
        if sizes := getattr(options, "_sizes", None):
            graph.retype({x: _with_sizes(x.type, sizes) for x in graph.inputs})
        self._names = [y.name for y in graph.outputs]
        self._absent = dict.fromkeys(x.name for x in graph.inputs if type(x.type) is OptionalType)
        self._with_defaults = inputs_with_defaults(graph)
        self._needs_every_feed = not (self._absent or self._with_defaults)
        self._overridden: dict[frozenset[str], SameDiff] = {}

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The outputs of these names, or all for None. Any inner tensor may be named too."""
        # Small models spend as long here as in their kernels, so the usual call takes few steps.
        graph, names = self._graph, self._names
        if not (self._needs_every_feed and type(input_feed) is dict):
            graph, input_feed = self._completed(require_mapping(input_feed))
        if not output_names or output_names == names:
            results = graph.output(input_feed)
        elif isinstance(output_names, str):
            raise ArgumentError(f"output_names must be a list, as in [{output_names!r}].")
        else:
            results = graph.output(input_feed, names := list(output_names))
        return [*results.values()] if len(results) == len(names) else [results[n] for n in names]

    def get_inputs(self) -> list[NodeArg]:
        """The `name`, `type` and `shape` of each input."""
        return [described_input(x.name, x.type) for x in self._graph.inputs]

    def get_outputs(self) -> list[NodeArg]:
        """The `name`, `type` and `shape` of each output."""
        return described_outputs(self._graph)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a value in the file, and so need not be fed."""
        return [described_input(name, kind) for name, kind in self._with_defaults.items()]

    def get_modelmeta(self) -> ModelMetadata:
        """The file's `producer_name`, `description`, `custom_metadata_map` and so on."""
        return described_model(self._graph)

    def get_session_options(self) -> SessionOptions:
        """The options that it was made with."""
        return self._options

    def get_providers(self) -> list[str]:
        """Always the CPU's."""
        return [CPU_PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """The CPU's provider has none."""
        return {CPU_PROVIDER: {}}

    def set_providers(
        self,
        providers: Providers = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """The model stays on the CPU, with a warning if another provider is named."""
        _check_providers(providers)

    def disable_fallback(self) -> None:
        """Accepted, and without effect: there is no other provider to fall back on."""

    def _completed(self, feeds: Mapping[str, Any]) -> tuple[SameDiff, dict[str, Any]]:
        """The graph that takes these feeds, and the feeds with None for each optional left out."""
        overrides = frozenset(self._with_defaults.keys() & feeds.keys())
        if overrides and overrides not in self._overridden:
            self._overridden[overrides] = self._with_inputs_for(overrides)
        return self._overridden.get(overrides, self._graph), {**self._absent, **feeds}

    def _with_inputs_for(self, initializers: frozenset[str]) -> SameDiff:
        """A copy in which these are fed. It shares the other weights."""
        copy, graph = SameDiff(threads=self._threads), self._graph
        fed = {graph[n]: copy.add_input(self._with_defaults[n], n) for n in sorted(initializers)}
        copies = copy_into(copy, graph.variables, fed)
        copy.outputs = [copies[y] for y in graph.outputs]
        return copy


def _source(model: Any) -> Any:
    if not isinstance(model, bytes | bytearray | memoryview):
        return model
    try:
        proto = onnx.ModelProto.FromString(bytes(model))
    except DecodeError:
        proto = onnx.ModelProto()
    if not proto.HasField("graph"):
        raise FileError("the bytes are no ONNX model, or are cut short. Other formats need a path.")
    return proto


def _check_providers(providers: Providers) -> None:
    listed = [providers] if isinstance(providers, str) else providers or ()
    names = (provider if isinstance(provider, str) else provider[0] for provider in listed)
    if others := [name for name in names if name != CPU_PROVIDER]:
        warnings.warn(f"samediff has no {quoted(others)}, so it runs on the CPU.", stacklevel=3)


def _with_sizes(kind: ValueType, sizes: Mapping[Any, int]) -> ValueType:
    if not isinstance(kind, TensorType) or kind.shape is None:
        return kind
    return TensorType(kind.dtype, tuple(sizes.get(size_as_declared(n), n) for n in kind.shape))
