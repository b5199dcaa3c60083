"""Each script runs twice, with `ort` as ONNX Runtime and as samediff, and must see the same."""

import concurrent.futures

import numpy as np
import onnxruntime
import pytest
from session.models import X, model
from training.onnx_models import classifier
from training.tensorflow_models import frozen_classifier

import samediff

PICTURES = np.random.default_rng(0).standard_normal((4, 3, 8, 8), np.float32)


TWO = model(
    "two (float[n, 3] x) => (float[rows, 3] y, float z) {y = Relu(x) z = ReduceSum<keepdims=0>(x)}",
    ', producer_name: "me", domain: "here", model_version: 3, doc_string: "Two outputs", '
    'metadata_props: ["names": "a,b"]',
)
DEFAULT = model(
    "g (float[n, 3] x, float[k] w) => (float[n, 3] y) <float[3] w = {1, 2, 3}> {y = Mul(x, w)}"
)
SHAPE = model(
    "g (float[2, 3] x, int64[2] to = {3, 2}) => (float[?, ?] y) {y = Reshape(x, to)}",
)
OPTIONAL = model("g (optional(float[2, 3]) x) => (bool y) {y = OptionalHasElement(x)}")
CASES = {
    "all outputs": (TWO, None, {"x": X}),
    "no names": (TWO, [], {"x": X}),
    "one output": (TWO, ["z"], {"x": X}),
    "reordered": (TWO, ("z", "y"), {"x": X}),
    "repeated": (TWO, ["y", "z", "y"], {"x": X}),
    "nested lists": (TWO, None, {"x": X.tolist()}),
    "strided": (TWO, None, {"x": X[::-1, ::-1]}),
    "empty batch": (TWO, ["y"], {"x": X[:0]}),
    "default kept": (DEFAULT, None, {"x": X}),
    "default replaced": (DEFAULT, None, {"x": X, "w": np.float32([5])}),
    "optional fed": (OPTIONAL, None, {"x": X}),
    "optional none": (OPTIONAL, None, {"x": None}),
    "optional left out": (OPTIONAL, None, {}),
    "sequences": (
        model("g (seq(float[3]) s, float[3] x) => (seq(float[3]) t) {t = SequenceInsert(s, x)}"),
        None,
        {"s": [X[0], X[1]], "x": X[0]},
    ),
    "inferred sizes": (
        model("g (double[2, ?] x) => (double[a, b] y, int64[] s) {y = Neg(x) s = Shape(x)}"),
        None,
        {"x": X.astype(np.float64)},
    ),
    "types": (
        model(
            "g (string[2] s, uint8[2] u, bool unused) => (string[2] t, float16[2] h)"
            "{t = Identity(s) h = Cast<to=10>(u)}"
        ),
        None,
        {"s": np.array(["a", "é"]), "u": np.uint8([1, 255]), "unused": np.array(True)},
    ),
}


def described(session):
    groups = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
    return [[(x.name, x.type, x.shape) for x in group] for group in groups]


def assert_same(found, expected):
    assert type(found) is type(expected) and len(found) == len(expected)
    for a, b in zip(found, expected):
        if isinstance(b, list):
            assert_same(a, b)
        else:
            np.testing.assert_array_equal(a, b, strict=True)


@pytest.mark.parametrize(("data", "names", "feeds"), CASES.values(), ids=CASES)
def test_a_session_answers_as_onnxruntime_does(data, names, feeds):
    ours, theirs = samediff.InferenceSession(data), onnxruntime.InferenceSession(data)
    assert described(ours) == described(theirs)
    assert_same(ours.run(names, feeds), theirs.run(names, feeds))


def test_a_default_is_replaced_for_one_run_only():
    ours, theirs = samediff.InferenceSession(SHAPE), onnxruntime.InferenceSession(SHAPE)
    for feeds in ({"x": X}, {"x": X, "to": np.int64([1, 6])}, {"x": X}):
        assert_same(ours.run(None, feeds), theirs.run(None, feeds))


def test_a_typical_script(tmp_path):
    def script(ort):
        ort.set_default_logger_severity(2)
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.optimized_model_filepath = str(tmp_path / f"{ort.__name__}.onnx")
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_free_dimension_override_by_name("n", 2)
        providers = [("CPUExecutionProvider", {})]
        session = ort.InferenceSession(TWO, sess_options=options, providers=providers)
        session.disable_fallback()
        meta = session.get_modelmeta()
        fields = ["producer_name", "graph_name", "domain", "description", "graph_description"]
        again = ort.InferenceSession(options.optimized_model_filepath)
        (y,) = again.run(output_names=["y"], input_feed={"x": X}, run_options=ort.RunOptions())
        return (
            [getattr(meta, name) for name in (*fields, "version", "custom_metadata_map")],
            (ort.get_device(), "CPUExecutionProvider" in ort.get_available_providers()),
            (session.get_providers(), session.get_provider_options(), described(session)),
            session.get_session_options().intra_op_num_threads,
            y.tolist(),
        )

    assert script(samediff) == script(onnxruntime)


def test_threads_share_a_session_made_with_onnxruntimes_options(tmp_path):
    path = classifier(tmp_path / "m.onnx")
    session = samediff.InferenceSession(path, onnxruntime.SessionOptions())
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        rows = list(pool.map(lambda x: session.run(None, {"x": x[None]})[0][0], PICTURES))
    (expected,) = onnxruntime.InferenceSession(path).run(None, {"x": PICTURES})
    np.testing.assert_allclose(rows, expected, atol=1e-5)


def test_other_formats_are_described_in_the_same_terms(tmp_path):
    session = samediff.InferenceSession(frozen_classifier(tmp_path / "m.pb", -1, "keras"))
    (x,), (y,) = session.get_inputs(), session.get_outputs()
    assert (x.type, x.shape, y.shape[0]) == ("tensor(float)", [None, 8, 8, 3], None)


def test_a_gpu_provider_is_a_warning():
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session = samediff.InferenceSession(TWO, providers=["CUDAExecutionProvider"])
    assert session.get_providers() == ["CPUExecutionProvider"]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda session: session.run(None, {}), "no value is fed for 'x'"),
        (lambda session: session.run(["q"], {"x": X}), "named 'q'"),
        (lambda session: session.run("y", {"x": X}), r"as in \['y'\]"),
        (lambda session: session.run(None, [X]), "map names to arrays"),
        (lambda session: session.run(None, {"x": X.T}), "must be"),
        (lambda _: samediff.InferenceSession(TWO[:-30]), "no ONNX model"),
        (lambda _: samediff.InferenceSession(b""), "no ONNX model"),
        (lambda _: samediff.InferenceSession(TWO, ["CPUExecutionProvider"]), "providers="),
    ],
)
def test_mistakes(call, words):
    with pytest.raises(samediff.SameDiffError, match=words):
        call(samediff.InferenceSession(TWO))
