"""The zip itself: a versioned index in JSON, and the files of arrays that it points into."""

from __future__ import annotations

import json
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from samediff.core.dtypes import Array
from samediff.core.errors import FileError, SameDiffError, UnsupportedError
from samediff.formats.archive.arrays import ArrayReader, ArrayWriter
from samediff.formats.archive.graphs import (
    build_graph,
    gradients_record,
    graph_record,
    read_gradients,
)
from samediff.formats.recognition import ARCHIVE_INDEX
from samediff.formats.zips import open_zip
from samediff.graph.graph import Graph, ShapeLike
from samediff.transforms.named_gradients import NamedGradients

# Raised when an earlier release would misread a file. Every earlier version stays readable.
VERSION = 1


class Extras(NamedTuple):
    """What an archive keeps besides the graph."""

    run_number: int
    gradient_calls: list[NamedGradients]
    training: dict[str, Any]
    training_arrays: dict[str, Array]


def write_archive(file: BinaryIO, graph: Graph, extras: Extras) -> None:
    arrays = ArrayWriter()
    index = {
        "version": VERSION,
        "graph": graph_record(graph, arrays),
        "run_number": extras.run_number,
        "gradient_calls": [gradients_record(graph, call) for call in extras.gradient_calls],
        "training": extras.training,
        "training_arrays": {
            name: arrays.record(f"training/{name}", array)
            for name, array in extras.training_arrays.items()
        },
    }
    # A ZipInfo has a fixed date, so that equal graphs give equal files.
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(ARCHIVE_INDEX), json.dumps(index))
        for name, pieces in arrays.files():
            member = zipfile.ZipInfo(name)
            member.file_size = sum(map(len, pieces))  # which decides whether it needs ZIP64
            with archive.open(member, "w") as stream:
                for piece in pieces:
                    stream.write(piece)


def read_archive(
    graph: Graph,
    path: Path,
    outputs: Sequence[str] | None = None,
    shapes: Mapping[str, ShapeLike] | None = None,
    trust_shapes: bool = False,
) -> Extras:
    """Fill an empty `graph`. `samediff.load` explains the other arguments."""
    with open_zip(path) as archive, _reporting_damage():
        index = json.loads(archive.read(ARCHIVE_INDEX))
        if index["version"] > VERSION:
            raise UnsupportedError(
                f"it is in version {index['version']} of the format, and this release reads up to "
                f"version {VERSION}. Upgrade samediff."
            )
        arrays = ArrayReader(archive.read)
        build_graph(graph, index["graph"], arrays, outputs, shapes or {}, trust_shapes)
        run_number = int(index["run_number"]) % 2**62
        if outputs is not None:
            return Extras(run_number, [], {}, {})
        calls = [read_gradients(graph, record) for record in index["gradient_calls"]]
        state = {name: arrays.array(record) for name, record in index["training_arrays"].items()}
        return Extras(run_number, calls, dict(index["training"]), state)


@contextmanager
def _reporting_damage() -> Iterator[None]:
    """JSON of the wrong structure fails wherever it is used, in whichever way Python has for it."""
    try:
        yield
    except SameDiffError:
        raise
    except (
        ArithmeticError,
        AssertionError,
        AttributeError,
        LookupError,
        RecursionError,
        StopIteration,
        TypeError,
        ValueError,
    ) as error:
        raise FileError(
            f"its {ARCHIVE_INDEX} is damaged ({type(error).__name__}: {str(error)[:200]})."
        ) from error
