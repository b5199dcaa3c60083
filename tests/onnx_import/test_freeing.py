"""`shapes=` on files that have their sizes baked in."""

import numpy as np
import pytest
from onnx_import.models import assert_same, normal, parsed, run_onnxruntime

import samediff

# The reshapes of PyTorch's multi-head attention, on [batch, length, 12] with 3 heads.
ATTENTION = """
    steps = Transpose <perm = [1, 0, 2]> (x)
    split = Reshape (steps, s0)
    heads = Transpose <perm = [1, 0, 2]> (split)
    grouped = Reshape (heads, s1)
    mixed = Softmax <axis = 2> (grouped)
    back = Transpose <perm = [2, 0, 1, 3]> (mixed)
    rows = Reshape (back, s2)
    normed = Softmax (rows)
    again = Reshape (normed, s3)
    y = Transpose <perm = [1, 0, 2]> (again)"""

# Each case gives the input's shape and the constants for any batch size b and length n.
CASES = {
    "flatten": ("y = Reshape (x, s0)", lambda b, n: [(b, n, 4), (b, 4 * n)]),
    "rest": ("y = Reshape (x, s0)", lambda b, n: [(b, n, 4), (b, -1, 2)]),
    "rows": ("y = Reshape (x, s0)", lambda b, n: [(b, n, 4), (b * n, 4)]),
    "unit-channel": ("y = Reshape (x, s0)", lambda b, n: [(b, n, 4), (b, 1, n, 4)]),
    "resize": ("y = Resize (x, , , s0)", lambda b, n: [(b, n, 4), (b, n, 8)]),
    "attention": (
        ATTENTION,
        lambda b, n: [(b, n, 12), (n, 3 * b, 4), (b, 3, n, 4), (n * b, 12), (n, b, 12)],
    ),
}


def exported(body, shape, *constants):
    text = f"(float{list(shape)} x) => (float[] y) {{ {body} }}"
    return parsed(text, **{f"s{i}": np.int64(sizes) for i, sizes in enumerate(constants)})


@pytest.mark.parametrize(("batch", "length"), [("batch", 5), (2, 5), (None, "length")])
@pytest.mark.parametrize("baked_batch", [1, 4])
@pytest.mark.parametrize("name", CASES)
def test_agrees_with_a_file_exported_at_the_new_size(name, baked_batch, batch, length):
    body, sizes = CASES[name]
    wanted = sizes(2, 5 if length == 5 else 7)
    shapes, feeds = {"x": (batch, length, wanted[0][-1])}, {"x": normal(*wanted[0])}
    baked = exported(body, *sizes(baked_batch, 5))
    if length != 5 and name == "attention":  # rows hold both sizes, and do not tell them apart
        with pytest.raises(samediff.SameDiffError, match="Reshape 'again'"):
            samediff.load(baked, shapes=shapes)
        return
    actual = samediff.load(baked, shapes=shapes, backend="reference").output(feeds)["y"]
    assert_same([actual], run_onnxruntime(exported(body, *wanted), feeds))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"x": ("batch", 3)}, "Concat 'y'.*ties the model"),
        ({"x": (2, 3)}, "Concat 'y'.*ties the model"),
        ({"x": ("batch",)}, "needs 2 sizes"),
        ({"z": (1, 3)}, "no input is named 'z'"),
    ],
)
def test_refusal_names_the_obstacle(shapes, message):
    text = "(float[1, 3] x) => (float[1, 5] y) { y = Concat <axis = 1> (w, x) }"
    with pytest.raises(samediff.SameDiffError, match=message):
        samediff.load(parsed(text, w=normal(1, 2)), shapes=shapes)
