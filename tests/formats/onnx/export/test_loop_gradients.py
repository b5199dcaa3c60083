"""What a loop tapes: enough for two derivatives, and so little that their export stays linear."""

import json

import numpy as np
import onnx.parser
import onnxruntime
import pytest
from formats.onnx.export.runtime import assert_same, run, saved

import samediff
from samediff import SameDiff
from samediff.ops.control.loop import build_while
from samediff.ops.nn.recurrent import Gru, Lstm
from samediff.ops.primitives.gather_scatter import Gather
from samediff.ops.primitives.slicing import concat

UNITS = 3


def layer(op, gates):
    def build(backend):
        graph = SameDiff(backend=backend)
        x = graph.placeholder("x", ("T", "N", UNITS), "float64")
        w = graph.placeholder("w", (UNITS, UNITS), "float64")
        weights = concat([w * (gate + 1) for gate in range(gates)], 1)
        graph.outputs = [op(x, weights, weights[::-1])[0].rename("y")]
        return graph

    return build


def model(nodes):
    text = f"""<ir_version: 8, opset_import: ["": 17]>
    g (double[T, N, 3] x, double[3, 3] w) => (double[T, N, 3] y) {{
        zero = Constant<value = int64 {{0}}>()
        first = Gather(x, zero)
        shape = Shape(x)
        steps = Gather(shape, zero)
        {nodes}
    }}"""
    return lambda backend: samediff.load(onnx.parser.parse_model(text), backend=backend)


def scan(step):
    return model(f"""last, y = Scan(first, x) <num_scan_inputs = 1, body =
        b (double[N, 3] h, double[N, 3] item) => (double[N, 3] next, double[N, 3] out) {{
            {step} next = Tanh(total) out = Identity(next)
        }}>""")


MODELS = {
    "lstm": layer(Lstm(), 4),
    "gru": layer(Gru(reset_after=True), 3),
    "scan-reading-its-item": scan("p = MatMul(h, w) total = Mul(p, item)"),
    "scan-reading-shapes-alone": scan("sum = Add(h, item) total = Identity(sum)"),
    "scan-whose-product-hides-its-item": scan("p = MatMul(item, w) total = Add(p, h)"),
    "loop": model("""last, y = Loop(steps, , first) <body =
        b (int64 i, bool c, double[N, 3] h) => (bool d, double[N, 3] next, double[N, 3] out) {
            d = Identity(c) item = Gather(x, i) p = MatMul(h, w) total = Add(p, item)
            next = Tanh(total) out = Identity(next)
        }>"""),
    "loop-filling-a-sequence": model("""none = SequenceEmpty<dtype = 11>()
        last, all = Loop(steps, , first, none) <body =
        b (int64 i, bool c, double[N, 3] h, seq(double[N, 3]) ys)
            => (bool d, double[N, 3] next, seq(double[N, 3]) more) {
            d = Identity(c) p = MatMul(h, w) next = Tanh(p) more = SequenceInsert(ys, next)
        }>
        y = ConcatFromSequence<axis = 0, new_axis = 1>(all)"""),
}


def feeds_for(steps):
    rng = np.random.default_rng(0)
    return {"x": rng.normal(size=(steps, 2, UNITS)), "w": rng.normal(size=(UNITS, UNITS)) / 2}


def differentiated(name, backend):
    """A graph, and its loss with that loss's gradients; then the same for a loss on those."""
    graph = MODELS[name](backend)
    wrt = [graph["x"], graph["w"]]
    loss = (graph["y"] * graph["y"]).sum() + graph["w"].sum()
    first = graph.grad(loss, wrt)
    penalty = (first[0] * first[0]).sum() + (first[1] * first[1]).sum()
    return graph, (loss, first), (penalty, graph.grad(penalty, wrt))


@pytest.mark.parametrize("backend", ["reference", pytest.param("compiled", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", MODELS)
def test_two_derivatives_are_the_finite_differences(name, backend):
    graph, *orders = differentiated(name, backend)
    feeds, rng = feeds_for(4), np.random.default_rng(1)
    direction = {key: rng.normal(size=value.shape) for key, value in feeds.items()}
    wanted = [y for loss, grads in orders for y in (loss, *grads)]

    def at(distance):
        return graph.output({key: feeds[key] + distance * direction[key] for key in feeds}, wanted)

    here, ahead, behind = at(0), at(1e-6), at(-1e-6)

    for loss, grads in orders:
        slope = sum((here[grad.name] * way).sum() for grad, way in zip(grads, direction.values()))
        assert slope == pytest.approx((ahead[loss.name] - behind[loss.name]) / 2e-6, rel=1e-6)


def work(model, feeds, folder):
    """How many nodes ONNX Runtime runs, plus the bytes of the tensors that those give."""
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    session.run(None, feeds)
    with open(session.end_profiling()) as file:
        nodes = [event["args"] for event in json.load(file) if event["cat"] == "Node"]
    return sum(1 + int(node["output_size"]) for node in nodes)


@pytest.mark.parametrize("name", MODELS)
def test_an_exported_gradient_does_the_same_work_in_every_step(name, tmp_path):
    graph = MODELS[name]("reference")
    graph.outputs = graph.grad((graph["y"] * graph["y"]).sum() + graph["w"].sum(), ["x", "w"])
    model = saved(graph, tmp_path)

    short, middle, long = (work(model, feeds_for(steps), tmp_path) for steps in (3, 6, 9))

    assert long - middle == middle - short > 0
    assert_same(run(model, feeds_for(5)), list(graph.output(feeds_for(5)).values()), 1e-9)


@pytest.mark.parametrize(("shape", "axis"), [((4,), 0), ((2, 4, 3), -2)])
def test_the_rows_that_a_loop_reads_get_its_gradient(shape, axis, backend, tmp_path):
    graph = SameDiff(backend=backend)
    x, count = graph.placeholder("x", shape), graph.placeholder("count", (), "int32")

    def step(i, total):
        row = Gather(axis)(x, i - 2)  # from the end at first, and then over the same rows again
        return [i + 1 < count, i + 1, total + (row * row).sum()]

    start = [graph.literal(0, "int32"), graph.literal(0.0, "float32")]
    graph.outputs = graph.grad(build_while(count > 0, start, step)[1], [x])
    model, values = saved(graph, tmp_path), np.random.default_rng(0).random(shape, "float32")

    for steps, reads in (0, [0, 0, 0, 0]), (5, [1, 1, 2, 1]):
        feeds = {"x": values, "count": np.array(steps, "int32")}
        expected = 2 * values * np.array(reads, "float32").reshape(4, *[1] * (len(shape) // 2))
        assert_same(list(graph.output(feeds).values()), [expected])
        assert_same(run(model, feeds), [expected])
