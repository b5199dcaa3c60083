"""What a workload is: `prepare` writes a model file, and `start` sets one of `engines` to work."""

import numpy as np

from benchmarks.measuring import timed


def noise(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def relative_error(found, wanted):
    assert found.shape == wanted.shape, f"shape {found.shape}, not {wanted.shape}"
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


class Workload:
    title: str
    # The answers of the first are the standard for the others.
    engines: tuple[str, ...]
    checked_runs = 1
    tolerance = 1e-4

    @property
    def rows(self):
        """A label for each of the figures that `measure` gives."""
        return [self.title]

    def measure(self, engine, path):
        """The arrays that the first runs gave, and the figures of those that follow."""
        run = self.start(engine, path)
        return [array for _ in range(self.checked_runs) for array in run()], [timed(run)]

    def check(self, answers, expected):
        """Raises if the answers, which are lists of arrays, differ."""
        for found, wanted in zip(answers, expected, strict=True):
            error = relative_error(found, wanted)
            assert error < self.tolerance, f"a relative error of {error:.1e}"

    def least_bytes(self, answers):
        """What a run must read and write, or 0 if memory is not what limits it."""
        return 0
