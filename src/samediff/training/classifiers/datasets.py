"""Labelled examples from an .npz file or a folder of images."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from samediff.core.dtypes import Array
from samediff.core.errors import FeedError, FileError, quoted
from samediff.graph.variable import SDVariable
from samediff.training.classifiers.array_files import read_arrays
from samediff.training.classifiers.folders import pictures_in, pictures_under
from samediff.training.classifiers.preprocessing import Given, Preprocessing, holds_pictures

_LABEL_KEYS = ("labels", "label", "y", "targets", "target")
_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}


@dataclass(frozen=True)
class Rows:
    """Some rows of an array or a list of files, which become a batch only when indexed."""

    source: Any
    chosen: Array
    preprocessing: Preprocessing | None

    @property
    def shape(self) -> tuple[int, ...]:
        rest = self.preprocessing.shape if self.preprocessing else self.source.shape[1:]
        return len(self.chosen), *rest

    def stored(self, rows: slice | Array) -> Any:
        return self.source[self.chosen[rows]]

    def __getitem__(self, rows: slice | Array) -> Array:
        found = self.stored(rows)
        return self.preprocessing.batch(found) if self.preprocessing else np.asarray(found)


@dataclass(frozen=True)
class Examples:
    """`labels` are positions in `classes`. `skipped` has the reason for each file left out."""

    inputs: dict[str, Rows]
    labels: Array
    classes: list[str]
    skipped: Mapping[Path, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def preprocessing(self) -> Preprocessing | None:
        return next((x.preprocessing for x in self.inputs.values() if x.preprocessing), None)

    def preprocessed(self, convention: Preprocessing) -> Examples:
        """With the mean and std of `convention`."""
        inputs = {
            name: replace(
                x, preprocessing=x.preprocessing and x.preprocessing.scaled_as(convention)
            )
            for name, x in self.inputs.items()
        }
        return replace(self, inputs=inputs)

    def subset(self, rows: Array) -> Examples:
        inputs = {name: replace(x, chosen=x.chosen[rows]) for name, x in self.inputs.items()}
        return replace(self, inputs=inputs, labels=self.labels[rows])

    def padded(self, multiple: int) -> Examples:
        """With the first examples repeated at the end, as needed to fill the last batch."""
        return self.subset(np.arange(len(self) + -len(self) % multiple) % len(self))

    def split(self, share: float, seed: int) -> tuple[Examples, Examples]:
        """Examples to train on, and that share of each class held out. No class is left empty."""
        rng, is_held = np.random.default_rng(seed), np.zeros(len(self), bool)
        for label in np.unique(self.labels):
            rows = rng.permutation(np.flatnonzero(self.labels == label))
            is_held[rows[: min(max(round(share * len(rows)), share > 0), len(rows) - 1)]] = True
        return self.subset(np.flatnonzero(~is_held)), self.subset(np.flatnonzero(is_held))


def read_examples(path: Path, inputs: Sequence[SDVariable], given: Given) -> Examples:
    """The examples for a model's `inputs`."""
    if not path.is_dir():
        return _from_arrays(path, inputs, given)
    _require_one(inputs)
    pictures, skipped = pictures_in(path)
    files = [file for found in pictures.values() for file in found]
    names = [name for name, found in pictures.items() for _ in found]
    # Numbered classes keep their numbers, as a head that is kept counts them.
    classes = sorted(sorted(set(names)), key=int if all(map(str.isdecimal, names)) else None)
    is_nested = all(len(file.relative_to(path).parts) > 2 for file in files)
    if is_nested and {name.lower() for name in classes} <= _SPLIT_NAMES:
        part = next((name for name in classes if name.lower().startswith("train")), classes[0])
        raise FileError(
            f"its subfolders {quoted(classes)} are parts of a data set, not classes. "
            f"Name one of them, such as {path / part}.",
            str(path),
        )
    numbers = {name: number for number, name in enumerate(classes)}
    rows = Rows(np.array(files, object), np.arange(len(files)), Preprocessing.of(inputs[0], given))
    return Examples({inputs[0].name: rows}, np.array([numbers[n] for n in names]), classes, skipped)


def read_unlabelled(path: Path, inputs: Sequence[SDVariable], given: Given) -> Examples:
    """As `read_examples`, but all are of one class, and pictures may lie anywhere in a folder."""
    skipped: dict[Path, str] = {}
    if path.is_dir():
        _require_one(inputs)
        files, skipped = pictures_under(path)
        steps = Preprocessing.of(inputs[0], given)
        columns = {inputs[0].name: Rows(np.array(files, object), np.arange(len(files)), steps)}
    else:
        arrays = read_arrays(path)
        others = [array for key, array in arrays.items() if key not in (*_LABEL_KEYS, "classes")]
        fed = {x: arrays[x.name] for x in inputs if x.name in arrays}
        if len(inputs) == len(others) == 1 and not fed:
            fed = {inputs[0]: others[0]}
        if len(fed) < len(inputs):
            needed = quoted(x.name for x in inputs)
            raise FileError(f"it holds {quoted(arrays)}, but the model needs {needed}.", str(path))
        if len(lengths := {array.shape[:1] for array in fed.values()}) != 1 or () in lengths:
            found = ", ".join(f"{x.name!r} is {list(array.shape)}" for x, array in fed.items())
            raise FileError(f"each array needs a row for each example, but {found}.", str(path))
        columns = {x.name: _rows_of(x, array, given) for x, array in fed.items()}
    count = len(columns[inputs[0].name].chosen)
    return Examples(columns, np.zeros(count, np.int64), [""], skipped)


def _require_one(inputs: Sequence[SDVariable]) -> None:
    if len(inputs) != 1:
        raise FeedError(
            "a folder of images feeds one input, but the model has "
            f"{quoted(x.name for x in inputs)}. Use an .npz file with an array for each."
        )


def _rows_of(x: SDVariable, array: Array, given: Given) -> Rows:
    steps = Preprocessing.of(x, given) if holds_pictures(array, x, given) else None
    return Rows(steps.pictures_in(array) if steps else array, np.arange(len(array)), steps)


def _from_arrays(path: Path, inputs: Sequence[SDVariable], given: Given) -> Examples:
    arrays = read_arrays(path)
    keys, names = quoted(arrays), arrays.pop("classes", None)
    fed = {x: arrays.pop(x.name) for x in inputs if x.name in arrays}
    label_key = next((key for key in _LABEL_KEYS if key in arrays), None)
    if label_key is None and len(fed) == len(inputs) and len(arrays) == 1:
        label_key = next(iter(arrays))
    labels = arrays.pop(label_key or "", None)
    if len(inputs) == len(arrays) == 1 and not fed:
        fed = {inputs[0]: arrays.popitem()[1]}
    if labels is None or len(fed) < len(inputs):
        raise FileError(
            f"it holds {keys}, but needs {quoted(x.name for x in inputs)} and 'labels'.", str(path)
        )
    numbers, classes = _numbered(np.asarray(labels), names, path)
    columns = {}
    for x, array in fed.items():
        if array.shape[:1] != numbers.shape:
            raise FileError(
                f"it has {len(numbers)} labels, but {x.name!r} is {list(array.shape)}.", str(path)
            )
        columns[x.name] = _rows_of(x, array, given)
    return Examples(columns, numbers, classes)


def _numbered(labels: Array, names: Array | None, path: Path) -> tuple[Array, list[str]]:
    """Class numbers and names, from numbers, one-hot rows or strings."""
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim == 2 and labels.dtype.kind in "biuf" and np.allclose(labels.sum(axis=1), 1):
        names = np.arange(labels.shape[1]) if names is None else names
        labels = labels.argmax(axis=1)
    if labels.ndim == 1 and labels.dtype.kind in "US" and labels.size:
        found, numbers = np.unique(labels.astype(str), return_inverse=True)
        return numbers, found.tolist()
    if labels.ndim != 1 or not labels.size or (labels < 0).any() or (labels * 1 % 1 != 0).any():
        raise FileError(
            f"its labels ({labels.dtype}{list(labels.shape)}) must be one for each example: "
            "class numbers from 0, one-hot rows, or strings.",
            str(path),
        )
    count = int(labels.max()) + 1
    classes = list(map(str, range(count))) if names is None else names.astype(str).ravel().tolist()
    if count > len(classes):
        raise FileError(f"it has the label {count - 1}, but {len(classes)} 'classes'.", str(path))
    return labels.astype(np.int64), classes
