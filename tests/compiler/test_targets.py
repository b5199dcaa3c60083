"""Code for CPUs that this machine may not be, judged by its assembly."""

import re

import numpy as np
import pytest

import samediff
from samediff.compiler.lowering import Settings, lower
from samediff.compiler.machine.objects import assembly_of
from samediff.compiler.machine.target import Target
from samediff.compiler.program import build_program
from samediff.graph.task import Task
from samediff.ops.convolution import Convolution

TARGETS = [
    (Target("aarch64-unknown-linux-gnu", "generic", "", 16, 32), r"fmla\s+v\d+\.4s", 24),
    (Target("x86_64-unknown-linux-gnu", "x86-64-v4", "", 64, 32), r"vfmadd\w+ps.*%zmm", 24),
    (Target("x86_64-unknown-linux-gnu", "x86-64-v3", "", 32, 16), r"vfmadd\w+ps.*%ymm", 12),
]


@pytest.mark.parametrize(
    ("target", "multiply_add", "sums"), TARGETS, ids=["neon", "avx512", "avx2"]
)
def test_the_tile_fills_the_vector_registers(target, multiply_add, sums):
    graph = samediff.SameDiff()
    x = graph.placeholder("x", (1, 64, 16, 16))
    y = graph.nn.softmax(Convolution()(x, np.ones((64, 64, 3, 3))))
    region = lower(Task((y,)), {x: x.type}, Settings(target, False, True))
    kernels = [step.kernel for step in build_program(region, [], [], target).driver.launches]

    assert all(assembly_of(kernel.function) for kernel in kernels)
    ((_, tile),) = next(kernel for kernel in kernels if kernel.kind == "winograd").function.callees
    loops = re.split(r"^\.LBB\w+:", assembly_of(tile), flags=re.M)
    assert max(len(re.findall(multiply_add, loop)) for loop in loops) >= 4 * sums


def test_an_unknown_cpu_level_is_refused(monkeypatch):
    monkeypatch.setenv("SAMEDIFF_CPU", "avx1024")
    graph = samediff.SameDiff()
    with pytest.raises(samediff.SameDiffError, match="SAMEDIFF_CPU is 'avx1024'"):
        (graph.placeholder("x", ()) + 1).eval({"x": 1})
