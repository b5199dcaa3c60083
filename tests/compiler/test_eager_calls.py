"""Eager calls on large inputs, which may go through the compiler."""

import numpy as np
import pytest

from samediff.compiler.llvm.linking import compiled_count
from samediff.core.errors import ShapeError
from samediff.graph.evaluation import evaluate_op
from samediff.ops import Im2col, LocalResponseNormalization
from samediff.ops.nn.convolution import Convolution
from samediff.ops.nn.pooling import MaxPoolWithIndices
from samediff.ops.nn.upsampling import Upsampling2d
from samediff.ops.primitives.contraction import MatMul

rng = np.random.default_rng(0)
IMAGES = rng.standard_normal((9, 7, 51, 47), np.float32)
CALLS = {
    "im2col": (Im2col(2, 3), IMAGES),
    "strided-input": (Upsampling2d(1, 2), IMAGES.transpose(1, 3, 2, 0)),
    "two-results": (MaxPoolWithIndices((3, 3), (2, 2)), IMAGES),
    "three-inputs": (Convolution(), IMAGES, IMAGES[:5, :, :2, :1], IMAGES[0, 0, 0, :5]),
    "integer-product": (MatMul(), *(rng.integers(-9, 9, s) for s in [(3001, 47), (47, 5)])),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_it_is_compiled_and_agrees_with_numpy(call):
    (op, *inputs), before = call, compiled_count()

    results = op(*inputs)

    assert compiled_count() > before
    results = results if isinstance(results, tuple) else [results]
    for found, expected in zip(results, evaluate_op(op, inputs), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5, strict=True)


def test_small_inputs_and_new_batch_sizes_compile_nothing():
    op = LocalResponseNormalization(depth=1)
    op(IMAGES)
    before = compiled_count()
    np.testing.assert_allclose(op(IMAGES[:8])[:1], op(IMAGES[:1]), rtol=1e-6)
    assert compiled_count() == before


def test_a_result_may_overwrite_its_input():
    op, x = LocalResponseNormalization(depth=1), IMAGES.copy()
    assert op(x, out=x) is x
    np.testing.assert_allclose(x, evaluate_op(op, [IMAGES])[0], rtol=1e-6)


def test_an_error_names_the_actual_sizes():
    with pytest.raises(ShapeError, match=r"\[9, 7, 51, 47\]"):
        Im2col(60, 1)(IMAGES)
