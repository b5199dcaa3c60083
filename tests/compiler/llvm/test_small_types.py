"""Floats of 8 and 4 bits and integers of 4 and 2 are machine code, and agree with ml_dtypes."""

import numpy as np
import pytest

import samediff

TYPES = [
    *("int4", "uint4", "int2", "uint2", "float4_e2m1fn"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
]


def every_value(name):
    bits = 8 if name.startswith("float8") else 2 if name.endswith("2") else 4
    return np.arange(2**bits, dtype=np.uint8).view(name)


def around(values):
    """The values, the ties between them, what lies just beside those, and what lies far beyond."""
    finite = np.unique(values[np.isfinite(values)])
    finite = np.concatenate([finite, 2 * finite[-1:] - finite[-2:-1]])
    ties = (finite[1:] + finite[:-1]) / 2
    beside = [np.nextafter(ties, np.float32(end)) for end in (-np.inf, np.inf)]
    sizes = np.concatenate([finite, ties, *beside, np.float32([1e6, 1e-30, np.inf, np.nan])])
    return np.concatenate([sizes, -sizes])


@pytest.mark.parametrize("name", TYPES)
def test_conversions_and_movement(name):
    codes = every_value(name)
    floats = around(codes.astype(np.float32))
    graph = samediff.SameDiff()
    small, wide = graph.placeholder("small", (None,), name), graph.placeholder("wide", (None,))
    graph.outputs = [
        small.cast_to("float32"),
        wide.cast_to(name),
        small.reshape(2, -1).T,
        small[:2].max(),
    ]
    feeds = {"small": codes, "wide": floats}

    widened, narrowed, moved, largest = graph.output(feeds).values()

    with np.errstate(invalid="ignore"):
        expected = floats.astype(name)
    np.testing.assert_array_equal(widened, codes.astype(np.float32), strict=True)
    np.testing.assert_array_equal(narrowed.view(np.uint8), expected.view(np.uint8))
    np.testing.assert_array_equal(moved.astype(np.float32), widened.reshape(2, -1).T)
    assert largest == codes[1]
    assert ", 0 host steps" in str(graph.explain(feeds))
