"""Tiny models for the tests of sessions."""

import numpy as np
import onnx
import onnxruntime

import samediff

X = np.arange(6, dtype=np.float32).reshape(2, 3) - 2


def model(text, header=""):
    opsets = 'opset_import: ["" : 18]'
    return onnx.parser.parse_model(f"<ir_version: 8, {opsets}{header}> {text}").SerializeToString()


SCALED = model(
    "g (float[n, 3] x) => (float[n, 3] y, float z) <float[3] w = {1, 2, 3}>"
    "{y = Mul(x, w) z = ReduceSum<keepdims=0>(y)}"
)
# It counts to `turns`, in steps that no compiler can skip.
LOOP = model(
    """g (int64 turns, float[3] x) => (float[3] y) {
        y = Loop(turns, "", x) <body = step (int64 i, bool go, float[3] a) => (bool on, float[3] b)
            {on = Identity(go) b = Cos(a)}>
    }"""
)


def on_both(script):
    """What `script(ort)` gives, which must be the same for samediff as for ONNX Runtime."""

    found = script(samediff)
    np.testing.assert_equal(found, script(onnxruntime))
    return found
