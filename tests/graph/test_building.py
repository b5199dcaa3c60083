"""Variables, names, scopes and initialisers."""

import numpy as np
import pytest

from samediff import SameDiff, SameDiffError, VariableType

A = np.array([[1.0, -2.0, 3.5], [4.0, 0.5, -6.0]])
B = np.array([[2.0, 3.0, 3.5], [-1.0, 2.0, 4.0]])

METHODS = {
    "rsub": (lambda a, b: a.rsub(b), B - A),
    "rdiv": (lambda a, b: a.rdiv(b), B / A),
    "fdiv": (lambda a, b: a.fdiv(b), A // B),
    "reflected": (lambda a, b: 2**a + 7 // b + 7 % b - 1 / a, 2**A + 7 // B + 7 % B - 1 / A),
    "array-first": (lambda a, b: B.T @ a - abs(-a).sum(), B.T @ A - abs(A).sum()),
    "squared_difference": (lambda a, b: a.squared_difference(b), (A - B) ** 2),
    "dot": (lambda a, b: a.dot(b, 1), np.einsum("ij,ij->i", A, B)),
    "compare": (lambda a, b: (a < b) ^ (a >= 3.5) | ~a.neq(b), (A < B) ^ (A >= 3.5) | (A == B)),
    "std": (lambda a, b: a.std(1, ddof=1), A.std(1, ddof=1)),
    "norm1": (lambda a, b: a.norm1(0), np.linalg.norm(A, 1, axis=0)),
    "norm2": (lambda a, b: a.norm2(), np.linalg.norm(A)),
    "normmax": (lambda a, b: a.normmax(1, True), np.linalg.norm(A, np.inf, 1, keepdims=True)),
    "argmin": (lambda a, b: a.argmin(axis=1), A.argmin(1)),
    "shape_of": (lambda a, b: a.T.shape_of(), np.array([3, 2])),
    "rank": (lambda a, b: a.rank(), np.array(2)),
    "assign": (lambda a, b: a.assign(0.1), np.full_like(A, 0.1)),
    "get": (lambda a, b: a.get(1, slice(1, None)), A[1, 1:]),
    "dup": (lambda a, b: a.dup(), A),
}


@pytest.mark.parametrize("name", METHODS)
def test_methods(name, backend):
    graph = SameDiff(backend=backend)
    build, expected = METHODS[name]
    y = build(graph.placeholder("a", ["n", 3], "float64"), graph.var("b", B))
    np.testing.assert_allclose(y.eval({"a": A}), expected, 1e-12, strict=True)


def test_names_and_scopes():
    graph = SameDiff()
    x = graph.placeholder("x", [2])
    with graph.name_scope("outer"), graph.with_name_scope("inner"):
        assert graph.current_name_scope == "outer/inner"
        w, y = graph.var("w", shape=2), x + x
    graph.constant("outermost", 1)

    names = [(x + x).name, (x + x).name, graph.var(None, A).name, w.name, y.name]

    assert names == ["add", "add_1", "sd_var", "outer/inner/w", "outer/inner/add"]
    assert graph.current_name_scope is None
    assert graph.get_variables_in_scope("outer") == [w, y]
    assert graph.get_ops_in_scope("outer/inner") == [y.producer]
    assert graph.get_op_by_id(y.name) is graph.get_variable_output_op(y)
    assert graph["x:0"] is graph.variable_map["x"] is graph.get_variable("x") is x
    assert (graph.inputs, graph.num_elements()) == ([x], 9)


def test_generated_names_leave_room_for_every_output():
    graph = SameDiff()
    x = graph.placeholder("while:1", [])
    graph.placeholder("while_1:0")
    outputs = graph.while_loop([0, x], lambda i, x: i < 2, lambda i, x: (i + 1, x))
    assert [y.name for y in outputs] == ["while_2", "while_2:1"]


def test_stored_values_are_copies():
    graph, array = SameDiff(), A.copy()
    w = graph.var("w", array)
    twin = w.dup("twin")
    array += 1
    w.value[:] = 0
    w.eval()[:] = 0
    twin.value = B
    np.testing.assert_array_equal(w.eval(), A)
    assert twin.variable_type is VariableType.VARIABLE


def test_constants_of_common_kinds():
    graph = SameDiff()
    made = [graph.scalar("s", 3, "int8"), graph.zero("z", (2, 1)), graph.one("o", 2, "int32")]
    for x, expected in zip(made, [np.int8(3), np.zeros((2, 1), "f"), np.ones(2, "i")]):
        assert x.variable_type is VariableType.CONSTANT
        np.testing.assert_array_equal(x.value, expected, strict=True)


FAN_IN, FAN_OUT = 9 * 40, 9 * 120
BOTH = FAN_IN + FAN_OUT


@pytest.mark.parametrize(
    ("init", "variance", "bound"),
    [
        ("xavier", 2 / BOTH, None),
        ("xavier_fan_in", 1 / FAN_IN, None),
        ("relu", 2 / FAN_IN, None),
        ("xavier_uniform", None, (6 / BOTH) ** 0.5),
        ("sigmoid_uniform", None, 4 * (6 / BOTH) ** 0.5),
        ("relu_uniform", None, (6 / FAN_IN) ** 0.5),
        ("uniform", None, FAN_IN**-0.5),
        ("lecun_uniform", None, (3 / FAN_IN) ** 0.5),
        ("var_scaling_normal_fan_in", 1 / FAN_IN, None),
        ("var_scaling_normal_fan_out", 1 / FAN_OUT, None),
        ("var_scaling_normal_fan_avg", 2 / BOTH, None),
        ("var_scaling_uniform_fan_in", None, (3 / FAN_IN) ** 0.5),
        ("var_scaling_uniform_fan_out", None, (3 / FAN_OUT) ** 0.5),
        ("var_scaling_uniform_fan_avg", None, (6 / BOTH) ** 0.5),
    ],
)
def test_random_initialisers(init, variance, bound):
    w = SameDiff().var("w", shape=(3, 3, 40, 120), init=init).value
    assert w.dtype == np.float32
    assert np.mean(w * w) == pytest.approx(variance or bound**2 / 3, rel=0.03)
    assert bound is None or (w.min(), w.max()) == pytest.approx((-bound, bound), rel=1e-3)


@pytest.mark.parametrize(
    ("init", "expected"),
    [
        ("zero", np.zeros((2, 3))),
        ("one", np.ones((2, 3))),
        (0.1, np.full((2, 3), 0.1)),
        ("identity", np.eye(2, 3)),
        (lambda g, shape: g.gamma(2, size=shape), np.random.default_rng(7).gamma(2, size=(2, 3))),
    ],
)
def test_other_initialisers(init, expected):
    w = SameDiff().var("w", shape=(2, 3), init=init, dtype="float64", seed=7)
    np.testing.assert_array_equal(w.value, expected, strict=True)


def test_initialisers_repeat_by_name_and_take_fans():
    a, b, c = (SameDiff().var(name, shape=50, init="relu").value for name in "wwv")
    assert (a == b).all() and (a != c).all()
    scaled = SameDiff().var("w", shape=50, init="relu", fans=(200, 1)).value
    np.testing.assert_allclose(scaled * 2, a)


def test_summary():
    graph = SameDiff()
    y = graph.placeholder("x", ["batch", 2]).mmul(graph.var("w", A, dtype="float32"), name="y")
    y.mark_as_loss()
    assert graph.summary().splitlines() == [
        *("Variables: 3", "Ops: 1", "Sub-functions: 0", "Losses: y", ""),
        "Variable  Shape       Kind         Type     Producer  Consumers",
        "x         [batch, 2]  placeholder  float32  -         y",
        "w         [2, 3]      variable     float32  -         y",
        "y         [batch, 3]  array        float32  y         -",
        "",
        "Op  Type    Inputs  Outputs",
        "y   matmul  x, w    y",
    ]


def test_equality_is_identity():
    x = SameDiff().placeholder("x", [2])
    assert (x == x, x == x + 0) == (True, False)


MISTAKES = [
    (lambda g, x: g.placeholder("x"), "already named 'x'"),
    (lambda g, x: x.add(1.5, name="x"), "already named 'x'"),
    (lambda g, x: g.placeholder(""), "not empty"),
    (lambda g, x: g.placeholder("y", 3), r"such as \(3,\)"),
    (lambda g, x: g.placeholder("y", [2.5]), "placeholder 'y': 2.5 is no size"),
    (lambda g, x: g.placeholder("y", [-2]), "-2 is no size"),
    (lambda g, x: g.var("w", [1, 2]), "variable 'w': only floats"),
    (lambda g, x: g.var("w"), "either an array, or shape="),
    (lambda g, x: g.var("w", A, init="relu"), "either an array, or shape="),
    (lambda g, x: g.var("w", shape=[None]), "integers from 0"),
    (lambda g, x: g.var("w", shape=2, init="xavir"), "closest are 'xavier'"),
    (lambda g, x: g.var("w", shape=2, init="identity"), "matrix"),
    (lambda g, x: g.var("w", x), "variable 'w'"),
    (lambda g, x: g.constant("c", [[1], [2, 3]]), "constant 'c'.*cannot be read as an array"),
    (lambda g, x: g.scalar("s", [1, 2]), "one value"),
    (lambda g, x: g["z"], "no variable is named 'z'. The choices are 'x'"),
    (lambda g, x: x + SameDiff().placeholder("x"), "not in this graph"),
    (lambda g, x: x.add(A.T, name="y"), r"add 'y' of 'x' float32\[n, 3\].*do not broadcast"),
    (lambda g, x: x @ A, "matmul of 'x'.*3 columns.*2 rows"),
    (lambda g, x: x.sum(2), "no axis 2. Use -2 to 1"),
    (lambda g, x: x + None, "takes 2 inputs, not 1"),
    (lambda g, x: g.output({}, [[x]]), "a name or a variable is needed"),
    (lambda g, x: bool(x), "if_cond"),
    (lambda g, x: x.value, "use eval"),
    (lambda g, x: x.__setitem__(0, 1), "scatter_update"),
]


@pytest.mark.parametrize(("mistake", "message"), MISTAKES)
def test_mistakes_are_explained_and_leave_nothing(mistake, message):
    graph = SameDiff()
    x = graph.placeholder("x", ["n", 3])
    with pytest.raises(SameDiffError, match=message):
        mistake(graph, x)
    assert (graph.variables, graph.nodes, list(x.consumers)) == ([x], [], [])


def test_nd4js_names_for_what_a_variable_holds():
    w = SameDiff().var("w", np.zeros((1, 2)))
    w.set_array([[1.0, 2.0]])

    assert (w.data_type(), w.get_shape(), w.get_arr().tolist()) == (np.float64, (1, 2), [[1, 2]])
