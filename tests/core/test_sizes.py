"""The size algebra against plain integers. Generated code trusts every one of these claims."""

import copy
import operator
import pickle

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from samediff.core import sizes
from samediff.core.checks import collecting_checks, may_be_equal, may_stretch
from samediff.core.sizes import FunctionAtom, SizeExpr, Substitution, Symbol, fresh_size

N, M, V = Symbol("n"), Symbol("m"), Symbol("v", signed=True)
ROW, LANE = Symbol("row", extent=N.size), Symbol("lane", extent=8)
CELL = Symbol("cell", extent=N.size * M.size)
SYMBOLS = [N, M, V, ROW, LANE, CELL]
n, m, v, row, lane = (symbol.size for symbol in SYMBOLS[:5])

# Each operation on sizes, and on Python's integers.
OPERATIONS = {
    "+": (operator.add, operator.add),
    "-": (operator.sub, operator.sub),
    "*": (operator.mul, operator.mul),
    "//": (sizes.floordiv, operator.floordiv),
    "%": (operator.mod, operator.mod),
    "min": (sizes.minimum, min),
    "max": (sizes.maximum, max),
    "<": (sizes.is_less, lambda a, b: int(a < b)),
    "==": (sizes.is_equal, lambda a, b: int(a == b)),
}
trees = st.recursive(
    st.sampled_from(SYMBOLS) | st.integers(-9, 9) | st.sampled_from([16, 64, 2**40, -(2**63)]),
    lambda inner: st.tuples(st.sampled_from(list(OPERATIONS)), inner, inner),
    max_leaves=8,
)


@st.composite
def points(draw):
    size = st.integers(0, 12) | st.sampled_from([1000, 2**20, sizes.LONGEST_AXIS])
    values = {N: draw(size), M: draw(size), V: draw(st.integers(-20, 20) | st.integers())}
    for index, extent in [(ROW, values[N]), (LANE, 8), (CELL, values[N] * values[M])]:
        if extent:  # an index into nothing has no value
            values[index] = draw(st.integers(0, extent - 1) | st.just(extent - 1))
    return values


def plain(tree, point):
    if isinstance(tree, tuple):
        name, a, b = tree[0], plain(tree[1], point), plain(tree[2], point)
        assume(b or name not in ("//", "%"))
        return OPERATIONS[name][1](a, b)
    assume(isinstance(tree, int) or tree in point)
    return point.get(tree, tree)


def symbolic(tree):
    if isinstance(tree, tuple):
        return OPERATIONS[tree[0]][0](symbolic(tree[1]), symbolic(tree[2]))
    return tree if isinstance(tree, int) else tree.size


def evaluated(size, point):
    """As generated code would: term by term, with no simplification."""
    total = 0
    for monomial, term in sizes.terms_of(size).items():
        for atom in monomial:
            if isinstance(atom, FunctionAtom):
                a, b = (evaluated(argument, point) for argument in atom.arguments)
                value = OPERATIONS[atom.function.replace("floordiv", "//")][1](a, b)
                assert atom.bounds[0] <= value <= atom.bounds[1]
            term *= value if isinstance(atom, FunctionAtom) else point[atom]
        total += term
    return total


def check_claims(tree, point):
    expected, size = plain(tree, point), symbolic(tree)
    low, high = sizes.bounds(size)
    assert evaluated(size, point) == expected
    assert Substitution(point)(size) == expected
    assert low <= expected <= high
    assert expected >= 0 or not sizes.is_nonnegative(size)
    assert expected <= 0 or not sizes.is_nonnegative(-size)
    assert evaluated(Substitution({M: point[M]})(size), point) == expected
    if (slope := sizes.coefficient_of(size, V)) is not None:
        assert plain(tree, point | {V: point[V] + 1}) - expected == evaluated(slope, point)


@settings(max_examples=400, deadline=None, derandomize=True, database=None)
@given(trees, points())
def test_claims_hold(tree, point):
    check_claims(tree, point)


@pytest.mark.slow
@settings(max_examples=2_000, deadline=None, derandomize=True, database=None)
@given(trees, points())
def test_claims_hold_widely(tree, point):
    check_claims(tree, point)


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        ((n + 1) * (n - 1), n * n - 1),
        (n * m * 6 // (m * 3), n * 2),
        ((row * 8 + lane) // 8, row),
        ((row * 8 + lane) % 8, lane),
        ((4 * n + 6) // 2, 2 * n + 3),
        (sizes.ceildiv(8 * n, 8), n),
        (sizes.minimum(n, 2**63 - 1), n),
        (sizes.minimum(row, n - 1), row),
        (sizes.maximum(sizes.maximum(n, m), n), sizes.maximum(m, n)),
        (sizes.broadcast(1, n, n), n),
        (sizes.broadcast(n, 3), 3),
        (sizes.broadcast(sizes.broadcast(n, m), n), sizes.broadcast(m, n)),
        (n // 0, 0),
        (n - n, 0),
    ],
)
def test_simplifies(found, expected):
    assert (found, hash(found), type(found)) == (expected, hash(expected), type(expected))


def test_a_name_proves_nothing():
    assert fresh_size("batch") == "batch"
    assert fresh_size("batch") != fresh_size("batch")


@pytest.mark.parametrize(
    ("size", "text"), [(2 * n - 1, "2*n - 1"), ((n + 1) // 2, "((n + 1) // 2)"), (v + 1, "?")]
)
def test_text(size, text):
    assert str(size) == text


def test_long_products_stay_small():
    factors = [fresh_size() for _ in range(40)]
    size = sizes.product(factor + 1 for factor in factors)
    assert len(size.terms) <= 64
    assert Substitution({factor.atom: 1 for factor in factors})(size) == 2**40


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_keep_their_algebra(duplicate):
    size, m2, n2 = duplicate([m * n + (n + 1) // 2, m, n])
    assert isinstance(size, SizeExpr)
    assert size == n2 * m2 + (n2 + 1) // 2
    assert n2 != n


@pytest.mark.parametrize(
    ("condition", "holds"),
    [(may_be_equal, lambda a, b: a == b), (may_stretch, lambda a, b: a in (1, b))],
)
@pytest.mark.parametrize(("a", "b"), [(n, m), (n, 3), (2, m), (n + 4, 3), (n, 2 * n), (2, 3)])
def test_deferred_checks_are_exact(condition, holds, a, b):
    with collecting_checks(checks := []):
        is_possible = condition(a, b)
    for point in ({N: i, M: j} for i in range(5) for j in range(5)):
        passes = is_possible and all(evaluated(check, point) >= 0 for check in checks)
        assert passes == holds(evaluated(a, point), evaluated(b, point))
