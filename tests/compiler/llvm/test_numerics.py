import ctypes

import ml_dtypes
import numpy as np
import pytest
import scipy.special

import samediff
from samediff.compiler.cpu.target import current_target
from samediff.compiler.llvm.builder import KernelBuilder
from samediff.compiler.llvm.linking import address_of
from samediff.core.dtypes import INT32

SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-45, 1e-39, 88.7, 88.8, -87.5, -103.9, -1e30, 3e38]


def compiled(function, *arrays):
    graph = samediff.SameDiff()
    feeds = {f"x{i}": array for i, array in enumerate(arrays)}
    y = function(*(graph.placeholder(name, [None] * a.ndim, a.dtype) for name, a in feeds.items()))
    return y.eval(feeds)


@pytest.mark.parametrize(
    ("name", "oracle"),
    [(name, getattr(np, name)) for name in ("exp", "expm1", "log", "log1p", "tanh", "sin", "cos")]
    + [("erf", scipy.special.erf)],
)
def test_elementary_functions_are_within_three_ulps(name, oracle, cpu_level):
    every_exponent = np.arange(0, 2**32, 8191, dtype=np.uint64).astype(np.uint32).view(np.float32)
    with np.errstate(all="ignore"):
        x = np.concatenate([every_exponent, np.linspace(-6, 6, 200_001), SPECIAL]).astype("f4")
        expected = oracle(x.astype(np.float64)).astype(np.float32)

    actual = compiled(getattr(samediff.math, name), x)

    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    np.testing.assert_array_max_ulp(actual[finite], expected[finite], 3)
    zero = expected == 0
    np.testing.assert_array_equal(np.signbit(actual[zero]), np.signbit(expected[zero]))


def test_powers_are_within_three_ulps(cpu_level):
    rng, corners = np.random.default_rng(0), [*SPECIAL, 1, -1, 2, -3, 0.5, 0.01]
    bases = np.concatenate([np.exp(rng.uniform(-100, 88, 300)), rng.normal(1, 0.1, 300), corners])
    powers = np.concatenate([rng.normal(0, 1, 100), rng.normal(0, 300, 100), corners])
    x, y = (grid.ravel().astype("f4") for grid in np.meshgrid(bases, powers))
    with np.errstate(all="ignore"):
        expected = np.float_power(x, y).astype(np.float32)

    actual = compiled(lambda x, y: x**y, x, y)

    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    np.testing.assert_array_max_ulp(actual[finite], expected[finite], 3)


def test_gelu_vanishes_far_to_the_left():
    x = np.float32([-6, -100, -1e10, -3e38])
    np.testing.assert_allclose(compiled(samediff.nn.gelu, x), 0, atol=1e-8)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrow_floats_convert_exactly(dtype, cpu_level):
    with np.errstate(all="ignore"):
        narrow = np.arange(2**16, dtype=np.uint16).view(dtype)
        wide = narrow.astype(np.float32)
        halfway = ((wide[:-1].astype(np.float64) + wide[1:]) / 2).astype(np.float32)
        near = [np.nextafter(halfway, np.float32(side)) for side in (np.inf, -np.inf)]
        x = np.concatenate([wide, halfway, *near, np.float32([65519, 65520, 1e9])])
        expected = x.astype(dtype).astype(np.float32)

    np.testing.assert_array_equal(compiled(lambda x: x.cast_to("float32"), narrow), wide)
    np.testing.assert_array_equal(compiled(lambda x: x.cast_to(dtype), x).astype("f4"), expected)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64", "uint64", "float32"])
@pytest.mark.parametrize("operator", ["__floordiv__", "__mod__"])
def test_division_follows_numpy_and_never_traps(dtype, operator):
    info = np.iinfo(dtype) if "int" in dtype else np.finfo(dtype)
    numbers = np.array([info.min, info.max], dtype)
    numbers = np.concatenate([numbers, np.array([0, 1, -1, 7, -7, 2, -2]).astype(dtype)])
    a, b = (grid.ravel() for grid in np.meshgrid(numbers, numbers))
    with np.errstate(all="ignore"):
        expected = getattr(a, operator)(b)

    np.testing.assert_array_equal(compiled(lambda a, b: getattr(a, operator)(b), a, b), expected)


@pytest.mark.parametrize("power", [0, 1, 2, 3, -1, -2, 0.5, -0.5, 0.75, -0.75, 1.5, -1.75, 0.3])
def test_fixed_powers_agree_with_pow(power):
    x = np.float32([0.0, -0.0, np.inf, -np.inf, np.nan, -2.0, 1e-20, 1e20, 0.3, 7.0])
    with np.errstate(all="ignore"):
        expected = np.float_power(x, np.full(len(x), np.float32(power))).astype(np.float32)
    np.testing.assert_allclose(compiled(lambda x: x**power, x), expected, rtol=1e-6, atol=1e-38)


@pytest.mark.parametrize("axis", [0, 1])
def test_long_sums_keep_their_digits(axis):
    x = np.full((3_000_000, 3) if axis == 0 else (3, 3_000_000), 0.1, np.float32)
    np.testing.assert_allclose(compiled(lambda x: x.sum(axis), x), 3e6 * x[0, 0], rtol=2e-7)


@pytest.mark.parametrize("backend", ["compiled", "reference"])
@pytest.mark.parametrize("reverse", [False, True])
def test_long_running_sums_keep_their_digits(reverse, backend):
    graph = samediff.SameDiff(backend=backend)
    totals = graph.cumsum(graph.placeholder("x", (2, None)), axis=1, reverse=reverse)
    for length in (5, 2_000_000):
        x = np.full((2, length), 0.1, np.float32)
        expected = (np.arange(1, length + 1) * float(x[0, 0]))[:: -1 if reverse else 1]
        np.testing.assert_allclose(totals.eval({"x": x})[1], expected, rtol=2e-7)


def scattered_in_a_loop(graph, table, ids, rows):
    return graph.while_loop(
        [graph.literal(0), table],
        lambda i, total: i < 1,
        lambda i, total: (i + 1, graph.scatter_add(total, ids, rows)),
    )[1]


@pytest.mark.parametrize("backend", ["compiled", "reference"])
@pytest.mark.parametrize(
    "add",
    [
        lambda graph, table, ids, rows: graph.scatter_add(table, ids, rows),
        lambda graph, table, ids, rows: table + graph.unsorted_segment_sum(rows, ids, table.dim(0)),
        lambda graph, table, ids, rows: table + graph.grad(table[ids] * rows, [table])[0],
        scattered_in_a_loop,
    ],
    ids=["scatter", "segments", "gradient", "in_place"],
)
def test_many_repeats_of_an_index_keep_their_digits(add, backend):
    graph = samediff.SameDiff(backend=backend)
    inputs = graph.placeholder("table", ("m", 2)), graph.placeholder("ids", ("n",), "int64")
    totals = add(graph, *inputs, graph.placeholder("rows", ("n", 2)))
    for size, count in ((3, 5), (3, 30_000), (10**6, 200_000)):
        table, rows = np.ones((size, 2), np.float32), np.full((count, 2), 0.1, np.float32)
        expected = table.astype(float)
        expected[1] += count * float(rows[0, 0])
        found = totals.eval({"table": table, "ids": np.ones(count, int), "rows": rows})
        np.testing.assert_allclose(found, expected, rtol=2e-7)


def test_a_training_step_sums_many_repeats_of_an_id():
    graph = samediff.SameDiff()
    table = graph.var("table", np.zeros((2000, 2), np.float32))
    loss = (graph.gather(table, graph.placeholder("ids", ("n",), "int64")) * 0.1).sum()
    graph.training_config = samediff.TrainingConfig(loss, updater=samediff.Sgd(1.0))

    graph.fit_batch({"ids": np.full(200_000, 7)})

    np.testing.assert_allclose(table.value[6:8], [[0, 0], [-20_000, -20_000]], rtol=2e-7)


@pytest.mark.parametrize("position", [0, 5, 36])
def test_nan_wins_a_maximum_wherever_it_is(position):
    x = np.arange(37, dtype=np.float32)
    x[position] = np.nan
    assert np.isnan(compiled(lambda x: x.max(), x))
    np.testing.assert_array_equal(compiled(samediff.nn.relu, -x), np.maximum(-x, 0))


@pytest.mark.skipif(not current_target().is_x86, reason="sets x86's control register")
def test_tiny_float16_survive_a_cpu_that_flushes_subnormals():
    k = KernelBuilder(current_target().unchecked, INT32)
    (cell := k.array(INT32, 1)).store(k.parameters[0])
    k.call("llvm.x86.sse.ldmxcsr", [cell])
    set_mode = ctypes.CFUNCTYPE(None, ctypes.c_int)(address_of(_kept := k.finish()))
    steps = np.arange(2048, dtype=np.uint16)

    set_mode(0x9FC0)  # as after torch.set_flush_denormal(True)
    try:
        wide = compiled(lambda x: x.cast_to("float32"), steps.view(np.float16))
    finally:
        set_mode(0x1F80)

    np.testing.assert_array_equal(wide, steps * 2.0**-24)


def test_one_value_narrowed_with_and_without_a_sign_in_one_kernel():
    graph, values = samediff.SameDiff(), np.int32([200, -3, 77] * 7)
    x = graph.placeholder("x", values.shape, "int32")
    y = x.cast_to("int8").cast_to("int32") - x.cast_to("uint8").cast_to("int32")
    assert y.eval({"x": values}).tolist() == [-256, -256, 0] * 7
