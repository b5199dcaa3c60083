"""Large eager calls that are compiled give what NumPy does."""

import numpy as np
import pytest

import samediff
from samediff.backends import eager

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(0, 0.3, shape).astype("float32")


CALLS = {
    "gelu": (samediff.nn.gelu, [normal(400, 400)]),
    "lstm": (samediff.rnn.lstm_layer, [normal(20, 16, 64), normal(64, 32), normal(8, 32)]),
    "gru": (samediff.rnn.gru, [normal(20, 16, 64), None, normal(64, 24), normal(8, 24)]),
    "resize": (samediff.image.image_resize, [normal(2, 64, 48, 3), (40, 70)]),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_large_call_is_compiled(name, monkeypatch):
    function, inputs = CALLS[name]
    with monkeypatch.context() as patch:
        patch.setattr(eager, "evaluate_op", None)
        found = function(*inputs)
    monkeypatch.setattr(eager, "compiled_call", lambda *_: None)
    for y, expected in zip(found, function(*inputs), strict=True):
        np.testing.assert_allclose(y, expected, atol=2e-5, strict=True)


def test_images_of_any_size_share_a_program():
    samediff.image.image_resize(normal(100, 80, 3), (32, 32))
    compiled = eager._program.cache_info().misses
    assert samediff.image.image_resize(normal(70, 130, 3), (20, 50)).shape == (20, 50, 3)
    assert eager._program.cache_info().misses == compiled
