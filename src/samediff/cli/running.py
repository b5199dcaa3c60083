"""`samediff run`"""

from __future__ import annotations

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from samediff.cli.terminal import (
    Backend,
    BackendOption,
    Deviation,
    Inputs,
    Mean,
    Model,
    Outputs,
    Shapes,
    Size,
    Threads,
    note,
    parsed_numbers,
    parsed_shapes,
    print_table,
)
from samediff.core.dtypes import STRING, Array, is_float
from samediff.core.errors import ArgumentError, FeedError, quoted
from samediff.core.types import type_of
from samediff.facade.samediff import SameDiff
from samediff.formats.files import replacing
from samediff.loading import load, load_array
from samediff.training.classifiers.batching import baked_batch_size
from samediff.training.classifiers.datasets import read_arrays
from samediff.training.classifiers.head import logits_behind, recorded_classes
from samediff.training.classifiers.pictures import Preprocessing, is_picture_file

_MOST_EXAMPLES_SHOWN, _MOST_CLASSES_SHOWN = 20, 5


def run(
    model: Model,
    inputs: Inputs = None,
    outputs: Outputs = None,
    save: Annotated[
        Path | None,
        typer.Option("--save", "-o", metavar="FILE", help="Write the outputs to .npz or .npy."),
    ] = None,
    shapes: Shapes = None,
    mean: Mean = None,
    std: Deviation = None,
    size: Size = None,
    backend: BackendOption = Backend.compiled,
    threads: Threads = None,
) -> None:
    """Run a model, and show or save its outputs."""
    if save is not None and save.suffix not in (".npz", ".npy"):
        raise ArgumentError(f"--save cannot be {save}. Use a name that ends in .npz or .npy.")
    declared = parsed_shapes(shapes)
    graph = load(model, outputs=outputs, shapes=declared, backend=backend.value, threads=threads)
    overrides = [parsed_numbers(*o) for o in (("--mean", mean), ("--std", std), ("--size", size))]
    results = graph.output(feeds_from(graph, inputs or [], overrides))
    for name, value in results.items():
        print(f"{name}: {type_of(value, 0) if isinstance(value, np.ndarray) else 'list'}")
        with np.printoptions(precision=5, threshold=60, linewidth=100):
            print(value)
    if classes := recorded_classes(graph):
        _print_classes(graph, results, classes)
    if save is not None:
        _save(save, results)
        note(f"Wrote {save}")


def feeds_from(
    graph: SameDiff, options: Sequence[str], overrides: Sequence[Any] = ()
) -> dict[str, Array]:
    """The arrays that --input names. `overrides` are the mean, deviation and size of pictures."""
    feeds: dict[str, Array] = {}
    for option in options:
        name, _, file = ("", "", option) if Path(option).exists() else option.rpartition("=")
        path = Path(file).expanduser()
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


def _only_input(graph: SameDiff, option: str) -> str:
    if len(graph.inputs) != 1:
        names = quoted(x.name for x in graph.inputs) or "none"
        raise FeedError(f"--input {option} needs a name, as in x={option}. The inputs are {names}.")
    return graph.inputs[0].name


def _one_array(path: Path, name: str) -> Array:
    arrays = read_arrays(path)
    if name not in arrays and len(arrays) != 1:
        raise FeedError(f"{path} has no array named {name!r}, but {quoted(arrays)}.")
    return arrays[name] if name in arrays else next(iter(arrays.values()))


def _print_classes(graph: SameDiff, results: Mapping[str, Any], classes: Sequence[str]) -> None:
    for y in graph.outputs:
        scores = results[y.name]
        if np.ndim(scores) < 2 or scores.size != len(scores) * len(classes):
            continue
        scores = scores.reshape(len(scores), -1)[:_MOST_EXAMPLES_SHOWN].astype(np.float64)
        if logits_behind(y) is y or scores.min(initial=0) < 0:
            scores = np.exp(scores - scores.max(axis=1, keepdims=True))
        print("Likeliest classes")
        print_table(
            [i, *(f"{classes[c]} {row[c]:.1%}" for c in np.argsort(-row)[:_MOST_CLASSES_SHOWN])]
            for i, row in enumerate(scores / scores.sum(axis=1, keepdims=True))
        )


def _save(path: Path, results: Mapping[str, Any]) -> None:
    arrays: dict[str, Array] = {}
    for name, value in results.items():
        if isinstance(value, list):
            arrays |= {f"{name}[{i}]": _portable(item) for i, item in enumerate(value)}
        elif value is not None:
            arrays[name] = _portable(value)
    if path.suffix == ".npy" and len(arrays) != 1:
        raise ArgumentError(f"{path} holds one array, not {len(arrays)}. Use .npz, or --output.")
    with replacing(path) as file:
        if path.suffix == ".npy":
            np.save(file, arrays.popitem()[1])
            return
        # np.savez takes names as keywords, and a tensor may be called "file".
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)


def _portable(array: Array) -> Array:
    """In a type that NumPy reads back by itself, without pickle."""
    if array.dtype.kind == "V":
        return array.astype(np.float32 if is_float(array.dtype) else np.int8)
    return array.astype(str) if array.dtype == STRING else array
