"""What the passes decide, seen in their kernel specs. Nothing here is compiled."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import samediff
from samediff.compiler.cpu.backend import CpuBackend
from samediff.compiler.cpu.gemm.micro_kernels import INT8, micro_kernels_for
from samediff.compiler.ir.buffers import RUN_NUMBER
from samediff.compiler.ir.printing import steps_text
from samediff.compiler.ir.steps import Compute, all_steps
from samediff.compiler.llvm.target import Target
from samediff.compiler.passes.lowering import lower
from samediff.compiler.schedule.order import Scheduler
from samediff.core.dtypes import INT32, UINT8
from samediff.core.sizes import Substitution, as_symbol
from samediff.graph.task import Task
from samediff.ops.nn.attention import Attention
from samediff.ops.nn.convolution import Convolution

AVX2 = Target("x86_64", "haswell", "", 32, 16, ("sse2", "avx2"))
NEON = Target("aarch64", "generic", "", 16, 32, ("neon",))


def planned(*outputs, target=AVX2):
    task, backend = Task(outputs), CpuBackend(target)
    region = lower(task, {x: x.type for x in task.inputs}, backend)
    symbols = [symbol for x in task.inputs for symbol in x.type.symbols]
    _, steps = Scheduler(backend, [*symbols, RUN_NUMBER], []).program(region)
    return [step for step in all_steps(steps) if isinstance(step, Compute)]


def names(steps):
    return [type(step.spec).__name__ for step in steps]


@pytest.mark.parametrize(
    ("rows", "k", "tile"),
    [(128, 64, "4 by 24"), (120, 64, "6 by 16"), (128, 600, "6 by 16"), ("rows", 64, "6 by 16")],
)
def test_a_small_k_gets_a_tile_that_divides_the_result(rows, k, tile):
    graph = samediff.SameDiff()
    y = graph.placeholder("x", (rows, k)) @ graph.var("w", np.ones((k, 96), "f4"))
    assert tile in steps_text(planned(y))


def test_a_layer_is_one_gemm_with_its_bias_and_activation():
    graph = samediff.SameDiff()
    w, bias = graph.var("w", np.ones((600, 32), "f4")), graph.var("b", np.ones(32, "f4"))
    steps = planned(graph.nn.relu(graph.placeholder("x", (12, 600)) @ w + bias))
    text = steps_text(steps)
    assert names(steps) == ["BlockedGemmSpec"]
    assert "float32 fma, 6 by 16" in text
    assert "float32[12, 32]" in text
    assert "add(Accumulated(" in text


@pytest.mark.parametrize(
    ("filters", "stride", "groups", "kernels"),
    [
        ((64, 64, 3, 3), 1, 1, ["WinogradSpec", "WinogradSpec", "WinogradGradientSpec"]),
        ((64, 1, 3, 3), 1, 64, ["DepthwiseSpec", "DepthwiseSpec", "DepthwiseGradientSpec"]),
    ],
)
def test_a_convolutions_gradients_get_its_kernels_at_any_order(filters, stride, groups, kernels):
    graph = samediff.SameDiff()
    x, w = graph.placeholder("x", (4, 64, 30, 30)), graph.var("w", np.ones(filters, "f4"))
    y = Convolution(strides=(stride,) * 2, pads=(1,) * 4, groups=groups)(x, w)
    of_x, of_w = graph.grad((y * y).sum(), [x, w])
    first = [name for name in names(planned(of_x, of_w)) if name != "LoopSpec"]
    second = set(names(planned(*graph.grad((of_x * of_x).sum(), [w]))))
    assert sorted(first) == sorted(kernels)
    assert second == {*kernels, "LoopSpec"}


def test_a_shape_that_only_inference_reads_gets_no_kernel():
    x = samediff.SameDiff().placeholder("x", ("n", 6))
    assert names(planned(-x.reshape([x.dim(0), 2, 3]))) == ["LoopSpec"]


def test_a_dynamic_k_has_a_variant_for_when_it_is_long():
    graph = samediff.SameDiff()
    a, b = graph.placeholder("a", (48, "k")), graph.placeholder("b", (None, 32))
    spec = planned(a @ b)[-1].spec
    assert [type(x).__name__ for x in (spec.small, spec.large)] == [
        "SmallKGemmSpec",
        "BlockedGemmSpec",
    ]


def test_attention_is_one_kernel_that_stores_no_scores():
    graph = samediff.SameDiff()
    q, k, v = (graph.placeholder(name, (8, 192, 32)) for name in "qkv")
    steps = planned(graph.nn.attention(q, k, v))
    assert names(steps)[-1] == "TiledSpec"
    assert all(buffer.shape[-2:] != (192, 192) for step in steps for buffer in step.buffers)


def test_a_micro_kernel_is_chosen_by_the_targets_extensions():
    targets = AVX2, replace(AVX2, extensions=("avx2", "avxvnni")), NEON
    best = ["vpmaddubsw", "vpdpbusd", "byte quads"]
    assert [micro_kernels_for(t, INT32, UINT8, INT8)[0].name for t in targets] == best


def test_specs_are_made_without_llvm():
    script = """if True:
        import sys
        sys.modules["llvmlite"] = None
        from compiler.passes import test_kernel_specs
        test_kernel_specs.test_attention_is_one_kernel_that_stores_no_scores()"""
    subprocess.run(
        [sys.executable, "-c", script], cwd=__file__.rpartition("compiler")[0], check=True
    )


def test_the_graph_is_dumped_after_each_pass_even_if_it_is_cached(monkeypatch, capsys):
    def run():
        graph = samediff.SameDiff()
        graph.nn.softmax(graph.placeholder("x", (3, 40))).eval({"x": np.ones((3, 40))})

    run()
    monkeypatch.setenv("SAMEDIFF_DUMP", "1")
    run()
    titles = [line for line in capsys.readouterr().err.splitlines() if line.startswith("==")]
    passes = ["lowering", "hoisting", "fusion", "tiled fusion", "layout"]
    assert titles == [f"== {name} ==" for name in passes]


def weights(q, k):
    return q.graph.nn.softmax(q @ k.permute(0, 1, 3, 2))


ATTENTIONS = {
    "whole": Attention(),
    "causal": Attention(causal=True),
    "spelled-out": lambda q, k, v: weights(q, k) @ v,
    "dropout": lambda q, k, v: q.graph.nn.dropout(weights(q, k), 0.1, training=True) @ v,
}


@pytest.mark.parametrize("shape", [(1, 1, 6000, 16), ("batch", 4, "length", 16)])
@pytest.mark.parametrize("form", ATTENTIONS)
def test_attention_s_backward_pass_takes_memory_in_proportion_to_the_length(shape, form):
    graph = samediff.SameDiff()
    q, k, v = (graph.placeholder(name, shape) for name in "qkv")
    y = ATTENTIONS[form](q, k, v)
    sizes = Substitution({s: n for s, n in zip(map(as_symbol, q.dims), (1, 4, 6000)) if s})

    steps = planned(*graph.grad((y * y).sum(), [q, k, v]))

    buffers = [buffer for step in steps for buffer in step.spec.outline[1]]
    assert max(sizes(buffer.bytes) for buffer in buffers) < 6000 * 6000 * 4 / 20
