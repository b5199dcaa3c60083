"""A table in which samediff and its peers take turns at each workload."""

import shutil
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import geometric_mean

from benchmarks.measuring import apart, bytes_per_second, empty_code_cache

ROOT = Path(__file__).parents[1]
ENGINES = {
    "samediff": "samediff",
    "onnxruntime": "ONNX Runtime",
    "genai": "Its GenAI",
    "llama.cpp": "llama.cpp",
    "openvino": "OpenVINO",
    "torch": "PyTorch",
    "torch.compile": "`torch.compile`",
}


def prepared(name, workload):
    """The path of a workload's model, which is kept under build/ for later runs."""
    folder = ROOT / "build/benchmarks" / name
    if not folder.exists():
        shutil.rmtree(draft := folder.with_name(f"{folder.name}.draft"), ignore_errors=True)
        draft.mkdir(parents=True)
        apart(workload.prepare, str(draft / "model.onnx"))
        draft.rename(folder)
    return str(folder / "model.onnx")


def row(*cells):
    return f"| {' | '.join(map(str, cells))} |"


@dataclass
class Race:
    heading: str
    workloads: dict
    shows_memory: bool = False
    shows_bandwidth: bool = False
    shows_mean: bool = True

    def lines(self, group, names, options):
        """The table in Markdown, a line at a time."""
        entered = {engine for name in names for engine in self.workloads[name].engines}
        engines = [engine for engine in ENGINES if engine in entered - {*options.without}]
        columns = [*map(ENGINES.get, engines), "Speed", *["Bandwidth"] * self.shows_bandwidth]
        yield row(self.heading, *columns)
        yield row("---", *["---:"] * len(columns))
        speeds = []
        for name in names:
            workload = self.workloads[name]
            rounds, moved = self._race(f"{group}/{name}", workload, engines, options.rounds)
            for index, label in enumerate(workload.rows):
                best = {engine: min(turn[index] for turn in rounds[engine]) for engine in rounds}
                cells = [self._cell(best.get(engine)) for engine in engines]
                ours = best.pop("samediff").seconds
                speeds.append(min(best.values()).seconds / ours)
                share = [f"{moved / ours / _copy_rate():.0%}"] if self.shows_bandwidth else []
                yield row(label, *cells, f"{speeds[-1]:.2f}", *share)
        if self.shows_mean and len(speeds) > 1:
            mean = f"**{geometric_mean(speeds):.2f}**"
            yield row("Geometric mean", *[""] * len(engines), mean, *[""] * self.shows_bandwidth)

    def _race(self, name, workload, engines, rounds):
        """Each engine's figures in each round, and the bytes that a run must move."""
        path, expected = prepared(name, workload), None
        found = {engine: [] for engine in workload.engines if engine in engines}
        assert len(found) > 1, f"{name}: --without leaves samediff no peer"
        for engine in list(found) * rounds:
            # Compiling takes memory, so the peak would depend on what had run before.
            with empty_code_cache() if self.shows_memory else nullcontext():
                answers, figures = apart(workload.measure, engine, path)
            expected = expected or answers
            try:
                workload.check(answers, expected)
            except AssertionError as error:
                raise AssertionError(f"{name}: {engine} has a wrong answer: {error}") from None
            found[engine].append(figures)
        return found, workload.least_bytes(expected)

    def _cell(self, figures):
        if figures is None:
            return ""
        milliseconds = figures.seconds * 1e3
        time = f"{milliseconds:,.0f}" if milliseconds >= 100 else f"{milliseconds:.3g}"
        is_shown = self.shows_memory and figures.megabytes
        return f"{time} ({figures.megabytes:,.0f} MB)" if is_shown else time


@cache
def _copy_rate():
    return apart(bytes_per_second)
