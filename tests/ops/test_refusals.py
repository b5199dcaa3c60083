"""Bad arguments get an error that says what is wrong, and leave the graph as it was."""

import operator
import re

import numpy as np
import pytest
from ops.harness import Eager, refusal, refusals

import samediff

M = np.arange(6, dtype=np.float32).reshape(2, 3)
V = M[1]
SINGULAR = np.ones((2, 2), np.float32)

REFUSALS = [
    refusal("sum", [M, 2], "has no axis 2"),
    refusal("math.log", [V, 1], "the base must be above 0"),
    refusal("math.sinh", [np.arange(3)], "needs floats"),
    refusal("range", [0, 5, 0], "step cannot be 0"),
    refusal("range", [0, np.inf], "must be finite, not inf"),
    refusal("split", [M, 2, 1], "makes no 2 equal pieces"),
    refusal("unstack", [M, 0, 3], "has 2 slices, not 3"),
    refusal("unstack", [M, 2], "has no axis 2"),
    refusal("slice", [M, (1, 0), (2, 1)], "has no 2 elements from 1"),
    refusal("strided_slice", [M, (0, 0), (1,)], "need equally many"),
    refusal("tile", [M, (-1, 1)], "does not broadcast"),
    refusal("top_k", [M, 4], "has no 4 elements"),
    refusal("gather_nd", [M, [[0, 0, 0]]], "address 3 axes"),
    refusal("segment_sum", [M, [0, 0, 1]], "shape of the segment ids"),
    refusal("dynamic_stitch", [[[0], [1], [2]], [V]], "equally long, not 3 and 1"),
    refusal("batch_mmul", [[M], [M, M, M]], "equally long, not 1 and 3"),
    refusal("einsum", ["ij->j1", M], "is no equation"),
    refusal("einsum", ["ij,jk", M], "names 2 operands, not 1"),
    refusal("einsum", ["ijk", M], "must name each axis"),
    refusal("einsum", ["ij->k", M], "must be an operand's"),
    refusal("einsum", ["ij,jk", M, M], "'j' stands for sizes 3 and 2"),
    refusal("einsum", ["ii", M], "'i' stands for sizes 2 and 3"),
    refusal("tensor_mmul", [M, M, 0, 1], "must match axes"),
    refusal("match_condition", [V, lambda x: x == -x], "to compare two variables"),
    refusal("replace_where", [V, 0, V > 0], "must be a function"),
    refusal("merge", [V, V], "Use if_cond"),
    refusal("switch_op", [V, True], "Use if_cond"),
    refusal("math.cross", [M.T, M.T], "vectors of 3 elements"),
    refusal("math.diag_part", [V], r"shape like \[a, b, a, b\]"),
    refusal("math.matrix_determinant", [M], "needs square matrices"),
    refusal("math.trace", [V], "needs matrices"),
    refusal("linalg.solve", [SINGULAR, V], "needs 2 rows, but has 3"),
    refusal("random.uniform", [1, 0], "finite bounds in order"),
    refusal("random.uniform", [0, 300, 3, "uint8"], "must fit uint8"),
    refusal("random.normal", [0, -1], "stddev must be at least 0"),
    refusal("random.normal", [0, 1, 3, "int32"], "needs floats"),
    refusal("random.normal", [0, 1, (-2, -3)], "does not broadcast"),
    refusal("random.bernoulli", [1.5], "p must be from 0 to 1"),
    refusal("random.binomial", [200, 0.5, 3, "int8"], "cannot count 200 trials"),
    refusal("random.exponential", [0], "rate must be above 0"),
]
test_bad_input_is_refused = refusals(REFUSALS)

# These show only in the values.
WHILE_RUNNING = [
    (
        "image.crop_and_resize",
        [M[None, ..., None], np.float32([[0, 0, 1, 1]]), np.array([2]), (2, 2)],
        "index 2",
    ),
    ("image.non_max_suppression", [np.ones((3, 4), "f"), V, 2, 1.5], "between 0 and 1"),
    ("gather_nd", [M, np.array([[0, 3]])], "index 3 is outside an axis of size 3"),
    ("scatter_add", [V, np.array([3]), V[:1]], "index 3 is outside"),
    ("unsorted_segment_sum", [V, np.array([0, 1, 2]), 2], "index 2 is outside an axis of size 2"),
    ("dynamic_partition", [V, np.array([0, 1, 2]), 2], "index 2 is outside"),
    ("reverse_sequence", [M, np.array([1, 4])], "index 3 is outside"),
    ("math.confusion_matrix", [np.array([-1]), np.array([0]), 2], "is outside"),
    ("invert_permutation", [np.array([0, 0, 2])], "1 is missing"),
    ("range", [np.array(0), np.array(5), np.array(0)], "step cannot be 0"),
    ("math.matrix_inverse", [SINGULAR], "is singular"),
    ("linalg.triangular_solve", [SINGULAR * 0, V[:2]], "is singular"),
    ("linalg.cholesky", [-SINGULAR], "not positive definite"),
    ("linalg.svd", [SINGULAR * np.inf], "NaN or infinity"),
]


def refused(message):
    return pytest.raises(samediff.SameDiffError, match=re.escape(message))


@pytest.mark.parametrize(("path", "arguments", "message"), WHILE_RUNNING)
def test_eagerly(path, arguments, message):
    with refused(message):
        operator.attrgetter(path)(Eager())(*arguments)


@pytest.mark.parametrize(("path", "arguments", "message"), WHILE_RUNNING)
def test_while_running(path, arguments, message, backend):
    graph, feeds = samediff.SameDiff(backend=backend), {}

    def fed(array):
        x = graph.placeholder(f"x{len(feeds)}", array.shape, array.dtype)
        feeds[x] = array
        return x

    operator.attrgetter(path)(graph)(
        *(fed(x) if isinstance(x, np.ndarray) else x for x in arguments)
    )

    with refused(message):
        graph.output(feeds)


@pytest.mark.parametrize("function", ["qr", "svd"])
def test_the_arbitrary_part_of_a_full_factorisation_has_no_gradient(function):
    graph = samediff.SameDiff()
    x = graph.placeholder("x", (3, 2))

    with refused("Pass full_matrices=False"):
        graph.grad(getattr(graph.linalg, function)(x, full_matrices=True)[0], [x])


def test_an_integer_attention_mask_is_pointed_to_booleans():
    x = np.ones((3, 2))
    with pytest.raises(samediff.SameDiffError, match=r"mask\.astype\(bool\)"):
        samediff.nn.attention(x, x, x, np.array([1, 1, 0]))
