"""Products and lookups on weights that stay packed, against floats that NumPy dequantises."""

import ml_dtypes
import numpy as np
import pytest
from compiler.levels import LEVELS, use_level
from formats.onnx.models import parsed, run_onnxruntime
from onnx import numpy_helper

import samediff
from samediff.backends import packed_weights
from samediff.backends.allocation import adjacent_bytes
from samediff.compiler.cpu.target import current_target

# None, each height of the GEMV, the least of the GEMM, and more than one block of rows.
ROWS = [0, 1, 2, 3, 4, 5, 13, 150]


def assert_close(actual, expected, tolerance=1e-5):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, 0, tolerance * np.abs(expected).max(initial=0))


def use(level, monkeypatch):
    if level == "checked":
        monkeypatch.setenv("SAMEDIFF_CHECK", "1")
    else:
        use_level(level, monkeypatch)


def in_bytes(codes, bits):
    codes = np.pad(codes, [(0, 0), (0, -codes.shape[1] % (8 // bits))])
    fields = codes.reshape(len(codes), -1, 8 // bits) << np.arange(0, 8, bits)
    return fields.sum(-1).astype(np.uint8)


def n_bits(depth, columns, bits, block, zeros=None, level=0, dtype="float", fill=None):
    """A model, and its [depth, columns] weights."""
    rng, blocks = np.random.default_rng(0), -(-depth // block)
    codes = rng.integers(0, 2**bits, (columns, blocks * block))
    codes = codes if fill is None else np.full_like(codes, fill)
    scales = rng.standard_normal((columns, blocks)).astype("f4" if dtype == "float" else "f2")
    stored = {"w": in_bytes(codes, bits).reshape(columns, blocks, -1), "s": scales}
    points = np.full(scales.shape, 2 ** (bits - 1))
    if zeros == "packed":
        points = rng.integers(0, 2**bits, scales.shape)
        stored["z"] = in_bytes(points, bits)
    elif zeros == "float":
        stored["z"] = points = rng.uniform(0, 2**bits, scales.shape).astype(scales.dtype)
    attributes = f"K={depth}, N={columns}, bits={bits}, block_size={block}, accuracy_level={level}"
    text = f"""({dtype}[n, {depth}] x) => ({dtype}[n, {columns}] y) {{
        y = com.microsoft.MatMulNBits<{attributes}>(x, {", ".join(stored)}) }}"""
    weights = (codes - points.repeat(block, 1).astype("f8")) * scales.repeat(block, 1)
    return parsed(text, 21, **stored), weights[:, :depth].T


def dequantized(shape, dtype, axis=None, block=0, zeros=True, turned=False):
    rng, limits = np.random.default_rng(0), ml_dtypes.iinfo(dtype)
    sizes = () if axis is None else (shape[axis],)
    if block:
        sizes = tuple(-(-n // block) if i == axis else n for i, n in enumerate(shape))
    codes, points = (rng.integers(limits.min, limits.max + 1, x) for x in (shape, sizes))
    scales = np.asarray(rng.standard_normal(sizes), "f4")
    stored = {"w": codes.astype(dtype), "s": scales} | {"z": np.asarray(points).astype(dtype)}
    if not zeros:
        points = 0 * stored.pop("z").astype(int)

    def spread(x):
        if block:
            return x.repeat(block, axis)[: shape[0], : shape[1]]
        return x if axis is None else np.expand_dims(x, 1 - axis)

    weights = (codes - spread(points)) * spread(scales).astype("f8")
    weights = weights.T if turned else weights
    text = f"""(float[n, {len(weights)}] x) => (float[n, {weights.shape[1]}] y) {{
        d = DequantizeLinear<axis={axis or 0}, block_size={block}>({", ".join(stored)})
        t = {"Transpose" if turned else "Identity"}(d)
        y = MatMul(x, t) }}"""
    return parsed(text, 21, **stored), weights


def floats(depth, columns, dtype, turned=False):
    weights = np.random.default_rng(0).standard_normal((depth, columns)).astype(dtype)
    text = f"""(float[n, {depth}] x) => (float[n, {columns}] y) {{
        d = Cast<to=1>(w)
        t = {"Transpose" if turned else "Identity"}(d)
        y = MatMul(x, t) }}"""
    return parsed(text, 21, w=weights.T.copy() if turned else weights), weights.astype("f8")


# How to make the model, and the format of its kernels.
FORMS = {
    "4-bit": (lambda: n_bits(608, 117, 4, 32), "uint4"),
    "4-bit-ragged-zeros": (lambda: n_bits(70, 35, 4, 16, "packed"), "uint4"),
    "4-bit-long-blocks": (lambda: n_bits(1024, 9, 4, 512, "float"), "uint4"),
    "2-bit": (lambda: n_bits(112, 300, 2, 16, "packed"), "uint2"),
    "8-bit": (lambda: n_bits(320, 33, 8, 64, "packed"), "uint8"),
    "int8-per-column": (lambda: dequantized((301, 45), np.int8, 1, zeros=False), "uint8"),
    "int8-per-row": (lambda: dequantized((45, 301), np.int8, 0), "uint8"),
    "uint8-whole-turned": (lambda: dequantized((50, 192), np.uint8, turned=True), "uint8"),
    "int8-blocks": (lambda: dequantized((50, 37), np.int8, 0, 12), "uint8"),
    "int4-blocks": (lambda: dequantized((96, 37), ml_dtypes.int4, 0, 32, zeros=False), "uint4"),
    "uint4-blocks-across": (lambda: dequantized((21, 80), ml_dtypes.uint4, 1, 32), "uint4"),
    "float16": (lambda: floats(301, 250, np.float16), "float16"),
    "bfloat16-turned": (lambda: floats(250, 301, ml_dtypes.bfloat16, True), "bfloat16"),
}


def kinds(graph, feeds, outputs=None):
    plan = graph.explain(feeds, outputs)
    assert not plan.host_steps
    return [step.kind for step in plan.kernels]


def check_both_directions(form, rows=ROWS):
    make, name = FORMS[form]
    (model, weights), rng = make(), np.random.default_rng(1)
    graph = samediff.load(model, threads=2)
    loss = (graph["y"] * graph.placeholder("g", (None, weights.shape[1]))).sum()
    wanted = ["y", graph.grad(loss, "x")[0].name]
    for count in rows:
        x, g = (rng.standard_normal((count, n), np.float32) for n in weights.shape)
        y, dx = graph.output({"x": x, "g": g}, wanted).values()
        assert_close(y, x @ weights)
        assert_close(dx, g @ weights.T)
    assert kinds(graph, {"x": x, "g": g}, wanted).count(f"{name} by float32") == 2


@pytest.mark.parametrize("form", FORMS)
def test_products_and_their_input_gradients(form, monkeypatch):
    monkeypatch.setenv("SAMEDIFF_CHECK", "1")
    check_both_directions(form)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("form", ["2-bit", "int8-blocks", "float16"])
def test_each_instruction_set(form, level, monkeypatch):
    use_level(level, monkeypatch)
    check_both_directions(form, [1, 4, 13])


def rounded(x, length):
    """To 255 levels, in groups. Only some CPUs have kernels that gain from it."""
    if "avx2" not in current_target().extensions:
        return x
    groups = np.pad(x, [(0, 0), (0, -x.shape[1] % length)]).reshape(-1, length).astype("f8")
    steps = np.abs(groups).max(1, keepdims=True) / 127
    padded = (np.round(groups / np.where(steps, steps, 1)) * steps).reshape(len(x), -1)
    return padded[:, : x.shape[1]]


ROUNDED = {
    "4-bit": (1184, 117, 4, 32, None),
    "ragged-zeros": (70, 35, 4, 16, "packed"),
    "long-blocks": (256, 20, 4, 128, "float"),
    "2-bit": (96, 33, 2, 32, "packed"),
}


@pytest.mark.parametrize(
    ("form", "level"),
    [*((form, "checked") for form in ROUNDED), *(("4-bit", level) for level in LEVELS)],
)
def test_activations_are_rounded_where_the_file_allows_it(form, level, monkeypatch):
    use(level, monkeypatch)
    model, weights = n_bits(*ROUNDED[form], level=4)
    graph, rng = samediff.load(model, threads=2), np.random.default_rng(1)
    for count in ROWS[1:]:
        # Values near a tie could round either way.
        x = rng.integers(-40, 41, (count, len(weights))).astype("f4") / 8
        x[:, ::16] = 41 / 8
        x[0, :32] = 0
        expected = rounded(x, min(ROUNDED[form][3], 32)) @ weights
        assert_close(graph.output({"x": x})["y"], expected)


TRAINED = {
    "4-bit": (lambda: n_bits(96, 1030, 4, 32, level=4), 0.03),
    "4-bit-ragged-zeros": (lambda: n_bits(150, 35, 4, 64, "packed", level=4), 0.03),
    "4-bit-exact": (lambda: n_bits(96, 100, 4, 32), 1e-5),
    "float32": (lambda: floats(301, 250, np.float32), 1e-5),
    "float32-turned": (lambda: floats(250, 264, np.float32, turned=True), 1e-5),
}


def input_gradient_of_a_step(model, shape, g):
    """The input becomes weights of zero, and takes a plain step."""
    del model.graph.input[:]
    model.graph.initializer.append(numpy_helper.from_array(np.zeros(shape, np.float32), "x"))
    graph = samediff.load(model, threads=2)
    graph.make_trainable("x")
    y = graph["y"]
    graph.training_config = samediff.TrainingConfig((y * g + y * y).sum(), samediff.Sgd(1.0))
    graph.fit_batch({})
    return -graph["x"].value


@pytest.mark.parametrize(
    ("form", "level"),
    [*((form, "checked") for form in TRAINED), *(("4-bit", level) for level in LEVELS)],
)
def test_a_training_step_reads_the_same_copy(form, level, monkeypatch):
    use(level, monkeypatch)
    (make, tolerance), rng = TRAINED[form], np.random.default_rng(1)
    model, weights = make()
    g = rng.standard_normal((23, weights.shape[1]), np.float32)
    sizes = []
    monkeypatch.setattr(
        packed_weights, "adjacent_bytes", lambda ns: sizes.extend(ns) or adjacent_bytes(ns)
    )
    assert_close(input_gradient_of_a_step(model, (23, len(weights)), g), g @ weights.T, tolerance)
    assert sum(size > weights.size // 4 for size in sizes) == 1


@pytest.mark.parametrize("fill", [0, 15])
def test_the_largest_gradients_do_not_overflow(fill):
    model, weights = n_bits(32, 64, 4, 32, "packed", level=4, fill=fill)
    g = np.sign(weights[:3]).astype(np.float32) * np.float32([[1], [-1], [1e20]])
    found = input_gradient_of_a_step(model, (3, 32), g)
    np.testing.assert_allclose(found, g @ weights.T, 0.01)


@pytest.mark.parametrize("rows", [1, 7])
def test_the_largest_codes_do_not_overflow(rows):
    model, weights = n_bits(64, 16, 4, 32, level=4, fill=15)
    for sign in (1, -1):
        x = np.full((rows, 64), sign * 3e30, np.float32)
        assert_close(samediff.load(model).output({"x": x})["y"], x @ weights)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_activation_spoils_its_own_row_alone(bad):
    model, _ = n_bits(64, 16, 4, 32, level=4)
    x = np.ones((3, 64), np.float32)
    x[1, 40] = bad
    y = samediff.load(model).output({"x": x})["y"]
    np.testing.assert_array_equal(np.isfinite(y), np.repeat([[True], [False], [True]], 16, 1))


@pytest.mark.parametrize("shape", [(64,), (2, 1, 64), (3, 5, 64), (2, 0, 64)])
@pytest.mark.parametrize("level", [0, 4])
def test_epilogues_at_any_rank(shape, level, monkeypatch):
    monkeypatch.setenv("SAMEDIFF_CHECK", "1")
    model, weights = n_bits(64, 21, 4, 32, level=level)
    for end in (model.graph.input[0], model.graph.output[0]):
        end.type.tensor_type.ClearField("shape")
    graph = samediff.load(model)
    bias = np.arange(21, dtype=np.float32)
    y = graph.nn.relu(graph["y"] + bias).permute(range(len(shape))[::-1])
    x = np.random.default_rng(1).standard_normal(shape, np.float32)
    assert_close(y.eval({"x": x}), np.maximum(x @ weights + bias, 0).T, 0.02 if level else 1e-5)


@pytest.mark.parametrize("suffix", ["onnx", "samediff"])
def test_a_saved_model_rounds_as_before(suffix, tmp_path):
    graph = samediff.load(n_bits(64, 21, 4, 32, level=4)[0])
    graph.outputs = [graph.nn.relu(graph["y"], name="z")]
    graph.save(path := tmp_path / f"model.{suffix}")
    feeds = {"x": np.random.default_rng(1).standard_normal((3, 64), np.float32)}
    np.testing.assert_array_equal(samediff.load(path).output(feeds)["z"], graph.output(feeds)["z"])


def test_a_float16_model_keeps_its_scales_narrow():
    model, weights = n_bits(64, 320, 4, 32, dtype="float16")
    x = np.random.default_rng(1).standard_normal((2, 64)).astype(np.float16)
    graph = samediff.load(model)
    assert_close(graph.output({"x": x})["y"], x @ weights, 1e-3)
    (product,) = (step for step in graph.explain({"x": x}).kernels if step.multiply_adds)
    assert product.bytes == 320 * 2 * 18 + 2 * 64 * 4 + 2 * 320 * 2


@pytest.mark.parametrize(
    ("dtype", "bits", "zeros"),
    [
        (np.uint8, 4, False),
        (np.uint8, 4, True),
        (np.uint8, 8, True),
        (ml_dtypes.int4, 4, False),
        (ml_dtypes.uint4, 4, False),
        (ml_dtypes.uint4, 4, True),
    ],
)
@pytest.mark.parametrize("backend", ["reference", "compiled"])
def test_lookups_match_onnxruntime(dtype, bits, zeros, backend):
    rng = np.random.default_rng(0)
    codes, points = rng.integers(0, 2**bits, (50, 96)), rng.integers(0, 2**bits, (50, 3))
    codes, points = (in_bytes(x, bits) if dtype is np.uint8 else x for x in (codes, points))
    stored = {"w": codes.astype(dtype), "s": rng.standard_normal((50, 3), np.float32)}
    stored |= {"z": points.astype(dtype)} if zeros else {}
    model = parsed(
        f"""(int64[a, b] i) => (float[a, b, 96] y) {{
        y = com.microsoft.GatherBlockQuantized<bits={bits}, block_size=32>(w, i, s{", z" * zeros})
        }}""",
        21,
        **stored,
    )
    feeds = {"i": np.array([[0, 49, -1], [7, 7, 20]])}
    y = samediff.load(model, backend=backend).output(feeds)["y"]
    assert_close(y, run_onnxruntime(model, feeds)[0])
