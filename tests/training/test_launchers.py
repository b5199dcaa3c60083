import os

import pytest

from samediff.training.step.launchers import Launcher, current_launcher


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", None),
        ("PMI_SIZE=1 PMI_RANK=0", None),
        ("PMI_SIZE=4 PMI_RANK=3", (4, 3)),
        ("OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_RANK=1 PMIX_RANK=1", (2, 1)),
        ("PMIX_RANK=0", (None, 0)),
        ("PMIX_RANK=0 SLURM_STEP_NUM_TASKS=1", None),
        ("SLURM_STEP_NUM_TASKS=3 SLURM_PROCID=2", (3, 2)),
        ("SLURM_NTASKS=8 SLURM_PROCID=0", None),  # a batch script
        ("SLURM_STEP_NUM_TASKS=8 SLURM_PROCID=0 SLURM_PTY_PORT=1", None),  # srun --pty bash
        ("SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=0 PMI_SIZE=8 PMI_RANK=1", (8, 1)),
        ("SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0 WORLD_SIZE=2 RANK=1", (2, 1)),
        ("WORLD_SIZE=100", None),
    ],
)
def test_the_size_of_a_job_and_the_rank_are_recognised(variables, expected, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", dict(word.split("=") for word in variables.split()))
        launcher = current_launcher()
    assert (launcher and (launcher.size, launcher.rank)) == expected


@pytest.mark.parametrize(
    ("size", "rank", "mpi_size", "agrees"),
    [(4, 0, 4, True), (4, 0, 2, False), (None, 0, 1, True), (None, 1, 1, False)],
)
def test_mpi_must_count_as_the_launcher_does(size, rank, mpi_size, agrees):
    assert Launcher("any", size, rank).agrees_with(mpi_size) == agrees
