"""A small file cannot ask for unbounded work, and a large one costs in proportion to its size."""

import json
import sys
import zipfile

import numpy as np
import onnx
import pytest
from formats.onnx.models import parsed
from formats.tensorflow import graphs as tf
from onnx import helper, numpy_helper

import samediff
from samediff.core.limits import DEEPEST_LOOPS, DEEPEST_NESTING
from samediff.ops.tensors.selection import DynamicPartition
from samediff.ops.tensors.splitting import Split, SplitSizes

X = np.float32([1, -2])


def calls(depth, last="Neg"):
    """Each function calls the next, and then `last`: Neg, or the next one again."""
    header = '<domain: "local", opset_import: ["": 17, "local": 1]>'
    text = "(float[2] x) => (float[2] y) { y = local.f1 (x) }"
    for i in range(1, depth):
        text += (
            f"{header} f{i} (a) => (c) {{ b = local.f{i + 1} (a) c = {last.format(i + 1)} (b) }}"
        )
    return parsed(f"{text} {header} f{depth} (a) => (c) {{ c = Neg (a) }}")


def tensorflow_calls(depth, last="Neg"):
    def function(i):
        nodes = [tf.node("b", f"f{i + 1}", "a"), tf.node("c", last.format(i + 1), "b:r0:0")]
        return tf.function(
            f"f{i}", "a", nodes if i < depth else [tf.node("c", "Neg", "a")], ["c:0"]
        )

    nodes = [tf.placeholder("x", [2]), tf.node("y", "f1", "x")]
    return tf.graph_def(nodes, map(function, range(1, depth + 1)))


def loops(depth):
    text = "y0 = Neg (x0)"
    for i in range(depth):
        body = f"b (int64 i{i}, bool c{i}, float[2] x{i}) => (c{i}, y{i}) {{ {text} }}"
        text = f"y{i + 1} = Loop (once, , x{i + 1}) <body = {body}>"
    return parsed(f"(float[2] x{depth}) => (y{depth}) {{ {text} }}", once=np.int64(1))


def repeated(step, count, declared="float[2]", **weights):
    steps = (step.format(x=f"x{i}", y=f"x{i + 1}", i=i) for i in range(count))
    return parsed(f"({declared} x0) => (x{count}) {{ {' '.join(steps)} }}", 20, **weights)


def sparse(size):
    model = repeated("{y} = Add ({x}, w)", 1, "float[1]")
    parts = numpy_helper.from_array(np.float32([1]), "w"), numpy_helper.from_array(np.int64([0]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [size]))
    return model


def filled(size, count):
    tensor = {"dtype": "DT_FLOAT", "float_val": [1], "tensor_shape": tf.shape_proto([size])}
    return tf.graph_def(
        tf.node(f"c{i}", "Const", value=tf.Attr(tensor=tensor)) for i in range(count)
    )


def loaded(folder, message, **options):
    (folder / "model").write_bytes(message.SerializeToString())
    return samediff.load(folder / "model", **options)


OUTER = "t{i} = Transpose ({x}) p{i} = Mul ({x}, t{i}) {y} = Reshape (p{i}, column)"
TOO_MUCH = {
    "doubling-calls": (lambda: calls(30, "local.f{}"), "calls of its functions"),
    "tf-doubling-calls": (lambda: tensorflow_calls(30, "f{}"), "calls of its functions"),
    "deep-calls": (lambda: calls(2000), "nest more than 32"),
    "tf-deep-calls": (lambda: tensorflow_calls(2000), "nest more than 32"),
    "deep-loops": (lambda: loops(DEEPEST_LOOPS + 1), "loops nest more than 4"),
    "declared-rank": (lambda: repeated("{y} = Neg ({x})", 1, f"float{[1] * 65}"), "65 axes"),
    "doubling-rank": (lambda: repeated("{y} = Gather ({x}, {x})", 60, "int64[1, 1]"), "65 axes"),
    "doubling-size": (lambda: repeated("{y} = Concat <axis = 0> ({x}, {x})", 99), "for an axis"),
    "elements": (lambda: repeated("{y} = Neg ({x})", 1, f"float{[2**30] * 2}"), "in all"),
    "squared-symbol": (
        lambda: repeated(OUTER, 60, "float[n, 1]", column=np.int64([-1, 1])),
        "64 dynamic dimensions",
    ),
    "sparse": (lambda: sparse(2**33), "sparse tensor would unpack"),
    "tf-filled": (lambda: filled(2**33, 1), "would unpack to 34,359,738,368 bytes"),
    "tf-filled-often": (lambda: filled(2**18, 9), "would unpack"),
    "tf-outputs": (
        lambda: tf.graph_def([tf.placeholder("x"), tf.node("y", "Unpack", "x", num=10**9)]),
        "1,000,000,000 outputs",
    ),
}


@pytest.mark.parametrize(("build", "message"), TOO_MUCH.values(), ids=TOO_MUCH)
def test_past_a_limit_a_file_is_refused(tmp_path, monkeypatch, build, message):
    monkeypatch.setattr("samediff.core.limits.ALWAYS_ALLOWED_BYTES", 2**23)
    monkeypatch.setattr("samediff.core.limits.ALWAYS_ALLOWED_NODES", 1000)
    with pytest.raises(samediff.SameDiffError, match=message):
        loaded(tmp_path, build())


@pytest.mark.parametrize(
    ("build", "depth", "sign"),
    [
        (calls, DEEPEST_NESTING, 1),
        (tensorflow_calls, DEEPEST_NESTING, 1),
        (loops, DEEPEST_LOOPS, -1),
    ],
)
def test_at_the_limit_everything_works(tmp_path, backend, build, depth, sign):
    loaded(tmp_path, build(depth)).save(tmp_path / "deep.samediff")
    graph = samediff.load(tmp_path / "deep.samediff", backend=backend)
    (x,), (y,) = graph.inputs, graph.outputs
    np.testing.assert_equal(y.eval({x: X}), sign * X)
    np.testing.assert_equal(graph.calculate_gradients({x: X}, [x], loss=y)[x.name], [sign, sign])


def test_sizes_that_depend_on_data_do_not_double_the_work_of_each_call():
    model = calls(DEEPEST_NESTING)
    for function in model.functions:
        function.input[0] = "all"
        function.node.insert(0, helper.make_node("Unique", ["all"], ["a"]))
    np.testing.assert_equal(samediff.load(model, backend="reference")["y"].eval({"x": X}), [-2, 1])


def test_an_archive_is_neither_written_nor_read_past_the_limit(tmp_path, monkeypatch):
    (graph := samediff.load(loops(3))).save(path := tmp_path / "loops.samediff")
    monkeypatch.setattr("samediff.core.limits.DEEPEST_LOOPS", 2)
    for action in (graph.save, samediff.load):
        with pytest.raises(samediff.SameDiffError, match="loops nest more than 2"):
            action(path)


def test_an_archive_cannot_multiply_an_array(tmp_path):
    (graph := samediff.SameDiff()).var("w", X)
    graph.save(path := tmp_path / "w.samediff")
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    index = json.loads(members["samediff.json"])
    index["graph"]["values"].append(index["graph"]["values"][0] | {"name": "v"})
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in (members | {"samediff.json": json.dumps(index)}).items():
            archive.writestr(name, data)
    with pytest.raises(samediff.SameDiffError, match="both stored as 'weights/w'"):
        samediff.load(path)


def test_a_rank_that_only_a_run_can_know_is_limited_too(backend):
    model = parsed("(float[1] x, int64[n] sizes) => (y) { y = Expand (x, sizes) }")
    with pytest.raises(samediff.SameDiffError, match=r"64"):
        samediff.load(model, backend=backend).output({"x": [1], "sizes": [1] * 65})


@pytest.mark.parametrize("op_class", [DynamicPartition, Split, SplitSizes])
def test_an_op_may_not_ask_for_outputs_without_end(op_class):
    with pytest.raises(samediff.SameDiffError, match="4,294,967,296 outputs"):
        op_class(count=2**32)


def test_text_that_doubles_is_not_computed_on_loading():
    text = np.array(["ab"], object)
    model = repeated("{y} = StringConcat ({x}, {x})", 60, "string[1]", x0=text)
    assert samediff.load(model, backend="reference")["x13"].eval() == ["ab" * 2**13]


def chain(count):
    return repeated("{y} = Neg ({x})", count), 1


def wide(count):
    nodes = " ".join(f"h{i} = Mul (x0, w{i})" for i in range(count))
    terms = ", ".join(f"h{i}" for i in range(count))
    weights = {f"w{i}": np.float32([1, 1]) for i in range(count)}
    return parsed(f"(float[2] x0) => (y) {{ {nodes} y = Sum ({terms}) }}", **weights), count


def branches(count):
    step = """k{i} = Constant <value = float {{1}}> () c{i} = Greater (k{i}, zero) {y} = If (c{i})
        <then_branch = a () => (t) {{ t = Neg ({x}) }},
         else_branch = b () => (e) {{ e = Abs ({x}) }}>"""
    return repeated(step, count // 4, zero=np.float32(0)), 1


def tensorflow_branches(count):
    nodes = [tf.placeholder("x0", [2]), tf.const("zero", 0.0), tf.const("first", 0)]
    nodes += [tf.node("top", "Max", "x0", "first"), tf.node("p", "Greater", "top", "zero")]
    for i in range(count // 4):
        nodes += [tf.node(f"c{i}", "Assert", "p", "top"), tf.node(f"s{i}", "Switch", f"x{i}", "p")]
        nodes += [tf.node(f"n{i}", "Neg", f"s{i}:1", f"^c{i}")]
        nodes += [tf.node(f"x{i + 1}", "Merge", f"s{i}", f"n{i}")]
    return tf.graph_def(nodes), 1


def use(folder, message, slope):
    """Load, run, differentiate, and write both formats. The model gives `slope` times its input."""
    graph = loaded(folder, message, backend="reference")
    (y,) = graph.outputs
    np.testing.assert_equal(y.eval({"x0": X}), slope * X)
    graph.save(folder / "copy.onnx")
    (gradient,) = graph.grad(y, ["x0"])
    graph.save(folder / "copy.samediff")
    copy = samediff.load(folder / "copy.samediff", backend="reference")
    np.testing.assert_equal(copy[gradient.name].eval({"x0": X}), [slope, slope])
    assert onnx.load(folder / "copy.onnx").graph.output[0].name == y.name


def lines_run(action, *arguments):
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        action(*arguments)
    finally:
        sys.settrace(before)
    return count


@pytest.mark.slow
@pytest.mark.parametrize("build", [chain, wide, branches, tensorflow_branches])
def test_work_grows_with_the_number_of_nodes(tmp_path, build):
    use(tmp_path, *build(8))
    small, large = (lines_run(use, tmp_path, *build(count)) for count in (120, 480))
    assert large < 4.2 * small


@pytest.mark.slow
@pytest.mark.parametrize("build", [chain, wide])
def test_a_graph_may_be_longer_than_the_stack_is_deep(tmp_path, build):
    use(tmp_path, *build(sys.getrecursionlimit() // 2 * 2))


@pytest.mark.slow
def test_a_file_of_100_000_nodes_loads_differentiates_and_saves(tmp_path):
    graph = loaded(tmp_path, chain(100_000)[0], backend="reference")
    (gradient,) = graph.grad(graph.outputs[0], ["x0"])
    np.testing.assert_equal(gradient.eval({"x0": X}), [1, 1])
    graph.save(tmp_path / "copy.samediff")
    graph.save(tmp_path / "copy.onnx")
    assert len(onnx.load(tmp_path / "copy.onnx").graph.node) == 100_000
