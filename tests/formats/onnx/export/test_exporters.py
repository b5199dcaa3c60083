"""Graphs built in code, exported, and run by ONNX Runtime beside the reference back end."""

import numpy as np
import onnx
import pytest
import scipy.special
from formats.onnx.export.runtime import assert_same, op_types, run, saved, session_of

from samediff import SameDiff, make_op
from samediff.core.errors import UnsupportedError
from samediff.ops.control.conditional import build_if
from samediff.ops.control.lists import AddLists, Pop, StackList, UnstackList
from samediff.ops.control.loop import build_while
from samediff.ops.control.optionals import GetElement, HasElement, MakeOptional
from samediff.ops.image.resizing import Resize
from samediff.ops.image.suppression import BatchedNonMaxSuppression
from samediff.ops.math.fourier import Fourier
from samediff.ops.math.sorting import ArgSort, TopK
from samediff.ops.nn import activations, normalization, recurrent
from samediff.ops.nn.convolution import Convolution, ConvolutionTranspose
from samediff.ops.nn.lrn import LocalResponseNormalization as LRN
from samediff.ops.nn.pooling import AveragePool, MaxPool
from samediff.ops.primitives import arithmetic, logic, transcendental
from samediff.ops.primitives.gather_scatter import Gather, Scatter
from samediff.ops.primitives.padding import PadConstant
from samediff.ops.text import strings

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def checked(folder, function, arrays, is_open=False, gradients=False, tolerance=1e-4, **options):
    """The exported model of `function`, whose first input has dynamic dimensions if `is_open`."""
    graph, feeds = SameDiff(backend="reference"), {}
    for number, array in enumerate(arrays):
        shape = [None] * array.ndim if is_open and not number else array.shape
        feeds[graph.placeholder(f"x{number}", shape, array.dtype)] = array
    result = function(*feeds)
    outputs = list(result) if isinstance(result, list | tuple) else [result]
    if gradients:
        outputs += graph.grad([y * y for y in outputs], [x for x in feeds if x.is_differentiable])
    graph.outputs = outputs
    model = saved(graph, folder, **options)
    assert_same(run(model, feeds), list(graph.output(feeds).values()), tolerance)
    return model


OLD_OPSETS = [
    (lambda x: x.expand_dims((0, -1)).squeeze(-1), 7, None),
    (lambda x: arithmetic.maximum(x, 0), 7, 8),
    (lambda x: x.cast_to("int32") @ x.cast_to("int32").T, 7, 9),
    (lambda x: x.cast_to("bfloat16"), 12, 13),
]


@pytest.mark.parametrize(("function", "opset", "needed"), OLD_OPSETS)
def test_an_old_opset_gets_only_what_it_defines(function, opset, needed, tmp_path):
    if needed:
        with pytest.raises(UnsupportedError, match=f"Opset {needed} can"):
            checked(tmp_path, function, [normal(2, 3)], opset=opset)
    else:
        model = checked(tmp_path, function, [normal(2, 3)], opset=opset)
        onnx.checker.check_model(model, full_check=True)


IMAGES, CHANNELS = normal(2, 4, 7, 6), [normal(4), normal(4) ** 2, normal(4), normal(4)]
SEQUENCE = normal(5, 2, 3)

LAYERS = [
    ("Conv", Convolution((2, 1), pads=(1, 0, 2, 1), groups=2), [IMAGES, normal(6, 2, 3, 2)]),
    (
        "Conv",
        Convolution(padding="same", dilations=(2, 2)),
        [IMAGES, normal(3, 4, 2, 3), normal(3)],
    ),
    ("Conv", Convolution(channels_last=True, kernel_first=True), [IMAGES, normal(2, 3, 6, 5)]),
    ("ConvTranspose", ConvolutionTranspose((2, 3), groups=2), [IMAGES, normal(4, 3, 3, 2)]),
    ("MaxPool", MaxPool((3, 2), (2, 2), padding="same"), [IMAGES]),
    ("AveragePool", AveragePool((2, 2), (2, 2), ceil_mode=True, channels_last=True), [IMAGES]),
    ("LRN", LRN(depth=1, alpha=2.0), [IMAGES]),
    ("Softmax", activations.Softmax(1), [IMAGES]),
    ("Clip", activations.Relu6(), [IMAGES * 5]),
    ("PRelu", activations.PRelu(), [IMAGES, normal(6)]),
    ("BatchNormalization", normalization.BatchNorm(), [IMAGES, *CHANNELS]),
    ("InstanceNormalization", normalization.InstanceNorm(), [IMAGES, normal(4)]),
    ("LayerNormalization", normalization.LayerNorm(), [IMAGES, normal(6), normal(6)]),
    ("MatMul", make_op("matmul", [0, 1]), [IMAGES, normal(4, 5, 6)]),
    ("Resize", lambda x: Resize((1, 2))(x, [9, 3]), [IMAGES]),
    ("TopK", lambda x: TopK(1, largest=False)(x, 2)[0], [IMAGES]),
    ("RNN", recurrent.SimpleRnn(), [SEQUENCE, normal(3, 4), normal(4, 4)]),
    ("GRU", recurrent.Gru(reset_after=True), [SEQUENCE, normal(3, 6), normal(2, 6), normal(6)]),
    ("LSTM", recurrent.Lstm(reverse=True), [SEQUENCE, normal(3, 8), normal(2, 8), normal(8)]),
]
# The nodes that let NaN win.
FOR_NAN = {"TopK": ["IsNaN", "Cast", "Min", "Where", "GatherElements"]}


@pytest.mark.parametrize(("op_type", "layer", "arrays"), LAYERS, ids=[row[0] for row in LAYERS])
class TestLayers:
    def test_is_written_as_its_own_op(self, op_type, layer, arrays, tmp_path):
        model = checked(tmp_path, layer, arrays)
        moves = {"Transpose", "Slice", "Concat", "Squeeze", "Unsqueeze", "Expand"}
        computing = [name for name in op_types(model) if name not in moves]
        assert sorted(computing) == sorted([op_type, *FOR_NAN.get(op_type, [])])

    def test_gradient_with_dynamic_dims(self, op_type, layer, arrays, tmp_path):
        checked(tmp_path, layer, arrays, is_open=True, gradients=True, tolerance=2e-3)

    @pytest.mark.parametrize("opset", [13, 18, 25])
    def test_in_other_opsets(self, op_type, layer, arrays, opset, tmp_path):
        assert checked(tmp_path, layer, arrays, opset=opset).opset_import[0].version == opset

    def test_in_float64(self, op_type, layer, arrays, tmp_path):
        checked(tmp_path, layer, [x.astype(np.float64) for x in arrays], tolerance=1e-10)


def random_windows(seed):
    """A windowed op with every property drawn at random, and its inputs."""
    draw = np.random.default_rng(seed)
    rank = int(draw.integers(1, 4))

    def some(low, high, count=rank):
        return tuple(draw.integers(low, high + 1, count).tolist())

    kernel, x = some(1, 3), draw.standard_normal((2, 4, *some(5, 8)), np.float32)
    shared = {
        "strides": some(1, 3),
        "dilations": some(1, draw.integers(1, 3)),
        "padding": ["explicit", "explicit", "same", "same_lower"][draw.integers(4)],
    }
    if seed % 4 < 2:
        kind = [Convolution, ConvolutionTranspose][seed % 2]
        op = kind(pads=some(-(seed % 3 == 0), 2, 2 * rank), groups=2, **shared)
        op = op.replace(output_padding=some(0, 1)) if seed % 2 else op
        return op, [x, draw.standard_normal((4, 2, *kernel), np.float32), normal(4)]
    pads = tuple(int(draw.integers(taps)) for taps in kernel * 2)
    shared |= {"pads": pads, "ceil_mode": bool(draw.integers(2))}
    if seed % 2:
        return MaxPool(kernel, **shared), [x]
    return AveragePool(kernel, **shared, count_padding=bool(draw.integers(2))), [x]


@pytest.mark.parametrize("seed", range(80))
def test_random_windows(seed, tmp_path):
    op, arrays = random_windows(seed)
    checked(tmp_path, op, arrays, is_open=seed % 8 < 4, opset=[17, 19, 22][seed % 3])


@pytest.mark.parametrize("seed", range(20))
def test_random_slices_and_pads(seed, tmp_path):
    draw = np.random.default_rng(seed)
    steps = draw.choice([-3, -1, 1, 2], 2).tolist()
    key = tuple(slice(*draw.integers(-7, 7, 2).tolist(), step) for step in steps)
    pad = draw.integers(-2, 4, (2, 2))
    checked(tmp_path, lambda x: [x[key], PadConstant(1.5)(x, *pad)], [normal(5, 4)], seed % 2, True)


INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
ON_NUMBERS = [
    *(arithmetic.Add(), arithmetic.Multiply(), arithmetic.Maximum(), logic.LessEqual()),
    *(arithmetic.FloorDivide(), arithmetic.FloorMod(), arithmetic.TruncateMod()),
    lambda a, b: logic.where(a < b, -a, abs(b)),
    lambda a, b: Gather(1)(a + b, [2, -1]),
    lambda a, b: ArgSort(descending=True)(a + b),
    lambda a, b: (a + b).max(1),
    lambda a, b: (a + b).argmin(0),
]
ON_BITS = [logic.And(), logic.Xor(), logic.ShiftLeft(), logic.ShiftRight(), lambda a, b: ~a]


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_to_their_limits(dtype, tmp_path):
    limits = np.iinfo(dtype)
    small = np.array([0, 1, -1, 3, -7, limits.bits - 1, limits.bits]).astype(dtype)
    x = np.concatenate([small, np.array([limits.min, limits.max, limits.max // 3], dtype)])

    def everything(a, b):
        folds = [(a + b).sum(0, True), (a + b)[:2, :2].prod(1), a @ b, make_op("cumsum")(a)]
        return [function(a, b) for function in ON_NUMBERS + ON_BITS] + folds

    checked(tmp_path, everything, [x[:, None], x[None]])


def test_floor_division_by_infinity(tmp_path):
    operands = [np.float32([[-3], [0], [3]]), np.float32([np.inf, -np.inf])]
    checked(tmp_path, lambda a, b: [a // b], operands, tolerance=0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_floats_of_each_width(dtype, tmp_path):
    def everything(a, b):
        a, b = a.cast_to(dtype), b.cast_to(dtype)
        return [function(a, b).cast_to("float64") for function in ON_NUMBERS]

    x = np.array([1, 0.5, -2.5, 3, -7, 0.125])
    checked(tmp_path, everything, [x[:, None], x[None]], tolerance=0)


@pytest.mark.parametrize("is_open", [False, True])
def test_empty_tensors(is_open, tmp_path):
    def everything(x):
        folds = [x.sum(-2), x.prod(0), x.max(0), x.mean(1), x.cast_to("int32").min(0)]
        folds += [(x > 0).max(0), (x > 0).min(0), x.cast_to("int16").max(0)]
        folds += [x.cast_to("int64").sum(axis) for axis in (0, 1)]
        return [*folds, x.T @ x, x.reshape([x.dim(1), x.dim(0)]), x[::-1], ArgSort(0)(x)]

    checked(tmp_path, everything, [normal(0, 3)], is_open)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("float64", 1e-11)])
@pytest.mark.parametrize(
    ("op", "oracle"),
    [
        (transcendental.Expm1(), np.expm1),
        (transcendental.Log1p(), np.log1p),
        (transcendental.Erf(), scipy.special.erf),
        (transcendental.Erfc(), scipy.special.erfc),
        (lambda x: transcendental.Atan2()(x[:, None], x), lambda x: np.arctan2(x[:, None], x)),
    ],
    ids=["expm1", "log1p", "erf", "erfc", "atan2"],
)
def test_spelled_out_functions_keep_their_digits(op, oracle, dtype, tolerance, tmp_path):
    magnitudes = np.array([0, 1e-20, 1e-9, 1e-4, 0.3, 0.6, 1, 2.5, 8, np.inf], dtype)
    x, graph = np.concatenate([magnitudes, -magnitudes]), SameDiff()
    op(graph.placeholder("x", x.shape, dtype))
    with np.errstate(all="ignore"):
        expected = oracle(x.astype(np.float64))
    np.testing.assert_allclose(run(saved(graph, tmp_path), {"x": x})[0], expected, tolerance)


@pytest.mark.parametrize("mode", ["update", "add", "multiply", "maximum", "minimum"])
def test_scatter_meets_an_index_twice(mode, tmp_path):
    indices = np.array([[0, -1, 0], [2, 2, 1]])
    arrays = [normal(2, 3, 4, 2), indices, normal(2, 3, 3, 2)]
    checked(tmp_path, Scatter(2, 1, mode), arrays, is_open=True, gradients=True)


TEXT = np.array(["1.5", "2", "-3e2"], object)
BOXES = RANDOM.uniform(0, 1, (1, 9, 4)).astype(np.float32)
OTHERS = {
    "fourier": (lambda x: [Fourier(0)(x), Fourier(1, inverse=True)(x)], [normal(4, 5, 2)]),
    "suppression": (
        lambda b, s: BatchedNonMaxSuppression()(b, s, 4, 0.1),
        [BOXES, normal(1, 2, 9)],
    ),
    "optional": (lambda x: [HasElement()(y := MakeOptional()(x)), GetElement()(y)], [normal(2)]),
    "format": (strings.FormatNumbers(), [np.arange(3)]),
    "parse": (strings.ParseNumbers("float32"), [TEXT]),
    "join": (strings.JoinStrings(), [TEXT, TEXT[:, None]]),
    "split": (strings.SplitStrings(delimiter="."), [TEXT]),
    "match": (strings.MatchStrings(r"\d+"), [TEXT]),
}


@pytest.mark.parametrize("opset", [None, 21])
@pytest.mark.parametrize(("function", "arrays"), OTHERS.values(), ids=OTHERS)
def test_signals_boxes_optionals_and_text(function, arrays, opset, tmp_path):
    checked(tmp_path, function, arrays, is_open=True, opset=opset)


def branches(x, w, count):
    return build_if(count > 0, lambda: [x @ w, x], lambda: [x * 2, w.sum(0) + x])


def loop(x, w, count):
    def step(i, h):
        (h,) = build_if(i.eq(1), lambda: [h * x], lambda: [transcendental.tanh(h @ w)])
        return [i + 1 < count, i + 1, h]

    return build_while(count > 0, [x.graph.literal(0), x], step)[1]


def lists(x, w, count):
    rest, last = Pop().outputs(UnstackList()(x))
    return StackList()(AddLists()(rest, UnstackList()(w)), [3]) * last


@pytest.mark.parametrize("count", [0, 3])
@pytest.mark.parametrize("function", [branches, loop, lists])
def test_control_flow_and_its_gradient(function, count, tmp_path):
    checked(tmp_path, function, [normal(2, 3), normal(3, 3), np.array(count)], True, True)


def test_a_loop_over_constants_takes_every_step(tmp_path):
    graph = SameDiff()
    start, limit = graph.constant("start", [1.0]), graph.constant("limit", 5.0)

    def step(x):
        return [x.sum() * 2 < limit, make_op("concat")(x, x)]

    graph.outputs = build_while(limit > 0, [start], step)
    assert_same(run(saved(graph, tmp_path), {}), [np.ones(8, np.float32)])


def test_batch_norm_is_written_for_inference(tmp_path):
    model = checked(
        tmp_path, lambda *xs: normalization.TrackingBatchNorm()(*xs)[0], [IMAGES, *CHANNELS]
    )
    assert op_types(model) == ["BatchNormalization"]


def test_random_values_differ_from_run_to_run(tmp_path):
    graph = SameDiff()
    make_op("randomuniform", [5])(graph.literal([2000]))
    session = session_of(saved(graph, tmp_path))
    draws = [session.run(None, {})[0] for _ in range(2)]
    assert not np.array_equal(*draws)
    assert abs(np.sort(draws[0]) - np.linspace(0, 1, 2000)).max() < 0.1


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("float64", 1e-12)])
def test_lgamma_and_its_derivatives(dtype, tolerance, tmp_path):
    graph = SameDiff(backend="reference")
    x = graph.placeholder("x", ("n",), dtype)
    graph.outputs = [graph.math.lgamma(x)]
    for _ in range(3):
        graph.outputs = [*graph.outputs, *graph.grad(graph.outputs[-1], x)]
    points = np.array([-20.3, -2.25, -0.4, 1e-6, 0.3, 1, 2, 3.7, 150, 1e20, np.inf, np.nan], dtype)
    wide = points.astype("float64")
    expected = [scipy.special.gammaln(wide), *(scipy.special.polygamma(n, wide) for n in range(3))]

    model = saved(graph, tmp_path)
    for found, right in zip(run(model, {x: points}), expected, strict=True):
        np.testing.assert_allclose(found, right.astype(dtype), rtol=tolerance, atol=1e-37)
    assert (run(model, {x: np.array([0, -3], dtype)})[0] == np.inf).all()
