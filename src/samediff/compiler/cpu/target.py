"""Which CPU this is."""

from __future__ import annotations

import ctypes
import functools
import os
from dataclasses import replace

import llvmlite.binding as llvm

from samediff.compiler.cpu.gemm.micro_kernels import MICRO_KERNELS, MicroKernel, mismatches
from samediff.compiler.llvm.helpers import off_main_thread
from samediff.compiler.llvm.linking import address_of
from samediff.compiler.llvm.target import Target
from samediff.core.errors import ArgumentError, quoted

# For each value of SAMEDIFF_CPU: the LLVM CPU that stands for it, and the extensions that it
# allows. It needs the last of them.
_LEVELS = {
    "avx512": ("x86-64-v4", ("sse2", "f16c", "avx2", "avx512bw")),
    "avx2": ("x86-64-v3", ("sse2", "f16c", "avx2")),
    "sse2": ("x86-64", ("sse2",)),
    "neon": ("generic", ("neon",)),
}


# These have run on no real CPU in the tests. So each is used only where it gives what its portable
# definition does, and at the level that has its width.
DOT_PRODUCTS = {"avx512vnni": "avx512", "avxvnni": "avx2", "dotprod": "neon"}


def available_levels() -> list[str]:
    """The values of SAMEDIFF_CPU that this machine can run, the best first."""
    features = _host_features()
    return [level for level, (_, allowed) in _LEVELS.items() if features.get(allowed[-1])]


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
    triple, host = _host_names()
    cpu = _LEVELS[level][0] if level else host
    is_native, level = not level, level or next(iter(levels), "")
    vector_bytes = {"avx512": 64, "avx2": 32}.get(level, 16)
    registers = 32 if level in ("avx512", "neon") else 16
    extensions = tuple(filter(_host_features().get, _LEVELS[level][1] if level else ()))
    shape = vector_bytes, registers, extensions
    target = Target(triple, cpu, features, *shape, checks=checks)
    for kernel in MICRO_KERNELS if is_native else ():
        needs = kernel.needs or ""
        is_offered = DOT_PRODUCTS.get(needs) == level and _host_features().get(needs)
        if is_offered and is_as_defined(target.unchecked, kernel):
            target = replace(target, extensions=(*target.extensions, needs))
    return target


def is_as_defined(target: Target, kernel: MicroKernel) -> bool:
    check = mismatches(target, kernel)
    return not ctypes.CFUNCTYPE(ctypes.c_int64)(address_of(check))()


@off_main_thread
def _host_names() -> tuple[str, str]:
    return llvm.get_process_triple(), llvm.get_host_cpu_name()


@functools.cache
@off_main_thread
def _host_features() -> dict[str, bool]:
    features = dict(sorted(llvm.get_host_cpu_features().items()))  # empty where LLVM cannot ask
    if llvm.get_process_triple().startswith(("aarch64", "arm64")):
        features["neon"] = True  # part of the architecture
    return features
