"""`samediff run`"""

from __future__ import annotations

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from samediff.cli.arguments import (
    Backend,
    BackendOption,
    Bgr,
    Deviation,
    Inputs,
    Mean,
    Model,
    Outputs,
    Shapes,
    Size,
    Threads,
    TrustShapes,
    parsed_preprocessing,
)
from samediff.cli.feeds import feeds_from, files_in
from samediff.cli.models import load_model
from samediff.cli.targets import require_target
from samediff.cli.terminal import note, print_table, show, working
from samediff.core.dtypes import STRING, Array, is_float
from samediff.core.errors import ArgumentError
from samediff.core.text import printable
from samediff.core.types import MapType, TensorType, type_of
from samediff.facade.samediff import SameDiff
from samediff.formats.files import replacing
from samediff.training.classifiers.head import probabilities, recorded_classes

_MOST_EXAMPLES_SHOWN, _MOST_CLASSES_SHOWN, _MOST_MAPS_SHOWN = 20, 5, 6


def run(
    model: Model,
    inputs: Inputs = None,
    outputs: Outputs = None,
    save: Annotated[
        Path | None,
        typer.Option("--save", "-o", metavar="FILE", help="Write the outputs to .npz or .npy."),
    ] = None,
    shapes: Shapes = None,
    trust_shapes: TrustShapes = False,
    mean: Mean = None,
    std: Deviation = None,
    size: Size = None,
    is_bgr: Bgr = None,
    backend: BackendOption = Backend.compiled,
    threads: Threads = None,
) -> None:
    """Run a model, and show or save its outputs."""
    require_target(save, (".npz", ".npy"), [model, *files_in(inputs)])
    graph = load_model(model, outputs, shapes, trust_shapes, backend, threads)
    if save is not None:
        _require_room(
            save, sum(isinstance(y.type, TensorType | MapType) for y in set(graph.outputs)) or 1
        )
    given = parsed_preprocessing(mean, std, size, is_bgr)
    feeds = feeds_from(graph, inputs or [], given, may_guess=False)
    with working("Running"):
        results = graph.output(feeds)
    kinds = {y.name: y.type for y in graph.outputs if isinstance(y.type, MapType)}
    if save is not None:  # first, since whoever reads the rest may close the pipe
        _save(save, results | {name: _as_table(results[name], kinds[name]) for name in kinds})
        note(f"Wrote {save}")
    for name, value in results.items():
        if name in kinds:
            show(f"{printable(name)}: {kinds[name]}\n{_some_maps(value)}")
            continue
        kind = "list" if isinstance(value, list) else type_of(value, 0)
        with np.printoptions(precision=5, threshold=60, linewidth=100):
            show(f"{printable(name)}: {kind}\n{value}")
    if classes := recorded_classes(graph):
        _print_classes(graph, results, classes)


def _print_classes(graph: SameDiff, results: Mapping[str, Any], classes: Sequence[str]) -> None:
    for y in graph.outputs:
        scores = results[y.name]
        if np.ndim(scores) < 2 or scores.size != len(scores) * len(classes):
            continue
        print("Likeliest classes")
        rows = probabilities(y, scores.reshape(len(scores), -1)[:_MOST_EXAMPLES_SHOWN])
        print_table([i, *likeliest(classes, row)] for i, row in enumerate(rows))


def likeliest(classes: Sequence[str], shares: Array) -> list[str]:
    return [f"{classes[c]} {shares[c]:.1%}" for c in np.argsort(-shares)[:_MOST_CLASSES_SHOWN]]


def _some_maps(value: Any) -> str:
    maps = value if isinstance(value, list) else [value]
    lines = [printable(one) for one in maps[:_MOST_MAPS_SHOWN]]
    return "\n".join(lines + [f"and {len(maps) - len(lines)} more"] * (len(maps) > len(lines)))


def _as_table(value: Any, kind: MapType) -> Array:
    """A structured array, with a field for each key."""
    maps = value if isinstance(value, list) else [value]
    rows = _portable(np.array([[*one.values()] for one in maps], kind.dtype))
    fields = [(str(key), rows.dtype) for key in (maps[0] if maps else ())]
    return np.array([*map(tuple, rows)], fields)


def _save(path: Path, results: Mapping[str, Any]) -> None:
    arrays: dict[str, Array] = {}
    for name, value in results.items():
        if isinstance(value, list):
            arrays |= {f"{name}[{i}]": _portable(item) for i, item in enumerate(value)}
        elif value is not None:
            arrays[name] = _portable(value)
    _require_room(path, len(arrays))
    with replacing(path.expanduser()) as file:
        if path.suffix.lower() == ".npy":
            np.save(file, arrays.popitem()[1])
            return
        # np.savez takes names as keywords, and a tensor may be called "file".
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)


def _require_room(path: Path, count: int) -> None:
    if path.suffix.lower() == ".npy" and count != 1:
        raise ArgumentError(f"{path} holds one array, not {count}. Use .npz, or --output.")


def _portable(array: Array) -> Array:
    """In a type that NumPy reads back by itself, without pickle."""
    if array.dtype.kind == "V" and array.dtype.names is None:
        return array.astype(np.float32 if is_float(array.dtype) else np.int8)
    return array.astype(str) if array.dtype == STRING else array
