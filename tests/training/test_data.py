"""Data that NumPy alone would misread: masked arrays, and columns with an index."""

import numpy as np
import pytest
from training.small_models import examples, regression, weights

import samediff
from samediff import SameDiff, SameDiffError

ROW = np.ma.masked_less(np.float32([1, -999]), 0)


class ReadsAsMasked:
    def __array__(self, dtype=None, copy=None):
        return np.ma.stack([ROW])


MASKED = {
    "array": np.ma.stack([ROW]),
    "list": [ROW, ROW],
    "elements": [(1.0, np.ma.masked)],
    "on-reading": ReadsAsMasked(),
}
USES = {
    "feed": lambda g, x: g["x"].sum().eval({"x": x}),
    "constant": lambda g, x: g.constant("c", x),
    "operand": lambda g, x: g["x"] + x,
    "data-set": lambda g, x: g.evaluate({"x": x, "y": x}, samediff.RegressionEvaluation()),
    "evaluation": lambda g, x: samediff.RegressionEvaluation().eval(x, x),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize("masked", MASKED.values(), ids=MASKED)
def test_what_lies_under_a_mask_is_never_read(masked, use, backend):
    graph = SameDiff(backend=backend)
    graph.outputs = [-graph.placeholder("x", (None, 2))]
    use(graph.dup(), np.ma.array(np.ones((1, 2), np.float32), mask=False))
    with pytest.raises(SameDiffError, match="masked"):
        use(graph, masked)


@pytest.mark.parametrize("value", [1e39 + 0j, 1 - 1e39j, 1e39])
def test_a_feed_may_not_overflow_complex64(value):
    x = SameDiff(backend="reference").placeholder("x", (1,), "complex64")
    assert x.eval({x: [complex(np.inf, 2)]}) == complex(np.inf, 2)
    with pytest.raises(SameDiffError, match="cannot hold"):
        x.eval({x: np.array([value])})


class Frame:
    """Like pandas' own, its brackets do not choose rows by position."""

    def __init__(self, array):
        self.iloc, self.shape, self.columns = array, array.shape, range(array.shape[1])

    def __getitem__(self, key):
        raise KeyError(key)

    def __array__(self, dtype=None, copy=None):
        return self.iloc


def test_the_rows_of_a_frame_are_taken_by_position():
    data, graphs = examples(dtype="float64"), [regression(dtype="float64") for _ in range(2)]
    graphs[0].fit(data, batch_size=8)
    graphs[1].fit({name: Frame(x) for name, x in data.items()}, batch_size=8)
    np.testing.assert_array_equal(*map(weights, graphs))
    with pytest.raises(SameDiffError, match="which columns feed what"):
        graphs[1].fit(Frame(data["x"]))
