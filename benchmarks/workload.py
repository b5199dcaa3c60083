"""What a workload is: `prepare` writes a model file, and `start` sets one of `engines` to work."""

import numpy as np


def noise(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


class Workload:
    # How many runs are compared with PyTorch's.
    checked_runs = 1

    def check(self, answers, expected):
        """Raises if the answers, which are lists of arrays, are not PyTorch's."""
        for found, wanted in zip(answers, expected, strict=True):
            assert found.shape == wanted.shape, f"shape {found.shape}, not {wanted.shape}"
            error = np.linalg.norm(found - wanted) / np.linalg.norm(wanted)
            assert error < 1e-4, f"a relative error of {error:.1e}"

    def least_bytes(self, answers):
        """What a run must read and write, or 0 if memory is not what limits it."""
        return 0
