import pytest
from compiler.fuzzing import Trial

QUICK, ALL = 40, 100


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= QUICK)) for seed in range(ALL)]
)
def test_compiled_agrees_with_reference(seed):
    trial = Trial(seed)
    print(trial)
    trial.check()
