"""ONNX's own node tests, through `samediff.onnx_backend` on the compiled back end."""

import re
import warnings

import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import samediff

# Each test that is known to fail, with the reason. One that starts to pass must be taken out.
EXCEPTIONS = {
    r"(adagrad|adam|(nesterov_)?momentum)(_multiple)?": "optimiser nodes are not supported",
    r"dequantizepacked_empty": "GGUF's K formats are not supported",
    r"bernoulli(_double|_seed)?(_expanded)?|training_dropout(_default)?(_mask)?": (
        "it expects the draws of NumPy's generator"
    ),
    r"logsoftmax_small_log_probability_float(32|64)_axis_(0|1|-1)_expanded(_ver18)?": (
        "its own formula rounds to 0"
    ),
    r"dft_inverse(_opset19)?": "it expects 2e-7 of rounding noise where the answer is 0",
    r"attention_4d_causal_fp16_expanded": "two elements differ by two float16 rounding steps",
    r"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "it counts the overhang of ceil_mode in the divisor, unlike ONNX Runtime and PyTorch"
    ),
    r"loop16_seq_none": "the runner cannot compare a sequence that holds a scalar",
}
PARTS = 8


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the cases overflow on purpose
        return load_model_tests(kind="node")


def is_excepted(case):
    return any(re.fullmatch(pattern, case.name.removeprefix("test_")) for pattern in EXCEPTIONS)


def arrays(values):
    return [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values]


def failure(case):
    try:
        model = samediff.onnx_backend.prepare(case.model)
        for inputs, outputs in case.data_sets:
            actual = model.run(arrays(inputs))
            Runner.assert_similar_outputs(arrays(outputs), actual, case.rtol, case.atol)
    except (AssertionError, TypeError, samediff.SameDiffError) as error:
        return " ".join(str(error).split())[:200]
    return None


@pytest.mark.slow
@pytest.mark.parametrize("part", range(PARTS))
def test_exactly_the_exceptions_fail(cases, part):
    surprises = {
        case.name: reason or "it passes now"
        for case in cases[part::PARTS]
        if bool(reason := failure(case)) != is_excepted(case)
    }
    assert not surprises
