"""`make_op` for the names that have no op class of their own."""

import inspect
import pickle

import numpy as np
import pytest
import scipy.signal
from ops.test_coverage import NAMESPACES

import samediff
from samediff import SameDiffError, make_op

RNG = np.random.default_rng(0)
A, B = RNG.normal(size=(2, 3, 4))
IMAGE, KERNEL = RNG.normal(size=(1, 1, 6, 6)), RNG.normal(size=(3, 3, 1, 1))
FILTERED = scipy.signal.correlate(IMAGE, KERNEL.reshape(1, 1, 3, 3), "same")
POOLED = IMAGE.reshape(1, 1, 3, 2, 3, 2).max((3, 5))

CALLS = [
    ("conv2d", [[3, 3, 1, 1, 0, 0, 1, 1, 1]], [IMAGE, KERNEL, np.ones(1)], FILTERED + 1),
    ("max_pooling2d", [[2, 2, 2, 2, 0, 0, 1, 1, 0]], [IMAGE], POOLED),
    ("reversesubtract", [], [A, B], B - A),
    ("sum", [[1], [], [True]], [A], A.sum(1, keepdims=True)),
    ("mean", [[2, 3]], [IMAGE], IMAGE.mean((2, 3))),
    ("max", [], [A], A.max()),
    ("max", [], [A, B], np.maximum(A, B)),
    ("leaky_relu", [[], [0.25]], [A], np.maximum(A, A / 4)),
    ("mul", [], [A, 2], A * 2),
    ("merge_avg", [], [A, B], (A + B) / 2),
]


@pytest.mark.parametrize(("name", "lists", "inputs", "expected"), CALLS, ids=[c[0] for c in CALLS])
def test_a_named_op_computes_and_is_saved(name, lists, inputs, expected, tmp_path):
    op = make_op(name, *lists)
    np.testing.assert_allclose(op(*inputs), expected)
    assert make_op(op.op_name, op.i_args, op.t_args, op.b_args, op.d_args) == op
    assert pickle.loads(pickle.dumps(op)) == op

    graph = samediff.SameDiff(backend="reference")
    graph.outputs = [op(graph.var("x", inputs[0]), *inputs[1:])]
    assert graph.check_gradients(loss=graph.outputs)
    for suffix in ("samediff", "onnx"):
        graph.save(path := tmp_path / f"graph.{suffix}")
        found = samediff.load(path, backend="reference").output_single()
        np.testing.assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.parametrize("namespace", NAMESPACES)
def test_every_function_of_a_namespace_names_an_op(namespace):
    for name, _ in inspect.getmembers(getattr(samediff, namespace), inspect.ismethod):
        try:
            assert name.startswith("_") or isinstance(make_op(name), samediff.DynamicCustomOp)
        except SameDiffError as error:
            assert "too few" in str(error) or "needs" in str(error), name


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make_op("conv2"), "closest are 'conv2d'"),
        (lambda: make_op("conv2d", [3, 3])(IMAGE, KERNEL), "needs at least"),
        (lambda: make_op("sum", [], [1.5])(A), r"do not fit sum\(x, axis"),
    ],
)
def test_what_fits_no_op_is_refused(call, message):
    with pytest.raises(SameDiffError, match=message):
        call()
