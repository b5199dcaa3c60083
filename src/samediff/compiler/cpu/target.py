"""The CPU, as data."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass, replace

import llvmlite.binding as llvm

from samediff.core.dtypes import DataType
from samediff.core.errors import ArgumentError, quoted

# For each value of SAMEDIFF_CPU: the feature that it needs, and the LLVM CPU that stands for it.
_LEVELS = {
    "avx512": ("avx512bw", "x86-64-v4"),
    "avx2": ("avx2", "x86-64-v3"),
    "sse2": ("sse2", "x86-64"),
    "neon": ("neon", "generic"),
}


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    # Whether kernels check their loads and stores.
    checks: bool = False

    @functools.cached_property
    def unchecked(self) -> Target:
        return replace(self, checks=False)

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    def lanes(self, dtype: DataType) -> int:
        """How many of these fill a register. Narrow types are widened to 32 bits in most uses."""
        return self.vector_bytes // max(dtype.itemsize, 4)


def available_levels() -> list[str]:
    """The values of SAMEDIFF_CPU that this machine can run, the best first."""
    features = _host_features()
    return [level for level, (feature, _) in _LEVELS.items() if features.get(feature)]


def current_target() -> Target:
    """This machine, narrowed to the level in SAMEDIFF_CPU if that is set."""
    checks = os.environ.get("SAMEDIFF_CHECK", "") not in ("", "0")
    return _target(os.environ.get("SAMEDIFF_CPU", "").lower(), checks)


@functools.cache
def _target(level: str, checks: bool) -> Target:
    levels = available_levels()
    if level and level not in levels:
        raise ArgumentError(f"SAMEDIFF_CPU is {level!r}, but this CPU runs only {quoted(levels)}.")
    # A CPU's name implies features that a virtual machine may hide, such as FMA beside AVX2.
    flags = {name: on for name, on in _host_features().items() if not (level and on)}
    features = ",".join(f"{'+' if on else '-'}{name}" for name, on in flags.items())
    cpu = _LEVELS[level][1] if level else llvm.get_host_cpu_name()
    level = level or next(iter(levels), "")
    vector_bytes = {"avx512": 64, "avx2": 32}.get(level, 16)
    registers = 32 if level in ("avx512", "neon") else 16
    return Target(llvm.get_process_triple(), cpu, features, vector_bytes, registers, checks)


@functools.cache
def _host_features() -> dict[str, bool]:
    features = dict(sorted(llvm.get_host_cpu_features().items()))  # empty where LLVM cannot ask
    if llvm.get_process_triple().startswith(("aarch64", "arm64")):
        features["neon"] = True  # part of the architecture
    return features
