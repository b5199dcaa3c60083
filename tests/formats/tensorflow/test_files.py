import contextlib
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
from formats.tensorflow.graphs import (
    Attr,
    call,
    const,
    function,
    graph_def,
    load,
    node,
    placeholder,
    shape_proto,
    write_saved_model,
    write_table,
)
from google.protobuf import text_format
from numpy.testing import assert_allclose, assert_array_equal
from tensorboard.compat.proto.trackable_object_graph_pb2 import TrackableObjectGraph

import samediff
from samediff import SameDiffError
from samediff.formats.tensorflow import protos

W, B = np.float32([[1, 2], [3, 4], [5, 6]]), np.float32([10, 20])
X = np.float32([[1, 0, -1], [2, 1, 0]])
LAYER = [
    placeholder("input", [-1, 3]),
    node("w/read", "ReadVariableOp", "w", dtype=np.float32),
    node("product", "MatMul", "input", "w/read", T=np.float32),
    node("sum", "BiasAdd", "product", "b"),
]
FROZEN = [*LAYER, const("w", W), const("b", B)]
SIGNATURES = {
    "serving_default": ({"x": "input:0"}, {"y": "sum:0", "product": "sum:0"}),
    "bare": ({"x": "input:0"}, {"x": "product:0"}),
}


@pytest.fixture
def saved_model(tmp_path):
    return write_saved_model(tmp_path / "model", LAYER, {"w": W, "b": B}, ["w"], SIGNATURES)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_text_form(tmp_path, backend, encoding):
    path = tmp_path / "graph.pbtxt"
    path.write_text(text_format.MessageToString(graph_def(FROZEN)), encoding, newline="\r\n")
    graph = samediff.load(path, backend=backend)
    assert [y.name for y in graph.outputs] == ["sum"]
    assert_allclose(graph.output({"input:0": X}, ["product:0"])["product:0"], X @ W)


def test_frozen_weights_train(tmp_path):
    assert {w.name for w in load(tmp_path, FROZEN).make_trainable()} == {"w", "b"}


def test_outputs_prune_unsupported_ops_and_their_inputs(tmp_path):
    nodes = [*FROZEN, placeholder("rate"), node("a", "Foo", "rate"), node("c", "Bar", "a", "sum")]
    with pytest.raises(SameDiffError, match=r"Foo \(1\), Bar \(1\).*outputs="):
        load(tmp_path, nodes)
    graph = load(tmp_path, nodes, outputs=["sum:0"])
    assert [x.name for x in graph.inputs] == ["input"]
    assert_allclose(graph.output({"input": X, "rate:0": 1.0})["sum"], X @ W + B)


def test_shapes_make_a_default_feedable(tmp_path):
    nodes = [const("two", 2.0), node("k", "PlaceholderWithDefault", "two", dtype=np.float32)]
    nodes += [node("y", "Square", "k")]
    assert load(tmp_path, nodes).output()["y"] == 4
    assert load(tmp_path, nodes, shapes={"k": ()}).output({"k": 3.0})["y"] == 9


@pytest.mark.parametrize(
    ("tensor", "expected"),
    [
        ({"dtype": "DT_FLOAT", "float_val": [1, 2]}, np.float32([1, 2, 2])),
        ({"dtype": "DT_INT64"}, np.int64([0, 0, 0])),
        ({"dtype": "DT_HALF", "half_val": [0x3C00, 0xC000, 0]}, np.float16([1, -2, 0])),
        ({"dtype": "DT_INT8", "int_val": [-3]}, np.int8([-3, -3, -3])),
        ({"dtype": "DT_STRING", "string_val": [b"a", b"b"]}, np.array(["a", "b", "b"], object)),
        (
            {"dtype": "DT_STRING", "tensor_content": b"\1\0\3abcd"},
            np.array(["a", "", "bcd"], object),
        ),
    ],
)
def test_listed_constants(tmp_path, tensor, expected):
    value = Attr(tensor={**tensor, "tensor_shape": {"dim": [{"size": 3}]}})
    graph = load(tmp_path, [node("c", "Const", value=value)], backend="reference")
    assert_array_equal(graph.output()["c"], expected, strict=True)


def test_saved_model_goes_by_its_signature(saved_model, backend):
    graph = samediff.load(saved_model, backend=backend)
    results = graph.output({"x": X})
    assert list(results) == ["product", "y"]
    assert_allclose(results["product"], X @ W + B)
    assert [w.name for w in graph.make_trainable()] == ["w"]
    assert_allclose(
        graph.calculate_gradients({"x": X}, ["w"], loss="y")["w"], X.T @ np.ones((2, 2))
    )


def test_choosing_a_signature(saved_model):
    graph = samediff.load(saved_model / "saved_model.pb", signature="bare")
    assert_allclose(graph.output({"x": X})["x_output"], X @ W)
    with pytest.raises(SameDiffError, match="'bare', 'serving_default'"):
        samediff.load(saved_model, signature="serve")


@contextlib.contextmanager
def editing(saved_model):
    path = saved_model / "saved_model.pb"
    model = protos.SavedModel.FromString(path.read_bytes())
    yield model.meta_graphs
    path.write_bytes(model.SerializeToString())


def test_the_graph_for_serving_is_read(saved_model):
    with editing(saved_model) as graphs:
        graphs[0].meta_info_def.tags[:] = ["serve", "gpu"]
        graphs.insert(0, type(graphs[0])(meta_info_def={"tags": ["train"]}))
    assert_allclose(samediff.load(saved_model).output({"x": X})["y"], X @ W + B)


def test_a_signature_may_feed_a_computed_tensor(tmp_path):
    nodes = [node("next", "IteratorGetNext"), node("input", "Identity", "next:1"), *LAYER[1:]]
    signatures = {"serving_default": ({"x": "next:1"}, {"y": "sum:0", "same": "next:1"})}
    model = write_saved_model(tmp_path / "model", nodes, {"w": W, "b": B}, [], signatures)
    with editing(model) as (graph,):
        declared = graph.signature_def["serving_default"].inputs["x"]
        declared.MergeFrom(type(declared)(dtype="DT_FLOAT", tensor_shape=shape_proto([-1, 3])))
    results = samediff.load(model, backend="reference").output({"x": X})
    assert_allclose(results["y"], X @ W + B)
    assert_array_equal(results["same"], X)


@pytest.mark.parametrize("key", ["saved_model_main_op", "legacy_init_op", "__saved_model_init_op"])
def test_a_variable_that_loading_would_change_is_refused(saved_model, key):
    with editing(saved_model) as (graph,):
        graph.graph_def.node.extend([const("c", -B), node("main", "AssignVariableOp", "b", "c")])
        if key.startswith("__"):
            graph.signature_def[key].outputs[key].name = "main"
        else:
            graph.collection_def[key].node_list.value.append("main")
    with pytest.raises(SameDiffError, match=r"'b'.*main op assigns to it"):
        samediff.load(saved_model)


def with_checkpoint(folder, records, shard, part=""):
    """A model that gives the variable with the key "key/w", or that part of it."""
    signatures = {"read": ({}, {"y": "w:0"})}
    model = write_saved_model(folder / "model", [], {"w": B}, [], signatures)
    with editing(model) as (graph,):
        (parts,) = (n for n in graph.graph_def.node if n.name == "save/slices")
        parts.CopyFrom(const("save/slices", [part]))
    write_table(model / "variables/variables.index", {b"": b"\x08\x01", **records})
    (model / "variables/variables.data-00000-of-00001").write_bytes(shard)
    return model


# The index that TensorFlow 2.22 wrote for TALL in slices of 64, 8,192 and 44 rows.
TALL = np.arange(16600, dtype=np.float32).reshape(8300, 2)
SLICED = {
    bytes.fromhex(key): bytes.fromhex(entry)
    for key, entry in [
        ("006b65792f770001010280c040807f", "08011208120208401202080228800435ddb2c494"),
        (
            "006b65792f7700010102c040e02000807f",
            "0801120912030880401202080220800428808004354e58b330",
        ),
        ("006b65792f7700010102e02040ac8082", "080112081202082c120208022080840428e002354b4f6fbf"),
        (
            "6b65792f77",
            "08011209120308ec40120208023a060a0210400a003a090a0508401080400a003a0b0a0508c040102c0a021002",
        ),
    ]
}


@pytest.mark.parametrize(
    ("part", "expected"),
    [("", TALL), ("8300 2 63,2:-", TALL[63:65]), ("8300 2 -:1,1", TALL[:, 1:])],
)
def test_partitioned_variables(tmp_path, part, expected):
    graph = samediff.load(with_checkpoint(tmp_path, SLICED, TALL.tobytes(), part))
    assert_array_equal(graph["w"].value, expected, strict=True)


@pytest.mark.parametrize(
    ("records", "part", "message"),
    [
        (SLICED, "8300 2 8299,2:-", "lies outside its shape"),
        (SLICED, "9000 2 -:-", "so no part"),
        (SLICED | {b"key/w": SLICED[b"key/w"][:-13]}, "", "lacks a part"),
    ],
)
def test_slices_that_do_not_fit_are_refused(tmp_path, records, part, message):
    with pytest.raises(SameDiffError, match=message):
        samediff.load(with_checkpoint(tmp_path, records, TALL.tobytes(), part))


def test_a_variable_of_strings(tmp_path):
    """The entry and the start of the data are as TensorFlow 2.22 wrote them."""
    entry, start = (
        bytes.fromhex("0807120412020803289501353b1fbf56"),
        bytes.fromhex("01008c0187761297"),
    )
    texts = ["a", "", "é" * 70]
    model = with_checkpoint(tmp_path, {b"key/w": entry}, start + "".join(texts).encode())
    assert samediff.load(model, backend="reference").output()["y"].tolist() == texts


@pytest.mark.parametrize("name", ["variables.index", "variables.data-00000-of-00001"])
def test_a_damaged_checkpoint_never_gives_other_weights(saved_model, name):
    path = saved_model / "variables" / name
    data, refused = path.read_bytes(), 0
    for at in range(0, len(data), 5):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 0x41]) + data[at + 1 :]):
            path.write_bytes(damaged)
            try:
                graph = samediff.load(saved_model)
            except SameDiffError:
                refused += 1
            else:  # the footer's padding is all that no checksum covers
                assert_array_equal([*graph["w"].value, graph["b"].value], [*W, B])
    assert refused > len(data) // 5
    path.unlink()
    with pytest.raises(SameDiffError, match=name):
        samediff.load(saved_model)


def test_a_damaged_graph_raises_only_our_errors(tmp_path):
    data, path = graph_def(FROZEN).SerializeToString(), tmp_path / "graph.pb"
    for at in range(len(data)):
        path.write_bytes(data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :])
        with contextlib.suppress(SameDiffError):
            samediff.load(path)
    for cut in data[:-30], data[:20]:  # the second is valid UTF-8
        path.write_bytes(cut)
        with pytest.raises(SameDiffError, match="truncated or damaged"):
            samediff.load(path)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("y", "Relu", "x", mode="fast")], "'y'.*attribute 'mode' is unknown"),
        ([node("y", "LeakyRelu", "x", alpha="big")], "'alpha' cannot be 'big'"),
        ([node("y", "Cast", "x")], "DstT"),
        ([node("y", "Cast", "x", DstT=np.complex64)], "DT_COMPLEX64 is not supported"),
        ([node("y", "Relu", "x", "x")], "inputs and attributes do not fit"),
        ([node("y", "Relu", "z")], "reads 'z', which the graph does not have"),
        ([node("y", "Relu", "x:1")], "has 1 outputs"),
        ([node("y", "Relu", "z"), node("z", "Relu", "y")], "depends on itself"),
        ([node("y", "Relu", "x"), node("y", "Relu", "x")], "a name of its own"),
        ([node("v", "VariableV2"), node("y", "Relu", "v")], "freeze the graph"),
        ([node("y", "Merge", "x", "x")], "joins neither"),
        ([node("y", "TensorListLength", "x")], "must be a tensor list"),
        ([node("z", "Relu", "x")], "no tensor is named 'y'"),
    ],
)
def test_refusals(tmp_path, nodes, message):
    with pytest.raises(SameDiffError, match=message):
        load(tmp_path, [placeholder("x"), *nodes], outputs=["y"])


def test_a_users_op_overrides_a_type(tmp_path, backend):
    @dataclass(frozen=True)
    class Scale(samediff.CompositeOp):
        op_name = "scale_from_tensorflow"
        tensorflow_name = "MyScale"

        factor: float = samediff.t_arg(0)

        def decompose(self, x):
            return x * self.factor

    nodes = [placeholder("x"), node("y", "MyScale", "x", factor=3.0, T=np.float32)]
    assert_allclose(load(tmp_path, nodes, backend=backend).output({"x": X})["y"], 3 * X)


def test_a_waiting_node_survives_an_archive(tmp_path):
    nodes = [placeholder("x"), placeholder("axis", [], np.int32), node("y", "ArgMax", "x", "axis")]
    load(tmp_path, nodes).save(tmp_path / "graph.samediff")
    graph = samediff.load(tmp_path / "graph.samediff")
    assert graph["y"].dtype == np.int64
    for axis in (0, 1):
        assert_array_equal(graph.output({"x": X, "axis": axis})["y"], X.argmax(axis))


def test_the_missing_extra_is_named(saved_model):
    code = "import sys, samediff; sys.modules['tensorboard'] = None; samediff.load(sys.argv[1])"
    run = subprocess.run([sys.executable, "-c", code, saved_model], capture_output=True, text=True)
    assert "pip install tensorboard" in run.stderr.splitlines()[-1]


def test_a_variable_that_only_the_saved_objects_tie_to_the_checkpoint(tmp_path):
    """Keras 3 has the restoring code fill a copy, which the signature does not read."""
    scale = function("scale", "x w", [node("y", "Mul", "x", "w")], ["y:z:0"])
    nodes = [placeholder("x", [2]), node("kernel", "VarHandleOp")]
    nodes += [node("y", "StatefulPartitionedCall", "x", "kernel", f=call("scale"))]
    stored = {"attributes": [{"name": "VARIABLE_VALUE", "checkpoint_key": "key/copy"}]}
    folder = write_saved_model(
        tmp_path / "model",
        nodes,
        {"copy": np.float32([3, 4])},
        [],
        {"serving_default": ({"x": "x:0"}, {"y": "y:0"})},
        library={"functions": [scale]},
        object_graph_def={
            "nodes": [{}, {"variable": {"trainable": True}}],
            "concrete_functions": {"scale": {"bound_inputs": [1]}},
        },
        saved_objects=TrackableObjectGraph(nodes=[{}, stored]),
    )
    graph = samediff.load(folder)
    assert_array_equal(graph.output({"x": [1, 2]})["y"], [3, 8])
    assert [w.name for w in graph.make_trainable()] == ["kernel"]


@pytest.mark.parametrize("op", ["Div", "FloorDiv", "FloorMod", "TruncateMod"])
def test_integer_division_by_zero_is_an_error(tmp_path, op):
    graph = load(tmp_path, [placeholder("x", [2], np.int32), node("y", op, "x", "x")])
    assert_array_equal(graph.output({"x": [5, -3]})["y"], [int("Div" in op)] * 2)
    with pytest.raises(SameDiffError, match="divided by zero"):
        graph.output({"x": [5, 0]})
