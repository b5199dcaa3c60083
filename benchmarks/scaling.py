"""How a training step scales: over two MPI ranks, and to ten times the batch."""

import json
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

from benchmarks import THREADS, engines
from benchmarks.measuring import peak_megabytes
from benchmarks.racing import prepared, row
from benchmarks.whole_networks import Training
from benchmarks.workload import noise

_STEPS = 6
_FIRST_TIMED = 2


class Run(NamedTuple):
    batch: int
    ranks: int = 1
    threads: int = THREADS
    recompute: bool = False


class AnyBatch(Training):
    def prepare(self, path):
        super().prepare(path, dynamic_batch=True)


def train(workload, path, run):
    """What each rank does. Its figures go to a file, since the ranks share one output."""
    import samediff

    graph = samediff.load(path, threads=run.threads)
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


def measure(workload, path, run):
    """The slowest rank's seconds for a step, its peak megabytes, and the losses."""
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
    launcher = [mpiexec, "-n", str(run.ranks)] if run.ranks > 1 else []
    program = f"from benchmarks.scaling import *; train({workload!r}, {path!r}, {run!r})"
    subprocess.run([*launcher, sys.executable, "-c", program], check=True)
    figures = Path(f"{path}.figures")
    lines = figures.read_text().splitlines()
    figures.unlink()
    return max(map(json.loads, lines))


@dataclass
class Scaling:
    """A table of samediff alone, which trains one network in several ways."""

    workloads: dict
    runs: list[Run]

    def lines(self, group, names, options):
        (name,), expected, found = names, {}, {run: [] for run in self.runs}
        workload = self.workloads[name]
        path = prepared(f"{group}/{name}", workload)
        for run in self.runs * options.rounds:
            seconds, megabytes, losses = measure(workload, path, run)
            wanted = expected.setdefault(run.batch, losses)
            assert np.allclose(losses, wanted, 1e-3), f"{run} has the losses {losses}, not {wanted}"
            found[run].append((seconds, f"{megabytes:.0f}" if megabytes else ""))
        yield row("Batch", "Ranks", "Threads", "Recompute", "ms", "Examples a second", "MB a rank")
        yield row(*["---:"] * 7)
        for run, (seconds, megabytes) in zip(found, map(min, found.values())):
            yield row(*run, f"{seconds * 1e3:.0f}", f"{run.batch / seconds:.1f}", megabytes)
