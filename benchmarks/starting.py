"""From an engine's import to its first result."""

import time
from dataclasses import dataclass

from benchmarks.measuring import Figures, apart, peak_megabytes
from benchmarks.workload import Workload


@dataclass
class Starting(Workload):
    """The first process finds the code cache empty, and fills it for the second."""

    title: str
    workload: Workload
    peer: str

    @property
    def engines(self):
        return self.peer, "samediff"

    @property
    def rows(self):
        return [f"{self.title}, {cache}" for cache in ("empty", "warm")]

    def prepare(self, path):
        self.workload.prepare(path)

    def measure(self, engine, path):
        (_, first), (answers, second) = (apart(self._once, engine, path) for _ in self.rows)
        # A peer has no such cache, so it is given the better of its two turns.
        return answers, [first, second] if engine == "samediff" else [min(first, second)] * 2

    def _once(self, engine, path):
        start = time.perf_counter()
        answers = self.workload.start(engine, path)()
        return answers, Figures(time.perf_counter() - start, peak_megabytes())
