"""These ops' names, numbers and argument lists, and what they say of bad input."""

import json

import numpy as np
import pytest
from ops.nd4j_parity.running import assert_close, draw, pulled_back, run

from samediff import SameDiff, SameDiffError, make_op
from samediff.ops import (
    AvgPooling2D,
    Col2im,
    Im2col,
    LegacyPooling2D,
    PNormPooling2D,
    Pooling2DType,
    SizeAt,
    Upsampling3d,
)
from samediff.ops import LocalResponseNormalization as Lrn

WINDOW = {"kh": 2, "kw": 3, "sh": 4, "sw": 5, "ph": 6, "pw": 7, "dh": 8, "dw": 9}


@pytest.mark.parametrize(
    ("op", "name", "op_hash", "op_num", "least", "in_place", "foreign"),
    [
        (Im2col(2, 2), "im2col", -2528295086029980894, -976143582, (9, 0), False, None),
        (SizeAt(0), "size_at", 4378408147070923538, 265728786, (1, 0), False, None),
        (Lrn(depth=2), "lrn", -4453248085755629418, -673648490, (1, 3), True, "LRN"),
        (
            Upsampling3d(1, 2, 3),
            "upsampling3d",
            4216800206264739537,
            791946961,
            (3, 0),
            False,
            None,
        ),
    ],
)
def test_custom_ops_have_nd4js_identity(op, name, op_hash, op_num, least, in_place, foreign):
    assert (op.op_name, op.op_type.name, op.op_hash, op.op_num) == (name, "CUSTOM", op_hash, op_num)
    assert tuple(op.descriptor) == (op_hash, 1, 1, *least, in_place)
    assert op.onnx_name == op.tensorflow_name == foreign


def test_legacy_pooling_has_a_number_and_eleven_extra_arguments():
    op = LegacyPooling2D(**WINDOW, is_same_mode=True, type=Pooling2DType.PNORM, extra=2.5)
    assert (op.op_name, op.op_type.name, op.op_hash) == ("legacypooling2d", "TRANSFORM", None)
    assert (op.op_num, op.is_exec_special) == (71, True)
    assert op.extra_args == (2, 3, 4, 5, 6, 7, 8, 9, 1, 2, 2.5)


@pytest.mark.parametrize(
    ("op", "i_args", "t_args"),
    [
        (Im2col(**WINDOW, is_same_mode=True, pad_value=1.5), [*range(2, 10), 1], [1.5]),
        (Col2im(6, 7, sh=2, sw=3, ph=4, pw=5, dh=8, dw=9), [*range(2, 10), 0], []),
        (SizeAt(dimension=-2), [-2], []),
        (AvgPooling2D(**WINDOW, extra=1), [*range(2, 10), 0, 1], []),
        (PNormPooling2D(**WINDOW, extra=3, is_nhwc=True), [*range(2, 10), 0, 3, 1], []),
        (Lrn(alpha=2, beta=3, bias=1, depth=4), [4], [1, 2, 3]),
        (Upsampling3d(scale_d=2, scale_h=3, scale_w=4, ncdhw=True), [2, 3, 4, 1], []),
    ],
    ids=lambda value: getattr(value, "op_name", ""),
)
def test_arguments_stand_in_nd4js_order(op, i_args, t_args):
    assert make_op(op.op_name, i_args, t_args) == op
    assert (list(op.i_args[: len(i_args)]), list(op.t_args)) == (i_args, t_args)
    assert make_op(op.op_name, op.i_args, op.t_args, op.b_args, op.d_args) == op


def test_lrn_lists_its_properties_in_another_order_than_its_arguments():
    assert list(Lrn(depth=1).properties_for_function())[:4] == ["alpha", "beta", "bias", "depth"]


def test_lrn_may_overwrite_its_input():
    x, op = draw(1, 2, 2, 5), Lrn(depth=1)
    expected = op(x)
    assert op(x, out=x) is x
    assert_close(x, expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Im2col(0, 2), "im2col: kh must be at least 1, not 0"),
        (lambda: Im2col(2, 2, sw=0), "sw must be at least 1, not 0"),
        (lambda: Im2col(2, 2, ph=-1), "ph must be at least 0, not -1"),
        (lambda: Im2col(2, 2, dw=0), "dw must be at least 1, not 0"),
        (lambda: Im2col(2.5, 2), "kh cannot be 2.5"),
        (lambda: Im2col(2, 2, data_format="CHWN"), "the choices are 'NCHW', 'NHWC'"),
        (lambda: make_op("im2col", [2, 2]), "too few"),
        (lambda: make_op("lrn", [2], [1.0]), "too few"),
        (lambda: Col2im(-1, 3), "height must be at least 0"),
        (lambda: LegacyPooling2D(2, 2, type="MIN"), "the choices are 'MAX', 'AVG', 'PNORM'"),
        (lambda: LegacyPooling2D(2, 2, type="AVG", extra=2), "extra must be 0 .* or 1"),
        (lambda: LegacyPooling2D(2, 2, type="PNORM"), "positive and finite, not 0"),
        (lambda: LegacyPooling2D(2, 2, type="PNORM", extra=np.inf), "finite, not inf"),
        (lambda: LegacyPooling2D(2, 2, type="PNORM", extra=2.5).to_custom_op(), "a whole p"),
        (lambda: Lrn(depth=-1), "depth must be at least 0, not -1"),
        (lambda: Upsampling3d(1, 0, 1), "scale_h must be at least 1, not 0"),
        (lambda: Im2col(1, 1)(x := np.ones((1, 1, 2, 2)), out=x), "cannot overwrite its input"),
    ],
)
def test_bad_properties_are_refused(make, message):
    with pytest.raises(SameDiffError, match=message):
        make()


@pytest.mark.parametrize(
    ("op", "shape", "dtype", "message"),
    [
        (Im2col(2, 2), (3, 4, 5), "float32", r"rank 4, \[N, C, H, W\], but found \[3, 4, 5\]"),
        (Im2col(3, 3, dw=2), (1, 1, 4, 4), "float32", "a window of 5 does not fit axis 3"),
        (Col2im(4, 4), (1, 4, 9), "float32", r"\[N, C, kH, kW, oH, oW\]"),
        (SizeAt(-3), (2, 3), "float32", "has no axis -3. Use -2 to 1"),
        (SizeAt(0), (), "float32", "A scalar has no axes"),
        (LegacyPooling2D(2, 2), (1, 1, 4, 4), "int32", "needs floats, not int32. Convert with"),
        (LegacyPooling2D(5, 2), (1, 1, 4, 4), "float32", "a window of 5 does not fit axis 2"),
        (AvgPooling2D(2, 2, is_nhwc=True), (4, 4, 3), "float32", r"\[N, H, W, C\]"),
        (Lrn(depth=1), (1, 2, 2, 3), "int64", "needs floats, not int64"),
        (Lrn(depth=1, axis=4), (1, 2, 2, 3), "float32", "has no axis 4"),
        (Upsampling3d(2, 2, 2), (1, 2, 2, 3), "float32", r"rank 5, \[N, D, H, W, C\]"),
    ],
)
def test_bad_inputs_are_refused_while_the_graph_is_built(op, shape, dtype, message):
    with pytest.raises(SameDiffError, match=f"{op.op_name}.*{message}"):
        op(np.zeros(shape, dtype))
    graph = SameDiff()
    x = graph.placeholder("x", shape, dtype)
    with pytest.raises(SameDiffError, match=f"{op.op_name} 'layer'.*{message}"):
        op(x, name="layer")
    assert not graph.nodes


@pytest.mark.parametrize("op", [Im2col(3, 3), LegacyPooling2D(3, 3, 2, 2)], ids=["im2col", "pool"])
@pytest.mark.parametrize("height", [0, 1, 2])
def test_an_image_smaller_than_the_window_is_refused_when_it_is_fed(op, height, backend):
    y = op(SameDiff(backend=backend).placeholder("x", (1, 1, "height", 4)))
    with pytest.raises(SameDiffError, match="a window of 3 does not fit axis 2"):
        y.eval({"x": np.ones((1, 1, height, 4))})


def test_nd4js_pooling_cases_pass_through_the_legacy_op(shared, backend):
    kinds = {"maxpool2d": "MAX", "avgpool2d": "AVG", "pnormpool2d": "PNORM"}
    cases = json.loads((shared / "conformance" / "nd4j-ops.json").read_text())["cases"]
    cases = [case for case in cases if case["op"].removesuffix("_bp") in kinds]
    assert len(cases) == 23
    for case in cases:
        *geometry, extra = [*case["i_args"], 0][:10]
        order = (0, 3, 1, 2) if case["i_args"][10:] == [1] else (0, 1, 2, 3)
        *inputs, expected = (
            np.array(t["data"], t["dtype"]).reshape(t["shape"]).transpose(order)
            for t in case["inputs"] + case["outputs"]
        )
        op = LegacyPooling2D(*geometry, kinds[case["op"].removesuffix("_bp")], extra)
        found = (pulled_back if case["op"].endswith("_bp") else run)(op, *inputs, backend)
        np.testing.assert_allclose(found, expected, case["rtol"], case["atol"], err_msg=case["id"])
