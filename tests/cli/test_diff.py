import re

import numpy as np
import onnx
import onnxruntime
import pytest
from cli.models import write_model
from training.onnx_models import classifier
from training.tensorflow_models import frozen_classifier

import samediff as sd

RNG = np.random.default_rng(0)
WEIGHTS = {name: RNG.standard_normal((6, 6), np.float32) for name in "uvw"}
BLOCK = """(float[n, 6] x) => (float[n, 6] y) {
    first = MatMul(x, u) active = Relu(first) second = MatMul(active, v) sum = Add(second, first)
    shares = Softmax<axis=1>(sum) y = MatMul(shares, w)
}"""
QUICK = ["--backend", "reference"]


def renamed(path):
    model, names = onnx.load(path), {}
    for node in model.graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.setdefault(name, f"t{len(names)}") for name in node.output]
    for y in model.graph.output:
        y.name = names[y.name]
    onnx.save(model, path)


def with_weight(path, name, change):
    model = onnx.load(path)
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    tensor.CopyFrom(onnx.numpy_helper.from_array(change(onnx.numpy_helper.to_array(tensor)), name))
    onnx.save(model, path)


@pytest.mark.parametrize("rename", [False, True])
@pytest.mark.parametrize(
    ("old", "new", "weights", "first", "words"),
    [
        (
            "",
            "",
            {"u": WEIGHTS["u"] * np.float32(1.01)},
            "first",
            "Weight +'u': .* 0.01 of the norm",
        ),
        ("", "", {"v": WEIGHTS["v"].T}, "second", "Weight +'v': 30 of 36"),
        ("", "", {"w": -WEIGHTS["w"]}, "y", "and 2 of the norm"),
        ("", "", {"v": WEIGHTS["v"] * np.nan}, "second", "12 NaN or infinite in B"),
        ("Relu", "Abs", {}, "active", r"= abs\(|= Abs\("),
        ("Relu", "Log", {}, "active", "In B, NaN or infinity begins at '(active|t1)'"),
        ("axis=1", "axis=0", {}, "shares", "axis: 1 against 0"),
        ("Add(second, first)", "Add(second, active)", {}, "sum", "differ"),
        ("MatMul(x, u)", "MatMul(extra, u)", {}, "first", "Before, in B +'(extra|t0)'"),
    ],
)
def test_the_first_tensor_is_named(old, new, weights, first, words, rename, samediff):
    write_model("a.onnx", BLOCK, **WEIGHTS)
    text = BLOCK.replace(old, new)
    text = text.replace("{", "{extra = Abs(x)") if "extra" in new else text
    write_model("b.onnx", text, **WEIGHTS | weights)
    if rename:
        renamed("b.onnx")
    printed = samediff("diff", "a.onnx", "b.onnx", *QUICK, status=1).out
    assert f"They first diverge at '{first}'" in printed and re.search(words, printed)


def test_the_errors_are_measured(samediff):
    text = "(float[4] x) => (float[4] y) {y = Add(x, b)}"
    write_model("a.onnx", text, b=np.zeros(4, np.float32))
    write_model("b.onnx", text, b=np.float32([0, 0, 0.5, 0]))
    np.save("x.npy", np.float32([3, 0, 4, 0]))
    printed = samediff("diff", "a.onnx", "b.onnx", "-i", "x.npy", *QUICK, status=1).out
    assert "1 of 4 differ; up to 0.5, and 0.1 of the norm" in printed
    assert "at [2], 4.0 against 4.5" in printed
    samediff("diff", "a.onnx", "b.onnx", "-i", "x.npy", "--atol", 0.5, *QUICK)
    samediff("diff", "a.onnx", "b.onnx", "-i", "x.npy", "--rtol", 0.1, *QUICK)


@pytest.mark.parametrize(("weight", "first"), [(None, None), ("norm.bias", "norm")])
def test_a_fused_layer_is_no_difference(weight, first, samediff):
    classifier("a.onnx"), classifier("b.onnx")
    if weight:
        with_weight("b.onnx", weight, lambda array: array + np.float32(0.01))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = "fused.onnx"
    onnxruntime.InferenceSession("b.onnx", options)
    assert "BatchNormalization" not in str(onnx.load("fused.onnx").graph.node)
    renamed("fused.onnx")
    printed = samediff("diff", "a.onnx", "fused.onnx", *QUICK, status=int(bool(weight))).out
    assert re.findall(r"diverge at '(\w+)'", printed) == ([first] if first else [])


@pytest.mark.parametrize("changed", [False, True])
def test_tensorflow_against_its_conversion(changed, samediff):
    graph = sd.load(frozen_classifier("a.pb"))
    if changed:
        graph["fc/w"].value = graph["fc/w"].value * 2
    graph.save("b.onnx")
    renamed("b.onnx")
    printed = samediff("diff", "a.pb", "b.onnx", *QUICK, status=int(changed)).out
    assert re.findall(r"diverge at '(\w+)", printed) == ["fc"] * changed


def test_layouts_of_inputs_and_inner_tensors_may_differ(samediff):
    body = "e = Exp({}) s = Sin(e) y = ReduceMean<axes=[{}], keepdims=0>(s)"
    nchw, nhwc = body.format("x", "2, 3"), body.format("image", "1, 2")
    write_model("a.onnx", f"(float[1, 3, 4, 5] x) => (float[1, 3] y) {{{nchw}}}", 17)
    for op, status in (("Sin", 0), ("Cos", 1)):
        text = f"(float[1, 4, 5, 3] image) => (float[1, 3] y) {{{nhwc.replace('Sin', op)}}}"
        write_model("b.onnx", text, 17)
        printed = samediff("diff", "a.onnx", "b.onnx", *QUICK, status=status)
        assert "channels are moved" in printed.err
        assert re.findall(r"diverge at '(\w+)'", printed.out) == ["s"] * status


def test_a_wrong_shape_is_named_although_its_values_are_right(samediff):
    text = "(float[12] x) => (y) {rows = Reshape(x, to) e = Exp(rows) y = ReduceMax<axes=[1]>(e)}"
    write_model("a.onnx", text, 17, to=[3, 4])
    write_model("b.onnx", text, 17, to=[4, 3])
    printed = samediff("diff", "a.onnx", "b.onnx", *QUICK, status=1).out
    assert "diverge at 'rows'" in printed and "float32[3, 4] against float32[4, 3]" in printed


def test_a_mask_does_not_hide_a_difference(samediff):
    text = "(float[2, 4] x) => (float[2, 4] y) {s = Mul(x, k) m = Add(s, mask) y = Softmax(m)}"
    for path, k in (("a.onnx", 1), ("b.onnx", 1.1)):
        write_model(path, text, k=np.float32(k), mask=np.float32([0, 0, -1e9, -1e9]))
    assert "diverge at 's'" in samediff("diff", "a.onnx", "b.onnx", *QUICK, status=1).out


@pytest.mark.parametrize(
    ("ours", "theirs", "status", "words"),
    [
        ("y = Neg(x)", "y = Transpose(x)", 1, r"float32\[2, 3\] against float32\[3, 2\]"),
        ("y = Identity(x)", "y = Flatten<axis=0>(x)", 1, r"float32\[1, 6\]; all agree"),
        ("y = Identity(x)", "y = Cast<to=11>(x)", 1, r"against float64\[2, 3\]; all agree"),
        ("y = Identity(x)", "y = Cast<to=8>(x)", 1, "against string"),
        ("y = Neg(x)", "y = SequenceConstruct(x)", 1, "against a list of 1"),
        ("y = SequenceConstruct(x)", "n = Neg(x) y = SequenceConstruct(n)", 1, "6 of 6 differ"),
        ("y = Cast<to=8>(x)", "y = Cast<to=8>(x)", 0, "all agree"),
        ("z = Sub(x, x) y = Div(z, z)", "z = Sub(x, x) y = Div(z, z)", 0, "6 NaN in both"),
        ("z = Sub(x, x) y = Div(x, z)", "z = Sub(x, x) y = Div(x, z)", 0, "all agree"),
        ("y = Relu(x)", "y = Abs(x)", 1, "diverge at 'y'"),
        ("y = Log(x)", "l = Log(x) y = Identity(l)", 0, "all agree\n"),
        ("y = Identity(big)", "y = Add(big, one)", 1, "1 of 1 differ"),
        ("e = Exp(x) y = ArgMax(e)", "e = Atan(x) y = ArgMax(e)", 0, "diverge at 'e'.*dies out"),
    ],
)
def test_kinds_of_difference(ours, theirs, status, words, samediff):
    for path, body in (("a.onnx", ours), ("b.onnx", theirs)):
        integers = {"big": np.int64(2**60), "one": np.int64(1)}
        write_model(path, f"(float[2, 3] x) => (y) {{{body}}}", **integers)
    assert re.search(words, samediff("diff", "a.onnx", "b.onnx", *QUICK, status=status).out)


def test_outputs_are_paired_in_any_order_and_a_spare_one_is_a_difference(samediff):
    write_model("a.onnx", "(float[3] x) => (p, q) {p = Sin(x) q = Cos(x)}")
    write_model("b.onnx", "(float[3] z) => (c, s) {s = Sin(z) c = Cos(z)}")
    write_model("c.onnx", "(float[3] z) => (c) {c = Cos(z)}")
    np.save("z.npy", np.float32([1, 2, 3]))
    assert "'p' (B's 's')" in samediff("diff", "a.onnx", "b.onnx", "-i", "z=z.npy", *QUICK).out
    assert re.search("'p' +only in A", samediff("diff", "a.onnx", "c.onnx", *QUICK, status=1).out)


def test_one_model_runs_on_both_back_ends(samediff):
    printed = samediff("diff", write_model("a.onnx", BLOCK, **WEIGHTS)).out
    assert "(reference, " in printed and "(compiled, " in printed and "models agree" in printed


def test_float64_shows_where_digits_are_lost(samediff):
    text = "(float[4] x) => (float[4] y) {up = Add(x, k) down = Sub(up, k) "
    text += "y = Clip(down, , k)}"  # with an input left out
    write_model("a.onnx", text, k=np.float32(1e7))
    printed = samediff("diff", "a.onnx", "--precision", "float64,float32", *QUICK, status=1).out
    assert "diverge at 'down'" in printed


@pytest.mark.parametrize(("scale", "status"), [(3, 0), (1e6, 1)])
def test_half_precision_may_round_but_not_overflow(scale, status, samediff):
    text = """(float[64] x) => (float[64] y) {{
        once = Mul(x, k) wide = Mul(once, k) twice = Cast<to={}>(wide) y = Cast<to=1>(twice)
    }}"""
    write_model("a.onnx", text.format(1), k=np.float32(scale**0.5))
    write_model("b.onnx", text.format(10), k=np.float32(scale**0.5))
    printed = samediff("diff", "a.onnx", "b.onnx", *QUICK, status=status).out
    assert ("In B, NaN or infinity begins at 'twice'" in printed) == bool(status)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("a.onnx missing.onnx", "missing.onnx"),
        ("a.onnx --backend reference", "nothing to compare"),
        ("a.onnx --backend gpu", "'compiled', 'reference'"),
        ("a.onnx a.onnx --shape q=1,6", "no input is named 'q'"),
        ("a.onnx a.onnx -i q=x.npy", "no input is named 'q'"),
        ("a.onnx b.onnx", "running B"),
    ],
)
def test_trouble_is_status_2(arguments, words, samediff):
    write_model("a.onnx", BLOCK, **WEIGHTS)
    write_model("b.onnx", "(float[n, 5] x) => (y) {y = Neg(x)}")
    np.save("x.npy", np.ones((1, 6)))
    printed = samediff("diff", *QUICK, *arguments.split(), status=2)
    assert words in printed.err and printed.out == ""
