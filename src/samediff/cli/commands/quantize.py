"""`samediff quantize`"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from samediff.cli.arguments import (
    Backend,
    BackendOption,
    Bgr,
    Deviation,
    Mean,
    Shapes,
    Size,
    Threads,
    TrustShapes,
    parsed_preprocessing,
)
from samediff.cli.commands.evaluate import note_skipped, with_preprocessing
from samediff.cli.feeds import no_pictures_in
from samediff.cli.models import load_model
from samediff.cli.targets import MODEL_SUFFIXES, require_folder, require_target, save_model
from samediff.cli.terminal import counted, note, print_table, show, working
from samediff.core.errors import FeedError, SameDiffError
from samediff.facade.samediff import SameDiff
from samediff.graph.variable import SDVariable
from samediff.language.folder import ModelFolder
from samediff.language.tuning.data_files import is_text_file
from samediff.language.tuning.saving import require_no_other_model, save_folder
from samediff.training.classifiers.conventions import settled_for_tuning, settled_without_labels
from samediff.training.classifiers.datasets import Examples, read_examples, read_unlabelled
from samediff.training.classifiers.head import class_count
from samediff.training.classifiers.preprocessing import Given
from samediff.training.data import Data

if TYPE_CHECKING:
    from samediff.quantizing.report import Report

T = TypeVar("T")

_LAYERS_SHOWN = 5


def quantize(
    source: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A float model's file or, for text, its folder or hf://owner/name.",
        ),
    ],
    data: Annotated[
        Path,
        typer.Argument(
            metavar="DATA",
            help="Typical inputs: an .npz file, a folder of images, or .txt, .jsonl or .csv.",
        ),
    ],
    out: Annotated[
        Path,
        typer.Option("--out", "-o", metavar="OUT", help="The small file or, for text, folder."),
    ],
    bits: Annotated[
        int, typer.Option(metavar="8|4", help="8 for weights and activations, or 4 for weights.")
    ] = 8,
    mean: Mean = None,
    std: Deviation = None,
    size: Size = None,
    is_bgr: Bgr = None,
    shapes: Shapes = None,
    trust_shapes: TrustShapes = False,
    backend: BackendOption = Backend.compiled,
    threads: Threads = None,
) -> None:
    """Make a model smaller, with 8- or 4-bit weights that are fitted to typical inputs."""
    if bits not in (4, 8):
        raise typer.BadParameter(f"{bits} is neither 8 nor 4.", param_hint="--bits")
    folder = ModelFolder.at(source) if is_text_file(data) else None
    model = folder.graph_file if folder else Path(source)
    to_folder = folder if out.suffix.lower() not in MODEL_SUFFIXES else None
    if to_folder:
        require_folder(out, to_folder.root)
        require_no_other_model(out, to_folder)
    else:
        require_target(out, MODEL_SUFFIXES, [model, data])
    given = parsed_preprocessing(mean, std, size, is_bgr)
    graph = load_model(model, None, shapes, trust_shapes, backend, threads)
    inputs = _texts(graph, data, given, folder) if folder else _arrays(graph, data, given)
    small, report = graph._quantized(inputs, bits, _progress)
    with working(f"Writing {out}"):
        if to_folder:
            save_folder(small, to_folder, out)
        else:
            save_model(small, out, has_new_shapes=False)
    note(f"Wrote {out}")
    written = ModelFolder.at(out).graph_file if to_folder else out
    _print(report, _bytes_of(model), _bytes_of(written))


def _texts(graph: SameDiff, path: Path, given: Given, folder: ModelFolder) -> Data:
    from samediff.language.calibration import text_inputs

    if given:
        raise no_pictures_in(str(path))
    if all(x.is_differentiable for x in graph.inputs):
        raise FeedError(
            "it is read as text, but the model takes no tokens. Give numbers as an .npz file.",
            str(path),
        )
    with working(f"Reading {path}"):
        return text_inputs(path, folder, graph)


def _arrays(graph: SameDiff, path: Path, given: Given) -> Data:
    def settled(y: SDVariable, examples: Examples) -> Examples:
        """Labels are not needed, but they show best how the model's pixels are scaled."""
        labelled, guess = examples, examples.preprocessing
        assert guess is not None
        with contextlib.suppress(SameDiffError):
            labelled = read_examples(path, graph.inputs, given)
        if len(labelled.classes) > 1 and y.is_differentiable and class_count(y):
            return examples.preprocessed(settled_for_tuning(y, labelled).preprocessing or guess)
        pictures = next(x for x in examples.inputs.values() if x.preprocessing).source
        return examples.preprocessed(settled_without_labels(graph.outputs, pictures, guess))

    with working(f"Reading {path}"):
        examples = read_unlabelled(path, graph.inputs, given)
    if given and not examples.preprocessing:
        raise no_pictures_in(str(path))
    note(f"Data: {counted(len(examples), 'example')}")
    note_skipped(examples, path)
    return with_preprocessing(graph.outputs[0], examples, settled).inputs


def _progress(task: str, steps: Sequence[T]) -> Iterable[T]:
    """A bar at a terminal, and otherwise a line."""
    if not sys.stderr.isatty():
        note(task)
        return steps
    from rich import console, progress

    return progress.track(steps, task, console=console.Console(stderr=True))


def _bytes_of(model: Path) -> int:
    from samediff.formats.onnx.reading import data_files_of

    model = model.expanduser()
    files = model.rglob("*") if model.is_dir() else [model, *data_files_of(model)]
    return sum(file.stat().st_size for file in files if file.is_file())


def _print(report: Report, before: int, after: int) -> None:
    verdict, held_out = report.verdict, counted(report.held_out_examples, "held-out example")
    show(f"Fitted to {counted(report.calibration_examples, 'example')}. On {held_out}:")
    rows = [
        ("", "before", "after"),
        ("size", *(f"{count / 1e6:,.3f} MB" for count in (before, after))),
        ("time for a batch", *(f"{seconds * 1e3:,.2f} ms" for seconds in report.seconds)),
        (report.measure, "0", f"{verdict.error:.3g}"),
    ]
    if verdict.agreement is not None:
        rows.append(("same highest score", "100.0%", f"{verdict.agreement:.1%}"))
    if report.integer_share:
        rows.append(("multiply-adds in integers", "0%", f"{report.integer_share:.0%}"))
    print_table(rows)
    if costly := [layer for layer in report.layers[:_LAYERS_SHOWN] if layer.share]:
        show("The layers that cost most, with their estimated shares of the error:")
        print_table((f"{layer.share:4.0%}", layer.name, layer.form) for layer in costly)
