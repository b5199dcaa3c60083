"""`diff` says that models agree only after running what could tell them apart."""

import numpy as np
import pytest
from cli.models import write_model

QUICK = ["--backend", "reference"]
TABLE = np.random.default_rng(0).random((5000, 4), np.float32)


@pytest.mark.parametrize("row", [None, 0, 4321])
@pytest.mark.parametrize("lookup", ["y = Gather(t, ids)", "i = Cast<to=6>(ids) y = Gather(t, i)"])
def test_one_row_of_an_embedding_is_a_difference(lookup, row, samediff):
    text = f"(int64[n, m] ids) => (y) {{{lookup}}}"
    write_model("a.onnx", text, t=TABLE)
    write_model("b.onnx", text, t=TABLE + np.float32(np.arange(5000) == row)[:, None])
    samediff("diff", "a.onnx", "b.onnx", *QUICK, status=int(row is not None))


@pytest.mark.parametrize(
    ("given", "ours", "theirs"),
    [
        ("int64[n, m] x", "y = Identity(x)", "y = Mul(x, x)"),
        ("int32 x", "y = Identity(x)", "y = Mul(x, x)"),
        ("int64[n, m] mask", "y = Identity(mask)", "y = Max(mask, one)"),
        ("bool[n, m] x", "y = Identity(x)", "n = Not(x) y = Or(x, n)"),
    ],
)
def test_integers_and_masks_vary(given, ours, theirs, samediff):
    for path, body in (("a.onnx", ours), ("b.onnx", theirs)):
        write_model(path, f"({given}) => (y) {{{body}}}", one=np.int64(1))
    samediff("diff", "a.onnx", "b.onnx", *QUICK, status=1)
    samediff("diff", "a.onnx", "a.onnx", *QUICK)


def test_integers_that_cannot_vary_are_asked_for(samediff):
    write_model("a.onnx", "(int64[3] to) => (y) {y = Reshape(w, to)}", w=np.float32([1]))
    assert "--input to=FILE" in samediff("diff", "a.onnx", "a.onnx", *QUICK, status=2).err


@pytest.mark.parametrize(
    ("text", "precisions"),
    [
        ("(float[4] x) => (y) {y = Exp(x)}", "float32,bfloat16"),
        ("(float[4] x) => (y) {y = Exp(x)}", "bfloat16_3x,float64"),
        ("(uint8[4] x) => (y) {f = Cast<to=1>(x) y = Sqrt(f)}", "float64,float32"),
    ],
)
def test_a_precision_that_would_not_run_is_refused(text, precisions, samediff):
    printed = samediff("diff", write_model("a.onnx", text), "--precision", precisions, status=2)
    assert "UnsupportedError" in printed.err


def test_a_float64_model_is_narrowed_for_float32(samediff):
    text = "(double[4] x) => (y) {up = Add(x, k) y = Sub(up, k)}"
    model = write_model("a.onnx", text, k=np.float64(1e7))
    samediff("diff", model, "--precision", "float64,float32", *QUICK, status=1)
