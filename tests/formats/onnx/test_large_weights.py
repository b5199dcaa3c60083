"""Weights that are read past protobuf must be those that protobuf would give."""

import hashlib

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import samediff
from samediff.formats.onnx.large_weights import split_model

VALUES = np.arange(3 * 4096).reshape(3, -1) % 7
TYPES = ["float32", "bfloat16", "bool", "int4", "float8_e5m2", "int64"]
ARRAYS = {"small": VALUES[:, :2], **{name: VALUES.astype(name) for name in TYPES}}


def serialised():
    tensors = [helper.make_tensor("listed", TensorProto.FLOAT, [2048], range(2048))]
    tensors += [numpy_helper.from_array(array, name) for name, array in ARRAYS.items()]
    outputs = [helper.make_empty_tensor_value_info(tensor.name) for tensor in tensors]
    return helper.make_model(helper.make_graph([], "g", [], outputs, tensors)).SerializeToString()


# Field 100, which ONNX does not have: as a number, in 32 and 64 bits, and as a group.
UNKNOWN = [b"", b"\xa0\x06\x81\x01", b"\xa5\x06abcd", b"\xa1\x06abcdefgh", b"\xa3\x06\xa4\x06"]


@pytest.mark.parametrize("unknown", UNKNOWN)
def test_every_weight_arrives(tmp_path, unknown):
    (path := tmp_path / "m.onnx").write_bytes(serialised() + unknown)
    results = samediff.load(path, backend="reference").output({})
    for name, array in ARRAYS.items():
        assert results[name].dtype == array.dtype
        np.testing.assert_array_equal(results[name], array)
    np.testing.assert_array_equal(results["listed"], np.arange(2048))


def test_the_parts_make_up_the_model(tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(serialised())
    with path.open("rb") as file:
        rest, raw_data = split_model(file)
    assert len(raw_data) == len(TYPES)
    model = onnx.ModelProto.FromString(rest)
    for position, data in raw_data.items():
        model.graph.initializer[position].raw_data = data
    assert model == onnx.load(path)


@pytest.mark.parametrize("length", [9000, 30000, -1])
def test_a_file_that_is_cut_short_is_refused(tmp_path, length):
    (path := tmp_path / "m.onnx").write_bytes(serialised()[:length])
    with pytest.raises(samediff.SameDiffError, match="cut short"):
        samediff.load(path)


def test_an_unfinished_download_is_refused_at_its_first_zero(tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(serialised() + bytes(10**6))
    with path.open("rb") as file:
        with pytest.raises(samediff.SameDiffError):
            split_model(file)
        assert file.tell() == len(serialised()) + 1
    with pytest.raises(samediff.SameDiffError, match="cut short"):
        samediff.load(path)


@pytest.mark.parametrize("external_data", [False, True])
def test_every_weight_is_written_as_protobuf_would(tmp_path, external_data):
    model = onnx.ModelProto.FromString(serialised())
    value = numpy_helper.from_array(VALUES.astype("float16"))
    model.graph.node.append(helper.make_node("Constant", [], ["held"], value=value))
    model.graph.output.add(name="held")
    samediff.load(model).save(path := tmp_path / "m.onnx", external_data=external_data)
    found = onnx.load(path)
    assert external_data or path.read_bytes() == found.SerializeToString()
    assert found.graph.node[0].attribute[0].t.raw_data == value.raw_data
    expected = [tensor.raw_data for tensor in model.graph.initializer[1:]]
    assert [tensor.raw_data for tensor in found.graph.initializer[1:]] == expected


@pytest.mark.parametrize("is_of_file", [True, False], ids=["file", "tensor"])
def test_the_checksum_of_external_data_is_checked_and_not_kept(tmp_path, is_of_file):
    model, path, data = (
        onnx.ModelProto.FromString(serialised()),
        tmp_path / "m.onnx",
        tmp_path / "d",
    )
    summed = model.graph.initializer[2].raw_data
    onnx.save(model, path, save_as_external_data=True, location=data.name)
    digest = hashlib.sha1(data.read_bytes() if is_of_file else summed).hexdigest()
    model.graph.initializer[2].external_data.add(key="checksum", value=digest.upper())
    path.write_bytes(model.SerializeToString())

    graph = samediff.load(path)
    graph["float32"].value += 1
    graph.save(tmp_path / "changed.onnx")
    np.testing.assert_array_equal(
        samediff.load(tmp_path / "changed.onnx")["float32"].value, VALUES + 1
    )

    data.write_bytes(bytes(data.stat().st_size))
    with pytest.raises(samediff.SameDiffError, match="'d' fails the checksum"):
        samediff.load(path)
