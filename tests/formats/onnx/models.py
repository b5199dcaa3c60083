"""Small ONNX models, and the engines that judge ours."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import samediff

MICROSOFT, ML = "com.microsoft", "ai.onnx.ml"


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, dtype=np.float32)


def parsed(text, opset=17, **weights):
    """A model from the text of its graph and functions, with `weights` as initializers."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1, "{MICROSOFT}": 1]>'
    model = onnx.parser.parse_model(f"{header} model {text}")
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def single_node(op_type, inputs, attributes, opset=21, outputs=1, fed=1):
    """A model and its feeds. The first `fed` inputs are fed, and the others stored."""
    domain, _, op_type = op_type.rpartition(".")
    arrays = {f"x{i}": np.asarray(x) for i, x in enumerate(inputs) if x is not None}
    feeds = dict(list(arrays.items())[:fed])
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    results = [f"y{i}" for i in range(outputs)] if isinstance(outputs, int) else outputs
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, domain=domain, **attributes)],
        "model",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in results if name],
        [numpy_helper.from_array(x, name) for name, x in arrays.items() if name not in feeds],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid(MICROSOFT, 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def ml_node(op_type, inputs, attributes, version=3):
    """`single_node` for ai.onnx.ml, with any number of rows. Arrays become tensor attributes."""
    settings = {
        name: numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        for name, value in attributes.items()
    }
    outputs = 1 + op_type.endswith("Classifier")
    model, feeds = single_node(f"{ML}.{op_type}", inputs, settings, outputs=outputs, fed=9)
    model.opset_import.append(helper.make_opsetid(ML, version))
    for x in model.graph.input:
        x.type.tensor_type.shape.dim[0].dim_param = "rows"
    return model, feeds


def run_onnxruntime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def assert_same(actual, expected, tolerance=1e-4):
    assert len(actual) == len(expected)
    for found, wanted in zip(actual, expected):
        if isinstance(wanted, list):
            assert_same(found, wanted, tolerance)
        elif isinstance(wanted, dict):
            assert list(found) == list(wanted)
            assert found == pytest.approx(wanted, tolerance, tolerance / 10)
        elif wanted.dtype.kind == "f":
            np.testing.assert_allclose(found, wanted, tolerance, tolerance / 10, strict=True)
        else:
            np.testing.assert_array_equal(found, wanted, strict=True)


def assert_matches(model, feeds, backend):
    actual = samediff.load(model, backend=backend).output(feeds)
    assert_same(list(actual.values()), run_onnxruntime(model, feeds))
