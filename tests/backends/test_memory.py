"""Memory is flat, however long a process serves."""

import gc
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from backends.support import W, batch, in_own_process

import samediff
from samediff.compiler.llvm import linking
from samediff.compiler.llvm.linking import compiled_count

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20


@in_own_process
def test_memory_is_flat_over_thousands_of_runs_with_hundreds_of_shapes():
    graph = samediff.SameDiff(threads=2)
    x, i = graph.placeholder("x", ("batch", 40)), graph.placeholder("i", (), "int64")
    start = x @ graph.var("w", W)
    _, y = graph.while_loop([0, start], lambda n, _: n < 2, lambda n, y: (n + 1, y * y * 0.01))
    sized_by_data = x[: (x[:, 0] > 0.5).cast_to("int64").sum()]
    graph.training_config = samediff.TrainingConfig(y.mean() + y[i].sum())
    fed = batch(400)

    def serve():
        for rows in range(400, 0, -1):
            feeds = {x: fed[:rows], i: 0}
            graph.output(feeds, [y, sized_by_data])
            graph.fit_batch(feeds)
            if rows % 40 == 0:
                with pytest.raises(samediff.SameDiffError):
                    graph.fit_batch(feeds | {i: rows})

    serve()
    before = resident_megabytes(), compiled_count()
    for _ in range(3):
        serve()
    assert resident_megabytes() < before[0] + 4
    assert compiled_count() == before[1]


@in_own_process
def test_the_code_of_dropped_graphs_is_freed_before_mappings_run_out():
    def scaled(factor):
        y = samediff.SameDiff().placeholder("x", (factor,)) * factor
        assert y.eval({"x": np.ones(factor)}).min() == factor
        return y

    def mappings():
        return len(Path("/proc/self/maps").read_text().splitlines())

    linking.MOST_FUNCTIONS, kept = 16, scaled(2)
    before = mappings()
    gc.freeze()
    for factor in [*range(3, 60), 3]:
        scaled(factor)
        gc.collect()
    assert mappings() < before + 40
    assert kept.eval({"x": [1, 2]}).tolist() == [2, 4]


@pytest.mark.slow
@in_own_process
def test_memory_is_flat_over_a_hundred_loads(tmp_path):
    path, w = Path(tmp_path, "model.onnx"), np.ones((1500, 1500), "f4")
    graph = samediff.SameDiff()
    graph.placeholder("x", ("batch", 1500)).mmul(graph.var("w", w), name="y")
    graph.save(path)
    sizes = []
    for _ in range(100):
        assert samediff.load(path).output_single({"x": w[:2]}).min() == 1500
        sizes.append(resident_megabytes())
    assert max(sizes) < max(sizes[:10]) + 40


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_graph_whose_options_were_refused_is_dropped_in_silence():
    with pytest.raises(samediff.SameDiffError, match="threads cannot be 0"):
        samediff.SameDiff(threads=0)
    gc.collect()
