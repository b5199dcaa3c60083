"""What `load` says of a file that it cannot load, and how it tells apart those that it can."""

import gzip
import io
import pickle
import zipfile

import numpy as np
import onnx
import pytest
import safetensors.numpy
from formats.nd4j.writer import GraphFile, array_file

import samediff

X = np.float32([-1, 2])
MODEL = onnx.parser.parse_model(
    """<ir_version: 8, opset_import: ["": 17]>
    doubling (float[2] x) => (float[2] y) { y = Add(x, x) }"""
).SerializeToString()
GRAPH_DEF = """# a comment
node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } }
node { name: "y" op: "AddV2" input: "x" input: "x" attr { key: "T" value { type: DT_FLOAT } } }
"""


def zipped(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def numpy_file(save):
    save(buffer := io.BytesIO(), X)
    return buffer.getvalue()


WEIGHTS = safetensors.numpy.save({"w": X})
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 90405214\n"
REFUSALS = [
    ("empty.onnx", b"", "the file is empty"),
    ("zeros.onnx", bytes(5000), "nothing but zeros"),
    ("cut.onnx", MODEL[:40], "cut short"),
    ("noise.onnx", bytes(range(255, 0, -1)), "no ONNX model"),
    ("noise.dat", bytes(range(255, 0, -1)), r"loads \.onnx"),
    ("pointer.onnx", POINTER, "Git LFS pointer.*git lfs pull"),
    ("pointer.pt", POINTER, "Git LFS pointer"),
    ("page.onnx", b"\n<!DOCTYPE html>\n<html>", "HTML.*raw file"),
    ("reply.onnx", b"Entry not found", "text, beginning 'Entry not found'"),
    ("m.keras", zipped({"config.json": "{}", "model.weights.h5": ""}), r"m\.keras'\)\.export"),
    ("m.h5", b"\x89HDF\r\n\x1a\n" + bytes(9), r"Keras.*HDF5.*\.export"),
    ("m.weights.h5", b"\x89HDF\r\n\x1a\n" + bytes(9), r"no graph.*load_weights\(.*\.export"),
    ("m.pt", zipped({"m/data.pkl": "", "m/data/0": ""}), r"PyTorch.*torch\.onnx\.export"),
    ("old.pth", pickle.dumps(1, 2), r"pickle.*torch\.onnx\.export"),
    ("m.tflite", b"\x1c\0\0\0TFL3" + bytes(40), r"Lite.*--tflite \S*m\.tflite"),
    ("m.safetensors", WEIGHTS, "weights but no graph.*optimum-cli"),
    ("renamed.onnx", WEIGHTS, "safetensors"),
    ("noise.TFLITE", bytes(range(255, 0, -1)), "TensorFlow Lite"),
    ("x.npy", numpy_file(np.save), r"numpy\.load"),
    ("x.npz", numpy_file(np.savez), r"numpy\.load"),
    ("x.bin", array_file(X, "FLOAT"), "load_array"),
    ("m.onnx.gz", gzip.compress(MODEL), "Unpack it"),
    ("m.zip", zipped({"m.onnx": MODEL}), "Unpack it"),
    ("dl4j.zip", zipped({"configuration.json": "", "coefficients.bin": ""}), "layer network"),
    ("notes.zip", zipped({"notes.txt": "none"}), "no model, but 'notes.txt'"),
    ("unnamed.zip", zipped({"Z": ""}).replace(b"Z", b"\0"), "no model"),
    ("cut.samediff", zipped({"samediff.json": "{}"})[:-9], "cut short"),
    ("bz.samediff", zipped({"samediff.json": "{}"}, zipfile.ZIP_BZIP2), "other than deflate"),
]


@pytest.mark.parametrize(("name", "data", "message"), REFUSALS, ids=[row[0] for row in REFUSALS])
def test_a_file_is_named_for_what_it_is(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(samediff.SameDiffError, match=message) as caught:
        samediff.load(tmp_path / name)
    assert str(caught.value).startswith(f"{tmp_path / name}: ")


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("Modle.onnx", {}, "no such file.*closest names are 'model.onnx'"),
        ("nowhere/model.onnx", {}, "no folder"),
        ("https://example.invalid/model.onnx", {}, "Download the model first"),
        (".", {}, "without a saved_model.pb.*'model.onnx'"),
        ("a\0b", {}, "no path"),
        ("", {}, "no path"),
        (None, {}, "no path"),
        (MODEL, {}, "no path"),
        ("model.onnx", {"outputs": ["z"]}, "model.onnx: no tensor is named 'z'"),
        ("model.onnx", {"outputs": 3}, "Use names"),
        ("model.onnx", {"shapes": (1, 2)}, "Map inputs to shapes"),
        ("model.onnx", {"signature": "serve"}, "only a SavedModel"),
    ],
)
def test_a_bad_argument_is_explained(tmp_path, monkeypatch, source, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.onnx").write_bytes(MODEL)
    with pytest.raises(samediff.SameDiffError, match=message):
        samediff.load(source, **options)


def write_onnx(path):
    path.write_bytes(MODEL)


def write_nd4j(path):
    file = GraphFile()
    file.placeholder("x", (2,))
    file.node("add", "x x", "y")
    file.save(path)


def write_archive(path):
    samediff.load(onnx.load_from_string(MODEL)).save(draft := path.with_name("draft.SameDiff"))
    draft.rename(path)


def write_tensorflow_text(path):
    pytest.importorskip("tensorboard")
    path.write_text(GRAPH_DEF)


def write_tensorflow(path):
    graph_pb2 = pytest.importorskip("tensorboard.compat.proto.graph_pb2")
    text_format = pytest.importorskip("google.protobuf.text_format")
    path.write_bytes(text_format.Parse(GRAPH_DEF, graph_pb2.GraphDef()).SerializeToString())


@pytest.mark.parametrize("name", ["MODEL.ONNX", "model.pb", "model"])
@pytest.mark.parametrize(
    "write", [write_onnx, write_nd4j, write_archive, write_tensorflow, write_tensorflow_text]
)
def test_contents_decide_the_format(tmp_path, write, name):
    write(tmp_path / name)
    graph = samediff.load(str(tmp_path / name), outputs="y", backend="reference")
    np.testing.assert_equal(graph.output({"x": X}), {"y": 2 * X})


def test_a_zip_may_not_unpack_without_end(tmp_path, monkeypatch):
    monkeypatch.setattr("samediff.core.limits.ALWAYS_ALLOWED_BYTES", 1000)
    (tmp_path / "m.samediff").write_bytes(zipped({"samediff.json": " " * 10**6}))
    with pytest.raises(samediff.SameDiffError, match="would unpack to 1,000,000 bytes"):
        samediff.load(tmp_path / "m.samediff")


@pytest.mark.parametrize("name", ["m.pb", "m.fb", "m.onnx"])
def test_a_huge_file_that_is_no_model_is_not_read(tmp_path, name):
    with open(tmp_path / name, "wb") as file:
        file.write(b"\xaa\x06\x80\x80\x80\x80\x0c")  # the start of a field of 3 GiB
        file.truncate(2**32)
    with pytest.raises(samediff.SameDiffError, match=r"no (ONNX )?model"):
        samediff.load(tmp_path / name)


def test_a_file_that_does_not_fit_in_memory_is_named(tmp_path, monkeypatch):
    def fail(*arguments):
        raise MemoryError

    (tmp_path / "m.onnx").write_bytes(MODEL)
    monkeypatch.setattr("samediff.formats.onnx.reading.split_model", fail)
    with pytest.raises(samediff.SameDiffError, match=r"m\.onnx.*not enough memory"):
        samediff.load(tmp_path / "m.onnx")
