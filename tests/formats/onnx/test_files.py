"""What `load` makes of a file as a whole, and how it refuses a bad one."""

from dataclasses import dataclass

import numpy as np
import onnx
import pytest
from formats.onnx.models import assert_same, normal, parsed, run_onnxruntime
from onnx import helper, numpy_helper

import samediff

W = normal(3, 400)
DENSE = "(float[n, 3] x) => (float[n, 400] y) { h = MatMul (x, w) y = Relu (h) }"
FEEDS = {"x": normal(2, 3)}


def outputs_of(source, feeds=FEEDS, **options):
    return list(samediff.load(source, backend="reference", **options).output(feeds).values())


def test_each_node_is_one_node_under_the_names_of_the_file():
    model = parsed(DENSE, w=W)
    before = model.SerializeToString()
    graph = samediff.load(model)
    assert [[y.name for y in node.outputs] for node in graph.nodes] == [["h"], ["y"]]
    assert graph["y"].shape == ("n", 400)
    assert model.SerializeToString() == before
    assert graph.source.model.ByteSize() < W.nbytes / 4


def test_equal_names_do_not_make_sizes_equal():
    text = "(float[n] a, float[n] b) => (float[n] y) { y = Concat <axis = 0> (a, b) }"
    assert outputs_of(parsed(text), {"a": [1], "b": [2, 3]})[0].tolist() == [1, 2, 3]


def test_nodes_may_come_in_any_order():
    model = parsed("(float[n, 3] x) => (float[n, 400] y) { y = Relu (h) h = MatMul (x, w) }", w=W)
    assert_same(outputs_of(model), [np.maximum(FEEDS["x"] @ W, 0)])


def test_sparse_initializer():
    model = parsed("(float[n, 3] x) => (float[n, 3] y) { y = Mul (x, w) }")
    values, at = (
        numpy_helper.from_array(np.float32([5]), "w"),
        numpy_helper.from_array(np.int64([1])),
    )
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, at, [3]))
    assert_same(outputs_of(model), [FEEDS["x"] * np.float32([0, 5, 0])])


def test_outputs_prune_unsupported_ops_and_their_inputs():
    text = "(float[n, 3] x, float z) => (float y) { h = Neg (x) y = local.Odd (h, z) }"
    assert_same(outputs_of(parsed(text), {**FEEDS, "z": 1}, outputs=["h"]), [-FEEDS["x"]])


def test_one_error_lists_every_missing_op():
    text = """(bool x) => (float y) {
        a = local.Odd (x)
        b = local.Odder (a)
        y = If (x) <then_branch = t () => (float r) { r = local.Odd (b) },
                    else_branch = e () => (float r) { r = Identity (b) }>
    }"""
    with pytest.raises(samediff.SameDiffError, match=r"Odd \(2\), local.Odder \(1\).*onnx_name"):
        samediff.load(parsed(text))


def test_a_class_overrides_an_op_type():
    @dataclass(frozen=True)
    class Ramp(samediff.CompositeOp):
        op_name = "test_onnx_ramp"
        onnx_name = "local.Ramp"
        mappings_for_function = (samediff.Onnx(offset=samediff.Input(1)),)

        slope: float = samediff.t_arg(0)
        offset: float = samediff.t_arg(1)

        def decompose(self, x):
            return self.slope * x + self.offset

    text = "(float[n, 3] x) => (float[n, 3] y) { y = local.Ramp <slope = 2.0> (x, b) }"
    assert_same(outputs_of(parsed(text, b=np.array(3, "f"))), [2 * FEEDS["x"] + 3])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Relu <beta = 1.0> (x)", "Relu 'y'.*'beta'"),
        ("y = HannWindow <beta = 1.0> (x)", "HannWindow 'y'.*'beta'"),
        ("y = LRN <size = 1, gamma = 1.0> (x)", "LRN 'y'.*'gamma'"),
        ("y = Concat (x, x)", "Concat 'y'.*lacks.*'axis'"),
        ("y = Cast (x)", "Cast 'y'.*'to'"),
        ("y = Cast <to = 999> (x)", "999 is not"),
        ('y = Flatten <axis = "one"> (x)', "Flatten 'y'.*'axis'"),
        ("y = Gemm (x, , x)", "Gemm 'y'.*left out"),
        ("y = Relu (x, x)", "Relu 'y'.*1 inputs"),
        ("y, z = Relu (x)", "Relu 'y'.*1 outputs"),
        ("y = MatMul (x, x)", r"MatMul 'y' of 'x' float32\[2, 3\].*3 columns"),
        ("y = Relu (z)", "defines 'z'"),
        ("z = Relu (x)", "defines 'y'"),
        ("y = Relu (z) z = Relu (y)", "its own output"),
        ("y = Relu (x) y = Neg (x)", "already named 'y'"),
        ("y = other.Relu (x)", "no opset.*'other'"),
    ],
)
def test_bad_graph_is_refused(body, message):
    with pytest.raises(samediff.SameDiffError, match=message):
        samediff.load(parsed(f"(float[2, 3] x) => (float[2, 3] y) {{ {body} }}"))


def test_opset_from_the_future_is_refused():
    with pytest.raises(samediff.SameDiffError, match="opset 999"):
        samediff.load(parsed(DENSE, opset=999, w=W))


@pytest.fixture
def split_model(tmp_path):
    (path := tmp_path / "model" / "model.onnx").parent.mkdir()
    onnx.save(parsed(DENSE, w=W), path, save_as_external_data=True, location="data.bin")
    return path


def test_external_data(split_model):
    assert_same(outputs_of(split_model), run_onnxruntime(parsed(DENSE, w=W), FEEDS))
    with pytest.raises(samediff.SameDiffError, match="Pass the model's path"):
        samediff.load(onnx.load(split_model, load_external_data=False))


@pytest.mark.parametrize("length", [{}, {"length": "0"}])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e5m2", "int4", "float6_e2m3fn"])
def test_the_shape_gives_the_length_of_external_data(dtype, length, tmp_path):
    w = (np.arange(1025) % 3).astype(dtype)
    model = parsed("() => (y) { y = Identity (w) }", 28, w=w)
    (tensor,) = model.graph.initializer
    (tmp_path / "data").write_bytes(b"\1" * 7 + tensor.raw_data + b"\1" * 9)
    tensor.ClearField("raw_data")
    tensor.data_location = tensor.EXTERNAL
    for key, value in {"location": "data", "offset": "7", **length}.items():
        tensor.external_data.add(key=key, value=value)
    (path := tmp_path / "m.onnx").write_bytes(model.SerializeToString())

    samediff.load(path).save(path)

    (written,) = onnx.load(path).graph.initializer
    assert written.raw_data == onnx.numpy_helper.from_array(w).raw_data


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_data_outside_the_folder_are_refused(split_model, way, tmp_path):
    outside = split_model.with_name("data.bin").rename(tmp_path / "data.bin")
    if way == "link":
        split_model.with_name("data.bin").symlink_to(outside)
    else:
        model = onnx.load(split_model, load_external_data=False)
        location = model.graph.initializer[0].external_data[0]
        location.value = "../data.bin" if way == "relative" else str(outside)
        split_model.write_bytes(model.SerializeToString())
    with pytest.raises(samediff.SameDiffError, match="outside the model's folder"):
        samediff.load(split_model)


@pytest.mark.parametrize("name", ["model.onnx", "data.bin"])
def test_file_cut_short_is_refused(split_model, name):
    (path := split_model.with_name(name)).write_bytes(path.read_bytes()[:50])
    with pytest.raises(samediff.SameDiffError, match=name):
        samediff.load(split_model)


def test_backend_runs_one_node():
    node = helper.make_node("Sub", ["a", "b"], ["y"])
    assert samediff.onnx_backend.run_node(node, [np.int64([5]), np.int64([3])])["y"] == [2]


def test_model_and_data_may_be_links_into_one_folder(split_model, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "data.bin"):
        (snapshot / name).symlink_to(split_model.with_name(name))
    assert_same(outputs_of(snapshot / "model.onnx"), outputs_of(split_model))


def test_metadata_are_kept():
    helper.set_model_props(model := parsed(DENSE, w=W), {"author": "someone"})
    assert samediff.load(model).metadata == {"author": "someone"}
