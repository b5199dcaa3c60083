"""Control flow, sequences and functions: outputs by ONNX Runtime, gradients by its differences."""

import numpy as np
import pytest
from formats.onnx.models import assert_matches, normal, parsed, run_onnxruntime

import samediff

CASES = {
    "sibling-branches-share-a-name": """(float[n, 3] x, int64 k) => (float[n, 3] y) {
        two = Constant <value_int = 2> ()
        few = Less (k, two)
        y = If (few) <
            then_branch = a () => (float[n, 3] r) {
                c = Constant <value = float {2}> ()
                r = Mul (x, c)
            },
            else_branch = b () => (float[n, 3] r) {
                c = Constant <value = float[3] {1, 5, 7}> ()
                r = Mul (w, x)
            }>
    }""",
    "loop-with-history": """(float[n, 3] x, int64 k) => (float[?, n, 3] y) {
        last, y = Loop (k, , x) <body = b (int64 i, bool go, float[n, 3] h)
                => (bool again, float[n, 3] next, float[n, 3] seen) {
            again = Identity (go)
            scaled = Mul (h, w)
            next = Tanh (scaled)
            seen = Add (next, x)
        }>
    }""",
    "loop-counts-in-a-vector": """(float[n, 3] x, int64 k) => (y) {
        y = Loop (k, "") <body = b (int64[1] i, bool[1] go) => (bool[1] again, seen) {
            again = Identity (go)
            row = Gather (x, i)
            seen = Mul (row, w)
        }>
    }""",
    "parameter-hides-an-omitted-input": """(float[n, 3] x, int64 k) => (y) { y = local.F (x, w, k) }
    <domain: "local", opset_import: ["": 17]>
    F (x, w, k, h) => (y) {
        y = Loop (k, , x) <body = b (int64 i, bool go, float[n, 3] h) => (bool again, next) {
            again = Identity (go)
            next = Sum (w, x, h)
        }>
    }""",
    "scan-backwards-along-an-axis": """(float[n, 3] x, int64 k) => (float[n, 3] y) {
        start = ReduceSum <keepdims = 0> (w)
        last, y = Scan (start, x, w) <
            num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_input_directions = [1, 0],
            scan_output_axes = [1], scan_output_directions = [1],
            body = b (float h, float[n] column, float one) => (float next, float[n] seen) {
                next = Mul (h, one)
                seen = Mul (column, next)
            }>
    }""",
    "sequence-edits": """(float[n, 3] x, int64 k) => (float[?, 3] y) {
        pieces = SplitToSequence (x)
        scaled = Mul (x, w)
        longer = SequenceInsert (pieces, scaled, k)
        position = Constant <value_int = -2> ()
        shorter = SequenceErase (longer, position)
        picked = SequenceAt (shorter, k)
        again = SequenceInsert (shorter, picked)
        y = ConcatFromSequence <axis = 0> (again)
    }""",
    "nested-functions": """(float[n, 3] x, int64 k) => (float[n, 3] y) {
        a = local.Outer <slope = 0.5> (x, w)
        y = local.Outer (a)
    }
    <domain: "local", opset_import: ["": 17, "local": 1]>
    Outer <slope: float = 0.25> (x, low) => (y) {
        inner = local.Inner <alpha: float = @slope> (x)
        y = Mul (inner, x)
    }
    <domain: "local", opset_import: ["": 17]>
    Inner <alpha> (x) => (y) { y = LeakyRelu <alpha: float = @alpha> (x) }""",
    "spectrogram": """(float[n, 3] x, int64 k) => (float[1, ?, 2, 2] y) {
        shape = Constant <value_ints = [1, -1, 1]> ()
        signal = Reshape (x, shape)
        step = Constant <value_int = 2> ()
        y = STFT (signal, step, w)
    }""",
}
W = np.float32([0.5, -1.25, 0.75])


@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize("name", CASES)
def test_outputs(name, k, backend):
    assert_matches(parsed(CASES[name], w=W), {"x": normal(4, 3), "k": np.array(k)}, backend)


@pytest.mark.parametrize("name", CASES)
def test_gradients(name, backend):
    x, k, step = normal(4, 3), np.array(3), 2e-3
    along_x, along_w = normal(4, 3, seed=1), normal(3, seed=1)
    ahead, behind = (
        run_onnxruntime(parsed(CASES[name], w=W + t * along_w), {"x": x + t * along_x, "k": k})[0]
        for t in (step, -step)
    )
    dy = normal(*ahead.shape, seed=2)
    graph = samediff.load(parsed(CASES[name], w=W), backend=backend)

    found = graph.calculate_gradients({"x": x, "k": k}, ["x", "w"], cotangents={"y": dy})

    slope = (found["x"] * along_x).sum() + (found["w"] * along_w).sum()
    assert slope == pytest.approx(((ahead - behind) * dy).sum() / (2 * step), rel=5e-3)


def test_loop_that_never_runs_keeps_the_shape_of_its_history(backend):
    graph = samediff.load(parsed(CASES["loop-with-history"], w=W), backend=backend)
    assert graph.output({"x": normal(4, 3), "k": 0})["y"].shape == (0, 4, 3)


def test_constants_of_subgraphs_are_stored_in_the_graph():
    text = CASES["sibling-branches-share-a-name"].replace("Mul (w, x)", "Mul (c, x)")
    graph = samediff.load(parsed(text), backend="reference")
    graph["c_1"].value = [0, 1, 2]
    y = graph.output({"x": np.ones((1, 3)), "k": 3})["y"]
    assert (graph["c"].value, y.tolist()) == (2, [[0, 1, 2]])


@pytest.mark.parametrize("position", [-6, 5])
def test_position_outside_a_sequence_is_refused(position, backend):
    graph = samediff.load(parsed(CASES["sequence-edits"], w=W), backend=backend)
    with pytest.raises(samediff.SameDiffError, match="outside"):
        graph.output({"x": normal(4, 3), "k": position})
