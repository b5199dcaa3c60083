"""A .samediff file gives back the graph, and the training, that were saved in it."""

import json
import subprocess
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors.numpy
from formats.onnx.models import parsed

import samediff
from samediff.graph.contract.registry import _classes

X = np.float32([[1, 2], [0, -1], [3, 1]])
FEEDS = {"x": X, "target": np.float32([[1, 0], [0, 1], [2, 2]])}
MODEL = """
<ir_version: 8, opset_import: ["": 17], producer_name: "by hand", metadata_props: ["key": "value"]>
sample (float[batch, 2] x) => (float[batch, 2] y)
<float[2, 2] w = {1, -2, 0.5, 3}, int64 steps = {2}, bool go = {1}> {
    h = Gemm<alpha = 2.0>(x, w)
    y = Loop(steps, go, h) <body = body (int64 i, bool on, float[batch, 2] a) => (bool more, float[batch, 2] b) {
        more = Identity(on)
        half = Constant<value = float {0.5}>()
        b = Mul(a, half)
    }>
}"""  # noqa: E501


def imported(**options):
    """y = x @ w / 2, ready to train."""
    graph = samediff.load(onnx.parser.parse_model(MODEL), **options)
    graph.make_trainable("w")
    error = graph["y"] - graph.placeholder("target", ("batch", 2))
    loss = (error * error).sum(name="loss")
    graph.training_config = samediff.TrainingConfig(loss, samediff.Sgd(0.01, momentum=0.5))
    return graph


@pytest.fixture
def reloaded(tmp_path):
    def reloaded(graph, **options):
        graph.save(tmp_path / "saved.samediff")
        return samediff.load(tmp_path / "saved.samediff", **options)

    return reloaded


@pytest.mark.parametrize(
    "dtype",
    [
        *("bool", "int8", "uint16", "uint64", "float16", "float64", "complex64", "complex128"),
        *(ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.int4, str),
    ],
)
def test_values_of_every_type_and_shape(reloaded, dtype):
    graph = samediff.SameDiff()
    for shape in (), (0, 2), (2, 3):
        graph.constant(f"é/{shape}", np.arange(np.prod(shape)).reshape(shape).astype(dtype))
    copy = reloaded(graph)
    for x in graph.variables:
        np.testing.assert_array_equal(copy[x.name].value, x.value, strict=True)


def test_weights_are_plain_safetensors_in_bounded_files(reloaded, tmp_path, monkeypatch):
    monkeypatch.setattr("samediff.formats.archive.arrays.SHARD_BYTES", X.nbytes)
    graph = samediff.SameDiff()
    graph.var("a", X), graph.var("b", -X)
    np.testing.assert_equal(reloaded(graph)["b"].value, -X)
    with zipfile.ZipFile(tmp_path / "saved.samediff") as archive:
        found = safetensors.numpy.load(archive.read("arrays-1.safetensors"))
    np.testing.assert_equal(found, {"weights/b": -X})


def test_sizes_that_were_one_symbol_stay_one(reloaded):
    graph = samediff.SameDiff()
    a = graph.placeholder("a", ("batch", None, None))
    graph.placeholder("b", (a.shape[1], "batch", 3), "int8")
    graph.placeholder("c")
    copy = reloaded(graph)
    a, b, c = copy.inputs
    assert (b.shape, b.dtype, c.shape) == ((a.shape[1], a.shape[0], 3), np.int8, None)
    assert a.shape[1] != a.shape[2]
    assert copy.placeholder("d", ("batch",)).shape == a.shape[:1]


def test_control_flow_gradients_and_losses(reloaded, backend):
    graph = samediff.SameDiff()
    x, w = graph.placeholder("x", ()), graph.var("w", 3.0)
    (grown,) = graph.while_loop([x], lambda v: v < 50, lambda v: v * w)
    y = graph.if_cond(grown > 60, lambda: -grown, lambda: grown, name="y")
    graph.add_loss_variable(y)
    graph.grad(y, [w])
    graph.metadata["classes"] = "cat, dog"
    copy = reloaded(graph, backend=backend)
    assert copy.output({"x": 2}) == {"y": 54}
    assert copy["w-grad"].eval({"x": 2}) == copy.calculate_gradients({"x": 2}, "w")["w"] == 54
    assert copy.metadata == {"classes": "cat, dog"}
    assert (copy["y"] + 1) in copy.outputs  # they were never set, so they follow the graph


def test_named_gradients_still_follow_edits(reloaded):
    graph = samediff.SameDiff()
    x = graph.placeholder("x", ())
    graph.grad(x.mul(graph.constant("c", 3.0), name="y"), [x])
    copy = reloaded(graph)
    copy.replace_input(copy["y"].producer, 1, "x")
    assert copy["x-grad"].eval({"x": 5}) == 10


def test_random_values_go_on_where_they_stopped(reloaded):
    graph = samediff.SameDiff()
    name = graph.random.uniform(shape=(4,)).name
    first = graph.output()[name]
    following = reloaded(graph).output()[name]
    np.testing.assert_equal(following, graph.output()[name])
    assert not np.array_equal(first, following)


def test_training_goes_on_bit_for_bit(reloaded, backend):
    graph = imported(backend=backend)
    graph.fit_batch(FEEDS)
    copy = reloaded(graph, backend=backend)
    assert [copy.fit_batch(FEEDS) for _ in "ab"] == [graph.fit_batch(FEEDS) for _ in "ab"]
    np.testing.assert_equal(copy["w"].value, graph["w"].value)


def test_a_checkpoint_exports_as_its_model_does(reloaded, tmp_path):
    graph = imported()
    graph.rename_variable("h", "hidden")
    graph.save(tmp_path / "direct.onnx")
    reloaded(reloaded(graph)).save(tmp_path / "resumed.onnx")
    assert (tmp_path / "resumed.onnx").read_bytes() == (tmp_path / "direct.onnx").read_bytes()
    assert onnx.load(tmp_path / "resumed.onnx").producer_name == "by hand"


def test_steps_inside_a_loop_remember_their_nodes(reloaded):
    body = dict(reloaded(imported())["y"].producer.op.attributes)["body"]
    assert [step.source.proto.op_type for step in body.steps] == ["Identity", "Mul"]


def test_outputs_and_shapes_can_be_chosen(reloaded):
    copy = reloaded(imported(), outputs=["h"], shapes={"x": (3, 2)})
    assert ("y" in copy, copy["h"].shape, copy.training_config) == (False, (3, 2), None)
    np.testing.assert_equal(copy.output(FEEDS), {"h": 2 * X @ copy["w"].value})


def test_a_file_of_version_1_still_opens(backend):
    """It holds `imported()` after one step. Never write it again: add a file for a new version."""
    graph = samediff.load(Path(__file__).with_name("version1.samediff"), backend=backend)
    w, velocity = np.float32([[1, -2], [0.5, 3]]), 0
    for _ in range(2):
        velocity = 0.5 * velocity + X.T @ (X @ w / 2 - FEEDS["target"])
        w = w - 0.01 * velocity
    graph.fit_batch(FEEDS)
    np.testing.assert_allclose(graph.output(FEEDS)["y"], X @ w / 2, rtol=1e-5)


def test_a_users_op_must_be_defined_first(reloaded, tmp_path):
    @dataclass(frozen=True)
    class Triple(samediff.CompositeOp):
        op_name = "archive_test_triple"

        def decompose(self, x):
            return 3 * x

    graph = samediff.SameDiff()
    Triple()(graph.placeholder("x"), name="y")
    np.testing.assert_equal(reloaded(graph).output({"x": X}), {"y": 3 * X})
    del _classes[Triple.op_name]
    with pytest.raises(samediff.SameDiffError, match=r"archive_test_triple.*import its class"):
        samediff.load(tmp_path / "saved.samediff")


def test_a_failed_save_keeps_the_older_file(tmp_path):
    graph, path = imported(), tmp_path / "run.samediff"
    graph.save(path)
    before = path.read_bytes()
    graph.training_config = samediff.TrainingConfig("loss", samediff.Sgd(lambda i, epoch: 0.1))
    with pytest.raises(samediff.SameDiffError, match="cannot be saved"):
        graph.save(path)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [("m.pb", {}, r"\.onnx or.*\.samediff"), ("m.samediff", {"opset": 17}, r"for \.onnx files")],
)
def test_what_cannot_be_written_is_refused(tmp_path, name, options, message):
    with pytest.raises(samediff.SameDiffError, match=message):
        imported().save(tmp_path / name, **options)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "version 2.*Upgrade"),
        ('"values"', '"other"', "damaged"),
        ('"dtype": "float32", "shape": [2, 2]', '"dtype": "int32", "shape": [2, 2]', "damaged"),
        ('"shape": [2, 2]', '"shape": [2, 3]', "damaged"),
        ("arrays-0", "arrays-9", "lacks 'arrays-9"),
        ('"onnx.ModelSource"', '"os.system"', "needs the format 'os'"),
        ('"onnx.ModelSource"', '"onnx.make_hollow"', "damaged"),
        ('{"version"', "[" * 10**5, "damaged"),
    ],
    ids=lambda text: text[:20],
)
def test_a_changed_index_is_refused(tmp_path, old, new, message):
    imported().save(path := tmp_path / "run.samediff")
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    index = json.dumps(json.loads(members["samediff.json"]))
    assert old in index
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in (members | {"samediff.json": index.replace(old, new)}).items():
            archive.writestr(name, data)
    with pytest.raises(samediff.SameDiffError, match=message):
        samediff.load(path)


def test_a_flipped_bit_in_a_weight_is_noticed(tmp_path):
    graph = samediff.SameDiff()
    graph.var("w", X)
    graph.save(path := tmp_path / "run.samediff")
    path.write_bytes(path.read_bytes().replace(X.tobytes(), (-X).tobytes()))
    with pytest.raises(samediff.SameDiffError, match=r"damaged.*CRC"):
        samediff.load(path)


def test_freed_sizes_load_in_a_process_that_has_read_no_onnx(tmp_path):
    model = parsed("(float[1, 2, 3] x) => (y) { y = Reshape (x, rows) }", rows=np.int64([1, 6]))
    samediff.load(model, shapes={"x": ("batch", 2, 3)}).save(path := tmp_path / "m.samediff")
    script = "import sys, samediff; print(samediff.load(sys.argv[1])['y'].shape)"
    assert subprocess.check_output([sys.executable, "-c", script, path]).strip() == b"(batch, 6)"
