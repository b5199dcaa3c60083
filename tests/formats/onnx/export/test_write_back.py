"""Models that came from an ONNX file, and the options and errors of saving."""

from dataclasses import dataclass

import numpy as np
import onnx
import pytest
from formats.onnx.export.runtime import assert_same, op_types, run, saved
from onnx import numpy_helper, parser
from onnx.reference import ReferenceEvaluator
from scipy.special import softmax

import samediff
from samediff import DynamicCustomOp, SameDiff, make_op
from samediff.core.errors import ArgumentError, FileError, GraphError, UnsupportedError
from samediff.formats.onnx.export import storing
from samediff.formats.onnx.source import all_tensors

NETWORK = """
<ir_version: 6, opset_import: ["" : 11], producer_name: "someone", metadata_props: ["a": "b"]>
net (float[batch, 2] x, bool flag, int64[1] unused) => (float[batch, 2] y)
<float[2, 2] w = {1, 2, 3, -4}, float[batch, 2] h> {
    [first] h = MatMul(x, w)
    b = Constant<value = float[2] {0.5, -1}>()
    [second] z = Add(h, b)
    y = If(flag) <
        then_branch = yes () => (float[batch, 2] r) <float[2] v = {2, 3}> { r = Mul(z, v) },
        else_branch = no () => (float[batch, 2] s) {
            v = Constant<value = float[2] {5, 7}>()
            t = Softmax<axis = 1>(z)
            s = Add(t, v)
        }
    >
}"""
X = np.array([[1, -2], [0.5, 3], [0, 1]], np.float32)
FEEDS = [{"x": X, "flag": np.array(flag), "unused": np.array([0])} for flag in (True, False)]


def parsed(text):
    """The model, with its tensors as raw bytes, which is how exporters write them."""
    model = parser.parse_model(text)
    for _, tensor in all_tensors(model.graph):
        array = numpy_helper.to_array(tensor)
        tensor.ClearField("float_data"), tensor.ClearField("int64_data")
        tensor.raw_data = array.tobytes()
    return model


def loaded(text=NETWORK, **options):
    return samediff.load(parsed(text), backend="reference", **options)


def assert_runs_like(graph, model):
    for feeds in FEEDS:
        known = {name: array for name, array in feeds.items() if name in graph}
        assert_same(run(model, known), list(graph.output(known).values()))


def test_an_untouched_model_is_the_same_model(tmp_path):
    assert saved(loaded(), tmp_path) == parsed(NETWORK)


def test_a_tuned_model_differs_only_in_its_weights(tmp_path):
    graph = loaded()
    weights = [x for x in graph.variables if x.weight]
    graph.convert_to_variables(weights)
    graph.grad((graph["y"] * graph["y"]).sum(), weights)
    for x in weights:
        x.value = x.value * 2
    expected = parsed(NETWORK)
    for _, tensor in all_tensors(expected.graph):
        tensor.raw_data = (numpy_helper.to_array(tensor) * 2).tobytes()
    assert saved(graph, tmp_path) == expected


def test_metadata_is_added_to_the_files_own(tmp_path):
    graph = loaded()
    graph.metadata["classes"] = "cat, dog"
    entries = {entry.key: entry.value for entry in saved(graph, tmp_path).metadata_props}
    assert entries == {"a": "b", "classes": "cat, dog"}


def test_a_new_head_joins_the_old_nodes(tmp_path):
    graph = loaded()
    head = graph.var("head", np.arange(6, dtype=np.float32).reshape(2, 3))
    graph.outputs = [graph["y"].mmul(head).sum(1, name="t")]  # a branch has this name too
    model = saved(graph, tmp_path)
    assert op_types(model) == ["Constant", "MatMul", "Add", "If", "MatMul", "ReduceSum"]
    assert [x.name for x in model.graph.initializer] == ["w", "head"]
    assert model.opset_import[0].version == 11
    assert model.graph.output[0].type.tensor_type.shape.dim[0].dim_param == "batch"
    assert_runs_like(graph, model)


EDITS = {
    "rename-captured": lambda g: g.rename_variable("z", "renamed"),
    "rename-to-an-inner-name": lambda g: g.rename_variable("z", "t"),
    "rewire": lambda g: g.replace_input(g["z"].producer, 0, g["x"] * 3),
    "compute-an-inner-weight": lambda g: g.replace_input(
        node := g["y"].producer, node.inputs.index(g["v"]), g["b"] * 2
    ),
    "gradient": lambda g: setattr(g, "outputs", g.grad("y", ["x", "w", "v"])),
    "input-and-weight-as-outputs": lambda g: setattr(g, "outputs", ["y", "x", "w", "b", "v"]),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_edits_reach_the_file(edit, tmp_path):
    edit(graph := loaded())
    assert_runs_like(graph, saved(graph, tmp_path))


@pytest.mark.parametrize("opset", [12, 13, 21])
def test_another_opset_keeps_the_meaning(opset, tmp_path):
    model = saved(loaded(), tmp_path, opset=opset)
    assert (model.opset_import[0].version, model.producer_name) == (opset, "someone")
    for feeds in FEEDS:
        assert_same(run(model, feeds), run(parsed(NETWORK), feeds))


@pytest.mark.parametrize(("keep", "size"), [(True, "dim_value: 1"), (False, 'dim_param: "n"')])
def test_the_signature_is_the_original_unless_asked(keep, size, tmp_path):
    graph = loaded(NETWORK.replace("batch", "1"), shapes={"x": ("n", 2)})
    model = saved(graph, tmp_path, keep_signature=keep)
    for value in (model.graph.input[0], model.graph.output[0]):
        assert str(value.type.tensor_type.shape.dim[0]).strip() == size


REFUSED_BY_THE_RUNTIME = [
    "y = LRN<size = 2, alpha = 2.0>(x)",
    'y = MaxPool<kernel_shape = [2, 2], dilations = [2, 2], auto_pad = "SAME_UPPER">(x)',
    'y = Conv<dilations = [2, 1], auto_pad = "SAME_LOWER">(x, x)',
    "d = Cast<to = 11>(x)  c = Conv<pads = [1, 1, 1, 1]>(d, d)  y = Cast<to = 1>(c)",
]


@pytest.mark.parametrize("body", REFUSED_BY_THE_RUNTIME)
def test_what_the_runtime_refuses_is_spelled_out(body, tmp_path):
    head = '<ir_version: 8, opset_import: ["" : 17]> g (float[3, 3, 4, 5] x)'
    text = f"{head} => (float[?, ?, ?, ?] y) {{ {body} }}"
    feeds = {"x": np.random.default_rng(0).standard_normal((3, 3, 4, 5), np.float32)}
    graph = loaded(text)
    assert_same(run(saved(graph, tmp_path), feeds), list(graph.output(feeds).values()))


def test_local_functions_stay(tmp_path):
    text = """
    <ir_version: 8, opset_import: ["" : 17, "own" : 1]>
    g (float[3, 2] x) => (float[3, 2] y) { y = own.twice(x) }
    <domain: "own", opset_import: ["" : 17]> twice (a) => (b) { b = Add(a, a) }"""
    assert saved(loaded(text), tmp_path) == parsed(text)
    inlined = saved(loaded(text), tmp_path, opset=20)
    assert_same(ReferenceEvaluator(inlined).run(None, {"x": X}), [2 * X])


@pytest.mark.parametrize(
    ("ir_version", "opsets", "axes"), [(2, [], (1, 2)), (8, [("", 11), ("ai.onnx", 13)], 1)]
)
def test_a_file_is_written_in_the_opset_that_it_was_read_in(tmp_path, ir_version, opsets, axes):
    model = parser.parse_model("m (float[1, 2, 3] x) => (y) { y = Softmax <axis = 1> (x) }")
    model.ir_version = ir_version
    model.opset_import.extend(onnx.helper.make_opsetid(*entry) for entry in opsets)
    graph, x = samediff.load(model, backend="reference"), np.arange(6, dtype="f4").reshape(1, 2, 3)
    graph.outputs = [graph["y"], graph.nn.softmax(graph["x"], -1).sum(1)]
    graph.save(tmp_path / "m.onnx")
    onnx.checker.check_model(tmp_path / "m.onnx")
    found = samediff.load(tmp_path / "m.onnx", backend="reference").output({"x": x})
    assert_same(list(found.values()), [softmax(x, axes), softmax(x, -1).sum(1)])


def dense():
    graph = SameDiff(backend="reference")
    x = graph.placeholder("x", ("batch", 2))
    graph.placeholder("label", ("batch", 300))
    w = graph.var("w", np.arange(600, dtype=np.float32).reshape(300, 2))
    graph.outputs = [(x @ w.T).add(graph.constant("b", np.float32([1, 2])).sum(), name="y")]
    return graph


def test_a_built_graph_keeps_its_names_and_symbols(tmp_path):
    model = saved(dense(), tmp_path)
    assert (model.opset_import[0].version, model.ir_version) == (17, 8)
    assert {"w", "b"} <= {x.name for x in model.graph.initializer}
    signature = map(onnx.helper.printable_value_info, [*model.graph.input, *model.graph.output])
    assert list(signature) == ["%x[FLOAT, batchx2]", "%y[FLOAT, batchx300]"]


def test_the_opset_is_the_lowest_that_holds_the_graph(tmp_path):
    graph = SameDiff()
    graph.placeholder("x", (2,), "int32") & 3
    assert saved(graph, tmp_path).opset_import[0].version == 18
    with pytest.raises(UnsupportedError, match=r"(?s)Opset 18 can.*no BitwiseAnd"):
        graph.save(tmp_path / "x.onnx", opset=17)


def test_external_data_is_written_when_asked_and_then_kept(tmp_path):
    assert_runs_like(dense(), saved(dense(), tmp_path, external_data=True))
    assert (tmp_path / "saved.onnx").stat().st_size < 1000
    graph = samediff.load(tmp_path / "saved.onnx", backend="reference")
    graph["w"].value = -graph["w"].value
    assert_runs_like(graph, saved(graph, tmp_path))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["saved.onnx", "saved.onnx.data"]
    assert (tmp_path / "saved.onnx.data").read_bytes() == graph["w"].value.tobytes()


def test_a_model_beyond_the_limit_of_one_file(tmp_path, monkeypatch):
    monkeypatch.setattr(storing, "LARGEST_MESSAGE", 2000)
    with pytest.raises(ArgumentError, match="external_data"):
        dense().save(tmp_path / "x.onnx", external_data=False)
    assert_runs_like(dense(), saved(dense(), tmp_path))
    assert (tmp_path / "saved.onnx.data").exists()


@dataclass(frozen=True)
class Opaque(DynamicCustomOp):
    op_name = "opaque_to_onnx"

    def reference(self, x):
        return [x]


def with_output(function, shape=(2, 2)):
    graph = SameDiff()
    function(graph.placeholder("x", shape))
    return graph


ERRORS = [
    (lambda x: Opaque()(Opaque()(x)), (2,), {}, UnsupportedError, r"opaque_to_onnx \(2\)"),
    (lambda x: x + 1, None, {}, UnsupportedError, "'x' has none.*shapes="),
    (lambda x: x, (2,), {}, GraphError, "no outputs"),
    (make_op("relu"), (2,), {"opset": 3}, ArgumentError, "opset must be from 7"),
    (make_op("relu"), (2,), {"opset": "17"}, ArgumentError, "not '17'"),
]


@pytest.mark.parametrize(("function", "shape", "options", "error", "message"), ERRORS)
def test_a_failure_leaves_the_old_file(function, shape, options, error, message, tmp_path):
    (path := tmp_path / "x.onnx").write_bytes(b"old")
    with pytest.raises(error, match=message):
        with_output(function, shape).save(path, **options)
    assert [p.read_bytes() for p in tmp_path.iterdir()] == [b"old"]


def test_a_missing_folder(tmp_path):
    with pytest.raises(FileError, match="Create the folder"):
        dense().save(tmp_path / "missing" / "x.onnx")
