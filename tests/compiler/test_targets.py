"""Code for CPUs that this machine may not be, judged by its assembly."""

import re

import numpy as np
import pytest

import samediff
from samediff.compiler.cpu import target as targets
from samediff.compiler.cpu.backend import CpuBackend
from samediff.compiler.llvm.builder import KernelBuilder
from samediff.compiler.llvm.objects import assembly_of
from samediff.compiler.llvm.target import Target
from samediff.compiler.passes.lowering import lower
from samediff.compiler.program import build_program
from samediff.core.dtypes import FLOAT32
from samediff.graph.task import Task
from samediff.ops.nn.convolution import Convolution

TARGETS = [
    (Target("aarch64-unknown-linux-gnu", "generic", "", 16, 32), r"fmla\s+v\d+\.4s", 24),
    (Target("x86_64-unknown-linux-gnu", "x86-64-v4", "", 64, 32), r"vfmadd\w+ps.*%zmm", 24),
    (Target("x86_64-unknown-linux-gnu", "x86-64-v3", "", 32, 16), r"vfmadd\w+ps.*%ymm", 12),
]


@pytest.mark.parametrize(
    ("target", "multiply_add", "sums"), TARGETS, ids=["neon", "avx512", "avx2"]
)
def test_the_micro_kernel_fills_the_vector_registers(target, multiply_add, sums):
    graph = samediff.SameDiff()
    x = graph.placeholder("x", (1, 64, 16, 16))
    y = graph.nn.softmax(Convolution()(x, np.ones((64, 64, 3, 3))))
    region = lower(Task((y,)), {x: x.type}, backend := CpuBackend(target))
    kernels = [step.kernel for step in build_program(region, [], [], backend).driver.launches]

    assert all(assembly_of(kernel.function) for kernel in kernels)
    (_, tile), _ = next(kernel for kernel in kernels if kernel.kind == "winograd").function.callees
    loops = re.split(r"^\.LBB\w+:", assembly_of(tile), flags=re.M)
    assert max(len(re.findall(multiply_add, loop)) for loop in loops) >= 4 * sums


@pytest.mark.skipif("avx2" not in targets.available_levels(), reason="needs AVX2")
@pytest.mark.parametrize("level", ["", "avx2"])
def test_a_feature_that_a_virtual_machine_hides_is_not_used(level, monkeypatch):
    hidden = ("fma", "xop", "avx512", "avx10")  # the others imply the first
    features = targets._host_features().items()
    shown = {name: on and not name.startswith(hidden) for name, on in features}
    monkeypatch.setattr(targets, "_host_features", lambda: shown)
    k = KernelBuilder(targets._target.__wrapped__(level, False), FLOAT32, result=FLOAT32)
    (x,) = k.parameters
    k.leave(x.multiply_add(x, x))
    assert "vmulss" in assembly_of(k.finish())


def test_an_unknown_cpu_level_is_refused(monkeypatch):
    monkeypatch.setenv("SAMEDIFF_CPU", "avx1024")
    graph = samediff.SameDiff()
    with pytest.raises(samediff.SameDiffError, match="SAMEDIFF_CPU is 'avx1024'"):
        (graph.placeholder("x", ()) + 1).eval({"x": 1})
