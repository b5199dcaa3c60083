import numpy as np
import pytest
from formats.tensorflow.graphs import Attr, call, const, function, load, node, placeholder
from numpy.testing import assert_allclose

from samediff import SameDiffError

X = np.float32([[0.5, -1], [2, 3], [-4, 0.25]])
FLOATS = {"element_dtype": np.float32}


def results(graph, **feeds):
    """y, and the gradient of its sum."""
    gradient = graph.calculate_gradients(feeds, ["x"], loss="y")["x"]
    return graph.output(feeds, ["y"])["y"], gradient


def frame(name, **variables):
    """The nodes that carry `variable=(initial, next)` round a loop whose test is `<name>/test`."""
    nodes = [node(f"{name}/cond", "LoopCond", f"{name}/test")]
    for key, (initial, following) in variables.items():
        nodes += [
            node(f"{key}/enter", "Enter", initial, frame_name=name),
            node(f"{key}/merge", "Merge", f"{key}/enter", f"{key}/next"),
            node(f"{key}/switch", "Switch", f"{key}/merge", f"{name}/cond"),
            node(key, "Identity", f"{key}/switch:1"),
            node(f"{key}/next", "NextIteration", following),
            node(f"{key}/exit", "Exit", f"{key}/switch"),
        ]
    return nodes


def invariant(name, source, frame_name):
    return node(name, "Enter", source, frame_name=frame_name, is_constant=True)


@pytest.mark.parametrize("p", [False, True])
def test_switch_and_merge(tmp_path, backend, p):
    nodes = [
        placeholder("x", [-1, 2]),
        placeholder("p", [], np.bool_),
        node("switch", "Switch", "x", "p"),
        node("square", "Square", "switch:1"),
        node("minus", "Neg", "switch"),
        node("y", "Merge", "square", "minus"),
        node("which", "Identity", "y:1"),
    ]
    graph = load(tmp_path, nodes, outputs=["y", "which"], backend=backend)
    assert_allclose(results(graph, x=X, p=p), (X * X, 2 * X) if p else (-X, -np.ones_like(X)))
    assert graph.output({"x": X, "p": p})["which"] == (not p)
    with pytest.raises(SameDiffError, match="inside a branch or a loop"):
        load(tmp_path, nodes, outputs=["square"])


@pytest.mark.parametrize("n", [0, 2])
def test_nested_frames(tmp_path, backend, n):
    """Multiplies by x, n times n times."""
    nodes = [
        placeholder("x", [3, 2]),
        placeholder("n", [], np.int32),
        const("zero", 0),
        *frame("outer", i=("zero", "i+1"), a=("x", "b/exit")),
        invariant("outer/n", "n", "outer"),
        invariant("outer/x", "x", "outer"),
        node("outer/test", "Less", "i/merge", "outer/n"),
        const("outer/one", 1, "^i"),
        node("i+1", "Add", "i", "outer/one"),
        const("outer/zero", 0, "^i"),
        *frame("inner", j=("outer/zero", "j+1"), b=("a", "bx")),
        invariant("inner/n", "outer/n", "inner"),
        invariant("inner/x", "outer/x", "inner"),
        node("inner/test", "Less", "j/merge", "inner/n"),
        const("inner/one", 1, "^j"),
        node("j+1", "Add", "j", "inner/one"),
        node("bx", "Mul", "b", "inner/x"),
        node("y", "Identity", "a/exit"),
    ]
    graph, power = load(tmp_path, nodes, backend=backend), n * n + 1
    assert [y.name for y in graph.outputs] == ["y"]
    assert_allclose(results(graph, x=X, n=n), (X**power, power * X ** (power - 1)), rtol=1e-6)


def test_a_loop_that_reads_its_own_result_is_refused(tmp_path):
    nodes = [placeholder("x", [], np.bool_), *frame("loop", a=("x", "a/exit"))]
    with pytest.raises(SameDiffError, match="reads its own result"):
        load(tmp_path, [*nodes, node("loop/test", "Identity", "a/merge")], outputs=["a/exit"])


def test_lists_in_a_functional_loop(tmp_path, backend):
    """Writes the squares of the rows in reverse order."""
    test = function("test", "i n rows out", [node("less", "Less", "i", "n")], ["less:z:0"])
    steps = [
        const("one", 1),
        const("shape", -1),
        node("next", "AddV2", "i", "one:output:0"),
        node("place", "Sub", "n", "next:z:0"),
        node("row", "TensorListGetItem", "rows", "i", "shape:output:0", **FLOATS),
        node("square", "Square", "row:item:0"),
        node("set", "TensorListSetItem", "out", "place:z:0", "square:y:0", **FLOATS),
    ]
    body = function("body", "i n rows out", steps, ["next:z:0", "n", "rows", "set:output_handle:0"])
    nodes = [
        placeholder("x", [-1, 2]),
        const("zero", 0),
        const("shape", [2]),
        node("rows", "TensorListFromTensor", "x", "shape", **FLOATS),
        node("n", "TensorListLength", "rows"),
        node("out", "TensorListReserve", "shape", "n", **FLOATS),
        node("while", "While", "zero", "n", "rows", "out", cond=call("test"), body=call("body")),
        node("y", "TensorListStack", "while:3", "shape", **FLOATS),
    ]
    graph = load(tmp_path, nodes, [test, body], backend=backend)
    for x in (X, X[:0]):
        assert_allclose(results(graph, x=x), (x[::-1] ** 2, 2 * x))


@pytest.mark.parametrize("n", [0, 2])
@pytest.mark.parametrize("op", ["TensorListStack", "TensorListConcatV2"])
def test_a_list_that_a_loop_may_leave_unwritten(tmp_path, backend, op, n):
    """Stacking finds zeros in 3 reserved places. Joining finds as many elements as steps."""
    is_stacked = op == "TensorListStack"
    nodes = [
        placeholder("x", [3 if is_stacked else -1, 2]),
        placeholder("n", [], np.int32),
        *map(const, ["zero", "three", "shape"], [0, 3, [3 if is_stacked else -1, 2]]),
        const("leading", np.int64([])),
        node("blank", "TensorListReserve", "shape", "three" if is_stacked else "n", **FLOATS),
        *frame("loop", i=("zero", "i+1"), items=("blank", "set")),
        invariant("loop/n", "n", "loop"),
        invariant("loop/x", "x", "loop"),
        node("loop/test", "Less", "i/merge", "loop/n"),
        const("one", 1, "^i"),
        node("i+1", "Add", "i", "one"),
        node("set", "TensorListSetItem", "items", "i", "loop/x", **FLOATS),
        node("y", op, "items/exit", "shape", *["leading"] * (not is_stacked), **FLOATS),
    ]
    y, gradient = results(load(tmp_path, nodes, outputs=["y"], backend=backend), x=X, n=n)
    expected = np.stack([X] * n + [0 * X] * (3 - n)) if is_stacked else np.tile(X, (n, 1))
    assert_allclose(y, expected, strict=True)
    assert_allclose(gradient, n)


def test_what_a_list_declares(tmp_path):
    nodes = [
        *map(const, ["x", "shape", "zero", "two"], [X, [-1, 2], 0, 2]),
        const("leading", np.int64([3, 1])),
        const("rows", X[None]),
        node("unstacked", "TensorListFromTensor", "rows", "shape", **FLOATS),
        node("declared", "TensorListElementShape", "unstacked", shape_type=np.int32),
        node("empty", "TensorListReserve", "shape", "zero", **FLOATS),
        node("nothing", "TensorListConcat", "empty", **FLOATS),
        const("other", [3, -1]),
        node("blank", "TensorListReserve", "shape", "two", **FLOATS),
        node("zeros", "TensorListStack", "blank", "other", **FLOATS),
        node("longer", "TensorListResize", "unstacked", "two"),
        node("uneven", "TensorListConcatV2", "longer", "shape", "leading", **FLOATS),
    ]
    outputs = ["declared", "nothing", "zeros", "uneven"]
    graph = load(tmp_path, nodes, outputs=outputs, backend="reference")
    assert_allclose(graph.output({}, ["zeros"])["zeros"], np.zeros((2, 3, 2), "f"), strict=True)
    assert graph.output({}, ["declared"])["declared"].tolist() == [-1, 2]
    assert graph.output({}, ["nothing"])["nothing"].shape == (0, 2)
    with pytest.raises(SameDiffError, match="a length of its own"):
        graph.output({}, ["uneven"])


@pytest.mark.parametrize(("index", "expected"), [(0, -X), (1, X * X), (2, abs(X)), (-1, abs(X))])
def test_case(tmp_path, backend, index, expected):
    ops = ["Neg", "Square", "Abs"]
    branches = [function(f"do{op}", "a", [node("b", op, "a")], ["b:y:0"]) for op in ops]
    listed = Attr(list={"func": [{"name": f"do{op}"} for op in ops]})
    nodes = [placeholder("x"), placeholder("k", [], np.int32)]
    nodes += [node("y", "Case", "k", "x", branches=listed)]
    graph = load(tmp_path, nodes, branches, backend=backend)
    assert_allclose(graph.output({"x": X, "k": index})["y"], expected)


def test_functions_name_outputs_by_argument(tmp_path):
    steps = [const("k", 1), node("top", "TopKV2", "a", "k:output:0"), node("odd", "Foo", "a")]
    best = function("best", "a", steps, ["odd:y:0", "top:indices:0"])
    nodes = [placeholder("x", [3, 2]), node("call", "PartitionedCall", "x", f=call("best"))]
    graph = load(tmp_path, nodes, [best], outputs=["call:1"])
    assert graph.output({"x": X})["call:1"].tolist() == [[0], [1], [1]]


def test_an_argument_counts_as_a_list_of_one(tmp_path):
    minus = function("minus", "a", [node("b", "Neg", "a:0")], ["b:y"])
    graph = load(tmp_path, [placeholder("x"), node("y", "minus", "x")], [minus])
    assert_allclose(graph.output({"x": X})["y"], -X)


def test_a_whole_list_of_outputs_is_not_taken_for_its_first(tmp_path):
    steps = [node("rows", "Unpack", "a", num=3), node("sum", "AddN", "rows:output", N=3)]
    total = function("total", "a", steps, ["sum:sum:0"])
    with pytest.raises(SameDiffError, match="reads the whole list 'rows:output'"):
        load(tmp_path, [placeholder("x"), node("y", "total", "x")], [total])


def test_recursion_is_refused(tmp_path):
    again = function("again", "a", [node("b", "again", "a")], ["b:r0:0"])
    with pytest.raises(SameDiffError, match="recursive call of again"):
        load(tmp_path, [placeholder("x"), node("y", "again", "x")], [again])


GUARD = [
    function("passes", "c", [], []),
    function(
        "fails", "c", [const("m", "too low"), node("a", "Assert", "c", "m:output:0")], [], "a"
    ),
]


@pytest.mark.parametrize(
    "check",
    [
        [const("m", "too low"), node("check", "Assert", "ok", "m")],
        [node("check", "If", "ok", "ok", then_branch=call("passes"), else_branch=call("fails"))],
        [node("root", "Sqrt", "x"), node("check", "CheckNumerics", "root", message="too low")],
    ],
    ids=["assert", "guarded", "numerics"],
)
def test_checks_run_through_control_edges(tmp_path, backend, check):
    nodes = [
        placeholder("x", []),
        const("zero", 0.0),
        node("ok", "Greater", "x", "zero"),
        *check,
        const("two", 2.0, "^check"),
        node("y", "Mul", "x", "two"),
    ]
    graph = load(tmp_path, nodes, GUARD, backend=backend)
    assert_allclose(results(graph, x=3.0), (6, 2))
    with pytest.raises(SameDiffError, match="too low"):
        graph.output({"x": -3.0})


@pytest.mark.parametrize(
    "flow",
    [
        [node("s", "Switch", "checked", "p"), node("y", "Merge", "s", "s:1")],
        [
            *frame("loop", a=("checked", "minus")),
            node("loop/test", "IsNan", "a/merge"),
            node("minus", "Neg", "a"),
            node("y", "Identity", "a/exit"),
        ],
    ],
    ids=["conditional", "loop"],
)
def test_checks_outlast_control_flow(tmp_path, backend, flow):
    nodes = [placeholder("x", []), placeholder("p", [], np.bool_), const("m", "not so")]
    nodes += [node("check", "Assert", "p", "m"), node("checked", "Identity", "x", "^check")]
    graph = load(tmp_path, nodes + flow, outputs=["y"], backend=backend)
    assert_allclose(results(graph, x=3.0, p=True), (3, 1))
    with pytest.raises(SameDiffError, match="not so"):
        graph.output({"x": 3.0, "p": False})
