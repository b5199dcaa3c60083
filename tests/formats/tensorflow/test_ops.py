"""Ops and attributes that the recorded cases lack, judged by NumPy, SciPy or a worked example."""

import numpy as np
import pytest
from formats.tensorflow.graphs import Attr, const, load, node, placeholder
from numpy.testing import assert_allclose
from scipy import special

from samediff import SameDiffError

M = np.float32(np.arange(1, 13).reshape(3, 4))
V = np.float32([0.25, 0.5, 2.5])
IMAGE = M.reshape(1, 3, 4, 1)
BAND = np.float32([[2, 7, 12], [1, 6, 11], [5, 10, 0]])
BOXES = np.float32([[0, 0, 2, 2], [0, 1, 2, 3], [5, 5, 6, 6]])
VALID = {"strides": [1, 1, 1, 1], "padding": "VALID"}
SPLITS = {"row_partition_types": Attr(list={"s": [b"ROW_SPLITS"]}), "num_row_partition_tensors": 1}

# An op type, its inputs, its attributes, and its outputs.
CASES = [
    ("Div", [[7, -7], [2, 2]], {}, [np.int32([3, -3])]),
    ("RightShift", [[-8, 8], [40, -1]], {}, [np.int32([-1, 8])]),
    ("PopulationCount", [[7, -1]], {}, [np.uint8([3, 32])]),
    ("Bitcast", [V], {"type": np.uint8}, [V.view(np.uint8).reshape(3, 4)]),
    ("Bitcast", [M[:, :2]], {"type": np.int64}, [M[:, :2].copy().view(np.int64)[:, 0]]),
    ("Xlogy", [[0.0, 2.0], [0.0, 3.0]], {}, [np.float32([0, 2 * np.log(3)])]),
    ("MulNoNan", [[np.inf, 2.0], [0.0, 3.0]], {}, [np.float32([0, 6])]),
    ("Select", [[True, False, True], M, -M], {}, [M * np.float32([[1], [-1], [1]])]),
    ("Sum", [M, np.int32([])], {}, [M]),
    ("CumulativeLogsumexp", [M * 50, 1], {}, [np.logaddexp.accumulate(M * 50, 1)]),
    ("Roll", [M, [1, -5], [0, 1]], {}, [np.roll(M, (1, -5), (0, 1))]),
    ("UpperBound", [M, M[:, ::2]], {}, [np.int32([[1, 3]] * 3)]),
    ("DenseBincount", [[[0, 0, 5], [1, 2, 2]], 3, V[:0]], {}, [np.float32([[2, 0, 0], [0, 1, 2]])]),
    ("UnravelIndex", [[5, 11], [3, 4]], {}, [np.int32(np.unravel_index([5, 11], (3, 4)))]),
    ("TensorScatterSub", [V, [[1], [1]], [1.0, 2.0]], {}, [np.float32([0.25, -2.5, 2.5])]),
    ("SparseToDense", [[2, 0], [3], 1.0, 7.0], {}, [np.float32([1, 7, 1])]),
    (
        "RaggedTensorToTensor",
        [[4, 1, 5], M, 0.0, [0, 2, 2, 3]],
        SPLITS,
        [np.pad(M * np.float32([[1], [0], [1]]), [(0, 1), (0, 1)])[:, None]],
    ),
    ("MatrixDiagPartV3", [M, [-1, 1], 0.0], {}, [BAND]),
    ("MatrixDiagV3", [BAND, [-1, 1], 3, 4, 0.0], {}, [np.triu(np.tril(M, 1), -1)]),
    ("SelfAdjointEigV2", [[[2.0, 9.0], [1.0, 2.0]]], {}, [np.float32([1, 3])]),
    ("MaxPool", [M[None, None]], {**VALID, "ksize": [1, 1, 1, 4]}, [M[None, None, :, 3:]]),
    (
        "Conv2D",
        [IMAGE, np.ones((1, 1, 1, 1), np.float32)],
        {**VALID, "padding": "EXPLICIT", "explicit_paddings": [0, 0, 1, 0, 0, 2, 0, 0]},
        [np.pad(IMAGE, [(0, 0), (1, 0), (0, 2), (0, 0)])],
    ),
    (
        "Conv2DBackpropFilter",
        [IMAGE, [1, 1, 1, 1], IMAGE],
        VALID,
        [(M * M).sum().reshape(1, 1, 1, 1)],
    ),
    (
        "NonMaxSuppressionV5",
        [BOXES, [0.9, 0.8, 0.7], 3, 0.1, 0.0, 0.25],
        {},
        [np.int32([0, 2, 1]), np.float32([0.9, 0.7, 0.8 * np.exp(-2 / 9)]), np.int32(3)],
    ),
    ("QuantizeAndDequantizeV2", [V, 0.0, 0.0], {"range_given": True}, [0 * V]),
    ("Lgamma", [V], {}, [special.gammaln(V)]),
    ("Igammac", [V, V[::-1]], {}, [special.gammaincc(V, V[::-1])]),
    # From here on, the outputs were recorded from TensorFlow 2.22.
    ("FloorDiv", [[1.0, 6.0, -2.0], [0.1, 0.2, np.inf]], {}, [np.float32([10, 30, 0])]),
    ("ClipByValue", [[1.0, 5.0, 9.0], 6.0, 3.0], {}, [np.float32([6, 6, 6])]),
    ("SqrtGrad", [[0.0, 0.0], [0.0, 3.0]], {}, [np.float32([0, np.inf])]),
    ("RsqrtGrad", [[np.inf, np.inf], [0.0, 3.0]], {}, [np.float32([0, -np.inf])]),
    ("UpperBound", [[[1.0, 2, 2, 3]], [[2.0, np.nan]]], {}, [np.int32([[3, 4]])]),
    (
        "Bucketize",
        [[16777217, 16777219]],
        {"boundaries": Attr(list={"f": [16777220]})},
        [np.int32([0, 1])],
    ),
    ("Reshape", [np.zeros((0, 4, 2)), [0, 2, -1]], {}, [np.zeros((0, 2, 4))]),
    (
        "ResizeArea",
        [IMAGE[:, :1], [3, 1]],
        {"align_corners": True},
        [np.full((1, 3, 1, 1), 2.5, np.float32)],
    ),
    ("FakeQuantWithMinMaxVars", [[7.0, np.inf], 0.0, 0.0], {}, [np.float32([0, 0])]),
    (
        "QuantizeAndDequantizeV2",
        [[np.inf, -np.inf], -1.0, 1.0],
        {"range_given": True},
        [np.float32([1, -1.007874])],
    ),
]


@pytest.mark.parametrize("known", [True, False], ids=["constants", "fed-without-ranks"])
@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "expected"), CASES, ids=[c[0] for c in CASES]
)
def test_op(tmp_path, op, inputs, attributes, expected, known):
    sources = [const(f"x{i}", value) for i, value in enumerate(inputs)]
    feeds = {}
    if not known:
        feeds = load(tmp_path, sources, backend="reference").output()
        sources = [placeholder(name, None, value.dtype) for name, value in feeds.items()]
    nodes = [*sources, node("y", op, *(x.name for x in sources), **attributes)]
    graph = load(tmp_path, nodes, backend="reference")
    for y, actual, wanted in zip(graph.outputs, graph.output(feeds).values(), expected):
        assert y.dtype == wanted.dtype
        assert_allclose(actual, wanted, rtol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("op", "inputs"),
    [
        *((op, [0.7]) for op in ["Lgamma", "Digamma", "Erfinv", "Ndtri"]),
        *((f"Bessel{op}", [-0.7]) for op in ["I0", "I1", "I0e", "I1e"]),
        ("Igamma", [1.5, 2.0]),
        ("Igammac", [0.3, 0.2]),
        ("Zeta", [2.5, 1.5]),
        ("Betainc", [0.5, 2.0, 0.3]),
    ],
)
def test_special_gradients_match_differences(tmp_path, backend, op, inputs):
    feeds = {f"x{i}": value for i, value in enumerate(inputs)}
    nodes = [placeholder(name, [], np.float64) for name in feeds]
    graph = load(tmp_path, [*nodes, node("y", op, *feeds)], backend=backend)
    for name, gradient in graph.calculate_gradients(feeds, list(feeds)).items():
        low, high = (graph.output(feeds | {name: feeds[name] + h})["y"] for h in (-1e-6, 1e-6))
        assert_allclose(gradient, (high - low) / 2e-6, rtol=1e-6)


def test_peephole_gradients_match_differences(tmp_path):
    """TensorFlow's own gradient of this op does not."""
    rng = np.random.default_rng(0)
    shapes = (3, 1, 1), (1, 2), (1, 2), (3, 8), (2,), (2,), (2,), (8,)
    feeds = {f"x{i}": rng.standard_normal(shape) for i, shape in enumerate(shapes)}
    nodes = [placeholder(name, x.shape, np.float64) for name, x in feeds.items()]
    nodes += [const("n", np.array(3)), node("y", "BlockLSTMV2", "n", *feeds, use_peephole=True)]
    graph = load(tmp_path, nodes, outputs=["y:6"], backend="reference")
    for name, gradient in graph.calculate_gradients(feeds, list(feeds), loss="y:6").items():
        step = 1e-6 * rng.standard_normal(gradient.shape)
        low, high = (graph.output(feeds | {name: feeds[name] + h})["y:6"] for h in (-step, step))
        assert_allclose((gradient * step).sum(), (high - low).sum() / 2, rtol=1e-6)


SPREAD = [[-2, -0.5, 0], [0.25, 1, 3]]
INSIDE = [[0, 1, 1], [1, 1, 0]]


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "expected"),
    [
        ("Maximum", [[1, 0, 2], [1, 0, 3]], {}, [[1, 1, 0], [0, 0, 1]]),
        ("Minimum", [[1, 0, 2], 1], {}, [[1, 1, 0], 1]),
        ("Xdivy", [[0, 0, 2], [2, 0, 4]], {}, [[0, 0, 0.25], [0, 0, -0.125]]),
        ("QuantizeAndDequantizeV4", [SPREAD, -0.5, 1], {}, [INSIDE, 0, 0]),
        ("QuantizeAndDequantizeV4", [SPREAD, -0.5, 1], {"range_given": True}, [INSIDE, 0, 0]),
        (
            "QuantizeAndDequantizeV4",
            [SPREAD, [-0.5, -3], [1, 0.2]],
            {"axis": 0},
            [[[0, 1, 1], [0, 0, 0]], [0, 0], [0, 0]],
        ),
    ],
)
def test_gradients_recorded_from_tensorflow(tmp_path, op, inputs, attributes, expected):
    feeds = {f"x{i}": np.float32(value) for i, value in enumerate(inputs)}
    nodes = [placeholder(name, value.shape) for name, value in feeds.items()]
    graph = load(tmp_path, [*nodes, node("y", op, *feeds, **attributes)], backend="reference")
    gradients = graph.calculate_gradients(feeds, list(feeds), loss="y")
    for name, wanted in zip(feeds, expected):
        assert_allclose(gradients[name], wanted)


@pytest.mark.parametrize("known", [True, False], ids=["constant", "fed"])
@pytest.mark.parametrize(
    ("op", "inputs", "indices", "attributes"),
    [
        ("GatherV2", "v i zero", [0, -1], {}),
        ("GatherNd", "v i", [[-1]], {}),
        ("ScatterNd", "i v three", [[0], [1], [-1]], {}),
        ("TensorScatterUpdate", "v i v", [[0], [1], [-1]], {}),
        ("DynamicPartition", "v i", [0, 1, -1], {"num_partitions": 2}),
        ("DynamicStitch", "i v", [0, 1, -1], {}),
        ("UnravelIndex", "i three", [-1], {}),
        ("SparseToDense", "i three v half", [0, 1, -1], {}),
        ("SegmentSum", "v i", [-1, 0, 1], {}),
        ("SegmentMean", "v i", [-1, 0, 1], {}),
        ("Bincount", "i three v", [0, 1, -1], {}),
        ("TensorListGetItem", "list i zero", -1, {"element_dtype": np.float32}),
    ],
)
def test_a_negative_index_is_refused(tmp_path, backend, op, inputs, indices, attributes, known):
    nodes = [
        const("i", indices) if known else placeholder("i", np.shape(indices), np.int32),
        *map(const, ["v", "zero", "three", "half"], [V, 0, [3], 0.5]),
        node("list", "TensorListFromTensor", "v", "zero", element_dtype=np.float32),
        node("y", op, *inputs.split(), **attributes),
    ]
    with pytest.raises(SameDiffError, match="index -1 is outside"):
        load(tmp_path, nodes, outputs=["y"], backend=backend).output(
            {} if known else {"i": indices}
        )


@pytest.mark.parametrize("known", [True, False], ids=["constant", "fed"])
@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("Pad", "v i", {}),
        ("MirrorPad", "v i", {"mode": "REFLECT"}),
        ("SpaceToBatchND", "m two i", {}),
        ("BatchToSpaceND", "m two i", {}),
    ],
)
def test_a_negative_padding_is_refused(tmp_path, backend, op, inputs, attributes, known):
    nodes = [
        const("i", [[-1, 1]]) if known else placeholder("i", [1, 2], np.int32),
        *map(const, ["v", "m", "two"], [V, M[:2], [2]]),
        node("y", op, *inputs.split(), **attributes),
    ]
    with pytest.raises(SameDiffError, match="cannot be negative"):
        load(tmp_path, nodes, backend=backend).output({} if known else {"i": [[-1, 1]]})


def test_padding_to_a_length_does_not_crop(tmp_path, backend):
    nodes = [placeholder("x", [-1]), const("most", [[0, 2]]), const("end", [[0, 1]])]
    nodes += [node("length", "Shape", "x"), node("used", "Mul", "length", "end")]
    nodes += [node("spare", "Sub", "most", "used"), node("y", "Pad", "x", "spare")]
    graph = load(tmp_path, nodes, backend=backend)
    assert graph["y"].shape == (2,)
    assert_allclose(graph.output({"x": V[:1]})["y"], [V[0], 0])
    with pytest.raises(SameDiffError, match="cannot be negative"):
        graph.output({"x": V})


def test_random_ops_draw_anew_and_follow_their_seed(tmp_path):
    nodes = [const("shape", [500]), node("y", "RandomUniform", "shape", dtype=np.float32, seed2=7)]
    graph = load(tmp_path, nodes, backend="reference")
    first, second = graph.output()["y"], graph.output()["y"]
    assert 0 <= first.min() < 0.1 < 0.9 < first.max() < 1
    assert (first != second).any()
    assert_allclose(load(tmp_path, nodes, backend="reference").output()["y"], first)
