"""Writing a graph to a file."""

import os
from pathlib import Path

from samediff.core.errors import ArgumentError
from samediff.facade.training import Training
from samediff.graph.inference import located


class Saving(Training):
    """The part of `SameDiff` that writes files."""

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        opset: int | None = None,
        external_data: bool | None = None,
        keep_signature: bool = True,
    ) -> None:
        """Write the graph in the format that the suffix names. A failure harms no older file.

        An ONNX file holds what `outputs` need, in inference mode. Its `opset` is by default the
        source file's, or else the lowest from 17 that holds the graph. With `external_data`, the
        default over 2 GB or if the source had it, weights go to `<path>.data`. Without
        `keep_signature`, inputs and outputs declare the graph's shapes and not the source file's.
        """
        with located(f"saving {os.fspath(path)}"):
            if Path(path).suffix.lower() != ".onnx":
                raise ArgumentError("the name must end in .onnx.")
            from samediff.formats.onnx.export.storing import export_onnx

            export_onnx(self, path, opset, external_data, keep_signature)
