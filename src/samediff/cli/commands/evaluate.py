"""`samediff evaluate`"""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from samediff.cli.arguments import (
    Backend,
    BackendOption,
    BatchSize,
    Bgr,
    DataSet,
    Deviation,
    Mean,
    Model,
    Scores,
    Shapes,
    Size,
    Threads,
    TrustShapes,
    parsed_preprocessing,
)
from samediff.cli.feeds import no_pictures_in
from samediff.cli.models import load_model
from samediff.cli.terminal import counted, note, show, working
from samediff.core.errors import FeedError, UnknownNameError
from samediff.graph.variable import SDVariable
from samediff.language.folder import ModelFolder
from samediff.language.tuning.classifier import labelled_texts
from samediff.language.tuning.data_files import is_text_file
from samediff.training.classifiers.batch_size import inputs_of, judged
from samediff.training.classifiers.conventions import settled_for_scoring
from samediff.training.classifiers.datasets import Examples, read_examples
from samediff.training.classifiers.head import class_count, class_scores, recorded_classes
from samediff.training.classifiers.preprocessing import Given

_MOST_REASONS_SHOWN = 5


def evaluate(
    model: Model,
    data: DataSet,
    scores: Scores = None,
    mean: Mean = None,
    std: Deviation = None,
    size: Size = None,
    is_bgr: Bgr = None,
    shapes: Shapes = None,
    trust_shapes: TrustShapes = False,
    batch_size: BatchSize = 32,
    as_json: Annotated[bool, typer.Option("--json", help="Print the metrics as JSON.")] = False,
    backend: BackendOption = Backend.compiled,
    threads: Threads = None,
) -> None:
    """Measure a classifier on labelled data."""
    model = ModelFolder.at(model).graph_file if is_text_file(data) else model
    graph = load_model(model, [scores] if scores else None, shapes, trust_shapes, backend, threads)
    y = class_scores(graph, scores)
    examples = examples_for(y, data, parsed_preprocessing(mean, std, size, is_bgr), model)
    examples = _in_classes_of(y, examples)
    if not is_text_file(data):
        examples = with_preprocessing(y, examples, settled_for_scoring)
    with working("Evaluating"):
        evaluation = judged(y, examples, examples.classes, batch_size)
    if as_json:
        metrics = {k: None if math.isnan(v) else v for k, v in evaluation.metrics().items()}
        print(json.dumps({"examples": len(examples), **metrics}))
    else:
        show(evaluation.stats())


def examples_for(
    scores: SDVariable, path: Path, given: Given, model: Path, max_length: int | None = None
) -> Examples:
    """Read a data set for a model, and say what was found."""
    with working(f"Reading {path}"):
        if is_text_file(path):
            examples = labelled_texts(path, ModelFolder.at(model), inputs_of(scores), max_length)
        else:
            examples = read_examples(path, inputs_of(scores), given)
    if given and not examples.preprocessing:
        raise no_pictures_in(str(path))
    note(f"Data: {counted(len(examples), 'example')} in {counted(len(examples.classes), 'class')}")
    note_skipped(examples, path)
    return examples


def note_skipped(examples: Examples, path: Path) -> None:
    if skipped := examples.skipped:
        note(f"Skipped {counted(len(skipped), 'file')} that cannot be used, such as")
        one_for_each_reason = {reason: file for file, reason in reversed([*skipped.items()])}
        for reason, file in [*one_for_each_reason.items()][:_MOST_REASONS_SHOWN]:
            note(f"  {file.relative_to(path)}: {reason}")


def with_preprocessing(
    scores: SDVariable, examples: Examples, settle: Callable[[SDVariable, Examples], Examples]
) -> Examples:
    """Settle a mean and std that are only assumed, and say what the model is fed."""
    if examples.preprocessing and examples.preprocessing.candidates:
        note("The model records no mean and std, so the usual ones are tried on a sample")
        with working("Trying them"):
            examples = settle(scores, examples)
    note(f"Preprocessing: {examples.preprocessing or 'none; the arrays are fed as they are'}")
    return examples


def _in_classes_of(scores: SDVariable, examples: Examples) -> Examples:
    """The examples, with their labels counted as the model counts its classes."""
    count, names = class_count(scores), examples.classes
    classes = recorded_classes(scores.graph)
    if classes is None or len(classes) != count:
        classes = list(map(str, range(count)))
        if not set(names) <= set(classes) and len(names) == count:
            note("The model names no classes, so they are taken in the data's order.")
            classes = names
    if set(names) <= set(classes):
        positions = [classes.index(name) for name in names]
    elif all(name.isdecimal() and int(name) < count for name in names):
        positions = list(map(int, names))
    elif recorded_classes(scores.graph):
        raise UnknownNameError.among("class of the model", min(set(names) - set(classes)), classes)
    else:
        raise FeedError(
            f"the data has {len(names)} classes, but the model has {count} and names none. "
            f"Label the data with class numbers from 0 to {count - 1}, or run `samediff finetune`."
        )
    labels = np.array(positions)[examples.labels]
    return dataclasses.replace(examples, labels=labels, classes=classes)
