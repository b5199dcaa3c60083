"""`samediff view`"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from samediff.cli.arguments import (
    Inputs,
    Model,
    Outputs,
    Shapes,
    Threads,
    TrustShapes,
)
from samediff.cli.feeds import feeds_from, files_in, made_up
from samediff.cli.models import load_model
from samediff.cli.targets import require_target
from samediff.cli.terminal import note, working
from samediff.core.dtypes import Array
from samediff.core.errors import SameDiffError, quoted
from samediff.facade.samediff import SameDiff
from samediff.formats.files import replacing
from samediff.viewing.branches import branches_run
from samediff.viewing.page import Run, page


def view(
    model: Model,
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", metavar="FILE", help="By default, the model's name and .html."),
    ] = None,
    inputs: Inputs = None,
    outputs: Outputs = None,
    shapes: Shapes = None,
    trust_shapes: TrustShapes = False,
    timing: Annotated[
        bool, typer.Option(help="Run the model, to time its nodes. Missing inputs are made up.")
    ] = True,
    threads: Threads = None,
) -> None:
    """Draw a model as a web page that needs no network."""
    source = model.expanduser().absolute()
    out = (out or Path(f"{source.stem}.html")).expanduser()
    require_target(out, (".html", ".htm"), [model, *files_in(inputs)])
    graph = load_model(model, outputs, shapes, trust_shapes, threads=threads)
    given = feeds_from(graph, inputs or [])
    run, remark = _timed(graph, given) if timing else (None, "")
    with working("Drawing"), replacing(out) as file:
        file.write(page(graph, source.name, run, remark).encode())
    note(f"Wrote {out}")


def _timed(graph: SameDiff, given: Mapping[str, Array]) -> tuple[Run | None, str]:
    """A run, if the model can make one, and what the page is to say of it."""
    missing = [x for x in graph.inputs if x.name not in given]
    try:
        feeds = {x.name: made_up(x) for x in missing} | dict(given)
        with working("Compiling and timing"):
            ran = branches_run(graph, lambda names: graph.output(feeds, names))
            run = Run(feeds, graph.explain(feeds), ran)
    except (SameDiffError, MemoryError) as error:
        cause = error.reason if isinstance(error, SameDiffError) else "memory ran out."
        note(f"Warning: the page has no times, since the model did not run: {cause}")
        note("Give it inputs with --input, or their sizes with --shape.")
        return None, f"It has no times, since it did not run: {cause}"
    if missing and given:
        return run, f"Timed on the given inputs, and made-up {quoted(x.name for x in missing)}."
    return run, f"Timed on {'made-up' if missing else 'the given'} inputs."
