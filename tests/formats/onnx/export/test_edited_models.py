"""A file says nothing of its source that an edit has made untrue, or has taken out."""

import base64
import json
import zipfile

import numpy as np
import onnx
import pytest
from formats.onnx.export.runtime import assert_same, run, saved
from onnx import helper, numpy_helper, parser

import samediff

X = np.arange(8, dtype=np.float32).reshape(1, 1, 2, 4)


def loaded(text, **options):
    model = parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17, "own" : 1]> g {text}')
    return samediff.load(model, backend="reference", **options)


def valid(graph, folder, through_archive=False):
    if through_archive:
        graph.save(folder / "m.samediff")
        graph = samediff.load(folder / "m.samediff")
    onnx.checker.check_model(model := saved(graph, folder), full_check=True)
    return model


TYPED = """(float[1, 1, 2, 4] x) => (float[1, 1, 4, 8] y)
<float[4] w = {1, 2, 3, 4}, float[4] scales = {1, 1, 2, 2}, bool yes = {1}, float[1, 1, 2, 4] h> {
    h = Mul(x, w)
    chosen = If(yes) <
        then_branch = a () => (float[1, 1, 2, 4] r) { r = Add(h, w) },
        else_branch = b () => (float[1, 1, 2, 4] s) { s = Neg(h) }
    >
    y = Resize(chosen, , scales)
}"""


@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize("names", [["x", "w"], ["x", "w", "scales"]], ids=" ".join)
def test_converted_types_are_declared(names, dtype, tmp_path):
    (graph := loaded(TYPED)).convert_data_types(dict.fromkeys(names, dtype))
    expected = ((X + 1) * [1, 2, 3, 4]).repeat(2, 2).repeat(2, 3).astype(dtype)
    assert_same(run(valid(graph, tmp_path), {"x": X.astype(dtype)}), [expected])


@pytest.mark.parametrize(
    "body", ["y = GlobalAveragePool(x)", "y = Mean(x, x)", "y = GRU<hidden_size = 1>(x, w, w)"]
)
def test_float64_runs_where_the_runtime_has_no_kernel_for_it(body, tmp_path):
    graph = loaded(f"(float[2, 4, 1] x) => (y) <float[1, 3, 1] w = {{1, -2, 3}}> {{ {body} }}")
    x = X.reshape(2, 4, 1) / 8
    graph.save(tmp_path / "float32.onnx")
    (expected,) = run(onnx.load(tmp_path / "float32.onnx"), {"x": x})
    graph.convert_data_types({"x": "float64", "w": "float64"})
    assert_same(run(valid(graph, tmp_path), {"x": np.float64(x)}), [np.float64(expected)])


# The model, the new value of its constant c, and what it then gives.
RESIZED = {
    "reshape": (
        """(float[1, 1, 2, 4] x) => (float[2, 4] y) <int64[2] c = {2, 4}, float[2, 4] h>
        { h = Reshape(x, c)  y = Neg(h) }""",
        [4, 2],
        -X.reshape(4, 2),
    ),
    "slice-of-an-open-axis": (
        """(float[1, 1, 2, n] x) => (float[1, 1, 2, 3] y) <int64[1] a = {0}, int64[1] c = {3},
        int64[1] axis = {3}> { y = Slice(x, a, c, axis) }""",
        [2],
        X[..., :2],
    ),
    "scales": (
        """(float[1, 1, 2, n] x) => (float[1, 1, 2, n] y) <float[4] c = {1, 1, 1, 1}>
        { y = Resize(x, , c) }""",
        [1, 1, 1, 2],
        X.repeat(2, 3),
    ),
    "in-a-branch": (
        """(float[1, 1, 2, 4] x) => (float[2, 4] y) <int64[2] c = {2, 4}, bool yes = {1}> {
        y = If(yes) <then_branch = a () => (float[2, 4] r) { r = Reshape(x, c) },
                     else_branch = b () => (float[2, 4] s) { s = Reshape(x, c) }> }""",
        [8, 1],
        X.reshape(8, 1),
    ),
}


@pytest.mark.parametrize("through_archive", [False, True])
@pytest.mark.parametrize(("text", "value", "expected"), RESIZED.values(), ids=RESIZED)
def test_a_new_size_is_declared(text, value, expected, through_archive, tmp_path):
    graph = loaded(text)
    graph["c"].value = value
    model = valid(graph, tmp_path, through_archive)
    assert_same(run(model, {"x": X}), [expected])
    sizes = model.graph.output[0].type.tensor_type.shape.dim
    declared = [{"n": 4}.get(size.dim_param, size.dim_value) for size in sizes]
    assert all(size in (0, true) for size, true in zip(declared, expected.shape, strict=True))


def test_a_node_of_another_file_keeps_its_meaning(tmp_path):
    text = '<ir_version: 6, opset_import: ["" : 11]> g (float[1, 1, 2, 4] x) => (y)'
    old = samediff.load(parser.parse_model(text + "{ y = Softmax<axis = 2>(x) }"))
    graph = loaded("(float[1, 1, 2, 4] x) => (y) { y = Neg(x) }")
    graph.outputs = list(old.invoke_graph_on(graph, [graph["y"]]).values())
    assert_same(run(valid(graph, tmp_path), {"x": X}), [np.exp(-X) / np.exp(-X).sum()])


def with_secrets():
    model = parser.parse_model("""
    <ir_version: 8, opset_import: ["" : 17, "secret" : 1, "own" : 1],
     metadata_props: ["client": "secret", "licence": "MIT"]>
    g (float[2] x, float[2] secret_input) => (float[2] y, float[2] secret_output)
    <float[2] w = {1, 2}, float[2] secret_weight = {3, 4}, float[2] secret_a> {
        y = own.scaled(x, w)
        [secret_node] secret_a = secret.head(y)
        secret_text = Constant<value_string = "secret">()
        secret_output = Sum(secret_a, secret_weight, secret_input, secret_sparse)
    }
    <domain: "own", opset_import: ["" : 17]> scaled (a, b) => (c) { c = Mul(a, b) }
    <domain: "secret", opset_import: ["" : 17]> head (a) => (b) { b = Neg(a) }""")
    values = numpy_helper.from_array(np.float32([5]), "secret_sparse")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64([1])), [2])
    model.graph.sparse_initializer.append(sparse)
    model.graph.quantization_annotation.add(tensor_name="secret_a")
    model.training_info.add().algorithm.name = "secret"
    return model


def test_what_was_cut_off_is_not_written(tmp_path):
    whole = samediff.load(with_secrets())
    whole.outputs = ["y"]
    for graph in (whole, samediff.load(with_secrets(), outputs=["y"])):
        del graph.metadata["client"]
        model = valid(graph, tmp_path)
        assert b"secret" not in model.SerializeToString()
        assert [entry.key for entry in model.metadata_props] == ["licence"]
        assert run(model, {"x": np.float32([3, 5])})[0].tolist() == [3, 10]


def texts_in(archive):
    """The index, and each of the messages in it."""

    def note(record):
        texts.append(base64.b64decode(record.get("protobuf", "")))
        return record

    with zipfile.ZipFile(archive) as members:
        texts = [members.read("samediff.json")]
    json.loads(texts[0], object_hook=note)
    return b" ".join(texts)


@pytest.mark.parametrize("is_cut_from_archive", [False, True])
def test_what_was_cut_off_is_not_archived(is_cut_from_archive, tmp_path):
    source = with_secrets()
    if is_cut_from_archive:
        samediff.load(source).save(source := tmp_path / "whole.samediff")
    graph = samediff.load(source, outputs=["y"])
    del graph.metadata["client"]
    graph.save(tmp_path / "m.samediff")
    # An input that was cut off may still be fed, so its name is known.
    assert texts_in(tmp_path / "m.samediff").count(b"secret") == len(["secret_input"])
    assert valid(graph, tmp_path, through_archive=True) == valid(graph, tmp_path)
