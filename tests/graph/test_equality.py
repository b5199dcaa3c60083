"""`==` and `!=` on variables."""

import numpy as np
import pytest

from samediff import SameDiff, SameDiffError


@pytest.fixture
def ids():
    return SameDiff(backend="reference").placeholder("ids", (None,), "int64")


def test_numbers_are_compared_with_each_element(ids):
    found = [ids != 0, ids == 0, np.array([5, 1, 2]) == ids]
    expected = [[True, True, False], [False, False, True], [True, False, False]]
    assert [y.eval({ids: [5, 7, 0]}).tolist() for y in found] == expected


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x * (x == -x),
        lambda x: x * (x != [1, 2]),
        lambda x: x.graph.if_cond(x[0] == 0, lambda: x, lambda: -x),
        lambda x: x.graph.while_loop([x[0]], lambda i: i != 3, lambda i: i + 1),
    ],
)
def test_identity_is_no_operand(ids, use):
    with pytest.raises(SameDiffError, match=r"write x\.n?eq\(y\)"):
        use(ids)


def test_python_still_finds_variables_and_branches_on_sizes(ids):
    assert [None, "ids", -ids, ids].index(ids) == 3
    assert 1 not in ids.sizes


def test_python_cannot_branch_on_an_integer_that_is_data(ids):
    with pytest.raises(SameDiffError, match="if_cond"):
        bool(ids[0] == 0)
    with pytest.raises(SameDiffError, match="if_cond"):
        ids.graph.while_loop([0], lambda i: i < 3, lambda i: i + (1 if i != 0 else 2))
