"""Opening a model file."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from samediff.backends.options import BackendName, Precision
from samediff.facade.samediff import SameDiff
from samediff.graph.graph import ShapeLike

if TYPE_CHECKING:
    from onnx import ModelProto


def load(
    source: str | os.PathLike[str] | ModelProto,
    *,
    outputs: Sequence[str] | None = None,
    shapes: Mapping[str, ShapeLike] | None = None,
    backend: BackendName = "compiled",
    threads: int | None = None,
    precision: Precision = "float32",
    device: str = "cpu",
) -> SameDiff:
    """The graph of a model file. Its weights are constants until `make_trainable`.

    `outputs` keeps only what those tensors need. `shapes` replaces the shapes that inputs declare.
    """
    from samediff.formats.onnx.importing import import_onnx

    graph = SameDiff(backend=backend, threads=threads, precision=precision, device=device)
    import_onnx(graph, source, outputs=outputs, shapes=shapes)
    return graph
