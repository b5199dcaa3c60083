"""How a training step scales: over two MPI ranks, and to ten times the batch. Prints a table."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

from benchmarks import THREADS, engines
from benchmarks.measuring import apart, peak_megabytes, print_row
from benchmarks.workload import noise
from benchmarks.workloads import WORKLOADS, Training

_STEPS = 6
_FIRST_TIMED = 2


class Run(NamedTuple):
    batch: int
    ranks: int = 1
    threads: int = THREADS
    recompute: bool = False


def runs_for(question, batch):
    if question == "ranks":
        return [Run(size, ranks, threads=1) for size in (batch, 2 * batch) for ranks in (1, 2)]
    return [Run(size, recompute=r) for size in (batch, 10 * batch) for r in (False, True)]


def train(name, path, run):
    """What each rank does. Its figures go to a file, since the ranks share one output."""
    import samediff

    workload, graph = WORKLOADS[f"train/{name}"], samediff.load(path, threads=run.threads)
    shapes = {"x": workload.shape, "target": workload.target_shape}
    feeds = {key: noise((run.batch, *shape[1:])) for key, shape in shapes.items()}
    graph.make_trainable()
    error = graph.outputs[0] - graph.placeholder("target", ("batch", *workload.target_shape[1:]))
    graph.training_config = samediff.TrainingConfig(
        (error * error).mean(), samediff.Adam(engines.RATE), recompute=run.recompute
    )
    losses, ends = zip(*((graph.fit_batch(feeds), time.perf_counter()) for _ in range(_STEPS)))
    seconds = median(np.diff(ends)[_FIRST_TIMED - 1 :])
    with open(f"{path}.figures", "a") as file:
        print(json.dumps([seconds, peak_megabytes(), losses]), file=file)


def measure(name, path, run):
    """The slowest rank's seconds for a step, its peak megabytes, and the losses."""
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
    launcher = [mpiexec, "-n", str(run.ranks)] if run.ranks > 1 else []
    program = f"from benchmarks.scaling import Run, train; train({name!r}, {path!r}, {run!r})"
    subprocess.run([*launcher, sys.executable, "-c", program], check=True)
    figures = Path(f"{path}.figures")
    lines = figures.read_text().splitlines()
    figures.unlink()
    return max(map(json.loads, lines))


def main():
    names = [
        key.removeprefix("train/") for key, work in WORKLOADS.items() if type(work) is Training
    ]
    parser = argparse.ArgumentParser("python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("question", choices=["ranks", "batch"], help="ranks needs samediff[mpi]")
    parser.add_argument("network", nargs="?", default="resnet", choices=names)
    parser.add_argument("--batch", type=int, default=16, help="the smaller of the two sizes")
    parser.add_argument("--rounds", type=int, default=3, help="turns for each row")
    options, expected = parser.parse_args(), {}
    if min(options.batch, options.rounds) < 1:
        parser.error("--batch and --rounds must be 1 or more.")
    found = {run: [] for run in runs_for(options.question, options.batch)}
    with tempfile.TemporaryDirectory() as folder:
        path, workload = str(Path(folder, "model.onnx")), WORKLOADS[f"train/{options.network}"]
        apart(partial(workload.prepare, path, open_batch=True))
        for run in list(found) * options.rounds:
            seconds, megabytes, losses = measure(options.network, path, run)
            if not np.allclose(losses, expected.setdefault(run.batch, losses), rtol=1e-3):
                sys.exit(f"{run} has the losses {losses}, not {expected[run.batch]}.")
            found[run].append((seconds, f"{megabytes:.0f}" if megabytes else ""))
    print_row(["Batch", "Ranks", "Threads", "Recompute", "ms", "Examples a second", "MB a rank"])
    print_row(["---:"] * 7)
    for run, (seconds, megabytes) in zip(found, map(min, found.values())):
        print_row([*map(str, run), f"{seconds * 1e3:.0f}", f"{run.batch / seconds:.1f}", megabytes])


if __name__ == "__main__":
    main()
