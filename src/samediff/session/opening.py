"""From a session's arguments to its graph."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from samediff.core.errors import ArgumentError, FileError, SameDiffError
from samediff.core.types import TensorType, ValueType
from samediff.facade.samediff import SameDiff
from samediff.formats.onnx.source import ModelSource
from samediff.loading import fill
from samediff.session import errors, process
from samediff.session.descriptions import size_as_declared
from samediff.session.foreign_options import converted, require_no_initializers
from samediff.session.initializers import SuppliedInitializers
from samediff.session.options import SessionOptions


def own_options(options: Any) -> SessionOptions:
    if options is None:
        return SessionOptions()
    return options if isinstance(options, SessionOptions) else converted(options)


def threads_of(options: SessionOptions) -> int | None:
    """Scripts hand on scikit-learn's `n_jobs=-1`, which ONNX Runtime takes as it does 0."""
    return max(int(options.intra_op_num_threads or 0), 0) or None


def open_model(model: Any, options: Any) -> SameDiff:
    """Its errors are also of ONNX Runtime's classes."""
    if not isinstance(model, str | os.PathLike | bytes | bytearray | memoryview | onnx.ModelProto):
        raise errors.also(
            ArgumentError(f"{model!r:.60} is no path, nor a file's bytes."), TypeError
        )
    ours = own_options(options)
    _require_not_cancelled(ours)
    try:
        graph = _graph_of(model, ours)
        if options is not None and options is not ours:
            require_no_initializers(options, (x.name for x in graph.variables if x.weight))
    except SameDiffError as error:
        if isinstance(model, str | os.PathLike) and not os.path.exists(os.path.expanduser(model)):
            raise errors.also(error, errors.NoSuchFile) from None
        raise errors.of_loading(error) from None
    _require_not_cancelled(ours)
    return graph


def _graph_of(model: Any, options: SessionOptions) -> SameDiff:
    options._require_supported()
    graph = SameDiff(threads=threads_of(options))
    supplied = SuppliedInitializers(options)
    fill(graph, _source(model), supply=supplied or None, seeds=process.origin_of_seeds())
    supplied.require_used(graph)
    if options.optimized_model_filepath:
        graph.save(options.optimized_model_filepath)
    if options._sizes_by_name or options._sizes_by_denotation:
        marks = _denotations(graph)
        graph.retype({x: _with_sizes(x.type, marks.get(x.name, {}), options) for x in graph.inputs})
    return graph


def _require_not_cancelled(options: SessionOptions) -> None:
    if options._is_cancelled:
        error = SameDiffError("the options' load cancellation flag is set.")
        raise errors.also(error, errors.ModelLoadCanceled)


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


def _denotations(graph: SameDiff) -> dict[str, dict[int, str]]:
    """What the file says that the axes of each input stand for."""
    inputs = graph.source.model.graph.input if isinstance(graph.source, ModelSource) else ()
    return {
        x.name: dict(enumerate(size.denotation.upper() for size in x.type.tensor_type.shape.dim))
        for x in inputs
    }


def _with_sizes(kind: ValueType, marks: Mapping[int, str], options: SessionOptions) -> ValueType:
    if not isinstance(kind, TensorType) or kind.shape is None:
        return kind
    sizes = list(kind.shape)
    for axis, size in enumerate(kind.shape):
        if not isinstance(name := size_as_declared(size), int):
            denoted = options._sizes_by_denotation.get(marks.get(axis, ""), size)
            sizes[axis] = options._sizes_by_name.get(name or "", denoted)
    return TensorType(kind.dtype, tuple(sizes))
