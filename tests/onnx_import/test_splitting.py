"""Weights that are read past protobuf must be those that protobuf would give."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import samediff
from samediff.formats.onnx.splitting import split_model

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
