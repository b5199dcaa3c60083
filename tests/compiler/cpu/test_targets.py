"""Code for CPUs that this machine may not be, judged by its assembly."""

import re
import shutil
import subprocess

import numpy as np
import pytest

import samediff
from samediff.compiler.cpu import target as targets
from samediff.compiler.cpu.backend import CpuBackend
from samediff.compiler.cpu.gemm.micro_kernels import INT8, MicroTile, micro_kernels_for, mismatches
from samediff.compiler.cpu.integer.blocks import multiply_block
from samediff.compiler.llvm.builder import KernelBuilder
from samediff.compiler.llvm.objects import assembly_of, object_codes
from samediff.compiler.llvm.target import Target
from samediff.compiler.passes.lowering import lower
from samediff.compiler.program import build_program
from samediff.core.dtypes import FLOAT32, INT32, UINT8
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


DOT_PRODUCTS = [
    Target("x86_64-unknown-linux-gnu", "alderlake", "", 32, 16, ("avxvnni",)),
    Target("x86_64-unknown-linux-gnu", "cascadelake", "", 64, 32, ("avx512vnni",)),
    Target("aarch64-unknown-linux-gnu", "neoverse-n1", "", 16, 32, ("dotprod",)),
]


@pytest.mark.parametrize("target", DOT_PRODUCTS, ids=lambda target: target.cpu)
def test_a_dot_product_is_one_instruction_for_each_accumulator(target):
    row = micro_kernels_for(target, INT32, UINT8, INT8)[0]
    micro = MicroTile.for_columns(target, row, 256)
    loops = re.split(r"^\.LBB\w+:", assembly_of(multiply_block(micro)), flags=re.M)
    assert max(loop.count(row.name) for loop in loops) == micro.mr * micro.vectors
    assert row.name in assembly_of(mismatches(target, row))


def test_an_instruction_that_differs_from_its_definition_is_not_used():
    target = targets.current_target()
    row = micro_kernels_for(target, INT32, UINT8)[-1]
    assert targets.is_as_defined(target, row)
    assert not targets.is_as_defined(target, row._replace(operand=INT8))


@pytest.mark.skipif(
    not all(map(shutil.which, ["qemu-aarch64", "aarch64-linux-gnu-ld"])),
    reason="needs qemu for Arm",
)
def test_sdot_is_as_defined_on_an_emulated_arm(tmp_path):
    target = DOT_PRODUCTS[-1]
    check = mismatches(target, micro_kernels_for(target, INT32, INT8)[0])
    start = ".globl _start\n_start: bl entry_point\ncmp x0, #0\ncset x0, ne\nmov x8, #93\nsvc #0\n"
    (tmp_path / "check.o").write_bytes(*object_codes([check], 1))
    for command in "as -o start.o", "ld start.o check.o -o check":
        line = f"aarch64-linux-gnu-{command}".split()
        subprocess.run(line, input=start, text=True, cwd=tmp_path, check=True)
    assert subprocess.run(["qemu-aarch64", "-cpu", "max", tmp_path / "check"]).returncode == 0
