"""Files that parse but break their format's rules. Many of these a fuzzer found."""

import zipfile

import numpy as np
import onnx
import pytest
from formats.nd4j.writer import GraphFile
from formats.onnx.models import normal, parsed, single_node
from formats.tensorflow import graphs as tf
from onnx import helper, numpy_helper

import samediff
from samediff import SameDiffError
from samediff.formats.onnx import translations  # noqa: F401  (fills the table)
from samediff.formats.onnx.op import OnnxOp

X = normal(2, 3)
CUBE, IMAGES = normal(1, 2, 3), normal(1, 2, 3, 3)
NODES = [
    ("LayerNormalization", [X, X[0]], {"axis": -(2**40)}, "has no axis"),
    ("RoiAlign", [CUBE, normal(1, 4), np.int64([0])], {}, "needs rank 4"),
    ("Split", [X], {"num_outputs": 2**62}, "outputs"),
    ("SequenceMap", [X], {"body": parsed("(a) => (b) { b = Neg (a) }").graph}, "needs a sequence"),
    ("ScatterND", [X], {"reduction": "mean"}, "do not fit"),
    ("RNN", [CUBE, normal(1, 3, 3), normal(1, 3, 3), normal(1)], {}, "needs rank 2"),
    ("Unsqueeze", [X, np.float32([np.nan])], {}, "needs integers"),
    ("Mod", [None, X], {"fmod": 1}, "'a' cannot be left out"),
    ("Einsum", [None, X], {"equation": "ij,ij"}, "cannot be left out"),
    ("CumSum", [X, np.int64([])], {}, "one integer"),
    ("com.microsoft.QuickGelu", [X], {"alpha": "big"}, "'alpha' cannot be 'big'"),
    ("HannWindow", [], {}, "at least 1 inputs"),
    (
        "MaxUnpool",
        [IMAGES, IMAGES.astype(int)],
        {"kernel_shape": [2, 2], "strides": [2]},
        "one stride",
    ),
    ("AveragePool", [CUBE], {"kernel_shape": [2], "strides": [2**63 - 1]}, "the limit is"),
    ("Slice", [X, np.array(["a"], object), np.int64([1])], {}, "must be integers"),
    (
        "com.microsoft.GroupQueryAttention",
        [CUBE, CUBE, CUBE, None, None, np.int32([1]), np.int32(2)],
        {"num_heads": 1, "kv_num_heads": 0},
        "head",
    ),
]


@pytest.mark.parametrize(("op_type", "inputs", "attributes", "message"), NODES)
def test_a_malformed_onnx_node(op_type, inputs, attributes, message):
    with pytest.raises(SameDiffError, match=f"{op_type.split('.')[-1]}.*{message}"):
        samediff.load(single_node(op_type, inputs, attributes)[0])


@pytest.mark.parametrize(
    ("op_type", "attributes", "count", "message"),
    [
        ("Flatten", (), 0, "needs an input"),
        ("MeanVarianceNormalization", (("axes", (0, "a")),), 1, "'axes' cannot be"),
    ],
)
def test_an_onnx_op_as_only_an_archive_could_hold_it(op_type, attributes, count, message):
    graph, op = samediff.SameDiff(), OnnxOp(op_type, attributes, "", 20, 1)
    with pytest.raises(SameDiffError, match=message):
        graph.add_node(op, [graph.placeholder("x", IMAGES.shape)][:count])


def test_an_old_roi_align_without_all_its_inputs():
    with pytest.raises(SameDiffError, match=r"RoiAlign.*do not fit"):
        samediff.load(single_node("RoiAlign", [IMAGES, normal(1, 4)], {}, 10)[0])


FUNCTION = '<domain: "local", opset_import: ["": 17, "local": 1]> F (a) => (b) { b = %s (a) }'
BRANCH = "then_branch = t (float p) => (r) { r = Neg (p) }, else_branch = e () => (x) { }"
GRAPHS = [
    ("{ y = Loop (, c) <body = b (int64 i, bool on) => () { }> }", "at least 1 values, not 0"),
    (f"{{ y = If (c) <{BRANCH}> }}", "body takes 2 values, not 1"),
    ("{ y = Softmax <axis = 0, axis = 1> (x) }", "attribute 'axis' is given twice"),
    ("<float w = {1}, float w = {2}> { y = Mul (x, w) }", "initializer 'w' is given twice"),
    ("{ y = local.F (x) }" + FUNCTION % "Neg" + FUNCTION % "Abs", "function .* given twice"),
    (
        "{ y = Loop (, c) <body = b (int64 i, bool on) => (on) { on = Not (c) }> }",
        "'on' is given twice",
    ),
    ('{ y, "" = Split (x) }', "has no name"),
    ("{ y = local.F (x) }" + FUNCTION % "local.F", "'F' calls itself"),
]


@pytest.mark.parametrize(("body", "message"), GRAPHS)
def test_a_malformed_onnx_graph(body, message):
    with pytest.raises(SameDiffError, match=message):
        samediff.load(parsed(f"(float[2, 3] x, bool c) => (y) {body}"))


@pytest.mark.parametrize(
    ("text", "opset", "message"),
    [
        ("(float[2] x, int64[1099511627776] n) => (y) { y = Tile (x, n) }", 13, "the limit is"),
        ("() => (y) { y = Scan <num_scan_inputs = 1, body = b (a) => (a) { }> () }", 8, "to scan"),
    ],
)
def test_a_malformed_onnx_model(text, opset, message):
    with pytest.raises(SameDiffError, match=message):
        samediff.load(parsed(text, opset))


@pytest.mark.parametrize("word", [b"Softmax", b"axis", b"batch", b"result", b"local"])
def test_text_that_is_not_utf8(word):
    data = parsed("(float[batch] x) => (result) { result = Softmax <axis = 0> (x) }")
    damaged = data.SerializeToString().replace(word, b"\xff" + word[1:])
    with pytest.raises(SameDiffError, match="not UTF-8"):
        samediff.load(onnx.load_from_string(damaged))


def test_an_onnx_file_cut_anywhere_before_its_last_opset_is_refused(tmp_path):
    data = single_node("Mul", [X, X], {})[0].SerializeToString()
    for end in range(data.index(b"com.microsoft") - 4):
        (tmp_path / "cut.onnx").write_bytes(data[:end])
        with pytest.raises(SameDiffError, match=r"empty|cut short"):
            samediff.load(tmp_path / "cut.onnx")


def test_the_highest_of_two_opsets_holds():
    """Softmax took the last axis alone from opset 13, and before that all but the first."""
    model, _ = single_node("Softmax", [CUBE], {}, opset=13)
    model.opset_import.append(helper.make_opsetid("ai.onnx", 11))
    y = samediff.load(model, backend="reference").output({"x0": CUBE})["y0"]
    np.testing.assert_allclose(y.sum(-1), [[1, 1]], 1e-6)


def with_sparse(graph, values, indices):
    parts = numpy_helper.from_array(values, "w"), numpy_helper.from_array(np.int64(indices))
    graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [3]))


@pytest.mark.parametrize("indices", [[-1], [0, 1], [3]])
def test_sparse_indices_must_fit(indices):
    model = parsed("() => (y) { y = Identity (w) }")
    with_sparse(model.graph, np.float32([5]), indices)
    with pytest.raises(SameDiffError, match="indices do not fit"):
        samediff.load(model)


def test_sparse_text_is_empty_elsewhere_and_may_be_listed_as_an_input():
    model = parsed("(string[3] w) => (y) { y = Identity (w) }")
    with_sparse(model.graph, np.array(["a"], object), [1])
    assert samediff.load(model, backend="reference").output()["y"].tolist() == ["", "a", ""]


def test_a_branch_may_have_a_sparse_initializer():
    branches = "then_branch = t () => (r) { r = Neg (w) }, else_branch = e () => (x) { }"
    model = parsed(f"(float[3] x, bool c) => (y) {{ y = If (c) <{branches}> }}")
    with_sparse(model.graph.node[0].attribute[0].g, np.float32([5]), [1])
    y = samediff.load(model, backend="reference").output({"x": X[0], "c": True})["y"]
    assert y.tolist() == [0, -5, 0]


@pytest.mark.parametrize("count", [300, 5000])
def test_any_byte_but_zero_is_true(tmp_path, backend, count):
    mask = np.full(count, 2, np.uint8).view(bool)
    onnx.save(parsed("() => (y) { y = Cast <to = 6> (m) }", m=mask), tmp_path / "m.onnx")
    assert samediff.load(tmp_path / "m.onnx", backend=backend).output()["y"].sum() == count


TENSORFLOW = [
    (tf.node("y", "Relu", "x:" + "9" * 5000), "no name of a node"),
    (tf.node("y", "FakeQuantWithMinMaxArgs", "x", num_bits=2**31), "num_bits"),
    (tf.node("y", "QuantizeAndDequantizeV2", "x", "x", "x", num_bits=2**31), "num_bits"),
    (tf.node("y", "Roll", "x", "text", "many"), "must be integers"),
    (tf.node("y", "StridedSlice", "x", "many", "many", "many"), "32,768 sizes"),
    (tf.node("y", "NonMaxSuppressionV5", *"xxxxx", "pair"), "2 elements"),
]


@pytest.mark.parametrize(("node", "message"), TENSORFLOW, ids=range(len(TENSORFLOW)))
def test_a_malformed_tensorflow_node(tmp_path, node, message):
    sources = [tf.placeholder("x", []), tf.const("text", [""]), tf.const("many", [1] * 2**15)]
    sources.append(tf.const("pair", [1.0, 2.0]))
    with pytest.raises(SameDiffError, match=message):
        tf.load(tmp_path, [*sources, node], outputs=["y"])


def test_an_element_of_a_list_is_read_by_one_index(tmp_path):
    floats = {"element_dtype": np.float32}
    nodes = [*map(tf.const, ["x", "i", "pair"], [1.0, 0, [0, 1]])]
    nodes += [tf.node("blank", "TensorListReserve", "i", "i", **floats)]
    nodes += [tf.node("set", "TensorListSetItem", "blank", "i", "x", **floats)]
    with pytest.raises(SameDiffError, match="2 elements"):
        tf.load(tmp_path, [*nodes, tf.node("y", "TensorListGetItem", "set", "pair", "i", **floats)])


def test_a_function_may_not_read_an_output_that_an_op_lacks(tmp_path):
    body = [tf.const("k", 1), tf.node("top", "TopKV2", "a", "k:output:0")]
    nodes = [tf.placeholder("x", [2]), tf.node("y", "f", "x")]
    with pytest.raises(SameDiffError, match="no output 'places', only 'values', 'indices'"):
        tf.load(tmp_path, nodes, [tf.function("f", "a", body, ["top:places:0"])])


def test_a_graph_def_cut_between_nodes_does_not_pass_in_silence(tmp_path):
    nodes = [tf.placeholder("x", [2]), tf.node("h", "Neg", "x"), tf.const("w", 2.0)]
    whole = tf.graph_def([*nodes, tf.node("y", "Mul", "h", "w")]).SerializeToString()

    def cut_after(count):
        path = tmp_path / "graph.pb"
        path.write_bytes(whole[: tf.graph_pb2.GraphDef(node=nodes[:count]).ByteSize()])
        return path

    with pytest.raises(SameDiffError, match=r"outputs=.*'h'.*ends at 'w'.*cut short"):
        samediff.load(cut_after(3))
    with pytest.raises(SameDiffError, match=r"outputs=.*ends at 'h'.*cut short"):
        samediff.load(cut_after(2))
    with pytest.raises(SameDiffError, match=r"no tensor is named 'y'.*ends at 'h'.*cut short"):
        samediff.load(cut_after(2), outputs=["y"])
    assert samediff.load(cut_after(3), outputs=["h"]).output({"x": [1, 2]})["h"].tolist() == [
        -1,
        -2,
    ]


def test_nd4j_nodes_that_read_each_other(tmp_path):
    file = GraphFile()
    file.placeholder("x", (2,))
    file.placeholder("z", (2,))  # until its node is added
    file.node("add", "x z", "y")
    file.node("add", "x y", "z")
    with pytest.raises(SameDiffError, match="depends on itself"):
        samediff.load(file.save(tmp_path / "m.fb"))


@pytest.mark.parametrize("axes", [np.float32([np.nan]), np.float32([0.5])])
def test_nd4j_axes_that_are_no_integers(tmp_path, axes):
    file = GraphFile()
    file.placeholder("x", (2, 2))
    file.stored("axes", axes)
    file.node("reduce_sum", "x axes", "y")
    with pytest.raises(SameDiffError, match="int64 is needed"):
        samediff.load(file.save(tmp_path / "m.fb"))


def test_nd4j_weights_without_the_axes_that_their_format_moves(tmp_path):
    file = GraphFile()
    file.placeholder("x", IMAGES.shape)
    file.stored("w", np.float32(1))
    file.node("conv2d", "x w", "y", i=[1, 1, 1, 1, 0, 0, 1, 1, 0, 0, 2])
    with pytest.raises(SameDiffError, match="has no axis"):
        samediff.load(file.save(tmp_path / "m.fb"))


@pytest.mark.parametrize(
    ("op_type", "old", "new", "message"),
    [
        ("Flatten", '"output_count": 1', '"output_count": 4294967296', "4,294,967,296 outputs"),
        ("Flatten", '"domain": ""', '"domain": "other"', "not supported"),
        ("Flatten", '"attributes": []', '"attributes": [1]', "a name and a value, not 1"),
        ("Flatten", '"attributes": []', '"attributes": [["to", 1]]', "'to' is unknown"),
        ("SwiGLU", '"domain": ""', '"domain": "other"', "does not know"),
        ("SwiGLU", '"body": null', '"body": [1]', "must be Subgraph"),
        ("Flatten", '"stored": []', '"stored": [null]', "do not line up"),
        ("Flatten", '"stored": []', '"stored": ["x0"]', "a source holds 'x0'"),
    ],
)
def test_an_archive_with_a_changed_onnx_node(tmp_path, op_type, old, new, message):
    inputs = [IMAGES] * (2 if op_type == "SwiGLU" else 1)
    samediff.load(single_node(op_type, inputs, {}, 28, fed=2)[0]).save(
        path := tmp_path / "m.samediff"
    )
    with zipfile.ZipFile(path) as archive:
        index = archive.read("samediff.json").decode()
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("samediff.json", index.replace(old, new))
    with pytest.raises(SameDiffError, match=message):
        samediff.load(path)


def test_an_unforeseen_fault_keeps_its_node_and_its_cause(monkeypatch):
    monkeypatch.setattr("samediff.formats.onnx.translations.shapes.dim_product", lambda _: 1 // 0)
    with pytest.raises(SameDiffError, match=r"Flatten 'y0'.*could not be translated") as caught:
        samediff.load(single_node("Flatten", [normal(7, 11, 13)], {})[0])
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
