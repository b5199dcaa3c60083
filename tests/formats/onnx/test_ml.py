"""The ops of ai.onnx.ml other than trees, and those that converters take from com.microsoft."""

import numpy as np
import onnx
import pytest
from formats.onnx.models import (
    ML,
    assert_matches,
    assert_same,
    ml_node,
    normal,
    run_onnxruntime,
    single_node,
)
from onnx import TensorProto, helper

import samediff

X = normal(13, 4)
WORDS = np.array([["b", "a"], ["", "é"]], object)
IDS = np.array([[5, -3], [7, 2**40]])
NAN = float("nan")


def floats(*shape, seed=1):
    return normal(*shape, seed=seed).ravel().tolist()


def linear(count, labels=None, **more):
    named = {"classlabels_ints": labels} if labels else {}
    return {"coefficients": floats(count, 4), "intercepts": floats(count), **named, **more}


def machine(counts, kernel="RBF", has_probabilities=False, **more):
    classes, pairs = len(counts), len(counts) * (len(counts) - 1) // 2
    if has_probabilities:
        more |= {"prob_a": floats(pairs, seed=2), "prob_b": floats(pairs, seed=3)}
    return more | {
        "classlabels_strings": list("dcbae"[:classes]),
        "vectors_per_class": counts,
        "support_vectors": floats(sum(counts), 4),
        "coefficients": floats(classes - 1, sum(counts)),
        "rho": (0.1 * normal(pairs)).tolist(),
        "kernel_type": kernel,
        "kernel_params": [0.3, 0.5, 3.0],
    }


REGRESSION = {"coefficients": floats(3), "support_vectors": floats(3, 4), "n_supports": 3}
REGRESSION |= {"rho": [0.1], "kernel_type": "RBF", "kernel_params": [0.3, 0.0, 0.0]}
SHARES = {"coefficients": [0.01] * 8, "intercepts": [0.2, 0.9], "targets": 2}
GAPS = {"coefficients": [0.0] * 4 + floats(2, 4), "targets": 3}
CATEGORIES = {"cats_strings": ["é", "a", "c"], "cats_int64s": [7, 5, 6]}

CASES = [
    ("Scaler", [X], {"offset": floats(4), "scale": floats(4, seed=2)}),
    ("Scaler", [IDS], {"offset": [1.0], "scale": [0.5]}),
    ("Scaler", [X.astype("f8") + 1e6], {"offset": [1e6], "scale": [2.0]}),
    *(("Normalizer", [X * (X[:, :1] > 0)], {"norm": norm}) for norm in ("MAX", "L1", "L2")),
    ("Normalizer", [IDS[0]], {"norm": "L1"}),
    ("Binarizer", [X], {"threshold": 0.3}),
    (
        "Imputer",
        [np.where(X > 0, X, NAN)],
        {"imputed_value_floats": floats(4), "replaced_value_float": NAN},
    ),
    ("Imputer", [IDS], {"imputed_value_int64s": [9], "replaced_value_int64": -3}),
    ("ArrayFeatureExtractor", [X, np.array([[3, 0], [0, 1]])], {}),
    ("ArrayFeatureExtractor", [WORDS[0], np.array([1, 1, 0])], {}),
    ("FeatureVectorizer", [X[:2], normal(2, 2), normal(2, 2, 2)], {"inputdimensions": [3, 4, 4]}),
    ("OneHotEncoder", [WORDS], {"cats_strings": ["a", "é", "z"]}),
    ("OneHotEncoder", [np.float32([1.5, NAN, -2, 0])], {"cats_int64s": [1, 0, -2]}),
    ("OneHotEncoder", [IDS], {"cats_int64s": [2**40, 7, 5, -3, 8], "zeros": 0}),
    ("CategoryMapper", [WORDS], CATEGORIES),
    ("CategoryMapper", [IDS], CATEGORIES | {"default_string": "?"}),
    ("LabelEncoder", [WORDS], {"classes_strings": ["a", "b"]}, 1),
    ("LabelEncoder", [IDS - 5], {"classes_strings": ["a", "b"]}, 1),
    ("LabelEncoder", [IDS], {"keys_int64s": [7, 5, 5], "values_floats": [0.5, 1.5, 2.5]}),
    ("LabelEncoder", [WORDS], {"keys_strings": ["", "b"], "values_strings": ["x", "y"]}),
    (
        "LabelEncoder",
        [np.float64([NAN, -0.0, 2.5, 3, -9, 99])],
        {
            "keys_tensor": np.float64([3, NAN, 0, -9]),
            "values_int64s": [1, 2, 3, 4],
            "default_tensor": np.int64([8]),
        },
        4,
    ),
    ("ZipMap", [X], {"classlabels_strings": ["b", "é", "a", "Z"]}),
    ("ZipMap", [X[0]], {"classlabels_int64s": [1, 2, 3, 4]}),
    ("LinearRegressor", [X], linear(3, targets=3)),
    ("LinearRegressor", [X[0]], linear(1, post_transform="LOGISTIC")),
    ("LinearRegressor", [X], SHARES | {"post_transform": "PROBIT"}),
    ("LinearRegressor", [X], GAPS | {"post_transform": "SOFTMAX_ZERO"}),
    ("LinearClassifier", [X.astype("f8")], linear(3, [7, 5, 6], post_transform="SOFTMAX")),
    ("LinearClassifier", [X], linear(2, classlabels_strings=["y", "n"], post_transform="LOGISTIC")),
    ("LinearClassifier", [X], linear(1, [7, 5])),
    ("LinearClassifier", [X], linear(1, [7, 5], post_transform="LOGISTIC")),
    ("SVMRegressor", [X], REGRESSION),
    ("SVMRegressor", [X], REGRESSION | {"one_class": 1}),
    ("SVMRegressor", [X], {"coefficients": floats(4), "rho": [0.5], "kernel_params": [0.0] * 3}),
    *(
        ("SVMClassifier", [X], machine([2, 3, 1, 2], kernel))
        for kernel in ("LINEAR", "POLY", "SIGMOID")
    ),
    ("SVMClassifier", [X], machine([3, 2])),
    ("SVMClassifier", [X], machine([3, 2], has_probabilities=True)),
    ("SVMClassifier", [X], machine([2, 3, 1, 2], has_probabilities=True)),
    (
        "SVMClassifier",
        [X],
        {
            "coefficients": floats(3, 4),
            "rho": [0.5],
            "kernel_params": [0.0] * 3,
            "classlabels_ints": [4, 2, 3],
        },
    ),
]

TEXTS = np.array([["it's  a día, long-ish", ""], ["x", "end. "]], object)
TOKENIZER = {"mark": 0, "mincharnum": 1, "pad_value": "#"}
CONVERTERS_OPS = [
    ("Tokenizer", [TEXTS], TOKENIZER | {"tokenexp": "[a-z]|[a-zí]+", "mincharnum": 2}),
    ("Tokenizer", [TEXTS[0]], TOKENIZER | {"tokenexp": ".", "mark": 1}),
    ("Tokenizer", [TEXTS], TOKENIZER | {"separators": [" ", r"\.|-", ","], "mincharnum": 2}),
    ("Tokenizer", [TEXTS], TOKENIZER | {"tokenexp": "[0-9]+", "mark": 1}),
    ("CDist", [X, normal(3, 4)], {"metric": "euclidean"}),
    ("CDist", [X.astype("f8"), normal(3, 4).astype("f8")], {"metric": "sqeuclidean"}),
    ("Inverse", [normal(2, 3, 3)], {}),
    ("Trilu", [X, np.array(1)], {"upper": 0}),
    ("GridSample", [normal(1, 2, 4, 5), normal(1, 3, 2, 2)], {"mode": "bicubic"}),
]


def named(cases):
    return [pytest.param(case, id=f"{case[0]}-{i}") for i, case in enumerate(cases)]


@pytest.mark.parametrize("case", named(CASES))
def test_matches_onnxruntime(case, backend):
    assert_matches(*ml_node(*case), backend)


@pytest.mark.parametrize("case", named(CONVERTERS_OPS))
def test_converters_ops_match_onnxruntime(case, backend):
    assert_matches(*single_node(f"com.microsoft.{case[0]}", *case[1:]), backend)


def test_an_infinite_feature_is_infinitely_far_from_every_support_vector(backend):
    x = X.copy()
    x[0, 1], x[1, 2] = np.inf, -np.inf
    assert_matches(*ml_node("SVMRegressor", [x], REGRESSION | {"kernel_type": "RBF"}), backend)


def test_distances_keep_their_digits_far_from_the_origin(backend):
    a, b = X + 1000, X[:3] + 1000
    model, feeds = single_node("com.microsoft.CDist", [a, b], {"metric": "euclidean"})

    found = samediff.load(model, backend=backend).output_single(feeds)

    np.testing.assert_allclose(found, np.linalg.norm(a[:, None] - b, axis=2), 1e-5, 1e-4)


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("Scaler", {"offset": floats(4), "scale": floats(4, seed=2)}),
        ("LinearClassifier", linear(3, [7, 5, 6], post_transform="SOFTMAX")),
        ("SVMRegressor", REGRESSION),
        ("SVMClassifier", machine([2, 3, 1], has_probabilities=True)),
    ],
)
def test_gradients_match_differences_of_onnxruntime(op_type, attributes):
    model, feeds = ml_node(op_type, [X[:1]], attributes)
    graph = samediff.load(model, backend="reference")
    (gradient,) = graph.grad(graph.outputs[-1][0, 0], ["x0"])

    steps = 0.01 * np.eye(4, dtype="f4")
    up, down = (run_onnxruntime(model, {"x0": X[:1] + s})[-1][:, 0] for s in (steps, -steps))

    np.testing.assert_allclose(gradient.eval(feeds)[0], (up - down) / 0.02, 0.01, 1e-4)


def map_model(op_type, keys, values, **attributes):
    kind = helper.make_map_type_proto(keys, helper.make_tensor_type_proto(values, []))
    graph = helper.make_graph(
        [helper.make_node(op_type, ["x0"], ["y0"], domain=ML, **attributes)],
        "model",
        [helper.make_value_info("x0", kind)],
        [helper.make_empty_tensor_value_info("y0")],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid(ML, 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


INT, FLOAT, STRING = TensorProto.INT64, TensorProto.FLOAT, TensorProto.STRING
VECTORIZER = map_model("DictVectorizer", STRING, FLOAT, string_vocabulary=["b", "a", "c"])
# ONNX Runtime's Python package cannot feed a map to strings.
MAP_CASES = [
    (VECTORIZER, {"a": 1.5, "z": 9.0, "b": 2.0}, np.float32([2, 1.5, 0])),
    (VECTORIZER, [{"c": 1}], np.float32([0, 0, 1])),
    (VECTORIZER, {}, np.float32([0, 0, 0])),
    (
        map_model("DictVectorizer", INT, STRING, int64_vocabulary=[9, 4]),
        {4: "x", 5: "y"},
        np.array(["", "x"], object),
    ),
    (map_model("CastMap", INT, FLOAT, cast_to="TO_INT64"), {4: 1.5, 2: 7.0}, np.int64([7, 1])),
    (
        map_model("CastMap", INT, STRING, map_form="SPARSE", max_map=4),
        {3: "1.5", 1: "2", 8: "3"},
        np.float32([0, 2, 0, 1.5]),
    ),
]


@pytest.mark.parametrize(("model", "value", "row"), MAP_CASES)
def test_maps_are_fed_as_dictionaries(model, value, row, backend):
    found = samediff.load(model, backend=backend).output_single({"x0": value})

    np.testing.assert_array_equal(found, row[None], strict=True)


@pytest.mark.parametrize("value", [np.ones(3), [{"a": 1}, {"a": 2}], {1: 2.0}, {"a": "b"}])
def test_a_feed_that_is_no_such_map_is_refused(value):
    with pytest.raises(samediff.SameDiffError, match="feed 'x0'"):
        samediff.load(VECTORIZER).output({"x0": value})


ZIPPED = ml_node("ZipMap", [X], {"classlabels_strings": list("abcd")})


@pytest.mark.parametrize(
    ("model", "feeds"),
    [ZIPPED, (VECTORIZER, {"x0": {"a": 1.5}}), ml_node("SVMClassifier", [X], machine([3, 2]))],
)
def test_a_file_is_written_back_as_it_came_through_an_archive(model, feeds, tmp_path):
    expected = run_onnxruntime(model, feeds)
    samediff.load(model).save(tmp_path / "model.samediff")
    graph = samediff.load(tmp_path / "model.samediff")
    graph.save(tmp_path / "model.onnx")
    written = onnx.load(tmp_path / "model.onnx")

    assert_same(list(graph.output(feeds).values()), expected)
    assert written.graph.node == model.graph.node
    assert_same(run_onnxruntime(written, feeds), expected)


def test_the_maps_of_several_batches_are_joined():
    model, feeds = ZIPPED
    found = samediff.load(model).output([{"x0": X[:5]}, {"x0": X[:0]}, {"x0": X[5:]}])

    assert_same([found["y0"]], run_onnxruntime(model, feeds))


def test_a_session_describes_the_type_that_it_gives_where_the_file_declares_another():
    model, feeds = ml_node("Scaler", [X.astype("f8")], {"offset": [1.0], "scale": [2.0]})
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.DOUBLE
    session = samediff.InferenceSession(model.SerializeToString())

    assert session.run(None, feeds)[0].dtype == np.float32
    assert session.get_outputs()[0].type == "tensor(float)"


def test_a_session_describes_maps_as_onnxruntime_does():
    (x,) = samediff.InferenceSession(VECTORIZER.SerializeToString()).get_inputs()
    (y,) = samediff.InferenceSession(ZIPPED[0].SerializeToString()).get_outputs()

    assert (x.type, x.shape) == ("map(string,tensor(float))", [])
    assert (y.type, y.shape) == ("seq(map(string,tensor(float)))", [])


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (("LinearRegressor", [X[:, :3]], linear(1)), "takes 4 features"),
        (("LinearRegressor", [X], linear(1, targets=3)), "coefficients must be"),
        (("Scaler", [X], {"offset": floats(3), "scale": [1.0]}), "offset needs one value"),
        (("ZipMap", [X], {"classlabels_int64s": [1, 2]}), "each of 2 labels"),
        (("LabelEncoder", [X], {"keys_int64s": [1], "values_int64s": [1]}), "keys are int64"),
        (("OneHotEncoder", [WORDS], {"cats_strings": ["a"], "zeros": 0}), "none of the categories"),
    ],
)
def test_refusals(case, message):
    model, feeds = ml_node(*case)
    with pytest.raises(samediff.SameDiffError, match=message):
        samediff.load(model).output(feeds)
