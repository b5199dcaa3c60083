"""Every row of the op tables, and its gradient, as ONNX Runtime runs the exported file."""

import numpy as np
import pytest
from formats.onnx.export.runtime import assert_same, run, saved
from ops.test_coverage import tables

from samediff import make_op
from samediff.core.errors import UnsupportedError
from samediff.core.types import TensorType

CASES = [
    pytest.param(case, id=f"{table.__name__.partition('.test_')[2]}-{case.id}")
    for table in tables()
    for case in getattr(table, "CASES", [])
]

# The ops that ONNX cannot express. A row that needs one must be refused, by that op's name.
NO_FORM = {
    *("cofactors", "pinv", "qr", "svd", "count_ngrams", "normalize_strings", "soft_suppression"),
    *("betainc", "erfinv", "igamma", "igammac", "ndtri", "polygamma", "zeta"),
    *("bessel_i0", "bessel_i1", "bessel_i0e", "bessel_i1e", "parameter_slope", "eigh"),
    "tokenize",
}
# Rows whose ranks depend on sizes, which ONNX needs to know.
NEED_FIXED_SIZES = {"squeeze-all", "linalg.svd-full-square"}


def exported(graph, outputs, feeds, folder):
    graph.outputs = [graph.add_node(make_op("identity"), [y]).outputs[0] for y in outputs]
    try:
        model = saved(graph, folder)
    except UnsupportedError as error:
        named = {line.split()[0] for line in str(error).splitlines()[1:]}
        if not named or named - NO_FORM:
            raise
        pytest.skip(f"ONNX has no {', '.join(sorted(named))}")
    return run(model, feeds)


@pytest.mark.parametrize("case", CASES)
def test_values(case, tmp_path):
    graph, feeds, outputs = case.build(floats=np.float32)
    expected = [y.astype(x.dtype) for x, y in zip(outputs, case.expected(np.float32))]
    assert_same(exported(graph, outputs, feeds, tmp_path), expected, case.tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_float64_with_dynamic_dims_and_gradients(case, tmp_path):
    is_open = case.symbolic and case.id not in NEED_FIXED_SIZES
    graph, feeds, outputs = case.build(sizes="symbolic" if is_open else "fixed")
    # The length of a vector of sizes or of coordinates is a rank.
    graph.retype({x: TensorType(x.dtype, feeds[x].shape) for x in feeds if x.dtype.kind == "i"})
    floats = [y for y in outputs if y.is_differentiable]
    if case.derivatives and floats and (wrt := [x for x in feeds if x.is_differentiable]):
        outputs += graph.grad([y * y for y in floats], wrt)
    expected = [y.eval(feeds) for y in outputs]
    assert_same(exported(graph, outputs, feeds, tmp_path), expected, case.tolerance / 100)
