"""What every op offers. Numbers and hashes are those in ND4J's saved graphs and its registry."""

import json
import math
import pickle

import numpy as np
import pytest

from samediff import DynamicCustomOp, OpType, SameDiff, SameDiffError, make_op, ops
from samediff.graph.contract.registry import op_named
from samediff.ops.primitives.shapes import Permute

LRN = ops.LocalResponseNormalization(depth=2, alpha=0.5)
LEGACY = ops.LegacyPooling2D(3, 2, 2, 1, type="avg", extra=1)
X = np.arange(24, dtype="float32").reshape(1, 2, 3, 4)


@pytest.mark.parametrize(
    ("op", "op_hash", "op_num", "counts", "in_place"),
    [
        (ops.Im2col(2, 2), -2528295086029980894, -976143582, (1, 1, 9, 0), False),
        (ops.SizeAt(0), 4378408147070923538, 265728786, (1, 1, 1, 0), False),
        (LRN, -4453248085755629418, -673648490, (1, 1, 1, 3), True),
        (ops.Upsampling3d(2, 2, 2), 4216800206264739537, 791946961, (1, 1, 3, 0), False),
    ],
)
def test_custom_identity(op, op_hash, op_num, counts, in_place):
    assert (op.op_type, op.op_hash, op.op_num) == (OpType.CUSTOM, op_hash, op_num)
    assert op.descriptor == (op_hash, *counts, in_place)
    assert (op.to_custom_op(), op.extra_args) == (op, ())


def test_legacy_identity():
    assert (LEGACY.op_type, LEGACY.op_hash, LEGACY.op_num) == (OpType.TRANSFORM, None, 71)
    assert LEGACY.extra_args == (3, 2, 2, 1, 0, 0, 1, 1, 0, 1, 1)
    assert LEGACY.is_exec_special
    assert LEGACY.to_custom_op() == ops.AvgPooling2D(3, 2, 2, 1, extra=1)


@pytest.mark.parametrize(
    ("name", "is_special"), [("add", False), ("relu", False), ("matmul", True), ("transpose", True)]
)
def test_which_ops_are_elementwise(name, is_special):
    assert make_op(name).is_exec_special == is_special


def test_foreign_names():
    assert (LRN.onnx_name, LRN.onnx_names, LRN.tensorflow_names) == ("LRN", ("LRN",), ("LRN",))
    assert (LEGACY.onnx_name, LEGACY.tensorflow_name, LEGACY.onnx_names) == (None, None, ())


def test_properties():
    assert list(LRN.properties_for_function())[:4] == ["alpha", "beta", "bias", "depth"]
    assert LRN.replace(depth=3).i_args[0] == 3
    assert (LRN.replace(), hash(LRN.replace())) == (LRN, hash(LRN))
    assert make_op("LRN", [2], [1, 0.5, 0.5]) == LRN
    record = LRN.to_dict()
    assert (record["op_name"], record["t_args"], record["properties"]["depth"]) == (
        "lrn",
        [1, 0.5, 0.5],
        2,
    )


@pytest.mark.parametrize(
    ("op", "other", "text"),
    [
        (ops.SizeAt(0), ops.SizeAt(1), "SizeAt(dimension=0)"),
        (Permute((1, 0)), Permute((0, 1)), "Permute(axes=(1, 0))"),
    ],
    ids=["composite", "primitive"],
)
def test_an_op_prints_hashes_and_pickles_by_its_properties(op, other, text):
    assert repr(op) == text
    assert op != other and hash(op) != hash(other)
    assert {pickle.loads(pickle.dumps(op))} == {op}


def test_records_survive_json():
    graph = SameDiff()
    x = graph.placeholder("x", ["n", 3])
    graph.literal(["añ", ""])
    _, y = graph.while_loop(
        [0, x], lambda i, y: i < 3, lambda i, y: (i + 1, y[::-1].cast_to("bfloat16").cast_to("f4"))
    )
    graph.grad(y.mean(), x)
    odd = [LEGACY, *(op_named("pad_constant", fill=fill) for fill in (math.nan, -math.inf))]
    for op in [*odd, *(node.op for node in graph.nodes)]:
        text = json.dumps(op.to_dict(), allow_nan=False)
        assert DynamicCustomOp.from_dict(json.loads(text)) == op


def test_inference_without_a_graph():
    assert ops.Im2col(2, 2).calculate_output_shape((1, 2, 3, 4)) == [(1, 2, 2, 2, 2, 3)]
    assert ops.SizeAt(0).calculate_output_data_types("float32") == [np.int64]
    assert make_op("less").calculate_output_data_types("int8", "int8") == [np.bool_]
    assert make_op("less").calculate_output_shape((2, 1), (3,)) == [(2, 3)]
    assert make_op("identity").calculate_output_shape((2, 1)) == [(2, 1)]
    assert make_op("run_number").calculate_output_shape() == [()]
    assert make_op("assert").calculate_output_data_types("bool", "int8") == [np.bool_]


def test_out():
    expected, x, out = LRN(X), X.copy(), np.empty_like(X)
    assert LRN(x, out=out) is out
    assert LRN(x, out=x) is x
    np.testing.assert_array_equal([x, out], [expected, expected])
    make_op("add")(x, 1, out=x)
    np.testing.assert_array_equal(x, expected + 1)
    assert not np.shares_memory(make_op("transpose")(X), X)


def test_validity_check_adds_nothing():
    graph = SameDiff()
    x = graph.placeholder("x", X.shape)
    make_op("add").assert_valid_for_execution(x, 1)
    LEGACY.assert_valid_for_execution(X)
    assert graph.variables == [x]


BODY = {"input_count": 1, "steps": [], "outputs": [0, 5]}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: make_op("im2coll"), "closest are 'im2col'"),
        (lambda: make_op("im2col", [2, 2]), r"im2col: i_args \[2, 2\] are too few: it takes \[kh"),
        (lambda: make_op("size_at", [0, 1]), "too many"),
        (lambda: make_op("size_at", [0.5]), "dimension cannot be 0.5"),
        (lambda: make_op("size_at", 0), "i_args"),
        (lambda: make_op("while"), "nothing gives 'body'"),
        (lambda: LRN.replace(dept=1), "no property of lrn is named 'dept'"),
        (lambda: LRN.replace(depth=-1), "at least 0"),
        (lambda: LEGACY.replace(type="mean"), "choices are 'MAX', 'AVG', 'PNORM'"),
        (lambda: LRN.assert_valid_for_execution(), "lrn: it takes 1 inputs, not 0"),
        (lambda: LEGACY.assert_valid_for_execution(X[0]), "rank 4"),
        (lambda: LRN.calculate_output_data_types("f4", "f4"), "takes 1 inputs"),
        (lambda: make_op("less").calculate_output_data_types("f4"), "takes 2 inputs"),
        (lambda: ops.SizeAt(0).calculate_output_data_types("f4", "f4"), "takes 1 inputs"),
        (lambda: LRN(X, out=X[0]), "must agree"),
        (lambda: LRN(X, out=X.astype("float64")), "must agree"),
        (lambda: make_op("transpose")(x := np.eye(2), out=x), "cannot overwrite"),
        (lambda: LRN(SameDiff().placeholder("x"), out=X), "out= is for arrays"),
        (lambda: LRN.from_dict({"op_name": "lrn"}), "no record of an op"),
        (lambda: LRN.from_dict({"op_name": "lrn", "properties": {"x": 1}}), "no record of an op"),
        (lambda: LRN.from_dict({"op_name": "while", "properties": {"body": BODY}}), "reads values"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(SameDiffError, match=message):
        mistake()


def test_an_op_that_holds_another_has_a_descriptor():
    op = op_named("gradient", op=make_op("exp"), seeded=[True], wanted=[True])

    assert op.descriptor and op.is_exec_special
