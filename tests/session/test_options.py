"""A setting that would change results is honoured or refused."""

import json
import queue
import threading
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from session.models import LOOP, SCALED, X, model, on_both

import samediff
from samediff.core.stopping import StoppedError, stopping_when

W = np.float32([5, -1, 0.5])
ENDLESS = {"turns": np.array(2**60), "x": X[0]}


@pytest.mark.parametrize(
    ("data", "name", "array"),
    [
        (SCALED, "w", W),
        (SCALED, "of_another_model", W),
        (
            model("g (float[2, 3] x) => (float[?] y) <int64[1] a = {0}> {y = ReduceSum(x, a)}"),
            "a",
            np.int64([1]),
        ),
    ],
    ids=["weight", "unknown", "axis"],
)
def test_an_added_initializer_replaces_the_files(data, name, array):
    def script(ort):
        options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(array)
        options.add_initializer(name, value)
        return ort.InferenceSession(data, options).run(None, {"x": X})

    if name != "a":
        on_both(script)
    else:  # ONNX Runtime infers shapes from the file's value
        np.testing.assert_array_equal(script(samediff)[0], X.sum(1, keepdims=True))


@pytest.mark.parametrize("way", ["values", "files", "folder"])
def test_external_data_come_from_the_options(way, tmp_path):
    proto = onnx.load_from_string(SCALED)
    proto.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(W, "w"))
    onnx.external_data_helper.set_external_data(proto.graph.initializer[0], "w.bin", 4, W.nbytes)
    proto.graph.initializer[0].ClearField("raw_data")
    contents = bytes(4) + W.tobytes()
    (tmp_path / "w.bin").write_bytes(contents)

    def script(ort):
        options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(W)
        if way == "values":
            options.add_external_initializers(["w"], [value])
        elif way == "files":
            options.add_external_initializers_from_files_in_memory(["w.bin"], [contents], [16])
        else:
            key = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(key, str(tmp_path))
        return ort.InferenceSession(proto.SerializeToString(), options).run(["y"], {"x": X})

    np.testing.assert_array_equal(on_both(script)[0], X * W)


def test_without_optimisation_a_computed_size_keeps_its_name():
    """Optimum's exporter looks for such names, and its later steps fail on one that it missed."""
    data = model(
        "g (float[2, 3] x) => (float[a, b] y, float[c, d] z)"
        "{s = Shape(x) t = Max(s, s) y = Reshape(x, t) z = Reshape(x, s)}"
    )

    def script(ort):
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        return [y.shape for y in ort.InferenceSession(data, options).get_outputs()]

    assert on_both(script) == [["a", "b"], [2, 3]]
    assert samediff.InferenceSession(data).get_outputs()[0].shape == [2, 3]


def test_a_size_is_fixed_by_its_denotation():
    proto = onnx.load_from_string(SCALED)
    proto.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"

    def script(ort):
        options = ort.SessionOptions()
        options.add_free_dimension_override_by_denotation("data_batch", 7)
        return ort.InferenceSession(proto.SerializeToString(), options).get_inputs()[0].shape

    assert on_both(script) == [7, 3]


@pytest.mark.parametrize(
    ("ort", "method", "arguments", "words"),
    [
        (samediff, "add_initializer", lambda v: ("w", v(W[:2])), r"must be float32\[3\]"),
        (samediff, "add_external_initializers", lambda v: (["q"], [v(W)]), "named 'q'"),
        (samediff, "register_custom_ops_library", lambda _: ["ops.so"], "cannot be loaded"),
        (onnxruntime, "add_initializer", lambda v: ("w", v(W)), "value for 'w'"),
        (onnxruntime, "add_external_initializers", lambda v: (["w"], [v(W)]), "value for 'w'"),
        *(
            (
                ort,
                "add_session_config_entry",
                lambda _: ("session.set_denormal_as_zero", "1"),
                "'1'",
            )
            for ort in (samediff, onnxruntime)
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused(ort, method, arguments, words):
    options, kept = ort.SessionOptions(), arguments(ort.OrtValue.ortvalue_from_numpy)
    with pytest.raises(samediff.SameDiffError, match=words):
        getattr(options, method)(*kept)
        samediff.InferenceSession(SCALED, options)


def test_the_real_packages_options_are_left_as_they_were():
    options = onnxruntime.SessionOptions()
    for ort in (samediff, samediff, onnxruntime):
        (y,) = ort.InferenceSession(SCALED, options).run(["y"], {"x": X})
        np.testing.assert_array_equal(y, X * [1, 2, 3])


@pytest.mark.parametrize("ort", [samediff, onnxruntime])
def test_terminate_stops_a_run_in_progress_and_no_other(ort):
    session, options, ended = samediff.InferenceSession(LOOP), ort.RunOptions(), queue.Queue()
    short = ENDLESS | {"turns": np.array(1)}
    session.run(None, short, options)
    session.run_async(None, ENDLESS, lambda *result: ended.put(result), "mine", options)
    with pytest.raises(queue.Empty):
        ended.get(timeout=0.2)
    options.terminate = True
    assert ended.get(timeout=60) == ([], "mine", "Exiting due to terminate flag being set to true.")
    with pytest.raises(samediff.SameDiffError, match="terminate flag"):
        session.run(None, short, options)
    options.terminate = False
    np.testing.assert_allclose(session.run(None, short, options)[0], np.cos(X[0]), rtol=1e-6)


def test_a_run_in_numpy_is_stopped_too():
    graph, is_due = (
        samediff.load(onnx.load_from_string(LOOP), backend="reference"),
        threading.Event(),
    )
    threading.Timer(0.1, is_due.set).start()
    with pytest.raises(StoppedError), stopping_when(is_due.is_set):
        graph.output(ENDLESS)


def test_run_async_calls_back():
    def script(ort):
        options, ended = ort.SessionOptions(), queue.Queue()
        options.intra_op_num_threads = 2
        session, seen = ort.InferenceSession(SCALED, options), []
        for x in (X, X.T):
            session.run_async(["z", "y"], {"x": x}, lambda *result: ended.put(result), 7)
            outputs, user_data, error = ended.get(timeout=60)
            seen.append((outputs, user_data, bool(error)))
        with pytest.raises(ValueError):
            session.run_async(None, {}, print, None)
        return seen

    on_both(script)


def test_a_profile_holds_each_run_and_its_kernels(tmp_path):
    def script(ort):
        options = ort.SessionOptions()
        options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / ort.__name__)
        session = ort.InferenceSession(SCALED, options)
        results = [session.run(None, {"x": X}) for _ in range(3)]
        path = session.end_profiling()
        events = json.loads(Path(path).read_text())
        runs = [e for e in events if e["name"] == "model_run"]
        kernels = [e for e in events if e["cat"] == "Node" and e["args"]["op_name"]]
        for run in runs:
            assert any(0 <= kernel["ts"] - run["ts"] <= run["dur"] for kernel in kernels)
        assert (
            path.startswith(options.profile_file_prefix) and session.get_profiling_start_time_ns()
        )
        return results, len(runs), sorted(kernels[0]), session.end_profiling()

    on_both(script)


@pytest.mark.parametrize("threads", [-1, np.int64(2)])
def test_threads_may_be_negative_or_of_numpy(threads):
    def script(ort):
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        return ort.InferenceSession(SCALED, options).run(None, {"x": X})

    on_both(script)


def test_a_misspelt_option_is_refused():
    with pytest.raises(AttributeError, match="intra_op_threads"):
        samediff.SessionOptions().intra_op_threads = 1
