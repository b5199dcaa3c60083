"""Small classifiers, written the ways that exporters write them."""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper


def classifier(path, batch="batch", head="gemm", softmax=False, channels=3, classes=6):
    """Convolution, batch norm, pooling and a head, on 8x8 pictures."""
    rng, node = np.random.default_rng(0), helper.make_node
    stored = {
        "conv.weight": rng.normal(0, 0.3, (6, channels, 3, 3)),
        "norm.weight": np.ones(6),
        "norm.bias": rng.normal(0, 0.1, 6),
        "norm.mean": rng.normal(0, 0.1, 6),
        "fc.bias": rng.normal(0, 0.1, classes),
    }
    norm = ["conv", "norm.weight", "norm.bias", "norm.mean", "norm.variance"]
    nodes = [
        node("Identity", ["norm.weight"], ["norm.variance"]),  # equal values, merged on export
        node("Conv", ["x", "conv.weight"], ["conv"], "/stem/Conv"),
        node("BatchNormalization", norm, ["norm"]),
        node("Relu", ["norm"], ["relu"]),
        node("GlobalAveragePool", ["relu"], ["pool"]),
    ]
    if head == "conv":
        stored["fc.weight"] = rng.normal(0, 0.3, (classes, 6, 1, 1))
        stored["shape"] = np.array([-1, classes])
        nodes += [
            node("Conv", ["pool", "fc.weight", "fc.bias"], ["maps"]),
            node("Reshape", ["maps", "shape"], ["logits"]),
        ]
    elif head == "matmul":
        stored["fc.weight"] = rng.normal(0, 0.3, (6, classes))
        stored["shape"] = np.array([batch if isinstance(batch, int) else 0, -1])
        nodes += [
            node("Reshape", ["pool", "shape"], ["flat"]),
            node("MatMul", ["flat", "fc.weight"], ["product"], "/fc/MatMul"),
            node("Add", ["product", "fc.bias"], ["logits"]),
        ]
    else:
        stored["fc.weight"] = rng.normal(0, 0.3, (classes, 6))
        if head == "stuck":  # the batch size is in a tensor's shape, so it cannot be made dynamic
            every_row = numpy_helper.from_array(np.ones((batch, 1), bool))
            nodes += [node("Constant", [], ["rows"], value=every_row)]
            nodes += [node("Flatten", ["pool"], ["part"])]
            nodes += [node("Where", ["rows", "part", "part"], ["flat"])]
        else:
            nodes += [node("Flatten", ["pool"], ["flat"])]
        nodes += [node("Gemm", ["flat", "fc.weight", "fc.bias"], ["logits"], "/fc/Gemm", transB=1)]
    nodes += [node("Softmax" if softmax else "Identity", ["logits"], ["y"])]
    graph = helper.make_graph(
        nodes,
        "classifier",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [batch, channels, 8, 8])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [batch, classes])],
        [
            numpy_helper.from_array(x.astype(np.float32) if x.dtype.kind == "f" else x, name)
            for name, x in stored.items()
        ],
    )
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)
    return path


def run_onnxruntime(path, x):
    return onnxruntime.InferenceSession(str(path)).run(None, {"x": x})[0]
