"""Making, rearranging, cutting and joining tensors."""

import numpy as np
from ops.harness import case, checks, integers, normal

import samediff
from samediff.ops.primitives.shapes import SumTo
from samediff.ops.tensors.splitting import SplitSizes

LABELS, PREDICTIONS = np.array([0, 1, 1, 1]), np.array([0, 2, 1, 2], np.int32)


def reversed_sequences(x, lengths, *_):
    y = x.copy()
    for entry, length in enumerate(lengths):
        y[:length, :, entry] = x[:length, :, entry][::-1]
    return y


CASES = [
    case(
        "split",
        [normal(2, 6), [1, -1, 2], 1],
        lambda x, *_: tuple(np.split(x, [1, 4], 1)),
        id="split-uneven",
    ),
    case("fill", [np.array([2, 3]), normal()], np.full),
    case("fill", [(2,), 0.1], np.full, dtype="float64", id="fill-float64"),
    case("zeros_like", [normal(2, 3)], np.zeros_like),
    case("ones_like", [normal(2, 3)], np.ones_like),
    case("ones_like", [normal(2, 3), "int8"], np.ones_like, id="ones_like-dtype"),
    case("scalar_set", [normal(2, 3), 0.1], np.full_like),
    case("range", [5], np.arange),
    case("range", [np.array(9), np.array(-2), np.array(-3)], np.arange, id="range-down"),
    case("range", [np.array(3), np.array(1)], np.arange, id="range-empty"),
    case("range", [np.array(0.5), np.array(3.1), np.array(0.5)], np.arange, id="range-float"),
    case("linspace", [normal(), normal(), np.array(7)], np.linspace),
    case("linspace", [1, 2, 1], np.linspace, dtype="float64", id="linspace-one"),
    case("one_hot", [np.array([[0, 2, -1, 3]]), 3], lambda i, n: np.eye(4, dtype="f")[i, :3]),
    case(
        "one_hot",
        [np.int32([1, 2]), np.array(3), 0, normal(), normal()],
        lambda i, n, axis, on, off: np.where(np.eye(3)[:, i], on, off),
        dtype="float64",
        id="one_hot-axis-values",
    ),
    case("sequence_mask", [np.array([2, 0, 3])], lambda n: np.tri(4, 3, -1, bool)[n]),
    case("sequence_mask", [np.array([1, 3]), 2, "int32"], lambda *_: np.int32([[1, 0], [1, 1]])),
    case("math.eye", [2, 4, 1, "float64"], np.eye),
    case(
        "math.eye",
        [2],
        lambda n: np.float32([np.eye(n)] * 3),
        batch_shape=(3,),
        id="math.eye-batch",
    ),
    case("linalg.tri", [3, 4, -1, "int32"], np.tri),
    case("math.meshgrid", [normal(2), normal(3), normal(4)], np.meshgrid),
    case(
        "math.meshgrid",
        [normal(2), normal(3)],
        lambda *xs: np.meshgrid(*xs, indexing="ij"),
        indexing="ij",
        id="math.meshgrid-ij",
    ),
    case(
        "math.confusion_matrix",
        [LABELS, PREDICTIONS],
        lambda *_: np.array([[1, 0, 0], [0, 1, 2], [0, 0, 0]]),
    ),
    case(
        "math.confusion_matrix",
        [LABELS, PREDICTIONS, 4, normal(4)],
        lambda i, j, n, w: np.histogram2d(i, j, np.arange(n + 1), weights=w)[0],
        id="math.confusion_matrix-weights",
    ),
    case("shape", [normal(2, 0, 3)], lambda x: np.array(x.shape)),
    case("rank", [normal(2, 3, 4)], np.ndim),
    case("size", [normal(2, 3, 4)], np.size),
    case("size_at", [normal(2, 3, 4), -2], np.size),
    case("is_numeric_tensor", [normal(2)], lambda x: True),
    case("is_numeric_tensor", [np.array([True])], lambda x: False),
    case("identity", [normal(2, 3)], np.copy),
    case("stop_gradient", [normal(2, 3)], np.copy, derivatives=0),
    case("reshape", [normal(2, 3, 4), (4, -1)], np.reshape),
    case("reshape", [normal(2, 3, 4), np.array([-1, 8])], np.reshape, id="reshape-fed"),
    case("broadcast_to", [normal(3, 1), (2, 3, 4)], np.broadcast_to),
    case(SumTo(), [normal(2, 3, 4), (3, 1)], lambda x, _: x.sum((0, 2))[:, None]),
    case("expand_dims", [normal(2, 3), (0, -1)], np.expand_dims),
    case("squeeze", [normal(1, 3, 1), -1], np.squeeze),
    case("squeeze", [normal(1, 3, 1)], np.squeeze, id="squeeze-all"),
    case("permute", [normal(2, 3, 4), (1, -1, 0)], np.transpose),
    case("transpose", [normal(2, 3, 4)], np.transpose),
    case("reverse", [normal(2, 3, 4), (0, -1)], np.flip),
    case("reverse_sequence", [normal(4, 2, 3), np.array([4, 0, 2]), 0, 2], reversed_sequences),
    case("tile", [normal(2, 3), (2, 1, 3)], np.tile),
    case("tile", [normal(2, 3), np.array([2])], np.tile, id="tile-fed"),
    case("concat", [[normal(2, 3), normal(2, 0), normal(2, 4)], -1], np.concatenate),
    case("stack", [[normal(2, 3), normal(2, 3)], -1], np.stack),
    case("split", [normal(2, 6), 3, 1], np.split),
    case(
        SplitSizes(3, 1), [normal(2, 6), np.array([1, -1, 2])], lambda x, _: np.split(x, [1, 4], 1)
    ),
    case("unstack", [normal(2, 3)], lambda x: tuple(x.T), axis=1, symbolic=False),
    case("unstack", [normal(2, 3)], tuple, num=2, id="unstack-num"),
    case("slice", [normal(4, 5), np.array([1, 2]), (2, -1)], lambda x, *_: x[1:3, 2:]),
    case(
        "strided_slice",
        [normal(4, 5), np.array([3, -9]), np.array([0, 4]), (-2, 3)],
        lambda x, *_: x[3:0:-2, -9:4:3],
    ),
    case(
        "strided_slice",
        [normal(3, 2, 4, 5), (-1, 0, 0, 1, 1), (0, 0, 0, 3, 3)],
        lambda x, *_: x[-1, None, ..., :3, 1:],
        shrink_axis_mask=1,
        new_axis_mask=2,
        ellipsis_mask=4,
        begin_mask=8,
        end_mask=16,
        id="strided_slice-masks",
    ),
    case(
        lambda g, x, i: x[1:, i, None, ::-1],
        [normal(3, 5, 4), integers(-5, 5, 2, 2)],
        lambda x, i: x[1:, i, None, ::-1],
        id="index",
    ),
]
TestCases = checks(CASES)


def test_symbolic_sizes_pass_through():
    graph = samediff.SameDiff()
    x = graph.placeholder("x", ("batch", 3))
    batch = x.dim(0)

    assert graph.range(batch).shape == ("batch",)
    assert graph.math.eye(batch).shape == ("batch", "batch")
    assert graph.random.normal(shape=[batch, 4]).shape == ("batch", 4)
    assert graph.einsum("bi,bj->bij", x, x).shape == ("batch", 3, 3)
    assert graph.top_k(x, 2)[0].shape == ("batch", 2)
