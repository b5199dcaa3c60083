"""Gradients cross codes: straight through inside a quantiser's range, and 0 outside it."""

import ml_dtypes
import numpy as np
import pytest
from formats.onnx.models import normal, parsed

import samediff
from samediff.formats.onnx import translations  # noqa: F401  (fills the tables)
from samediff.formats.onnx.op import OnnxOp

X = np.array([[-9, -0.52, 0.26], [0.73, 1.9, 9]], np.float32)
INSIDE = np.array([[0, 1, 1], [1, 1, 0]], np.float32)  # of the range -1 to 4.1
SEEDS = np.array([[1, 2, 3], [4, 5, 6]], np.float32)
W = np.array([[50, -20, 10], [30, 90, -70], [-40, 5, 60]], np.int8)
STORED = {
    "s": np.float32(0.02),
    "z": np.uint8(50),
    "w": W,
    "ws": np.float32(0.01),
    "wz": np.int8(0),
    "wide": np.float32(0.2),
    "middle": np.uint8(128),
    "top": np.uint8(100),
    "rows": np.array([1, 1]),
    "image": np.array([2, 3, 1]),
    "flat": np.array([2, 3]),
    "filters": W.T[..., None],
    "front": np.array([0]),
    "small": np.float32(0.002),
    "yes": np.array(True),
    "twice": np.array(2),
    "five": np.array([2, 5]),
    "between": np.array([0, 1, 3]),
    "margins": np.array([0, 1, 0, 0]),
    "halves": np.array([3, 1]),
}
THROUGH_W = SEEDS @ (0.01 * W.T)

# What lies between the codes `q` and the floats `y`, and the gradient of what `q` stands for.
BETWEEN = {
    "nothing": ("y = DequantizeLinear(q, s, z)", SEEDS),
    "another-scale": ("y = DequantizeLinear(q, wide, z)", 10 * SEEDS),
    "clip": (
        'r = Clip(q, "", top)  y = DequantizeLinear(r, s, z)',
        SEEDS * (X <= 1),
    ),
    "gather": (
        "r = Gather(q, rows)  y = DequantizeLinear(r, s, z)",
        SEEDS.sum(0) * np.array([[0], [1]]),
    ),
    "pooling": (
        """t = Unsqueeze(q, front)
        p = MaxPool<kernel_shape = [2], pads = [0, 1]>(t)
        r = Reshape(p, flat)  y = DequantizeLinear(r, s, z)""",
        np.array([[0, 1, 5], [0, 4, 11]]),
    ),
    "interpolation": (
        """wider = Resize<mode = "linear", coordinate_transformation_mode = "align_corners">(
            q, "", "", five)
        r = Gather<axis = 1>(wider, between)  y = DequantizeLinear(r, s, z)""",
        SEEDS @ np.array([[1, 0, 0], [0.5, 0.5, 0], [0, 0.5, 0.5]]),
    ),
    "padding": (
        """t = Pad<mode = "reflect">(q, margins)  r, rest = Split<axis = 1>(t, halves)
        y = DequantizeLinear(r, s, z)""",
        SEEDS @ np.array([[0, 1, 0], [1, 0, 0], [0, 1, 0]]),
    ),
    "integer-product": (
        """t = MatMulInteger(q, w, z)  f = Cast<to = 1>(t)  both = Mul(s, ws)  y = Mul(f, both)""",
        THROUGH_W,
    ),
    "qlinear-product": (
        """r = QLinearMatMul(q, s, z, w, ws, wz, wide, middle)
        y = DequantizeLinear(r, wide, middle)""",
        THROUGH_W,
    ),
    "qlinear-convolution": (
        """t = Reshape(q, image)  c = QLinearConv(t, s, z, filters, ws, wz, wide, middle)
        r = Reshape(c, flat)  y = DequantizeLinear(r, wide, middle)""",
        THROUGH_W,
    ),
    "qlinear-sum": (
        """r = com.microsoft.QLinearAdd(q, s, z, q, s, z, wide, middle)
        y = DequantizeLinear(r, wide, middle)""",
        2 * SEEDS,
    ),
    "branch": (
        """r = If(yes) <then_branch = a () => (uint8[2, 3] u) { u = Identity(q) },
                        else_branch = b () => (uint8[2, 3] v) { v = Max(q, top) }>
        y = DequantizeLinear(r, s, z)""",
        SEEDS,
    ),
    "loop": (
        """r = Loop(twice, yes, q) <body = step (int64 i, bool go, uint8[2, 3] u)
                                            => (bool again, uint8[2, 3] v) {
            again = Identity(go)  v = QLinearMatMul(u, wide, middle, w, small, wz, wide, middle) }>
        y = DequantizeLinear(r, s, z)""",
        SEEDS @ (0.002 * W.T) @ (0.002 * W.T),
    ),
}


def gradient(model, backend, x=X):
    graph = samediff.load(model, backend=backend)
    return graph.calculate_gradients({"x": x}, ["x"], cotangents={"y": SEEDS})["x"]


@pytest.mark.parametrize("name", BETWEEN)
def test_gradient_crosses_what_lies_between_the_quantizers(name, backend):
    nodes, expected = BETWEEN[name]
    text = f"(float[2, 3] x) => (float[2, 3] y) {{ q = QuantizeLinear(x, s, z)  {nodes} }}"
    model = parsed(text, **{name: np.asarray(x) for name, x in STORED.items()})

    np.testing.assert_allclose(gradient(model, backend), expected * INSIDE, 1e-5, 1e-6)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.float8_e4m3fn, np.int16])
def test_gradient_crosses_codes_of_any_type(dtype, backend):
    largest = 448 if dtype is ml_dtypes.float8_e4m3fn else ml_dtypes.iinfo(dtype).max
    model = parsed(
        """(float[2, 3] x) => (float[2, 3] y) {
            q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z) }""",
        opset=21,
        s=np.array(2 / largest, np.float32),
        z=np.zeros((), dtype),
    )
    np.testing.assert_allclose(gradient(model, backend), SEEDS * INSIDE, 1e-6)


def test_dynamic_range_cuts_nothing_off(backend):
    model = parsed(
        "(float[2, 3] x) => (float[2, 3] y) { y = com.microsoft.DynamicQuantizeMatMul(x, w, ws) }",
        w=W,
        ws=np.array(0.01, np.float32),
    )
    # Half a step of the zero point is rounded away, which puts the largest value at 255.5.
    for x in (normal(2, 3), np.array([[-1.5, 0, 1], [2, 3, 253.5]], np.float32)):
        np.testing.assert_allclose(gradient(model, backend, x), THROUGH_W, 1e-5, 1e-6)


def test_second_derivative_crosses_codes():
    model = parsed(
        """(float[2, 3] x) => (float[2, 3] y) {
            q = QuantizeLinear(x, s, z)  r = DequantizeLinear(q, s, z)  y = Mul(r, r) }""",
        s=np.array(0.02, np.float32),
        z=np.array(50, np.uint8),
    )
    graph = samediff.load(model, backend="reference")
    (first,) = graph.grad("y", ["x"])

    found = graph.calculate_gradients({"x": X}, ["x"], loss=first)["x"]

    np.testing.assert_allclose(found, 2 * INSIDE, 1e-5)


def test_a_dequantizer_as_archives_of_version_1_hold_it():
    """It also read what had been quantised, and that must not count twice."""
    graph = samediff.SameDiff(backend="reference")
    x, grid = graph.placeholder("x", (2, 3)), (STORED["s"], STORED["z"])
    codes = OnnxOp("QuantizeLinear", (), "", 17, 1)(x, *grid)
    y = OnnxOp("DequantizeLinear", (), "", 17, 1, captured_count=1)(codes, *grid, x)

    np.testing.assert_allclose(graph.calculate_gradients({"x": X}, [x], loss=y)["x"], INSIDE, 1e-6)
