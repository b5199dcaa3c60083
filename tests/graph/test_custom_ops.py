"""Users' own ops."""

from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
import pytest
from graph.users_ops import Positives, Roll, Snake

import samediff
from samediff import Attributes, CompositeOp, DynamicCustomOp, SameDiff, SameDiffError, i_arg

X = np.float32([[0.5, -1, 2], [3, 0.25, -0.75]])
SNAKE = X + np.sin(2 * X) ** 2 / 2


def test_a_composite_needs_only_decompose(backend, tmp_path):
    graph = SameDiff(backend=backend)
    x = graph.placeholder("x", ["n", 3])
    y = Snake(2)(x, name="y")
    (slope,) = graph.grad(y, x)
    (curvature,) = graph.grad(slope, x)
    graph.save(tmp_path / "snake.onnx")

    found = list(graph.output({x: X}, [y, slope, curvature]).values())
    found += onnxruntime.InferenceSession(tmp_path / "snake.onnx").run(None, {"x": X})

    assert y.shape == ("n", 3)
    expected = [SNAKE, 1 + np.sin(4 * X), 4 * np.cos(4 * X), SNAKE, SNAKE]
    np.testing.assert_allclose([*found, Snake(2)(X)], expected, 1e-5, 1e-6, strict=True)


def test_a_primitive_runs_in_a_loop_and_has_two_derivatives(backend):
    graph = SameDiff(backend=backend)
    x = graph.placeholder("x", ["n", 3])
    _, y = graph.while_loop([0, x], lambda i, y: i < 2, lambda i, y: (i + 1, Roll(1)(y) * x))
    np.testing.assert_allclose(y.eval({x: X}), np.roll(np.roll(X, 1, 1) * X, 1, 1) * X)
    assert graph.check_gradients({x: X}, loss=y)
    assert graph.check_gradients({x: X}, loss=graph.grad(y, x)[0] ** 2)


def test_a_size_may_depend_on_data(backend):
    graph = SameDiff(backend=backend)
    x = graph.placeholder("x", [2, 3])
    (above, count), (below, _) = Positives()(x), Positives()(-x)
    assert above.shape != below.shape
    results = graph.output({x: X}, [above * 2, below, count]).values()
    assert [result.tolist() for result in results] == [[1, 4, 6, 0.5], [1, 0.75], 4]


def test_overridden_onnx_ops_load(backend):
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 17, "com.example": 1]>
        model (float[n, 3] x) => (float[n, 3] y) {
            h = com.example.Snake <alpha = 2.0> (x)
            y = com.example.Roll <shift = 1> (h)
        }""")
    y = samediff.load(model, backend=backend).output_single({"x": X})
    np.testing.assert_allclose(y, np.roll(SNAKE, 1, 1), 1e-5)
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("phase", 1.0))
    with pytest.raises(SameDiffError, match="phase"):
        samediff.load(model)


def test_mappings_by_foreign_op_type():
    graph = SameDiff()
    x, frequency = graph.placeholder("x"), graph.constant("f", 3.0)
    attrs = Attributes("Snake", {"period": 0.5, "extra": 1}, defaults={"other": 2})
    assert (Snake.init_from_tensorflow(attrs), attrs.unread) == (Snake(2), ["extra"])
    attrs = Attributes("SnakeV2", {}, inputs=[x, frequency])
    assert (Snake.init_from_tensorflow(attrs), attrs.operands) == (Snake(3), [x])
    assert Snake.init_from_onnx(Attributes("Snake", {})) == Snake(1)
    with pytest.raises(SameDiffError, match="'x', must be a small constant"):
        Snake.init_from_tensorflow(Attributes("SnakeV2", {}, inputs=[x, x]))
    with pytest.raises(SameDiffError, match="lacks the attribute 'shift'"):
        Roll.init_from_onnx(Attributes("Roll", {}))


def test_the_checker_finds_a_wrong_gradient():
    class Backwards(Roll):
        def do_diff(self, node, grad):
            return [self(grad)]

    graph = SameDiff(backend="reference")
    y = Backwards(1)(graph.var("w", X)) * [1, 2, 4]
    with pytest.raises(
        SameDiffError, match=r"'w' at \[0, 0\] is 4, but central differences give 2"
    ):
        graph.check_gradients(loss=y)


def faulty(base, **members):
    return type("Faulty", (base,), {"op_name": "users_faulty", **members})


def negative(self, x):
    return [-x]


@pytest.mark.parametrize(
    ("base", "members", "message"),
    [
        (DynamicCustomOp, {}, "neither a `reference` nor a `decompose`"),
        (DynamicCustomOp, {"reference": negative}, "gradient of users_faulty.*`do_diff`"),
        (DynamicCustomOp, {"reference": lambda s, x: [x.T]}, r"returned float32\[3, 2\]"),
        (DynamicCustomOp, {"reference": lambda s, x: [x > 0]}, "returned bool"),
        (DynamicCustomOp, {"reference": lambda s, x: None}, "returned NoneType"),
        (
            DynamicCustomOp,
            {"reference": negative, "do_diff": lambda s, node, grad: [grad.sum(0)]},
            r"gives float32\[3\] for 'x'",
        ),
        (DynamicCustomOp, {"reference": negative, "do_diff": lambda s, n, g: [X]}, "gives ndarray"),
        (CompositeOp, {}, "without a `decompose`"),
        (CompositeOp, {"decompose": lambda s, x: X}, "must return variables"),
        (CompositeOp, {"decompose": lambda s, x: x * x.graph.var("w", X)}, "cannot make"),
        (CompositeOp, {"decompose": lambda s, x, y: x}, "takes 2 inputs, not 1"),
        (CompositeOp, {"size": i_arg(0), "__annotations__": {"size": int}}, "put @dataclass"),
        (CompositeOp, {"__init__": lambda s: setattr(s, "size", 2)}, "sets 'size'.*as a field"),
        (CompositeOp, {"op_name": "add"}, "Choose another op_name"),
    ],
)
def test_faults_are_explained(base, members, message, backend):
    graph = SameDiff(backend=backend)
    with pytest.raises(SameDiffError, match=message):
        y = faulty(base, **members)()(graph.placeholder("x", [2, 3]))
        y.eval({"x": X})
        graph.calculate_gradients({"x": X}, "x")


def test_an_op_needs_a_name_and_immutable_properties():
    class Nameless(CompositeOp):
        pass

    @dataclass(frozen=True)
    class Holding(CompositeOp):
        op_name = "users_faulty"
        table: object

    with pytest.raises(SameDiffError, match='add op_name = "nameless"'):
        Nameless()
    with pytest.raises(SameDiffError, match="immutable"):
        Holding(X)


def test_decompose_finds_the_namespaces_loops_and_gradients_on_its_graph():
    class SlopeOfSines(samediff.CompositeOp):
        op_name = "slope_of_sines"

        def decompose(self, x):
            g = x.graph
            _, y = g.while_loop([0, x], lambda i, _: i < 2, lambda i, y: (i + 1, g.math.sin(y)))
            return g.grad(y, x)

    x = np.float32([0.5, 2])
    np.testing.assert_allclose(SlopeOfSines()(x), np.cos(np.sin(x)) * np.cos(x), rtol=1e-6)
