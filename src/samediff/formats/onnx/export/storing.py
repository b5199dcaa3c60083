"""Putting a model's arrays into its file, or into a data file beside it."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
from onnx import ModelProto, TensorProto, numpy_helper

from samediff.core.dtypes import STRING, Array
from samediff.core.errors import ArgumentError
from samediff.formats.files import replacing_together, sole_writer_of
from samediff.formats.onnx.export.data_files import DataFiles
from samediff.formats.onnx.export.model import to_model
from samediff.formats.onnx.large_weights import spliced
from samediff.formats.onnx.reading import raw_size
from samediff.formats.onnx.source import ModelSource, all_tensors, stored_number
from samediff.graph.graph import Graph

LARGEST_MESSAGE = onnx.checker.MAXIMUM_PROTOBUF
# Shape inference cannot read external data, so shapes and the like must stay in the model.
_LARGEST_INLINE = 1024
# Offsets that are multiples of this let a runtime map large tensors on any operating system.
_MAPPING_UNIT = 2**16


@dataclass(frozen=True)
class _Weight:
    """A hollow tensor and its array, which goes to the file without passing through a message."""

    tensor: TensorProto
    array: Array

    def __len__(self) -> int:
        return raw_size(self.tensor)

    def write_to(self, file: BinaryIO) -> None:
        if sys.byteorder == "little" and len(self) == self.array.nbytes:
            file.write(self.array.ravel().view(np.uint8).data)
        else:  # types that are narrower than a byte are packed
            file.write(numpy_helper.from_array(self.array).raw_data)


def export_onnx(
    graph: Graph,
    path: Path,
    opset: int | None = None,
    external_data: bool | None = None,
    keep_signature: bool = True,
) -> None:
    """`SameDiff.save` explains the options."""
    model, arrays = to_model(graph, opset, keep_signature)
    size = model.ByteSize() + sum(array.nbytes for array in arrays)
    if external_data is None:
        had_data_file = isinstance(graph.source, ModelSource) and bool(graph.source.external)
        external_data = had_data_file or size > LARGEST_MESSAGE
    elif not external_data and size > LARGEST_MESSAGE:
        raise ArgumentError(
            f"the model has {size / 2**30:.1f} GiB, and one ONNX file holds at most 2. "
            "Leave out external_data=False."
        )
    weights = _fill_small_tensors(model, arrays)
    with sole_writer_of(path):
        data_files = DataFiles(path)
        places = data_files.places() if external_data and weights else []
        older = sorted(data_files.of_old_model)
        with replacing_together(path) as drafts:
            if not places:
                _write_whole(drafts.of(path, as_private_as=older), model, weights)
            for place in places:
                file, data = drafts.of(path), drafts.of(place, as_private_as=[*older, path])
                for weight in weights:
                    _append(data, place.name, weight)
                file.write(model.SerializeToString())
        data_files.remove_replaced(kept=places[:1])


def _fill_small_tensors(model: ModelProto, arrays: Sequence[Array]) -> list[_Weight]:
    """Returns the others."""
    large = []
    for _, tensor in all_tensors(model.graph):
        if (number := stored_number(tensor)) is None:
            continue
        array = arrays[number]
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
        if array.nbytes > _LARGEST_INLINE and array.dtype != STRING:
            large.append(_Weight(tensor, array))
        else:
            contents = numpy_helper.from_array(array)
            contents.ClearField("dims")
            tensor.MergeFrom(contents)
    return large


def _write_whole(file: BinaryIO, model: ModelProto, weights: Sequence[_Weight]) -> None:
    mark = os.urandom(16)
    for number, weight in enumerate(weights):
        weight.tensor.raw_data = mark + b"%d" % number
    for piece in spliced(model, mark, lambda number: weights[int(number)]):
        if isinstance(piece, bytes):
            file.write(piece)
        else:
            piece.write_to(file)


def _append(file: BinaryIO, location: str, weight: _Weight) -> None:
    file.write(bytes(-file.tell() % (_MAPPING_UNIT if len(weight) > 2**21 else 64)))
    entries = {"location": location, "offset": file.tell(), "length": len(weight)}
    weight.write_to(file)
    weight.tensor.data_location = TensorProto.EXTERNAL
    weight.tensor.ClearField("external_data")
    for key, value in entries.items():
        weight.tensor.external_data.add(key=key, value=str(value))
