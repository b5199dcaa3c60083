"""`shapes=` on files that have their sizes baked in."""

import numpy as np
import onnx
import pytest
from formats.onnx.models import assert_same, normal, parsed, run_onnxruntime
from formats.tensorflow import graphs

import samediff

# The reshapes of PyTorch's multi-head attention, on [batch, length, 12] with 3 heads.
ATTENTION = """
    steps = Transpose <perm = [1, 0, 2]> (x)
    split = Reshape (steps, s0)
    heads = Transpose <perm = [1, 0, 2]> (split)
    grouped = Reshape (heads, s1)
    mixed = Softmax <axis = 2> (grouped)
    back = Transpose <perm = [2, 0, 1, 3]> (mixed)
    rows = Reshape (back, s2)
    normed = Softmax (rows)
    again = Reshape (normed, s3)
    y = Transpose <perm = [1, 0, 2]> (again)"""

# Each case gives the input's shape and the constants for any batch size b and length n.
CASES = {
    "flatten": ("y = Reshape (x, s0)", lambda b, n: [(b, n, 4), (b, 4 * n)]),
    "rest": ("y = Reshape (x, s0)", lambda b, n: [(b, n, 4), (b, -1, 2)]),
    "rows": ("y = Reshape (x, s0)", lambda b, n: [(b, n, 4), (b * n, 4)]),
    "unit-channel": ("y = Reshape (x, s0)", lambda b, n: [(b, n, 4), (b, 1, n, 4)]),
    "resize": ("y = Resize (x, , , s0)", lambda b, n: [(b, n, 4), (b, n, 8)]),
    "attention": (
        ATTENTION,
        lambda b, n: [(b, n, 12), (n, 3 * b, 4), (b, 3, n, 4), (n * b, 12), (n, b, 12)],
    ),
}


def exported(body, shape, *constants):
    text = f"(float{list(shape)} x) => (float[] y) {{ {body} }}"
    return parsed(text, **{f"s{i}": np.int64(sizes) for i, sizes in enumerate(constants)})


@pytest.mark.parametrize(("batch", "length"), [("batch", 5), (2, 5), (None, "length")])
@pytest.mark.parametrize("baked_batch", [1, 4])
@pytest.mark.parametrize("name", CASES)
def test_agrees_with_a_file_exported_at_the_new_size(name, baked_batch, batch, length):
    body, sizes = CASES[name]
    wanted = sizes(2, 5 if length == 5 else 7)
    shapes, feeds = {"x": (batch, length, wanted[0][-1])}, {"x": normal(*wanted[0])}
    baked = exported(body, *sizes(baked_batch, 5))
    if length != 5 and name == "attention":  # rows hold both sizes, and do not tell them apart
        with pytest.raises(samediff.SameDiffError, match="Reshape 'again'"):
            samediff.load(baked, shapes=shapes)
        return
    actual = samediff.load(baked, shapes=shapes, backend="reference").output(feeds)["y"]
    assert_same([actual], run_onnxruntime(exported(body, *wanted), feeds))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"x": ("batch", 3)}, "Concat 'y'.*ties the model"),
        ({"x": (2, 3)}, "Concat 'y'.*ties the model"),
        ({"x": ("batch",)}, "needs 2 sizes"),
        ({"z": (1, 3)}, "no input is named 'z'"),
    ],
)
def test_refusal_names_the_obstacle(shapes, message):
    text = "(float[1, 3] x) => (float[1, 5] y) { y = Concat <axis = 1> (w, x) }"
    with pytest.raises(samediff.SameDiffError, match=message):
        samediff.load(parsed(text, w=normal(1, 2)), shapes=shapes)


BRANCH = """total = ReduceSum <keepdims = 0> (x)
    large = Greater (total, total)
    y = If (large) <then_branch = a () => (float[] p) { p = Reshape (x, s0) },
                    else_branch = b () => (float[] q) { q = Flatten (x) }>"""

# Each runs at any batch size with the likeliest reading of its constants, and gives wrong numbers.
DOUBTFUL = {
    "reshape-as-transpose": (
        "t = Transpose <perm = [1, 0, 2]> (x) y = Reshape (t, s0)",
        [(1, 5, 4), (1, 5, 4)],
        "Reshape 'y'.*mixed up in Reshape 'y'",
    ),
    "unit-axes-in-a-row": (
        "r = Reshape (x, s0) y = Softmax <axis = 0> (r)",
        [(1, 4), (1, 1, 4)],
        "Reshape 'r'.*mixed up in Softmax 'y'",
    ),
    "rows-or-columns": (
        "t = Transpose <perm = [1, 0, 2]> (x) r = Reshape (t, s0) y = Softmax <axis = 0> (r)",
        [(1, 5, 4), (5, 4)],
        "Reshape 'r'.*mixed up in Softmax 'y'",
    ),
    "slice-of-1": ("y = Slice (x, s0, s1)", [(1, 4), (0, 0), (1, 2)], "Slice 'y'.*mixed up"),
    "slice-of-4": ("y = Slice (x, s0, s1, s0)", [(4, 3), (0,), (4,)], "Slice 'y'.*mixed up"),
    "branch-of-1": (BRANCH, [(1, 2, 3), (1, -1)], "If 'y'.*Reshape 'p' inside"),
    "branch-of-4": (BRANCH, [(4, 2, 3), (4, -1)], "If 'y'.*Reshape 'p' inside"),
    "branch-with-value-ints": (
        f"s0 = Constant <value_ints = [1, -1]> () {BRANCH}",
        [(1, 2, 3)],
        "If 'y'.*Reshape 'p' inside",
    ),
    "branch-that-computes": (
        BRANCH.replace("p = Reshape (x, s0)", "s = Concat <axis = 0> (s0, s1) p = Reshape (x, s)"),
        [(1, 2, 3), (1,), (-1,)],
        "If 'y'.*Reshape 'p' inside",
    ),
    "loop": (
        """once = Constant <value_int = 1> () y = Loop (once, , x)
        <body = b (int64 i, bool c, float[] a) => (c, p) { p = Reshape (a, s0) }>""",
        [(1, 6), (1, -1)],
        "Loop 'y'.*Reshape 'p' inside",
    ),
}


@pytest.mark.parametrize("batch", ["batch", 6])
@pytest.mark.parametrize(("body", "sizes", "message"), DOUBTFUL.values(), ids=DOUBTFUL)
def test_a_doubtful_constant_is_refused(body, sizes, message, batch):
    with pytest.raises(samediff.SameDiffError, match=message):
        samediff.load(exported(body, *sizes), shapes={"x": (batch, *sizes[0][1:])})


def calling(body):
    header = '<domain: "local", opset_import: ["": 17]>'
    text = f"(float[1, 2, 3] x) => (y) {{ y = local.f (x, s) }} {header} f (a, s) => (b) {{{body}}}"
    return parsed(text, s=np.int64([1, -1]))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (calling("b = Reshape (a, s)"), "f 'y'.*Reshape 'b' inside"),
        (parsed("(float[1, 2, 3] x) => (y) { y = Reshape <shape = [1, -1]> (x) }", 4), "attribute"),
    ],
    ids=["function", "attribute"],
)
def test_a_constant_that_is_out_of_reach_is_refused(model, message):
    with pytest.raises(samediff.SameDiffError, match=message):
        samediff.load(model, shapes={"x": ("batch", 2, 3)})


def test_a_function_may_reshape_what_has_no_dynamic_dimension():
    model = calling(
        "k = Constant <value_floats = [1., 2., 3.]> () r = Reshape (k, s) b = Mul (a, r)"
    )
    graph = samediff.load(model, shapes={"x": ("batch", 2, 3)}, backend="reference")
    x = normal(4, 2, 3)
    assert_same([graph.output({"x": x})["y"]], [x * np.float32([1, 2, 3])])


@pytest.mark.parametrize("first", [-1, 0])
def test_a_size_that_is_declared_as_0_is_made_dynamic(first):
    model, x = exported("y = Reshape (x, s0)", (0, 2, 3), (first, 6)), normal(4, 2, 3)
    graph = samediff.load(model, shapes={"x": ("batch", 2, 3)}, backend="reference")
    assert_same([graph.output({"x": x})["y"]], [x.reshape(4, 6)])


def test_a_model_that_is_too_large_to_compare_is_refused():
    model = exported("y = Reshape (x, s0)", (1, 2**25, 2**25), (1, 2**25, 2**25))
    with pytest.raises(samediff.SameDiffError, match="could not be compared"):
        samediff.load(model, shapes={"x": ("batch", 2**25, 2**25)})


@pytest.mark.parametrize("baked", [1, 4])
def test_a_batch_that_was_merged_with_a_dynamic_dimension_is_refused(baked):
    text = f"(float[{baked}, n, 3] x) => (float[] y) {{ r = Reshape (x, a) y = Reshape (r, b) }}"
    model = parsed(text, a=np.int64([-1, 3]), b=np.int64([baked, -1, 3]))
    with pytest.raises(samediff.SameDiffError, match=r"Reshape 'y'.*mixed up"):
        samediff.load(model, shapes={"x": ("batch", "n", 3)})


@pytest.mark.parametrize("outputs", [None, ["grouped"]])
@pytest.mark.parametrize("batch", ["batch", 2])
def test_saving_gives_the_nodes_and_signature_of_the_file(batch, outputs, tmp_path):
    body, sizes = CASES["attention"]
    baked, path = exported(body, *sizes(1, 5)), tmp_path / "model.onnx"
    baked = onnx.shape_inference.infer_shapes(baked)
    graph = samediff.load(baked, shapes={"x": (batch, 5, 12)}, outputs=outputs)
    graph.save(path)
    saved = onnx.load(path)
    assert saved.graph.input == baked.graph.input
    assert list(saved.graph.node) == baked.graph.node[: 4 if outputs else None]
    onnx.shape_inference.infer_shapes(saved, strict_mode=True)

    graph.save(path, keep_signature=False)
    feeds = {"x": normal(2, 5, 12)}
    assert_same(run_onnxruntime(onnx.load(path), feeds), list(graph.output(feeds).values()))


@pytest.fixture(params=["onnx", "samediff"])
def load(request, tmp_path):
    """Loads an ONNX model directly, or by way of an archive."""

    def loaded(model, **options):
        if request.param == "samediff":
            samediff.load(model).save(model := tmp_path / "model.samediff")
        return samediff.load(model, backend="reference", **options)

    return loaded


def on_steps(body, length, k):
    text = f"(float[1, 4, {length}] x) => (y) {{ last = Constant <value_ints = [2]> () {body} }}"
    return parsed(text, k=k)


SUM = "total = ReduceSum (x, last)"
DERIVED = {
    "mean": (f"{SUM} y = Div (total, k)", 6, np.float32(6)),
    "mean-of-2": (f"{SUM} y = Mul (total, k)", 2, np.float32(0.5)),
    "mean-of-1": (f"{SUM} y = Div (total, k)", 1, np.float32(1)),
    "from-the-end": ("i = ArgMax <axis = 2> (x) y = Sub (k, i)", 6, np.int64(5)),
    "mean-of-all": ("total = ReduceSum (x) y = Div (total, k)", 6, np.float32(24)),
    "divided-first": ("y = Div (x, k) total = ReduceSum (y, last)", 2, np.float32(2)),
    "unbiased": (f"{SUM} y = Div (total, k)", 6, np.float32(5)),
    "root": (f"{SUM} y = Div (total, k)", 6, np.sqrt(np.float32(6))),
    "corrected": ("m = ReduceMean <axes = [2]> (x) y = Mul (m, k)", 6, np.float32(6 / 5)),
    "pooled-first": (
        """p = MaxPool <kernel_shape = [2], strides = [2]> (x)
        total = ReduceSum (p, last) y = Div (total, k)""",
        14,
        np.float32(7),
    ),
    "last-step": ("y = Gather <axis = 2> (x, k)", 6, np.int64(5)),
    "last-of-2": ("y = Gather <axis = 2> (x, k)", 2, np.int64(1)),
    "reversed": ("y = Gather <axis = 2> (x, k)", 3, np.int64([2, 1, 0])),
    "to-the-end": ("y = Slice (x, last, k, last)", 6, np.int64([6])),
    "whole-window": ("y = AveragePool <kernel_shape = [6]> (x)", 6, np.int64(0)),
    "resolution": ("y = Resize (x, , , k)", 6, np.int64([1, 4, 10])),
}


@pytest.mark.parametrize(("body", "length", "k"), DERIVED.values(), ids=DERIVED)
def test_a_constant_that_may_come_from_a_changed_length_is_refused(load, body, length, k):
    with pytest.raises(samediff.SameDiffError, match=r"'y'.*constant.*trust_shapes=True"):
        load(on_steps(body, length, k), shapes={"x": (1, 4, "length")})


UNRELATED = {
    "factor": ("y = Mul (x, k)", 6, np.float32(7)),
    "half": ("y = Mul (x, k)", 2, np.float32(0.5)),
    "first-step": ("y = Gather <axis = 2> (x, k)", 6, np.int64(0)),
    "last-step": ("y = Gather <axis = 2> (x, k)", 6, np.int64(-1)),
    "last-feature": ("y = Gather <axis = 1> (x, k)", 4, np.int64(3)),
    "best-features": ("y, places = TopK <axis = 1> (x, k)", 3, np.int64([3])),
    "steps-interact": ("y = Softmax <axis = 2> (x)", 1, np.int64(0)),
    "attention": (
        """t = Transpose <perm = [0, 2, 1]> (x) s = MatMul (t, x) scaled = Div (s, k)
        p = Softmax (scaled) y = MatMul (p, t)""",
        2,
        np.float32(2),
    ),
}


@pytest.mark.parametrize(("body", "length", "k"), UNRELATED.values(), ids=UNRELATED)
def test_a_length_that_no_constant_depends_on_is_made_dynamic(load, body, length, k):
    graph = load(on_steps(body, length, k), shapes={"x": (1, 4, "length")})
    feeds = {"x": normal(1, 4, 9)}
    assert_same([graph.output(feeds)["y"]], run_onnxruntime(on_steps(body, 9, k), feeds))


MIXING = {
    "peak": ("peak = ReduceMax (x) y = Div (x, peak)", "ReduceMax 'peak'.*mixed up"),
    "behind-an-argmax": (
        "s = Softmax <axis = 0> (x) m = Mul (s, x) y = ArgMax <axis = 1> (m)",
        "Softmax 's'.*mixed up",
    ),
    "random": ("noise = RandomNormalLike (x) y = Add (x, noise)", "'noise'.*random"),
    "dynamic-quantisation": (
        "q, scale, zero = DynamicQuantizeLinear (x) y = DequantizeLinear (q, scale, zero)",
        "one scale for a whole batch",
    ),
}


@pytest.mark.parametrize("batch", ["batch", None, 3])
@pytest.mark.parametrize(("body", "message"), MIXING.values(), ids=MIXING)
def test_a_batch_whose_examples_mix_is_refused(load, body, message, batch):
    with pytest.raises(samediff.SameDiffError, match=message):
        load(exported(body, (1, 500)), shapes={"x": (batch, 500)})


def test_a_batch_behind_the_steps_is_compared():
    with pytest.raises(samediff.SameDiffError, match="mixed up"):
        samediff.load(exported("y = Softmax <axis = 1> (x)", (5, 1, 4)), shapes={"x": (5, None, 4)})


def test_a_leading_dimension_that_is_named_a_length_is_no_batch():
    model, x = exported("y = Softmax <axis = 0> (x)", (5, 4)), normal(7, 4)
    graph = samediff.load(model, shapes={"x": ("length", 4)}, backend="reference")
    assert_same([graph.output({"x": x})["y"]], [np.exp(x) / np.exp(x).sum(0)])


def test_a_shape_of_any_rank_does_not_escape_the_checks(load):
    with pytest.raises(samediff.SameDiffError, match="needs 2 sizes"):
        load(exported(MIXING["peak"][0], (1, 4)), shapes={"x": None})


def test_a_trusted_change_is_not_checked_but_reshapes_follow_it(load):
    model = exported(
        "r = Reshape (x, s0) peak = ReduceMax (r) y = Div (r, peak)", (1, 2, 3), (1, 6)
    )
    graph, x = load(model, shapes={"x": ("batch", 2, 3)}, trust_shapes=True), normal(4, 2, 3)
    assert_same([graph.output({"x": x})["y"]], [x.reshape(4, 6) / x.max()])


def test_a_statically_quantised_batch_is_made_dynamic(load):
    layers = " ".join(
        f"m{i} = MatMul (h{i}, w) q{i} = QuantizeLinear (m{i}, s, z) "
        f"h{i + 1} = DequantizeLinear (q{i}, s, z)"
        for i in range(6)
    )
    weights = {"w": normal(256, 256) / 16, "s": np.float32(0.01), "z": np.int8(0)}
    model = parsed(f"(float[1, 256] h0) => (h6) {{ {layers} }}", **weights)
    assert load(model, shapes={"h0": ("batch", 256)})["h6"].shape == ("batch", 256)


def test_a_loss_over_the_batch_does_not_stand_in_the_way(tmp_path):
    graph = samediff.SameDiff()
    x, target = graph.placeholder("x", (4, 3)), graph.placeholder("target", (4, 3))
    abs(x - target).mean().rename("loss")
    graph.save(path := tmp_path / "model.samediff")
    graph = samediff.load(path, shapes=dict.fromkeys(["x", "target"], ("batch", 3)))
    assert graph.output({"x": np.zeros((7, 3)), "target": np.ones((7, 3))})["loss"] == 1


@pytest.mark.parametrize("sizes", [[1, -1], [1, 6]])
def test_a_reshape_in_a_tensorflow_file_follows_the_batch(tmp_path, sizes):
    nodes = [graphs.placeholder("x", (1, 2, 3)), graphs.const("sizes", sizes)]
    nodes += [graphs.node("flat", "Reshape", "x", "sizes"), graphs.node("y", "Softmax", "flat")]
    graph = graphs.load(tmp_path, nodes, shapes={"x": ("batch", 2, 3)})
    graph.save(tmp_path / "model.samediff")
    for model in (graph, samediff.load(tmp_path / "model.samediff")):
        assert_same([model.output({"x": np.zeros((2, 2, 3))})["y"]], [np.full((2, 6), 1 / 6, "f")])


@pytest.mark.parametrize(
    ("axis", "shape", "message"), [(0, (None, 6), "mixed up"), (1, (1, None), "constant 6")]
)
def test_a_tensorflow_file_is_checked(tmp_path, axis, shape, message):
    nodes = [graphs.placeholder("x", (1, 6)), graphs.const("axis", axis), graphs.const("n", 6.0)]
    nodes += [graphs.node("total", "Sum", "x", "axis"), graphs.node("y", "RealDiv", "total", "n")]
    with pytest.raises(samediff.SameDiffError, match=message):
        graphs.load(tmp_path, nodes, shapes={"x": shape})
