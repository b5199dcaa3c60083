"""What each rank runs in test_parallel.py, and one process too: python mpi_job.py FOLDER CASE."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from small_models import examples, regression, weights

import samediff as sd
from samediff.training.step import data_parallel

folder, case = Path(sys.argv[1]), sys.argv[2]
rank = int(os.environ.get("PMI_RANK", os.environ.get("OMPI_COMM_WORLD_RANK", 0)))
CONFIGS = {"mean": {}, "sum": {"summed": True}, "accumulated": {"accumulation": 2}}


def failing():
    yield examples(4)
    if rank == 1:
        raise OSError("the disk of rank 1 is gone")
    yield examples(4)


if case == "during":
    regression().fit(failing())
elif case == "before":
    regression().fit(list(failing()))
elif case == "between":
    (graph := regression()).fit(examples())
    graph.fit(list(failing()))
elif case == "exit":
    (graph := regression()).fit(examples())
    if rank == 1:
        sys.exit("the disk of rank 1 is gone")
    graph.fit(examples())
elif case in ("early", "abrupt", "quiet"):
    if rank == 1:
        print("the disk of rank 1 is gone", file=sys.stderr, flush=True)
        os._exit(3) if case == "abrupt" else sys.exit(3 if case == "early" else 0)
    regression().fit(examples())
elif case == "shares":
    regression().fit_batch({name: array[rank::2] for name, array in examples(8).items()})
elif case == "apart":
    subprocess.run([sys.executable, "-c", "import samediff"], check=True, close_fds=False)
    if rank == 0:
        regression(data_parallel=False).fit(examples())
    sys.exit()
elif case == "unlike":
    regression(dtype=["float32", "float64"][rank]).fit(examples())

data_parallel.LONGEST_MESSAGE = 7  # so that most weights take several
with contextlib.suppress(sd.NotFiniteError):  # a job that goes on from this still ends well
    regression().fit({name: array * np.nan for name, array in examples().items()})
results = {}
for name, config in CONFIGS.items():
    graph = regression("compiled", updater=sd.Sgd(0.02, momentum=0.5), clip_norm=9.0, **config)
    graph["w"].value += rank  # only the first rank's weights may count
    # Batches of 7, 7, 7 and 1: shards of 3 and 4, then an empty one.
    history = graph.fit(
        examples(22),
        epochs=2,
        batch_size=7,
        evaluations=sd.RegressionEvaluation(),
        listeners=sd.CheckpointListener(folder / name),
    )
    results[name] = np.concatenate([weights(graph), history["loss"], history["mae"]])
np.savez(folder / f"rank{rank}.npz", **results)
