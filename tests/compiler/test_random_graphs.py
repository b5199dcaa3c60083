import os

import pytest
from compiler.random_graphs import assert_backends_agree

from samediff.compiler.machine.target import available_levels

# SAMEDIFF_FUZZ=20000 makes this the long mode.
SEEDS = range(int(os.environ.get("SAMEDIFF_FUZZ", 150)))
QUICK = 24


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= QUICK)) for seed in SEEDS]
)
def test_compiled_agrees_with_reference(seed, monkeypatch):
    levels = available_levels() or [""]
    monkeypatch.setenv("SAMEDIFF_CPU", levels[seed % len(levels)])
    assert_backends_agree(seed, threads=1 + seed % 3)
