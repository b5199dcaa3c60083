"""Sums of 8-bit products are exact, whatever the codes, on every instruction set."""

import functools
import re

import numpy as np
import pytest
from compiler.levels import LEVELS, use_level
from compiler.oracles import convolved

import samediff
from samediff.compiler.cache import ProgramEntry
from samediff.compiler.cpu.gemm import micro_kernels
from samediff.compiler.cpu.gemm.micro_kernels import byte_quads
from samediff.compiler.cpu.target import current_target
from samediff.ops.nn.convolution import Convolution
from samediff.ops.nn.pooling import MaxPool
from samediff.ops.nn.quantization import Dequantize, IntegerConvolution, IntegerMatMul, Quantize
from samediff.ops.primitives.gather_scatter import Gather

rng = np.random.default_rng(0)


@pytest.fixture(params=LEVELS)
def level(request, monkeypatch):
    monkeypatch.setenv("SAMEDIFF_CHECK", "1")
    use_level(request.param, monkeypatch)


def codes(shape, dtype, kind="any"):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    if kind == "any":
        return rng.integers(low, high, shape, dtype, endpoint=True)
    choices = {"lowest": [low], "highest": [high], "ends": [low, high]}[kind]
    return rng.choice(np.array(choices, dtype), shape)


EXTREMES = [("any", "any"), ("highest", "highest"), ("highest", "lowest"), ("lowest", "highest")]
EXTREMES += [("lowest", "lowest"), ("ends", "ends")]


@pytest.mark.parametrize(("left", "right"), [("uint8", "int8"), ("int8", "uint8")])
def test_one_matmul_serves_all_sizes_codes_and_zero_points(left, right, level):
    graph = samediff.SameDiff(threads=3)
    a, b = graph.placeholder("a", ("m", "k"), left), graph.placeholder("b", ("k", "n"), right)
    zeros = graph.placeholder("a_zero", (), left), graph.placeholder("b_zero", ("n",), right)
    y = IntegerMatMul()(a, b, *zeros)
    for rows, depth, columns in [(1, 1, 1), (0, 3, 5), (2, 0, 5), (7, 35, 150), (131, 70, 17)]:
        for kinds in EXTREMES:
            for where in ("lowest", "highest", "any"):
                feeds = {
                    "a": codes((rows, depth), left, kinds[0]),
                    "b": codes((depth, columns), right, kinds[1]),
                    "a_zero": codes((), left, where),
                    "b_zero": codes(columns, right),
                }
                wide = {name: x.astype(np.int64) for name, x in feeds.items()}
                expected = (wide["a"] - wide["a_zero"]) @ (wide["b"] - wide["b_zero"])
                np.testing.assert_array_equal(y.eval(feeds), expected)
    assert "integer" in {step.kind for step in graph.explain(feeds, [y]).kernels}


def test_a_batch_of_products_with_transposed_operands(level):
    graph = samediff.SameDiff(threads=2)
    a, b = codes((3, 21, 9), "uint8"), codes((3, 19, 21), "uint8")
    left, right = (graph.placeholder(n, x.shape, "uint8") for n, x in (("a", a), ("b", b)))
    y = IntegerMatMul()(left.permute([0, 2, 1]), right.permute([0, 2, 1]), None, np.uint8(7))
    expected = a.swapaxes(1, 2).astype(int) @ (b.swapaxes(1, 2).astype(int) - 7)
    np.testing.assert_array_equal(y.eval({"a": a, "b": b}), expected)


# The input, the filters, the stride, the dilation, the padding, and the kernel at AVX2's width.
CONVOLUTIONS = [
    pytest.param((2, 3, 19, 23), (20, 3, 7, 5), 2, 1, 3, "integer", id="first-layer"),
    pytest.param((3, 70, 5, 7), (41, 70, 1, 1), 2, 1, 0, "integer", id="pointwise"),
    pytest.param((2, 12, 30), (18, 4, 3), 1, 3, 2, "integer", id="grouped-dilated-1d"),
    pytest.param((1, 5, 6, 7, 5), (9, 5, 3, 2, 3), 1, 1, 1, "integer", id="3d"),
    pytest.param((2, 43, 9, 10), (43, 1, 3, 3), 2, 1, 1, "depthwise", id="depthwise"),
    pytest.param((1, 19, 7, 21), (38, 1, 5, 5), 1, 2, 4, "depthwise", id="depthwise-multiplied"),
    pytest.param((1, 70, 17, 18), (67, 70, 3, 3), 1, 1, 1, "integer winograd", id="winograd"),
    pytest.param(
        (1, 96, 16, 16), (80, 48, 3, 3), 1, 2, 2, "integer winograd", id="grouped-winograd"
    ),
    pytest.param((20, 128, 3, 3), (130, 128, 3, 3), 1, 1, 1, "integer winograd", id="small-image"),
    pytest.param(
        (1, 32, 7, 6, 9), (33, 32, 3, 3, 3), 1, 1, 1, "integer winograd", id="winograd-3d"
    ),
]


@pytest.mark.parametrize(("shape", "filters", "stride", "dilation", "pad", "kind"), CONVOLUTIONS)
def test_convolution(shape, filters, stride, dilation, pad, kind, level):
    rank, groups = len(shape) - 2, shape[1] // filters[1]
    geometry = [stride] * rank, [dilation] * rank, [pad] * rank + [max(pad - 1, 0)] * rank
    dtype = "int8" if rank == 1 or stride == 2 else "uint8"
    graph = samediff.SameDiff(threads=3)
    kinds = {
        "x": (shape, dtype),
        "w": (filters, "int8"),
        "x0": ((), dtype),
        "w0": (filters[:1], "int8"),
    }
    inputs = [graph.placeholder(name, *kind) for name, kind in kinds.items()]
    y = IntegerConvolution(*geometry, groups=groups)(*inputs)
    for choice in ["any"] * 4, ["ends"] * 4, ["highest", "lowest", "lowest", "highest"]:
        feeds = {name: codes(*kinds[name], how) for name, how in zip(kinds, choice)}
        x, w, x0, w0 = (value.astype(np.int64) for value in feeds.values())
        expected = convolved(x - x0, (w.T - w0).T, *geometry, groups)
        np.testing.assert_array_equal(y.eval(feeds), expected)
    target = current_target()
    if target.vector_bytes == 32 and target.extensions[-1:] == ("avx2",):
        assert kind in {step.kind for step in graph.explain(feeds, [y]).kernels}


def test_activations_stay_codes_between_layers(level):
    """Scales that are powers of two leave the floats exact, so the two ways agree to the bit."""
    results, x = [], rng.standard_normal((2, 16, 12, 12), np.float32)
    weights, bias = codes((2, 16, 16, 1, 1), "int8"), np.arange(16, dtype=np.float32) / 8
    for backend in ("reference", "compiled"):
        graph = samediff.SameDiff(backend=backend)

        def rounded(x, scale, zero):
            grid = np.float32(scale), np.uint8(zero)
            return Dequantize()(Quantize()(x, *grid), *grid)

        def layer(x, w, graph=graph):
            return Convolution()(
                x, Dequantize(0)(graph.constant(None, w), np.full(16, 2**-8, "f4")), bias
            )

        first = rounded(graph.placeholder("x", x.shape), 2**-5, 128)
        second = rounded(layer(rounded(layer(first, weights[0]), 2**-5, 0), weights[1]), 2**-4, 120)
        y = rounded(MaxPool((2, 2), (2, 2))(rounded(first + second, 2**-4, 0)), 2**-4, 0)
        results.append(y.eval({"x": x}))
    np.testing.assert_array_equal(*results)
    kernels = graph.explain({"x": x}, [y]).kernels
    assert [step.kind for step in kernels].count("integer") == 2
    assert all(step.bytes < 4 * x.size for step in kernels if step.kind == "integer")


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_quantising_rounds_ties_to_even_and_holds_any_float(dtype, backend):
    x = np.float32([0.25, 0.75, -0.25, -0.75, 1e30, -1e30, np.inf, -np.inf, 3e6, -3e6, np.nan])
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    graph = samediff.SameDiff(backend=backend)
    y = Quantize(dtype)(graph.placeholder("x", x.shape), np.float32(0.5), np.array(7, dtype))
    assert y.eval({"x": x}).tolist() == [7, 9, 7, 5, *[high, low] * 3, low]


@pytest.mark.parametrize("name", ["vpdpbusd", "sdot"])
def test_an_instruction_that_this_cpu_may_lack_serves_by_its_definition(name, monkeypatch):
    row = next(row for row in micro_kernels.MICRO_KERNELS if row.name == name)
    defined = row._replace(multiply_add=functools.partial(byte_quads, row.operand), needs=None)
    monkeypatch.setattr(micro_kernels, "MICRO_KERNELS", (defined, *micro_kernels.MICRO_KERNELS))
    monkeypatch.setattr(ProgramEntry, "read", lambda entry: None)
    monkeypatch.setattr(ProgramEntry, "write", lambda entry, program: None)
    test_one_matmul_serves_all_sizes_codes_and_zero_points("uint8", "int8", None)


def test_the_plan_gives_an_integer_kernel_its_share_of_the_integer_limit():
    graph, x = samediff.SameDiff(threads=1), codes((64, 64), "uint8")
    IntegerMatMul()(graph.placeholder("x", x.shape, "uint8"), codes((64, 64), "int8"))
    assert re.search(r"% +\d+% +integer .*G on 8-bit codes", repr(graph.explain({"x": x})), re.S)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_a_quantised_activation_is_looked_up(dtype, level):
    graph, x = samediff.SameDiff(), codes((3, 500), dtype)
    scale, zero = np.float32(2**-5), np.array(np.iinfo(dtype).min + 100, dtype)
    real = Dequantize()(graph.placeholder("x", x.shape, dtype), scale, zero)
    gate = Dequantize()(Quantize(dtype)(graph.nn.tanh(real), scale, zero), scale, zero)
    y = Quantize(dtype)(real * gate, scale, zero)
    steps = x.astype(int) - zero
    expected = np.rint(steps * np.rint(np.tanh(steps / 32) * 32) / 32) + zero
    np.testing.assert_array_equal(y.eval({"x": x}), expected.clip(max=np.iinfo(dtype).max))
    assert [step.ops[0] for step in graph.explain({"x": x}, [y]).kernels] == ["gather"]


def test_no_table_is_made_of_a_gather_that_other_codes_would_overrun():
    graph, x = samediff.SameDiff(), codes((3, 500), "uint8") // 2
    values = np.linspace(-2, 2, 256, dtype=np.float32)
    places = graph.placeholder("x", x.shape, "uint8").cast_to("int64") + 128
    y = Quantize("int8")(graph.nn.tanh(Gather()(values, places)), np.float32(2**-3))
    np.testing.assert_array_equal(y.eval({"x": x}), np.rint(8 * np.tanh(values[128:][x])))
