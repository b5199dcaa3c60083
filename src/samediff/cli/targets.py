"""The files that a command writes."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from samediff.core.errors import ArgumentError, FileError
from samediff.facade.samediff import SameDiff

MODEL_SUFFIXES = ".onnx", ".samediff"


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


def require_folder(path: Path, source: Path) -> Path:
    """As `require_target`, for a folder that will be like `source`. Returns a path with a name."""
    target = Path(os.path.abspath(path.expanduser()))
    if path.suffix.lower() in MODEL_SUFFIXES:
        raise ArgumentError("name a folder, which will hold the tokenizer too.", str(path))
    if target.exists():
        if not target.is_dir():
            raise FileError("it is a file. Name a folder.", str(path))
        if target.samefile(source):
            raise FileError("it holds the model, which would be lost. Name another.", str(path))
        require_target(target / "model.onnx")
    return path if path.name not in ("", "..") else target


def save_model(graph: SameDiff, path: Path, has_new_shapes: bool, opset: int | None = None) -> None:
    """An ONNX file declares the shapes that its source did, unless the command has changed them."""
    is_onnx = path.suffix.lower() == ".onnx"
    graph.save(path, opset=opset, keep_signature=not (has_new_shapes and is_onnx))
