"""Loading stays in the model's folder, and what a file calls things stays text."""

import shutil
import sys

import numpy as np
import onnx
import pytest
from formats.onnx.models import parsed
from formats.tensorflow import graphs as tf
from fuzzing.seeds import write_seeds

import samediff
from samediff.compiler.llvm import objects

W = np.arange(600, dtype=np.float32)
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 2400\n"
SHARD = "variables/variables.data-00000-of-00001"


def write_onnx(folder):
    folder.mkdir()
    model = parsed("(float[600] x) => (y) { y = Mul (x, w) }", w=W)
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="m.data")
    return folder / "m.onnx"


def write_saved_model(folder):
    nodes = [tf.placeholder("x", [600]), tf.node("y", "Mul", "x", "w")]
    signatures = {"serve": ({"x": "x:0"}, {"y": "y:0"})}
    return tf.write_saved_model(folder, nodes, {"w": W}, ["w"], signatures)


def moved_out(path, outside):
    path.symlink_to(path.rename(outside / "moved"))


FAULTS = {
    "link-out": (moved_out, "outside the model's folder"),
    "missing": (lambda path, _: path.unlink(), "is missing"),
    "link-to-itself": (lambda path, _: (path.unlink(), path.symlink_to(path)), "is missing"),
    "folder": (lambda path, _: (path.unlink(), path.mkdir()), "no ordinary file"),
    "empty": (lambda path, _: path.write_bytes(b""), "damaged"),
    "cut": (lambda path, _: path.write_bytes(path.read_bytes()[:-9]), "damaged"),
    "pointer": (lambda path, _: path.write_bytes(POINTER), "Git LFS pointer"),
    "page": (lambda path, _: path.write_bytes(b"<!DOCTYPE html>" + b" " * 9999), "HTML"),
}


@pytest.mark.parametrize(("spoil", "message"), FAULTS.values(), ids=FAULTS)
@pytest.mark.parametrize(
    ("write", "name"),
    [
        (write_onnx, "m.data"),
        (write_saved_model, SHARD),
        (write_saved_model, "variables/variables.index"),
    ],
)
def test_a_bad_data_file_is_named_for_what_it_is(tmp_path, write, name, spoil, message):
    model = write(tmp_path / "model")
    spoil(tmp_path / "model" / name, tmp_path)
    with pytest.raises(samediff.SameDiffError, match=message):
        samediff.load(model)


def test_a_linked_folder_of_variables_may_not_lead_out(tmp_path):
    model = write_saved_model(tmp_path / "model")
    moved_out(model / "variables", tmp_path)
    with pytest.raises(samediff.SameDiffError, match="outside the model's folder"):
        samediff.load(model)


@pytest.mark.parametrize("write", [write_onnx, write_saved_model])
def test_every_file_may_be_a_link_into_one_folder_of_blobs(tmp_path, write):
    model = write(snapshot := tmp_path / "my modèle")
    (blobs := tmp_path / "blobs").mkdir()
    for number, path in enumerate([path for path in snapshot.rglob("*") if path.is_file()]):
        path.symlink_to(path.rename(blobs / str(number)))
    graph = samediff.load(model, backend="reference")
    np.testing.assert_equal(graph.output({"x": W})["y"], W * W)


def test_tensors_may_not_read_the_same_bytes_without_end(tmp_path, monkeypatch):
    monkeypatch.setattr("samediff.core.limits.ALWAYS_ALLOWED_BYTES", 0)
    monkeypatch.setattr("samediff.core.limits.MOST_EXPANSION", 2)
    model = onnx.load(path := write_onnx(tmp_path / "model"), load_external_data=False)
    for name in "abc":
        model.graph.initializer.append(model.graph.initializer[0])
        model.graph.initializer[-1].name = name
    path.write_bytes(model.SerializeToString())
    with pytest.raises(samediff.SameDiffError, match="would unpack"):
        samediff.load(path)


def test_loading_opens_only_the_model(tmp_path):
    folder = write_seeds(tmp_path)
    names = ["0.onnx", "1.samediff", "graph.pb", "layer.fb", "saved"]
    models = [write_onnx(folder / "split"), *(folder / name for name in names)]
    for model in models:
        samediff.load(model)  # so that every module has been imported
    events, is_listening = [], True
    sys.addaudithook(lambda *event: is_listening and events.append(event))
    for model in models:
        samediff.load(model)
    is_listening = False
    opened = [str(arguments[0]) for name, arguments in events if name == "open"]
    assert len(opened) > len(models)
    assert all(path.startswith(str(folder.resolve())) for path in opened)
    risky = ("socket.", "subprocess.", "pickle.", "ctypes.", "os.", "exec", "import")
    assert [name for name, _ in events if name.startswith(risky)] == []


@pytest.mark.parametrize("name", ["0.onnx", "1.samediff", "graph.pb", "layer.fb"])
def test_spaces_accents_and_capitals_in_a_path(tmp_path, name):
    plain = write_seeds(tmp_path) / name
    (folder := tmp_path / "mes modèles [1] 100%").mkdir()
    graph = samediff.load(shutil.copy(plain, folder / f"É {name.upper()}"))
    assert [x.name for x in graph.variables] == [x.name for x in samediff.load(plain).variables]


MARK = "strange"
STRANGE = f'{MARK}\x1b]0;title\x07\u202e"\\/../@%s'


def strangely_named(op_type="Tanh"):
    model = parsed("(float[n, 37] x) => (y) { y = Tanh (x) }")
    (x,), (y,), (node,) = model.graph.input, model.graph.output, model.graph.node
    node.name = x.type.tensor_type.shape.dim[0].dim_param = STRANGE
    x.name = node.input[0] = f"{STRANGE}x"
    y.name = node.output[0] = f"{STRANGE}y"
    node.op_type = op_type
    return model


def test_names_reach_neither_machine_code_nor_the_cache(tmp_path, monkeypatch):
    functions, compile_one = [], objects._compiled
    monkeypatch.setenv("SAMEDIFF_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(objects, "_compiled", lambda f: functions.append(f) or compile_one(f))
    x = np.ones((2, 37), np.float32)
    (y,) = samediff.load(strangely_named()).output({f"{STRANGE}x": x}).values()
    np.testing.assert_allclose(y, np.tanh(x), 1e-6)
    written = [*(function.text for function in functions), *map(str, tmp_path.rglob("*"))]
    assert functions
    assert not [text for text in written if MARK in text]


def test_names_reach_a_terminal_escaped():
    with pytest.raises(samediff.SameDiffError, match=r"strange\\x1b") as caught:
        samediff.load(strangely_named(STRANGE))
    graph = samediff.load(strangely_named())
    shown = [caught.value, graph, graph.inputs, graph.nodes, graph.inputs[0].shape, graph.summary()]
    for text in map(str, shown):
        assert text.replace("\n", "").isprintable(), text
