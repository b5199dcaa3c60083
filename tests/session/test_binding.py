"""`OrtValue` and `IOBinding`, held to what ONNX Runtime does."""

import tracemalloc

import numpy as np
import onnxruntime
import pytest
from formats.onnx.models import ml_node
from onnx import TensorProto
from session.models import SCALED, X, model, on_both

import samediff


def described(value):
    kinds = value.is_tensor(), value.is_tensor_sequence(), value.is_sparse_tensor()
    sizes = value.shape(), value.tensor_size_in_bytes()
    return kinds, sizes, value.data_type(), value.element_type(), value.device_name()


@pytest.mark.parametrize("array", [X, X.T, X > 0, np.array(3), X.astype(np.float16)])
def test_a_value_describes_its_array(array):
    def script(ort):
        value = ort.OrtValue.ortvalue_from_numpy(array)
        return described(value), value.numpy(), value.data_ptr() == array.ctypes.data

    on_both(script)


def test_values_of_other_origins():
    def script(ort):
        make, bits, x = ort.OrtValue, np.uint16([0x3F80]), X.copy()
        shared = make.from_dlpack(x)
        shared.update_inplace(X * 2)
        return (
            described(make.ortvalue_from_shape_and_type([2, 5], np.int32)),
            described(make.ortvalue_from_shape_and_type([2], TensorProto.DOUBLE)),
            described(make.ortvalue_from_numpy_with_onnx_type(bits, TensorProto.BFLOAT16)),
            (x, np.from_dlpack(shared), make.from_dlpack(x.__dlpack__()).numpy()),
        )

    on_both(script)


def test_values_are_fed_and_returned():
    def script(ort):
        session, x = ort.InferenceSession(SCALED), ort.OrtValue.ortvalue_from_numpy(X)
        z, y = session.run_with_ort_values(["z", "y"], {"x": x})
        return z.numpy(), described(y), session.run(None, {"x": y})

    on_both(script)


def test_a_sequence_passes_from_one_run_to_the_next():
    make = model("g (float[3] x) => (seq(float[3]) s) {s = SequenceConstruct(x, x)}")
    join = model("g (seq(float[3]) s) => (float[?] y) {y = ConcatFromSequence<axis=0>(s)}")

    def script(ort):
        feeds = {"x": ort.OrtValue.ortvalue_from_numpy(X[0])}
        (s,) = ort.InferenceSession(make).run_with_ort_values(None, feeds)
        (y,) = ort.InferenceSession(join).run_with_ort_values(None, {"s": s})
        return s.is_tensor_sequence(), s.data_type(), y.numpy()

    on_both(script)


@pytest.mark.parametrize("labels", [{"classlabels_int64s": [3]}, {"classlabels_strings": ["a"]}])
def test_a_classifiers_maps_describe_themselves(labels):
    data, feeds = ml_node("ZipMap", [X[:, :1]], labels)

    def script(ort):
        values = {name: ort.OrtValue.ortvalue_from_numpy(x) for name, x in feeds.items()}
        (y,) = ort.InferenceSession(data.SerializeToString()).run_with_ort_values(None, values)
        return y.is_tensor(), y.data_type()

    on_both(script)


def test_each_run_reads_and_writes_the_bound_memory():
    def script(ort):
        session, x, y = ort.InferenceSession(SCALED), X.copy(), np.zeros(8, np.float32)
        binding, seen = session.io_binding(), []
        binding.bind_output("z")
        binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
        binding.bind_output("y", "cpu", 0, TensorProto.FLOAT, x.shape, y[1:].ctypes.data)
        for _ in range(2):
            session.run_with_iobinding(binding)
            is_there = binding.get_outputs()[1].data_ptr() == y[1:].ctypes.data
            seen.append((y.copy(), binding.copy_outputs_to_cpu(), is_there))
            x += 1
        return seen

    on_both(script)


def test_a_bound_output_is_made_nowhere_else():
    session = samediff.InferenceSession(SCALED)
    binding = session.io_binding()
    for rows in (8, 100_000):  # the first run compiles
        x, y = np.ones((rows, 3), np.float32), np.zeros((rows, 3), np.float32)
        binding.bind_cpu_input("x", x)
        binding.bind_ortvalue_output("y", samediff.OrtValue.ortvalue_from_numpy(y))
        if rows > 8:
            tracemalloc.start()
        session.run_with_iobinding(binding)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < y.nbytes / 4 and (y == [1, 2, 3]).all()


@pytest.mark.parametrize(
    ("node", "expected"),
    [("y = MatMul(x, x)", lambda x: x @ x), ("y = Transpose(x)", np.transpose)],
)
def test_one_value_may_be_both_input_and_output(node, expected):
    session = samediff.InferenceSession(model(f"g (float[n, n] x) => (float[n, n] y) {{{node}}}"))
    x = np.random.default_rng(0).integers(-3, 3, (67, 67)).astype(np.float32)
    state, binding = samediff.OrtValue.ortvalue_from_numpy(x.copy()), session.io_binding()
    binding.bind_ortvalue_input("x", state)
    binding.bind_ortvalue_output("y", state)
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(state.numpy(), expected(x))


def test_outputs_that_no_kernel_of_known_size_writes_are_bound_too():
    data = model(
        "g (float[n, 3] x) => (int64[2, ?] where, float[n, 3] same, float[n, 3] a, float[n, 3] b)"
        "{where = NonZero(x) same = Identity(x) a = Neg(x) b = Identity(a)}"
    )

    def script(ort):
        session = ort.InferenceSession(data)
        binding, outputs = session.io_binding(), [np.zeros((2, 5), np.int64), X * 0, X * 0, X * 0]
        binding.bind_cpu_input("x", X)
        for y, array in zip(session.get_outputs(), outputs):
            binding.bind_ortvalue_output(y.name, ort.OrtValue.ortvalue_from_numpy(array))
        session.run_with_iobinding(binding)
        return outputs

    on_both(script)


def run_into(ort, array):
    session = ort.InferenceSession(SCALED)
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    if array is not None:
        binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_numpy(array))
    session.run_with_iobinding(binding)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda ort: run_into(ort, np.zeros((1, 3), np.float32)), r"bound to float32\[1, 3\]"),
        (lambda ort: run_into(ort, np.zeros((2, 3))), "bound to float64"),
        (lambda ort: run_into(ort, None), "no output is bound"),
        (lambda ort: ort.InferenceSession(SCALED).io_binding().bind_cpu_input("q", X), "'q'"),
        (lambda ort: ort.OrtValue.ortvalue_from_numpy(X, "cuda"), "no device 'cuda'"),
        (lambda ort: ort.OrtValue.ortvalue_from_numpy([1.0]), "NumPy array"),
        (lambda ort: ort.OrtValue.ortvalue_from_numpy(X).update_inplace(X[0]), "cannot overwrite"),
    ],
)
def test_mistakes_are_runtime_errors_on_both(call, words):
    with pytest.raises(RuntimeError):
        call(onnxruntime)
    with pytest.raises(RuntimeError, match=words) as caught:
        call(samediff)
    assert isinstance(caught.value, samediff.SameDiffError)
