"""`samediff bench`"""

import statistics
import time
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
    parsed_shapes,
)
from samediff.cli.feeds import feeds_from, files_in, made_up
from samediff.cli.targets import require_target
from samediff.cli.terminal import counted, note, print_table, show, working
from samediff.core.dtypes import Array
from samediff.graph.graph import Graph
from samediff.loading import load


def bench(
    model: Model,
    inputs: Inputs = None,
    outputs: Outputs = None,
    shapes: Shapes = None,
    trust_shapes: TrustShapes = False,
    runs: Annotated[int, typer.Option(min=1, help="How many runs to time.")] = 20,
    kernels: Annotated[bool, typer.Option("--kernels", help="Time each kernel too.")] = False,
    trace: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the kernels as a Chrome trace.")
    ] = None,
    threads: Threads = None,
) -> None:
    """Time a model. Inputs that are not given are made up."""
    require_target(trace, (), [model, *files_in(inputs)])
    with working(f"Loading {model}"):
        start = time.perf_counter()
        graph = load(
            model,
            outputs=outputs,
            shapes=parsed_shapes(shapes),
            trust_shapes=trust_shapes,
            threads=threads,
        )
        loading = time.perf_counter() - start
    feeds = feeds_from(graph, inputs or [])
    feeds |= {x.name: made_up(x) for x in graph.inputs if x.name not in feeds}
    with working("Compiling"):
        first = _seconds(graph, feeds)
    times = [_seconds(graph, feeds) for _ in range(runs)]  # with no spinner, which takes time
    figures = {
        "Loading": loading,
        "First run, with compilation": first,
        f"Median of {counted(runs, 'run')}": statistics.median(times),
        "Quickest": min(times),
    }
    print_table(((title, f"{seconds * 1e3:12,.3f} ms") for title, seconds in figures.items()), "")
    if kernels or trace is not None:
        plan = graph.explain(feeds)
        if kernels:
            show(f"\n{plan}")
        if trace is not None:
            plan.save_trace(trace)
            note(f"Wrote {trace}")


def _seconds(graph: Graph, feeds: dict[str, Array]) -> float:
    start = time.perf_counter()
    graph.output(feeds)
    return time.perf_counter() - start
