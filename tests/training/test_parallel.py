import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

MPIEXEC = shutil.which(
    "mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.getenv('PATH')}"
)
pytestmark = pytest.mark.skipif(
    not (MPIEXEC and importlib.util.find_spec("mpi4py")), reason="needs mpi4py and mpiexec"
)


def job(folder, case, *launcher):
    folder.mkdir(exist_ok=True)
    command = [*launcher, sys.executable, Path(__file__).with_name("mpi_job.py"), folder, case]
    return subprocess.run(command, capture_output=True, text=True, timeout=240, check=False)


def test_two_ranks_reach_the_weights_of_one_process(tmp_path):
    for result in (
        job(tmp_path / "one", "train"),
        job(tmp_path / "two", "train", MPIEXEC, "-n", "2"),
    ):
        assert result.returncode == 0, result.stderr
    alone = np.load(tmp_path / "one/rank0.npz")
    first, second = (np.load(tmp_path / f"two/rank{rank}.npz") for rank in (0, 1))
    for name in ("mean", "sum", "accumulated"):
        np.testing.assert_array_equal(first[name], second[name])
        np.testing.assert_allclose(first[name], alone[name], rtol=1e-5, atol=1e-6)
        assert len(list((tmp_path / "two" / name).iterdir())) == 2  # one writer, two epochs


@pytest.mark.parametrize(
    "case", ["before", "during", "between", "exit", "early", "abrupt", "quiet"]
)
def test_a_failing_rank_ends_the_job_with_its_error(case, tmp_path):
    result = job(tmp_path, case, MPIEXEC, "-n", "2")
    assert result.returncode != 0
    assert "the disk of rank 1 is gone" in result.stderr


def test_ranks_with_different_models_are_refused(tmp_path):
    result = job(tmp_path, "unlike", MPIEXEC, "-n", "2")
    assert result.returncode != 0
    assert "the weights that rank 1 trains differ from rank 0's" in result.stderr


def test_ranks_with_different_batches_are_refused(tmp_path):
    result = job(tmp_path, "shares", MPIEXEC, "-n", "2")
    assert result.returncode != 0
    assert "rank 1 is fed other values" in result.stderr


def test_ranks_that_work_apart_may_start_children_and_end_at_any_time(tmp_path):
    result = job(tmp_path, "apart", MPIEXEC, "-n", "2")
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("variables", ["OMPI_COMM_WORLD_SIZE=2", "RANK=0 WORLD_SIZE=2"])
def test_a_launcher_that_mpi_does_not_know_is_refused(variables, tmp_path, monkeypatch):
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    assert "Use the mpiexec that came with that library" in job(tmp_path, "train").stderr


def test_a_rank_keeps_the_hooks_of_its_interpreter():
    hooks = "(sys.exit, sys.excepthook)"
    script = f"import sys; hooks = {hooks}; import samediff; assert hooks == {hooks}"
    subprocess.run([MPIEXEC, "-n", "2", sys.executable, "-c", script], timeout=240, check=True)
