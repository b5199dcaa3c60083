"""What a command feeds to a model: the files that --input names, or values that it makes up."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from samediff.cli.terminal import note
from samediff.core.dtypes import STRING, Array, is_float
from samediff.core.errors import ArgumentError, FeedError, quoted
from samediff.core.text import printable
from samediff.core.types import MapType, TensorType
from samediff.graph.graph import Graph
from samediff.graph.task import Task
from samediff.graph.variable import SDVariable
from samediff.loading import load_array
from samediff.training.classifiers.array_files import read_arrays
from samediff.training.classifiers.batch_size import baked_batch_size
from samediff.training.classifiers.conventions import settled_without_labels
from samediff.training.classifiers.pictures import is_picture_file
from samediff.training.classifiers.preprocessing import (
    Given,
    Preprocessing,
    holds_pictures,
    recorded,
)

# For a length or an image's side. Networks that halve an image five times take it.
_DYNAMIC_SIZE = 64
_NOTHING = Given()


def feeds_from(
    graph: Graph, options: Sequence[str], given: Given = _NOTHING, may_guess: bool = True
) -> dict[str, Array]:
    """The arrays that --input names, with pictures among them preprocessed.

    A command that only times or compares models `may_guess` how pixels are scaled.
    """
    feeds: dict[str, Array] = {}
    has_pictures = False
    for option in options:
        for key, value in _contents(graph, option).items():
            name = graph[key].name if key in graph else key  # with or without ":0"
            if name in feeds:
                raise FeedError(f"{name!r} is fed twice. Give one --input for it.")
            if isinstance(value, Path) or _needs_preprocessing(value, graph, name, given):
                value, has_pictures = _preprocessed(value, graph[name], given, may_guess), True
            feeds[name] = value
    if given and not has_pictures:
        raise no_pictures_in("--input")
    return feeds


def no_pictures_in(source: str) -> ArgumentError:
    return ArgumentError(
        f"--mean, --std, --size and --bgr apply to image files and uint8 pictures, but {source} "
        "holds other arrays, which are fed as they are. Leave the options out."
    )


def _contents(graph: Graph, option: str) -> Mapping[str, Array | Path]:
    """The arrays or the image file of one --input, by the names of their inputs."""
    name, path = _name_and_file(option)
    if path.suffix.lower() == ".npz" and not name:
        return read_arrays(path)
    name = name or _only_input(graph, option)
    if name in graph and isinstance(kind := graph[name].type, MapType):
        return {name: _map_in(path, kind)}
    if path.suffix.lower() == ".bin":
        return {name: load_array(path)}
    return {name: path if is_picture_file(path) else _one_array(path, name)}


def _map_in(path: Path, kind: MapType) -> Array:
    """A JSON object, whose keys are text even where they stand for integers."""
    key = str if kind.key_dtype == STRING else int
    try:
        return np.array({key(k): v for k, v in dict(json.loads(path.read_bytes())).items()})
    except (OSError, RecursionError, TypeError, ValueError) as error:
        raise FeedError(f"{path} must hold a JSON object, for a {kind}: {error}") from None


def _needs_preprocessing(array: Array, graph: Graph, name: str, given: Given) -> bool:
    """Where nothing says that the model takes pictures, bytes are numbers like any others."""
    is_meant = array.dtype == np.uint8 and name in graph and bool(given or recorded(graph))
    return is_meant and holds_pictures(array, graph[name], given)


def _preprocessed(source: Array | Path, x: SDVariable, given: Given, may_guess: bool) -> Array:
    preprocessing, copies = Preprocessing.of(x, given), 1
    if isinstance(source, Path):
        pictures, copies = np.array([source], object), baked_batch_size([x]) or 1
    else:
        is_one = source.ndim == 3 and len(preprocessing.mean) == 3 and 3 in source.shape[::2]
        pictures = preprocessing.pictures_in(source[None] if is_one else source)
    if not may_guess:
        preprocessing = settled_without_labels(x.graph.outputs, pictures, preprocessing)
    note(f"Preprocessing: {preprocessing}")
    return preprocessing.batch(pictures).repeat(copies, axis=0)


def made_up(x: SDVariable, shape: Sequence[int] | None = None) -> Array:
    """Floats from 0 to 1, pixels for bytes, or else ones, which suit both masks and indices."""
    if not isinstance(x.type, TensorType) or x.dtype == STRING or (shape or x.shape) is None:
        raise FeedError(
            f"no value can be made up for {x.name!r} {x.type}. Give one: --input {x.name}=FILE."
        )
    shape = list(shape or _likely_shape(x))
    if x.type.static_shape is None:
        note(f"Feeding {printable(x.name)} {x.type} as {shape}. Use --shape for other sizes.")
    rng = np.random.default_rng(zlib.crc32(x.name.encode()))  # so that no two inputs are equal
    if x.dtype == np.uint8:
        return rng.integers(0, 256, shape, np.uint8)
    return np.asarray(rng.random(shape) if is_float(x.dtype) else np.ones(shape), x.dtype)


def _likely_shape(x: SDVariable) -> list[int]:
    """A dynamic dimension is 1 if it leads any input, as a batch's does."""
    match x.shape:
        case (int(layers), size, int(units)) if str(size) == "?" and len(x.graph.inputs) > 1:
            return [layers, 1, units]  # a recurrent state, whose batch comes second
    batches = {str(other.shape[0]) for other in x.graph.inputs if other.shape} - {"?"}
    return [
        size if isinstance(size, int) else 1 if not axis or str(size) in batches else _DYNAMIC_SIZE
        for axis, size in enumerate(x.shape or ())
    ]


def files_in(options: Sequence[str] | None) -> list[Path]:
    """The files that --input names."""
    return [_name_and_file(option)[1] for option in options or ()]


def _name_and_file(option: str) -> tuple[str, Path]:
    name, _, file = ("", "", option) if Path(option).exists() else option.rpartition("=")
    return name, Path(file).expanduser()


def _only_input(graph: Graph, option: str) -> str:
    """Of those that the outputs need: a model that was saved in training also takes labels."""
    inputs = Task(tuple(graph.outputs)).inputs or graph.inputs
    if len(inputs) != 1:
        names = quoted(x.name for x in inputs) or "none"
        raise FeedError(f"--input {option} needs a name, as in x={option}. The inputs are {names}.")
    return inputs[0].name


def _one_array(path: Path, name: str) -> Array:
    arrays = read_arrays(path)
    if name not in arrays and len(arrays) != 1:
        raise FeedError(f"{path} has no array named {name!r}, but {quoted(arrays)}.")
    return arrays[name] if name in arrays else next(iter(arrays.values()))
