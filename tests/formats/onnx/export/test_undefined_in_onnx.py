"""Where ONNX leaves a result open, an exported file still gives the graph's, or its error."""

import numpy as np
import onnx
import pytest
from formats.onnx.export.runtime import assert_same, run
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

import samediff
from samediff import SameDiff, make_op
from samediff.ops.control.assertions import After, Assert
from samediff.ops.control.lists import StackList, UnstackList
from samediff.ops.math.sorting import ArgSort, TopK
from samediff.ops.primitives.gather_scatter import Gather
from samediff.ops.primitives.logic import from_front

NAN, INF = np.nan, np.inf


def exported(folder, function, *arrays, shapes=None):
    """The graph of `function`, and a function that runs its file in ONNX Runtime."""
    graph = SameDiff(backend="reference")
    shapes = shapes or [x.shape for x in arrays]
    inputs = [graph.placeholder(None, shape, x.dtype) for shape, x in zip(shapes, arrays)]
    graph.outputs = function(*inputs)
    graph.save(folder / "m.onnx")
    return graph, lambda *feeds: run(onnx.load(folder / "m.onnx"), dict(zip(inputs, feeds)))


@pytest.mark.parametrize("source", ["float16", "float32", "float64"])
def test_a_cast_saturates(source, tmp_path):
    types = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
    edges = [sign * 2.0**power for sign in (1, -1) for power in (7, 8, 15, 31, 32, 63, 64)]
    with np.errstate(over="ignore"):
        x = np.array([NAN, INF, -INF, 0, -0.9, 2.9, 300, -5.5, 2**31 - 128, *edges]).astype(source)

    def expected(dtype):
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return np.array([int(min(max(v, low), high)) if v == v else 0 for v in x.tolist()], dtype)

    _, file = exported(tmp_path, lambda x: [x.cast_to(dtype) for dtype in types], x)
    assert_same(file(x), list(map(expected, types)))


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64", "uint64"])
def test_integer_powers_and_products_wrap(dtype, tmp_path):
    def everything(a, b):
        return [a**b, a**13, a.prod(), (a * b + 1).prod(0), a[:0].prod(0, keepdims=True)]

    a = np.array([[0], [1], [-1], [3], [-7], [101], [2**31 + 1]]).astype(dtype)
    b = np.array([0, 1, 2, 21, 63], dtype)
    _, file = exported(tmp_path, lambda a, b: everything(a | 1, b), a, b)
    a |= 1
    products = [a.prod(dtype=dtype), (a * b + 1).prod(0, dtype), np.ones((1, 1), dtype)]
    assert_same(file(a, b), [a**b, a**13, *map(np.asarray, products)])


def test_an_integer_to_a_negative_power_is_truncated(tmp_path):
    a, b = np.int32([1, -1, -1, 2, 0]), np.int32([-5, -5, -4, -1, -1])
    assert exported(tmp_path, lambda a, b: [a**b], a, b)[1](a, b)[0].tolist() == [1, -1, 1, 0, 0]


def test_nan_wins(tmp_path):
    def everything(x):
        return [x.max(1), x.min(1), x.argmax(1), x.argmin(1), ArgSort()(x), *TopK()(x, 1)]

    x = np.float32([[NAN, 1, INF], [INF, NAN, -INF], [3, 1, NAN], [-INF, INF, 0]])
    _, file = exported(tmp_path, everything, x)
    extremes = [x.max(1), x.min(1), x.argmax(1), x.argmin(1)]
    assert_same(file(x), [*extremes, x.argsort(), x.max(1)[:, None], x.argmax(1)[:, None]])


def checked_list(x, at):
    return StackList()(After()(UnstackList()(x), Assert()(at < 3)))


X = np.float32([[2, 0, 0], [0, 3, 0], [0, 0, 4]])
# Each has a second input that it accepts, what it then gives, and one that it refuses.
CHECKS = {
    "gather_nd": (make_op("gather_nd"), [[1, -2]], [3], [[0, 4]]),
    "index": (lambda x, at: x[at[0], at[1]], [[-1], [2]], [4], [[1], [-4]]),
    "from-front": (lambda x, at: Gather()(x, from_front(at)), [1], X[1:2], [-1]),
    "assertion": (lambda x, at: After()(x, Assert()(at < 3)), [1, 2], X, [1, 3]),
    "assertion-on-a-list": (checked_list, [1, 2], X, [1, 3]),
    "singular": (lambda x, s: x.graph.linalg.solve(x * s, x), [1.0, 1, 1], np.eye(3), [1.0, 0, 1]),
    "indefinite": (lambda x, s: make_op("cholesky")(x * s), [1.0], X**0.5, [-1.0]),
}


@pytest.mark.parametrize(("function", "good", "result", "bad"), CHECKS.values(), ids=CHECKS)
def test_an_error_of_the_graph_is_one_of_the_file(function, good, result, bad, tmp_path):
    good, bad = (np.array(v, "f4" if np.array(v).dtype == float else "i8") for v in (good, bad))
    graph, file = exported(tmp_path, lambda *inputs: [function(*inputs)], X, good)
    assert_same(file(X, good), [np.float32(result)])
    with pytest.raises((Fail, InvalidArgument), match="out of data bounds"):
        file(X, bad)
    for refusing in (graph, samediff.load(tmp_path / "m.onnx", backend="reference")):
        with pytest.raises(samediff.SameDiffError):
            refusing.output(dict(zip(refusing.inputs, (X, bad))))


@pytest.mark.parametrize("starts", [[2, 0], [-3, 0], [0, 5]])
def test_a_slice_out_of_range_is_an_error(starts, tmp_path):
    def sliced(x, starts):
        return [x.graph.slice(x, starts, [2, 1]).reshape(-1)]

    _, file = exported(tmp_path, sliced, X, np.int64(starts))
    assert file(X, np.int64([1, 2]))[0].tolist() == [0, 4]
    with pytest.raises((Fail, InvalidArgument, RuntimeException), match="Reshape"):
        file(X, np.int64(starts))


def test_what_is_no_permutation_is_an_error(tmp_path):
    order = np.int64([2, 0, 1])
    _, file = exported(tmp_path, lambda x: [make_op("invert_permutation")(x)], order)
    assert file(order)[0].tolist() == [1, 2, 0]
    with pytest.raises((Fail, InvalidArgument)):
        file(np.int64([2, 0, 0]))


W = np.float32([[1, 2], [3, 4], [5, 7]])
HEADS = {
    "linear": (lambda g, x: g.nn.linear(x, W, W[0]), lambda x: x @ W + W[0]),
    "last-feature": (lambda g, x: x[..., 2], lambda x: x[..., 2]),
    "two-squeezed-inputs": (lambda g, x: x[..., x.argmax(-1)], lambda x: x[..., x.argmax(-1)]),
    "layer-norm": (
        lambda g, x: g.nn.linear(g.nn.layer_norm(x * 2, W[:, 0], W[:, 1]), W),
        lambda x: ((x - x.mean(-1)[..., None]) / x.std(-1)[..., None] * W[:, 0] + W[:, 1]) @ W,
    ),
}


@pytest.mark.parametrize(("head", "expected"), HEADS.values(), ids=HEADS)
def test_a_head_after_a_squeeze_takes_each_rank(head, expected, tmp_path):
    x = np.float32([[1, 5, 3], [9, 2, 4]]).reshape(2, 3, 1, 1)
    graph, file = exported(
        tmp_path, lambda x: [head(x.graph, x.squeeze())], x, shapes=[(None, 3, 1, 1)]
    )
    again = samediff.load(tmp_path / "m.onnx")
    for batch in (x, x[:1]):
        wanted = [np.asarray(expected(batch.squeeze()))]
        assert_same(file(batch), wanted, 1e-4)
        assert_same(list(again.output({graph.inputs[0].name: batch}).values()), wanted, 1e-4)
    assert not onnx.load(tmp_path / "m.onnx").graph.output[0].type.tensor_type.HasField("shape")


def test_a_rank_that_the_head_does_not_take_is_an_error(tmp_path):
    x = np.float32([[1, 5, 3], [9, 2, 4]])
    _, file = exported(tmp_path, lambda x: [x.squeeze()[:, 1]], x, shapes=[(None, 3)])
    assert file(x)[0].tolist() == [5, 2]
    with pytest.raises((Fail, InvalidArgument)):
        file(x[:1])
