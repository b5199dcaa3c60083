"""Small models, each as a graph and as a function that takes PyTorch's or JAX's arrays."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

import samediff

STEPS, FEATURES, HIDDEN = 4, 3, 2


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


X = normal(3, STEPS, FEATURES, seed=1)
WEIGHTS = {
    "recurrent": {
        "lstm.w": normal(1, 4 * HIDDEN, FEATURES, seed=2),
        "lstm.r": normal(1, 4 * HIDDEN, HIDDEN, seed=3),
    },
    "loop": {"entry": normal(FEATURES, HIDDEN, seed=4), "step": normal(HIDDEN, HIDDEN, seed=5)},
}


def loaded(nodes, shape, width, weights, **options):
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)
    y = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["batch", width])
    stored = [numpy_helper.from_array(np.asarray(w), name) for name, w in weights.items()]
    model = helper.make_model(
        helper.make_graph(nodes, "model", [x], [y], stored),
        opset_imports=[helper.make_opsetid("", 17)],
        ir_version=8,
    )
    return samediff.load(model, **options)


CODES = (normal(FEATURES, 16) * 8).astype(np.int8)
DEQUANTISED = CODES * np.float32(0.05)


def quantised_graph():
    """x @ DEQUANTISED, between two roundings that clip nothing."""
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "scale", "zero"], ["x codes"]),
        helper.make_node("DequantizeLinear", ["x codes", "scale", "zero"], ["rounded"]),
        helper.make_node("DequantizeLinear", ["w", "scale", "zero"], ["weight"]),
        helper.make_node("MatMul", ["rounded", "weight"], ["product"]),
        helper.make_node("QuantizeLinear", ["product", "scale", "zero"], ["y codes"]),
        helper.make_node("DequantizeLinear", ["y codes", "scale", "zero"], ["y"]),
    ]
    weights = {"w": CODES, "scale": np.float32(0.05), "zero": np.int8(0)}
    return loaded(nodes, ["batch", FEATURES], 16, weights)


def recurrent_graph(**options):
    nodes = [
        helper.make_node("Transpose", ["x"], ["steps"], perm=[1, 0, 2]),
        helper.make_node("LSTM", ["steps", "lstm.w", "lstm.r"], ["", "h"], hidden_size=HIDDEN),
        helper.make_node("ReduceMax", ["h"], ["y"], axes=[0], keepdims=0),
    ]
    graph = loaded(nodes, ["batch", "time", FEATURES], HIDDEN, WEIGHTS["recurrent"], **options)
    graph.make_trainable()
    return graph


def recurrent(xp, x, w, r):
    h = c = x[:, 0, :HIDDEN] * 0
    for t in range(x.shape[1]):
        gates = x[:, t] @ w[0].T + h @ r[0].T
        i, o, f, g = (gates[:, n * HIDDEN : (n + 1) * HIDDEN] for n in range(4))
        c = c / (1 + xp.exp(-f)) + xp.tanh(g) / (1 + xp.exp(-i))
        h = xp.tanh(c) / (1 + xp.exp(-o))
    return h


def loop_graph(**options):
    graph = samediff.SameDiff(**options)
    x = graph.placeholder("x", ("batch", "time", FEATURES))
    entry, step = (graph.var(name, w) for name, w in WEIGHTS["loop"].items())
    _, h = graph.while_loop(
        [0, x.mean(1) @ entry],
        lambda i, h: i < x.shape_of()[1],
        lambda i, h: (i + 1, graph.math.tanh(h @ step) + h * 0.5),
    )
    graph.outputs = [h.rename("y")]
    return graph


def loop(xp, x, entry, step):
    h = x.mean(1) @ entry
    for _ in range(x.shape[1]):
        h = xp.tanh(h @ step) + h * 0.5
    return h


MODELS = {"recurrent": (recurrent_graph, recurrent), "loop": (loop_graph, loop)}


def assert_close(found, expected, tolerance=1e-4):
    found, expected = (x.detach() if hasattr(x, "detach") else x for x in (found, expected))
    np.testing.assert_allclose(
        np.asarray(found), np.asarray(expected), tolerance, tolerance / 10, strict=True
    )
