"""The files that a command is given: those that it feeds to a model, and those that it writes."""

from __future__ import annotations

import os
import tempfile
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from samediff.cli.terminal import note
from samediff.core.dtypes import STRING, Array, is_float
from samediff.core.errors import ArgumentError, FeedError, FileError, quoted
from samediff.core.text import printable
from samediff.core.types import TensorType
from samediff.graph.graph import Graph
from samediff.graph.variable import SDVariable
from samediff.loading import load_array
from samediff.training.classifiers.batching import baked_batch_size
from samediff.training.classifiers.datasets import read_arrays
from samediff.training.classifiers.pictures import Preprocessing, is_picture_file


def require_target(
    path: Path | None, suffixes: Sequence[str] = (), sources: Iterable[Path] = ()
) -> None:
    """Refuse now what would fail after the work, or would overwrite one of its `sources`."""
    if path is None:
        return
    target = Path(os.path.realpath(path.expanduser()))
    if suffixes and path.suffix.lower() not in suffixes:
        raise ArgumentError(f"use a file name that ends in {' or '.join(suffixes)}.", str(path))
    if not target.parent.is_dir():
        raise FileError(f"it cannot be written. Create the folder {path.parent} first.", str(path))
    sources = [source.expanduser() for source in sources]
    data = Path(f"{path.expanduser()}.data")
    if data.exists() and any(_keeps_weights_in(data, source) for source in sources):
        raise FileError(
            f"its data file {data} holds the weights of the input, which would be lost. "
            "Choose another name.",
            str(path),
        )
    if target.exists():
        if not target.is_file():
            raise FileError("it is a folder or a device. Name a file.", str(path))
        if any(x.exists() and target.samefile(x) for x in sources):
            raise FileError(
                "it is an input of this command, and would be lost. Choose another name.", str(path)
            )
        if not os.access(target, os.W_OK):
            raise FileError("it is read-only. Choose another name.", str(path))
    try:
        tempfile.TemporaryFile(dir=target.parent).close()
    except OSError as error:
        raise FileError(
            f"it cannot be written: {error.strerror}. Choose another folder.", str(path)
        ) from None


def _keeps_weights_in(data: Path, model: Path) -> bool:
    """An ONNX file that was renamed still reads the data file of its old name."""
    import onnx
    from google.protobuf.message import DecodeError

    from samediff.formats.onnx.source import all_tensors

    try:
        graph = onnx.load(model, "protobuf", load_external_data=False).graph
    except (OSError, DecodeError):  # it is in another format, or loading will say what is wrong
        return False
    entries = (entry for _, tensor in all_tensors(graph) for entry in tensor.external_data)
    files = {model.parent / entry.value for entry in entries if entry.key == "location"}
    return any(os.path.realpath(file) == os.path.realpath(data) for file in files)


def feeds_from(
    graph: Graph, options: Sequence[str], overrides: Sequence[Any] = ()
) -> dict[str, Array]:
    """The arrays that --input names. `overrides` are the mean, deviation and size of pictures."""
    feeds: dict[str, Array] = {}
    for option in options:
        name, path = _name_and_file(option)
        if path.suffix == ".npz" and not name:
            found = read_arrays(path)
        else:
            name = name or _only_input(graph, option)
            if is_picture_file(path):
                preprocessing = Preprocessing.of(graph, name, *overrides)
                note(f"Preprocessing: {preprocessing}")
                copies = baked_batch_size([graph[name]]) or 1
                found = {name: preprocessing.batch([path]).repeat(copies, axis=0)}
            elif path.suffix == ".bin":
                found = {name: load_array(path)}
            else:
                found = {name: _one_array(path, name)}
        for name in found.keys() & feeds.keys():
            raise FeedError(f"{name!r} is fed twice. Give one --input for it.")
        feeds |= found
    return feeds


def made_up(x: SDVariable, shape: Sequence[int] | None = None) -> Array:
    """Floats from 0 to 1, pixels for bytes, or else ones, which suit both masks and indices.

    Without a `shape`, an open size is 1.
    """
    if not isinstance(x.type, TensorType) or x.dtype == STRING or (shape or x.shape) is None:
        raise FeedError(
            f"no value can be made up for {x.name!r} {x.type}. Give one: --input {x.name}=FILE."
        )
    shape = list(shape or (size if isinstance(size, int) else 1 for size in x.dims))
    if x.type.static_shape is None:
        note(f"Feeding {printable(x.name)} {x.type} as {shape}. Use --shape for other sizes.")
    rng = np.random.default_rng(zlib.crc32(x.name.encode()))  # so that no two inputs are equal
    if x.dtype == np.uint8:
        return rng.integers(0, 256, shape, np.uint8)
    return np.asarray(rng.random(shape) if is_float(x.dtype) else np.ones(shape), x.dtype)


def files_in(options: Sequence[str] | None) -> list[Path]:
    """The files that --input names."""
    return [_name_and_file(option)[1] for option in options or ()]


def _name_and_file(option: str) -> tuple[str, Path]:
    name, _, file = ("", "", option) if Path(option).exists() else option.rpartition("=")
    return name, Path(file).expanduser()


def _only_input(graph: Graph, option: str) -> str:
    if len(graph.inputs) != 1:
        names = quoted(x.name for x in graph.inputs) or "none"
        raise FeedError(f"--input {option} needs a name, as in x={option}. The inputs are {names}.")
    return graph.inputs[0].name


def _one_array(path: Path, name: str) -> Array:
    arrays = read_arrays(path)
    if name not in arrays and len(arrays) != 1:
        raise FeedError(f"{path} has no array named {name!r}, but {quoted(arrays)}.")
    return arrays[name] if name in arrays else next(iter(arrays.values()))
