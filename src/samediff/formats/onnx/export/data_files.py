"""Which file a model's data go to, so that no other model loses its own."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from samediff.core.errors import FileError
from samediff.formats.onnx.reading import data_files_of


class DataFiles:
    """The data files around the model at `path`, as they are before it is replaced.

    A model that was renamed or copied still reads the data file of its old name.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        name = re.compile(re.escape(path.name) + r"(\.\d+|(?P<interim>\.samediff-\w+))?\.data")
        try:
            matches = [
                match for entry in os.listdir(path.parent) if (match := name.fullmatch(entry))
            ]
        except OSError:  # a folder may let one write but not list
            matches = []
        named = {path.with_name(match[0]): bool(match["interim"]) for match in matches}
        self.of_old_model = data_files_of(path) if named else set()
        self._of_others = _read_by_others(path, named)
        self._replaced = [
            file
            for file, is_interim in named.items()
            if (is_interim or _real(file) in self.of_old_model)
            and _real(file) not in self._of_others
        ]

    def places(self) -> list[Path]:
        """Where the data stay, and then the place that they take meanwhile, if they need one.

        No rename replaces two files, so an older model first gives way to one with interim data.
        Those are a copy, since `onnx.load` refuses a data file that has a second hard link.
        """
        endings = itertools.chain([""], (f".{number}" for number in itertools.count(1)))
        files = (Path(f"{self._path}{ending}.data") for ending in endings)
        data = next(file for file in files if _real(file) not in self._of_others)
        _require_within_reach(data, self._path)
        interim = Path(f"{self._path}.samediff-{os.urandom(4).hex()}.data")
        if _real(data) not in self.of_old_model:
            return [data]
        self._replaced.append(interim)
        return [data, interim]

    def remove_replaced(self, kept: Iterable[Path]) -> None:
        """Once the new model is in place, the weights of the old one must not lie around."""
        for file in set(self._replaced).difference(kept):
            with suppress(OSError):
                file.unlink()


def _read_by_others(model: Path, files: Iterable[Path]) -> set[Path]:
    """The data files of the models, other than `model`, that lie beside one of `files`."""
    folders = {folder for file in files for folder in (_real(file.parent), _real(file).parent)}
    others = (other for folder in folders for other in folder.glob("*"))
    own = _real(model)
    return {file for other in others if _real(other) != own for file in data_files_of(other)}


def _require_within_reach(data: Path, model: Path) -> None:
    # The model is written through its link, and must find its data from either end of that.
    if _real(_real(model).with_name(data.name)) != _real(data):
        raise FileError(
            f"it is a link to {str(_real(model))!r}, which would be parted from its data. "
            "Save to that path, or remove the link."
        )
    if data.name.encode(errors="replace").decode() != data.name:
        raise FileError("a model can name its data file only in UTF-8. Choose another name.")


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))
