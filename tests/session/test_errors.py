"""An `except` clause that was written for ONNX Runtime catches samediff's error too."""

import pickle

import numpy as np
import onnxruntime
import pytest
from session.models import SCALED, X, model

import samediff


def run(node, other, kind="int64[?]"):
    data = model(f"g (float[?, ?] x, {kind} other) => (float[?, ?] y) {{y = {node}(x, other)}}")
    return lambda ort: ort.InferenceSession(data).run(None, {"x": X, "other": other})


def load(node):
    return lambda ort: ort.InferenceSession(model(f"g (float[2] x, {node}}}"))


def terminated(ort):
    options = ort.RunOptions()
    options.terminate = True
    ort.InferenceSession(SCALED).run(None, {"x": X}, options)


def cancelled(ort):
    options = ort.SessionOptions()
    options.set_load_cancellation_flag(True)
    ort.InferenceSession(SCALED, options)


MISTAKES = {
    "no file": lambda ort: ort.InferenceSession("no such model.onnx"),
    "no model in the file": lambda ort: ort.InferenceSession(__file__),
    "cut short": lambda ort: ort.InferenceSession(SCALED[:-9]),
    "no bytes": lambda ort: ort.InferenceSession(b""),
    "no path": lambda ort: ort.InferenceSession(3),
    "unknown op": load("float[2] w) => (float[2] y) {y = Mix(x, w)"),
    "mixed types": load("int64[2] w) => (float[2] y) {y = Add(x, w)"),
    "mixed shapes": load("float[3] w) => (float[2] y) {y = Add(x, w)"),
    "missing feed": lambda ort: ort.InferenceSession(SCALED).run(None, {}),
    "unknown feed": lambda ort: ort.InferenceSession(SCALED).run(None, {"x": X, "q": X}),
    "unknown output": lambda ort: ort.InferenceSession(SCALED).run(["q"], {"x": X}),
    "wrong rank": lambda ort: ort.InferenceSession(SCALED).run(None, {"x": X[0]}),
    "wrong type": run("Gather", np.float32([0.5])),
    "index": run("Gather", np.int64([9])),
    "reshape": run("Reshape", np.int64([4, 4])),
    "broadcast": run("Add", X.T, "float[?, ?]"),
    "product": run("MatMul", X, "float[?, ?]"),
    "no entry": lambda ort: ort.SessionOptions().get_session_config_entry("q"),
    "terminated": terminated,
    "cancelled": cancelled,
}


@pytest.mark.parametrize("call", MISTAKES.values(), ids=MISTAKES)
def test_an_error_is_of_onnxruntimes_class_and_of_ours(call):
    with pytest.raises(Exception) as theirs:
        call(onnxruntime)
    with pytest.raises(theirs.type) as ours:
        call(samediff)
    for error in (ours.value, pickle.loads(pickle.dumps(ours.value))):
        assert isinstance(error, samediff.SameDiffError) and isinstance(error, theirs.type)
        assert str(error) == str(ours.value)
