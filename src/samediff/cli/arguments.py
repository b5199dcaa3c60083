"""The arguments that commands share, and what their text means."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import Annotated

import typer

from samediff.core.errors import ArgumentError
from samediff.training.classifiers.preprocessing import Given


class Backend(enum.StrEnum):
    compiled = "compiled"
    reference = "reference"


Model = Annotated[
    Path,
    typer.Argument(
        metavar="MODEL", help="An .onnx, .pb, .fb or .samediff file, or a SavedModel folder."
    ),
]
DataSet = Annotated[
    Path,
    typer.Argument(metavar="DATA", help="An .npz file, or a folder with one of images per class."),
]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        "-i",
        metavar="NAME=FILE",
        help="An .npy file or an image; a model's only input needs no name. An .npz file "
        "feeds all that it names. Repeatable.",
    ),
]
Outputs = Annotated[
    list[str] | None,
    typer.Option("--output", metavar="NAME", help="A tensor to use as an output. Repeatable."),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape", metavar="NAME=SIZES", help="An input's shape, as in x=batch,3,224,224."
    ),
]
TrustShapes = Annotated[
    bool,
    typer.Option("--trust-shapes", help="Vouch for a --shape that would otherwise be refused."),
]
Scores = Annotated[
    str | None,
    typer.Option("--scores", metavar="NAME", help="The class scores, among several outputs."),
]
BackendOption = Annotated[Backend, typer.Option(help="Machine code, or NumPy.")]
Threads = Annotated[int | None, typer.Option(min=1, help="By default, one for each core.")]
BatchSize = Annotated[int, typer.Option(min=1, help="Examples in a batch.")]
Mean = Annotated[
    str | None,
    typer.Option(metavar="R,G,B", help="Subtracted from pixels, which run from 0 to 1."),
]
Deviation = Annotated[
    str | None,
    typer.Option("--std", metavar="R,G,B", help="Divides them next; 1/255 gives 0 to 255."),
]
Bgr = Annotated[
    bool | None, typer.Option("--bgr/--rgb", help="The order of the model's colour channels.")
]
Size = Annotated[
    str | None, typer.Option(metavar="H,W", help="The size that images are scaled and cropped to.")
]


def parsed_shapes(options: Sequence[str] | None) -> dict[str, list[int | str | None]]:
    shapes = {}
    for option in options or ():
        name, separator, text = option.rpartition("=")
        if not (name and separator):
            raise ArgumentError(f"--shape cannot be {option!r}. Write it as x=batch,3,224,224.")
        shapes[name] = [_size(size.strip()) for size in text.strip("[]()").split(",") if size]
    return shapes


def _size(text: str) -> int | str | None:
    return None if text == "?" else int(text) if text.removeprefix("-").isdecimal() else text


def parsed_preprocessing(
    mean: str | None, std: str | None, size: str | None, is_bgr: bool | None
) -> Given:
    return Given(_numbers("--mean", mean), _numbers("--std", std), _numbers("--size", size), is_bgr)


def _numbers(option: str, text: str | None) -> tuple[float, ...] | None:
    if text is None:
        return None
    try:
        words = text.replace("x", ",").replace(",", " ").split()
        return tuple(float(Fraction(word)) for word in words)
    except (ArithmeticError, ValueError):
        raise ArgumentError(f"{option} cannot be {text!r}. Use numbers between commas.") from None
