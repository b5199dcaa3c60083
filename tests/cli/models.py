"""Small ONNX models from text, and what the tests feed to them."""

import numpy as np
import onnx

COLOURS = {"blue": (30, 60, 220), "green": (40, 200, 60), "red": (220, 40, 30)}
X = np.random.default_rng(0).standard_normal((4, 3, 8, 8), np.float32)


def write_model(path, text, opset=18, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}]> g {text}')
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    onnx.save(model, path)
    return path
