"""Measuring an engine in a process of its own, where no other's spinning threads can slow it."""

import multiprocessing
import os
import re
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from benchmarks import THREADS

_LEAST_RUNS, _LEAST_SECONDS = 4, 1.0


class Figures(NamedTuple):
    seconds: float
    megabytes: float | None


def apart(function, *arguments):
    """Call a function in a fresh process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


@contextmanager
def empty_code_cache():
    """For the processes that are started within."""
    before = os.environ.copy()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SAMEDIFF_CACHE_DIR"] = folder
        try:
            yield
        finally:
            del os.environ["SAMEDIFF_CACHE_DIR"]
            os.environ.update(before)


def timed(run):
    """The median time of a function that has been warmed up."""
    times, end = [], time.perf_counter() + _LEAST_SECONDS
    while len(times) < _LEAST_RUNS or time.perf_counter() < end:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return Figures(statistics.median(times), peak_megabytes())


def peak_megabytes():
    """Of this process alone: `getrusage` would count the peak of its parent too."""
    kilobytes = linux_fact("self/status", r"VmHWM:\s*(\d+)")
    return kilobytes and int(kilobytes) / 1024


def bytes_per_second():
    from samediff.backends.limits import measured_limits
    from samediff.compiler.cpu.target import current_target

    return measured_limits(current_target(), THREADS).bytes


def linux_fact(file, pattern):
    """What a file under /proc says, or None on another system."""
    path = Path("/proc", file)
    found = path.exists() and re.search(pattern, path.read_text())
    return found[1] if found else None
