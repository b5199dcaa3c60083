"""`samediff saliency`"""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from samediff.cli.arguments import (
    Backend,
    BackendOption,
    Bgr,
    Deviation,
    Inputs,
    Mean,
    Model,
    Scores,
    Shapes,
    Size,
    Threads,
    TrustShapes,
    parsed_preprocessing,
)
from samediff.cli.commands.run import likeliest
from samediff.cli.feeds import feeds_from, files_in
from samediff.cli.models import load_model
from samediff.cli.targets import require_target
from samediff.cli.terminal import note, print_table, working
from samediff.core.errors import FeedError, quoted
from samediff.formats.files import replacing
from samediff.training.classifiers.batch_size import inputs_of
from samediff.training.classifiers.conventions import settled_without_labels
from samediff.training.classifiers.preprocessing import Preprocessing
from samediff.training.classifiers.saliency import saliency_of, scores_to_explain

_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}


def saliency(
    model: Model,
    image: Annotated[Path, typer.Argument(metavar="IMAGE", help="The picture to classify.")],
    out: Annotated[
        Path,
        typer.Option(
            "--out", "-o", metavar="OUT.png", help="A .png or .jpg picture; .npy for the numbers."
        ),
    ],
    wanted: Annotated[
        str | None,
        typer.Option("--class", metavar="NAME", help="A name or number; by default the likeliest."),
    ] = None,
    smooth: Annotated[
        int,
        typer.Option(
            min=0, metavar="N", help="Noisy copies to average over; 0 for the plain gradient."
        ),
    ] = 25,
    scores: Scores = None,
    mean: Mean = None,
    std: Deviation = None,
    size: Size = None,
    is_bgr: Bgr = None,
    shapes: Shapes = None,
    trust_shapes: TrustShapes = False,
    inputs: Inputs = None,
    backend: BackendOption = Backend.compiled,
    threads: Threads = None,
) -> None:
    """Show which pixels a classifier's answer depends on."""
    require_target(out, (*_FORMATS, ".npy"), [model, image, *files_in(inputs)])
    graph = load_model(model, [scores] if scores else None, shapes, trust_shapes, backend, threads)
    y, others = scores_to_explain(graph, scores), feeds_from(graph, inputs or [], may_guess=False)
    fed = graph.resolve(others)
    if len(free := [x for x in inputs_of(y) if x not in fed]) != 1:
        raise FeedError(
            f"the picture needs one input, but {quoted(x.name for x in free) or 'none'} are left. "
            "Feed all the others with --input NAME=FILE."
        )
    preprocessing = Preprocessing.of(free[0], parsed_preprocessing(mean, std, size, is_bgr))
    preprocessing = settled_without_labels([y], np.array([image], object), preprocessing)
    picture = preprocessing.batch([image])
    note(f"Preprocessing: {preprocessing}")
    with working("Differentiating"):
        found = saliency_of(y, free[0], picture, preprocessing, others, wanted, smooth)
    with replacing(out.expanduser()) as file:
        if out.suffix.lower() == ".npy":
            np.save(file, found.gradients)
        else:
            found.drawn_on(image).save(file, _FORMATS[out.suffix.lower()])
    note(f"Wrote {out}")
    rows = [
        ("Likeliest classes", "  ".join(likeliest(found.classes, found.probabilities))),
        ("Shown", f"{found.classes[found.chosen]} {found.probabilities[found.chosen]:.1%}"),
    ]
    print_table(rows, "")
