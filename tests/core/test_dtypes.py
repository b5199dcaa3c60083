"""The rules of data types, for scalars, arrays and feeds."""

import ml_dtypes
import numpy as np
import pytest

import samediff
from samediff import SameDiff, SameDiffError

NUMBERS = [f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)]
NUMBERS += ["float16", "bfloat16", "float32", "float64"]


@pytest.mark.parametrize("dtype", NUMBERS)
def test_scalars_and_reductions_keep_the_type(dtype, backend):
    graph = SameDiff(backend=backend)
    x = graph.placeholder("x", [None], dtype)
    result = (2 * x + 1).sum().eval({"x": [1, 2, 3]})
    assert isinstance(result, np.ndarray)
    assert (result.dtype, result.shape, result) == (np.dtype(dtype), (), 15)


@pytest.mark.parametrize(
    ("dtype", "operand", "expected"),
    [
        ("int32", 0.5, np.float32([1.5, 2.5])),
        ("int32", np.sqrt(0.25), np.float32([1.5, 2.5])),
        ("uint8", 0.5, np.float32([1.5, 2.5])),
        ("float64", 0.1, np.float64([1.1, 2.1])),
        ("float32", np.float64([1, 1]), np.float32([2, 3])),
        ("float32", np.arange(2), np.float32([1, 3])),
        ("float32", 2**70, np.float32([2**70] * 2)),
        ("int8", np.float64([1, 2]), np.int8([2, 4])),
        ("float64", [0.1, 0.2], np.float64([1.1, 2.2])),
    ],
)
def test_operands_are_cast(dtype, operand, expected):
    x = SameDiff(backend="reference").placeholder("x", [2], dtype)
    for y in (x + operand, operand + x):
        np.testing.assert_array_equal(y.eval({"x": [1, 2]}), expected, strict=True)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("int8", 300),
        ("uint8", np.array([-1])),
        ("int32", np.array([0.5])),
        ("int32", np.array([np.nan])),
        ("int32", np.array([2**40])),
        ("float32", np.array([2**24 + 1])),
        ("float64", np.array([2**53 + 1])),
        ("float32", np.array(["a"])),
        ("float32", np.array([1j])),
    ],
)
def test_casts_that_change_values_are_refused(dtype, value, backend):
    x = SameDiff(backend=backend).placeholder("x", None, dtype)
    with pytest.raises(SameDiffError, match=f"add: .*{dtype}"):
        x + value
    with pytest.raises(SameDiffError, match=f"feed 'x': .*{dtype}"):
        (x + x).eval({"x": value})


def test_mixed_tensors_are_refused():
    graph = SameDiff()
    with pytest.raises(SameDiffError, match=r"'a' float32.*'b' float64.*cast_to"):
        graph.placeholder("a", [2]) * graph.placeholder("b", [2], "float64")
    with pytest.raises(SameDiffError, match="cast_to"):
        samediff.make_op("add")(np.ones(2, "float32"), np.ones(2, "int32"))


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (np.ones(2), "float64"),
        (np.ones(2, ml_dtypes.bfloat16), "bfloat16"),
        (np.ones(2, ">f4"), "float32"),
        (1.5, "float32"),
        ([1, 2], "int64"),
        (True, "bool"),
        (["añ", "b"], "object"),
    ],
)
def test_stored_values_keep_their_type(value, dtype, backend):
    result = SameDiff(backend=backend).constant("c", value).eval()
    np.testing.assert_array_equal(result, np.asarray(value, dtype), strict=True)


@pytest.mark.parametrize("dtype", ["int32", "float32"])
@pytest.mark.parametrize("name", ["__truediv__", "__floordiv__", "__mod__"])
def test_division_follows_numpy(name, dtype, backend):
    graph = SameDiff(backend=backend)
    a, b = np.array([7, -7, 7, -7, 5], dtype), np.array([2, 2, -2, -2, 0], dtype)
    y = getattr(graph.placeholder("a", [5], dtype), name)(graph.placeholder("b", [5], dtype))
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(y.eval({"a": a, "b": b}), getattr(a, name)(b))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrow_floats_accumulate_in_float32(dtype, backend):
    x = SameDiff(backend=backend).placeholder("x", [None, 2], dtype)
    assert x.sum(0).eval({"x": np.ones((4096, 2))}).tolist() == [4096, 4096]


@pytest.mark.parametrize("dtype", ["floot", None, "datetime64[s]", "f4,f4", 3])
def test_what_is_no_data_type(dtype):
    with pytest.raises(SameDiffError, match=r"placeholder 'x'.*not a data type"):
        SameDiff().placeholder("x", [1], dtype)
