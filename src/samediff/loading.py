"""Opening a model file."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from samediff.backends.allocation import making_room_for
from samediff.backends.options import BackendName, Precision
from samediff.core.collector import collecting_seldom
from samediff.core.dtypes import Array
from samediff.core.errors import ArgumentError, FileError, OutOfMemoryError, SameDiffError
from samediff.core.limits import unpacking
from samediff.facade.samediff import SameDiff
from samediff.formats.nd4j.arrays import is_array_file, read_array
from samediff.formats.recognition import Format, read_start, recognise
from samediff.graph.graph import ShapeLike
from samediff.graph.seeds import global_generator_state, seeds_from

if TYPE_CHECKING:
    from onnx import ModelProto

    from samediff.formats.onnx.reading import Supply


def load(
    source: str | os.PathLike[str] | ModelProto,
    *,
    outputs: Sequence[str] | None = None,
    shapes: Mapping[str, ShapeLike] | None = None,
    trust_shapes: bool = False,
    signature: str | None = None,
    backend: BackendName = "compiled",
    threads: int | None = None,
    precision: Precision = "float32",
    device: str = "cpu",
) -> SameDiff:
    """The graph of an ONNX, TensorFlow, ND4J or .samediff file, or of a SavedModel folder.

    Weights from ONNX and TensorFlow are constants until `make_trainable`. `outputs` keeps only what
    those tensors need, and no training state. `shapes` replaces the shapes that inputs declare.
    Where it changes a size that the file fixes, the model is checked for whatever would then give
    wrong numbers; `trust_shapes` vouches for the change instead. `signature` chooses among those of
    a SavedModel.
    """
    graph = SameDiff(backend=backend, threads=threads, precision=precision, device=device)
    fill(
        graph,
        source,
        _checked_outputs(outputs),
        signature,
        shapes=_checked_shapes(shapes),
        trust_shapes=trust_shapes,
    )
    return graph


def fill(
    graph: SameDiff,
    source: str | os.PathLike[str] | ModelProto,
    outputs: Sequence[str] | None = None,
    signature: str | None = None,
    supply: Supply | None = None,
    seeds: Callable[[], bytes] = global_generator_state,
    **shaping: Any,
) -> None:
    """Read a model into an empty graph. `seeds` decides those that its random ops lack."""
    with making_room_for(graph), unpacking(), seeds_from(seeds), collecting_seldom():
        if _is_model_proto(source):
            _importer(Format.ONNX, signature, supply)(graph, source, outputs, **shaping)
        else:
            with _opening(source) as path:
                _importer(recognise(path), signature, supply)(graph, path, outputs, **shaping)


def load_array(source: str | os.PathLike[str]) -> Array:
    """The array in a .bin file that ND4J wrote with `Nd4j.write`."""
    with _opening(source) as path:
        if not is_array_file(read_start(path)):
            raise FileError("it is no ND4J array. For a .npy or .npz file, use numpy.load.")
        return read_array(path.read_bytes())


def _importer(format: Format, signature: str | None, supply: Supply | None) -> Any:
    """The function that fills a graph. Each format's libraries load on its first use."""
    if supply is not None and format is not Format.ONNX:
        raise ArgumentError("only an ONNX model has initializers to replace. Convert it first.")
    if format is Format.TENSORFLOW:
        from samediff.formats.tensorflow.importing import import_tensorflow

        return functools.partial(import_tensorflow, signature=signature)
    if signature is not None:
        raise ArgumentError("only a SavedModel has signatures. Use outputs= instead of signature=.")
    if format is Format.ONNX:
        from samediff.compiler.type_cache import TypesEntry
        from samediff.formats.onnx.importing import import_onnx

        return functools.partial(import_onnx, supply=supply, type_cache=TypesEntry)
    return SameDiff._load_nd4j if format is Format.ND4J else SameDiff._load_archive


@contextmanager
def _opening(source: object) -> Iterator[Path]:
    """`source` as a path. An error in the block is told which file it is about."""
    if (
        not isinstance(source, str | os.PathLike)
        or not (name := os.fsdecode(source))
        or "\0" in name
    ):
        raise ArgumentError(
            f"{source!r:.60} is no path. Pass the path of a file or folder, or an onnx.ModelProto."
        )
    try:
        yield Path(os.path.expanduser(name))
    except OSError as error:
        raise FileError(f"it cannot be read: {error.strerror or error}.", name) from None
    except RecursionError:
        raise FileError("its loops and branches nest too deeply, or it is damaged.", name) from None
    except SameDiffError as error:
        if not error.where.startswith((name, str(Path(name)))):
            error.where = f"{name}, {error.where}" if error.where else name
        raise
    except MemoryError:
        raise OutOfMemoryError(
            "there is not enough memory to read it. Check that it is the right file.", name
        ) from None


def _is_model_proto(source: object) -> bool:
    onnx = sys.modules.get("onnx")
    return onnx is not None and isinstance(source, onnx.ModelProto)


def _checked_outputs(outputs: Any) -> list[str] | None:
    if outputs is None:
        return None
    names = list(outputs) if np.iterable(outputs) and not isinstance(outputs, str) else [outputs]
    if not names or not all(isinstance(name, str) for name in names):
        raise ArgumentError(f"outputs cannot be {outputs!r:.60}. Use names, as in ['logits'].")
    return names


def _checked_shapes(shapes: Any) -> Mapping[str, ShapeLike]:
    if not isinstance(shapes, Mapping | None):
        raise ArgumentError(
            f"shapes cannot be {shapes!r:.60}. Map inputs to shapes, as in {{'x': ('batch', 3)}}."
        )
    return shapes or {}
