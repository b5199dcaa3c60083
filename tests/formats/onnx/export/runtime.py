"""Saves a graph, and runs the file in ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime


def saved(graph, folder, **options):
    """The model as it was written, once it has passed the checker."""
    graph.save(path := folder / "saved.onnx", **options)
    onnx.checker.check_model(path)
    return onnx.load(path)


def session_of(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def run(model, feeds):
    session = session_of(model)
    arrays = {getattr(x, "name", x): array for x, array in feeds.items()}
    return session.run(None, {x.name: arrays[x.name] for x in session.get_inputs()})


def assert_same(actual, expected, tolerance=1e-5):
    assert len(actual) == len(expected)
    for found, wanted in zip(actual, expected):
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(found, wanted, tolerance, tolerance, strict=True)
        else:
            np.testing.assert_array_equal(found, wanted, strict=True)


def op_types(model):
    return [node.op_type for node in model.graph.node]
