"""Times samediff beside its peers, which take turns, and prints a Markdown table."""

import argparse
import platform
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from benchmarks import THREADS
from benchmarks.measuring import apart, bytes_per_second, linux_fact, measure, print_row
from benchmarks.workloads import WORKLOADS

PEERS = ["onnxruntime", "openvino", "torch"]
ENGINES = ["samediff", *PEERS, "torch.compile"]
LEGEND = """
Each time is the median of the quietest round, with the process's peak memory. Speed is the best
peer's time over samediff's. Bandwidth is samediff's share of the rate of a plain copy, counting
each input and output once. The backward rows include the forward pass."""


def race(name, rounds, left_out):
    """The row of one workload. PyTorch goes first, since its answers are the standard."""
    workload, expected = WORKLOADS[name], None
    found = {engine: [] for engine in workload.engines if engine not in left_out}
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "model.onnx"))
        apart(workload.prepare, path)
        for engine in list(found) * rounds:
            answers, figures = apart(measure, workload, engine, path)
            expected = expected or answers
            try:
                workload.check(answers, expected)
            except AssertionError as error:
                sys.exit(f"{name}: {engine} disagrees with PyTorch: {error}.")
            found[engine].append(figures)
    best = {engine: min(figures) for engine, figures in found.items()}
    ours = best["samediff"].seconds
    peer = min(figures.seconds for engine, figures in best.items() if engine != "samediff")
    moved = workload.least_bytes(expected)
    share = f"{moved / ours / apart(bytes_per_second):.0%}" if moved else ""
    return [name, *(cell(best.get(engine)) for engine in ENGINES), f"{peer / ours:.2f}x", share]


def cell(figures):
    if figures is None:
        return ""
    memory = f", {figures.megabytes:.0f} MB" if figures.megabytes else ""
    return f"{figures.seconds * 1e3:.4g} ms{memory}"


def main():
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, epilog=f"Workloads: {', '.join(WORKLOADS)}."
    )
    parser.add_argument("names", nargs="*", help="such as train/mlp, train or mlp; by default all")
    parser.add_argument("--rounds", type=int, default=3, help="turns for each engine")
    parser.add_argument(
        "--without",
        action="append",
        default=[],
        choices=["onnxruntime", "openvino", "torch.compile"],
        help="a peer to leave out; torch.compile needs a C++ compiler",
    )
    options, chosen = parser.parse_args(), []
    if options.rounds < 1:
        parser.error(f"--rounds cannot be {options.rounds}. Use 1 or more.")
    for word in options.names or WORKLOADS:
        if not (matches := [name for name in WORKLOADS if f"/{word}/" in f"/{name}/"]):
            parser.error(f"no workload is called {word!r}. There are {', '.join(WORKLOADS)}.")
        chosen += matches

    cpu = linux_fact("cpuinfo", r"model name\s*: (.*)") or platform.processor()
    versions = (f"{name} {version(name)}" for name in PEERS if name not in options.without)
    print(f"{cpu or platform.machine()}, {THREADS} threads, float32; {', '.join(versions)}.\n")
    print_row(["Work", *ENGINES, "Speed", "Bandwidth"])
    print_row(["---", *["---:"] * (len(ENGINES) + 2)])
    for name in dict.fromkeys(chosen):
        print_row(race(name, options.rounds, options.without))
    print(LEGEND)


if __name__ == "__main__":
    main()
