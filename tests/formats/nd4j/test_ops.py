"""Single ND4J nodes, with arguments as its kernels read them, against NumPy, SciPy and PyTorch."""

import numpy as np
import pytest
from formats.nd4j.writer import GraphFile
from scipy import special
from scipy.spatial import distance

import samediff

rng = np.random.default_rng(0)


def floats(*shape):
    return rng.standard_normal(shape, dtype=np.float32)


def ints(*values):
    return np.array(values, np.int32)


X, Y, CUBE, ROW, SQUARE = floats(3, 4), floats(3, 4), floats(2, 3, 4), floats(4), floats(3, 3)
UNIT = special.expit(X)
A, B = ints(7, -7, 5, -5), ints(2, 2, -3, -3)
HALVES = np.float32([0.5, 1.5, 2.5, -0.5, 0.49999997, 1.2])


def case(op, inputs, expected, **arguments):
    name = op if isinstance(op, str) else "{}.{}".format(*op)
    return pytest.param(op, inputs, expected, arguments, id=name)


def run(tmp_path, op, inputs, count, arguments, backend="reference"):
    """The first input is fed, and the others are constants."""
    file, names = GraphFile(), [f"x{k}" for k in range(len(inputs))]
    for name, value in zip(names[1:], inputs[1:]):
        file.stored(name, value)
    for value in inputs[:1]:
        file.placeholder("x0", value.shape, value.dtype.name)
    outputs = [f"y{k}" for k in range(count)]
    file.node(op, " ".join(names), " ".join(outputs), **arguments)
    graph = samediff.load(file.save(tmp_path / "op.fb"), backend=backend)
    return list(graph.output(dict(zip(names, inputs[:1])), outputs).values())


def check(tmp_path, op, inputs, expected, arguments):
    expected = expected if isinstance(expected, list) else [expected]
    for actual, wanted in zip(run(tmp_path, op, inputs, len(expected), arguments), expected):
        wanted = np.asarray(wanted)
        assert (actual.shape, actual.dtype.kind) == (wanted.shape, wanted.dtype.kind)
        np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-5)


STRICT = {
    22: np.cos,
    23: np.exp,
    24: np.log,
    26: special.expit,
    27: np.sin,
    29: np.tanh,
    30: np.arccos,
    31: np.arcsin,
    32: np.arctan,
    39: np.sinh,
    40: np.cosh,
    41: np.tan,
    44: np.log1p,
    45: special.erf,
    47: np.arcsinh,
    49: special.log_expit,
    50: special.erfc,
    51: np.expm1,
    52: np.arctanh,
    28: special.softplus,
}
BINARY = [
    (np.add, "add", 0, 0),
    (np.subtract, "subtract", 1, 6),
    (np.multiply, "multiply", 2, 3),
    (np.divide, "realdiv", 3, 2),
    (lambda a, b: b / a, "reversedivide", 4, 11),
    (lambda a, b: b - a, "reversesubtract", 5, 5),
    (np.maximum, "maximum", 6, 7),
    (np.minimum, "minimum", 13, 8),
    (np.floor_divide, "floordiv", 20, 18),
    (np.mod, "floormod", 21, 19),
    (lambda a, b: (a - b) ** 2, "squaredsubtract", 22, 20),
    (np.power, "Pow", 31, 4),
]
COMPARISONS = {0: np.equal, 1: np.greater, 2: np.less, 4: np.greater_equal, 11: np.less_equal}
ELEMENTWISE = [
    *(case((3, number), [UNIT], function(UNIT)) for number, function in STRICT.items()),
    *(case(name, [UNIT, ROW], f(UNIT, ROW)) for f, name, _, _ in BINARY),
    *(case((10, number), [UNIT], f(UNIT, 0.3), scalar=0.3) for f, _, number, _ in BINARY),
    *(case((14, number), [UNIT, Y], f(UNIT, Y)) for f, _, _, number in BINARY),
    *(case((11, number), [A], f(A, 5), scalar=5) for number, f in COMPARISONS.items()),
    case((0, 3), [UNIT], UNIT**-0.5),
    case((1, 4), [HALVES], [np.float32([1, 2, 3, -1, 0, 1])]),
    case((3, 48), [HALVES], np.rint(HALVES)),
    case((1, 7), [X], 1 - X),
    case((2, 7), [X > 0], X <= 0),
    case((3, 36), [X * 3], np.clip(0.6 * X + 0.5, 0, 1)),
    case((3, 53), [X], X * special.expit(1.702 * X)),
    case((3, 55), [X], X / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (X + (0.044715 * X) ** 3)))),
    case((10, 35), [X], np.where(X > 0, X, X / 4), scalar=0.25),
    case((10, 38), [UNIT], np.log2(UNIT), scalar=2),
    case((20, 1), [X], X * 0.8, t=[0.8]),
    case((20, 2), [X], X, t=[0.8]),
    case((10, 40), [X * 9], np.clip(X * 9, 0, 6), scalar=0),
    case((10, 41), [X], np.float32(X > 0.5), scalar=0.5),
    case("divide", [A, B], ints(3, -3, -1, 1)),
    case("add", [A, np.float64(0.5)], A + 0.5),
    case("divide_no_nan", [ROW, np.float32([0, 2, 0, 1])], ROW * [0, 0.5, 0, 1]),
    case("cast", [X * 3], np.int64(X * 3), i=[10]),
    case("clipbyvalue", [X], X.clip(-0.5, 0.2), t=[-0.5, 0.2]),
    case("mergeavg", [X, Y, UNIT], (X + Y + UNIT) / 3),
    case("select", [np.array([True, False, True]), X, Y], np.stack([X[0], Y[1], X[2]])),
    case("prelu", [CUBE, ROW], np.where(CUBE > 0, CUBE, CUBE * ROW), i=[1]),
]
REDUCTIONS = [
    case((5, 0), [CUBE], CUBE.mean((0, 2), keepdims=True), axes=[0, 2], b=[1, 1]),
    case((5, 1), [X], abs(X).mean(), axes=[2**31 - 1]),
    case((5, 3), [X, ints(1)], np.linalg.norm(X, axis=1)),
    case((5, 8), [UNIT], special.entr(UNIT).sum()),
    case((6, 0), [X, ints()], X, isEmptyReduce=True),
    case((6, 3), [X], X.prod(0), axes=[0]),
    case((6, 6), [X], abs(X).min(1), axes=[-1]),
    case((7, 1), [A - 5], 1),
    case((8, 0), [X > 1], (X > 1).any(1), axes=[1]),
    case((9, 0), [X], X.argmax(0), axes=[0]),
    case((9, 3), [X], abs(X).argmin()),
    case((17, 0), [X], X.var(1, ddof=1), axes=[1], biasCorrected=True),
    case((17, 1), [X], X.std(0), axes=[0], biasCorrected=False),
    case((16, 0), [X, Y], distance.cdist(X, Y, "cityblock").diagonal(), axes=[1]),
    case((16, 1), [X, Y], distance.cdist(X, Y).diagonal(), axes=[1]),
    case((16, 5), [X, Y], distance.cdist(X, Y, "cosine").diagonal(), axes=[1], t=[0, 0]),
    case("reduce_max", [CUBE], CUBE.max(1, keepdims=True), i=[1], b=[1]),
    case("reduce_stdev", [X, ints(0)], X.std(0, ddof=1), b=[0, 1]),
    case("reduce_logsumexp", [X], special.logsumexp(X, 1, keepdims=True), i=[1], t=[1]),
    case("argmax", [X], X.argmax(1), i=[1]),
    case("moments", [X], [X.mean(0), X.var(0)], i=[0]),
    case("cumsum", [X], X[:, ::-1].cumsum(1)[:, ::-1], i=[0, 1, 1]),
]
SHAPES = [
    case("reshape", [X], X.reshape(2, 6), i=[-99, 2, -1]),
    case("reshape", [X], X.reshape(2, 6, order="F"), i=[-102, 2, 6]),
    case("reshape", [X, ints(6, 2)], X.reshape(6, 2), i=[-99]),
    case("permute", [CUBE], CUBE.transpose(2, 0, 1), i=[2, 0, 1]),
    case("transpose", [CUBE], CUBE.T),
    case("expand_dims", [X], X[:, None], i=[1]),
    case("squeeze", [X[:1, None]], X[:1], i=[1]),
    case("reverse", [X], X[::-1], i=[0]),
    case("concat", [X, Y, np.int32(1)], np.hstack([X, Y]), b=[1]),
    case("stack", [X, Y], np.stack([X, Y], 2), i=[2]),
    case("unstack", [X], list(X.T), i=[1, 4]),
    case("split", [X], np.split(X, 2, 1), i=[2, 1]),
    case("split_v", [X, ints(1, 3)], np.split(X, [1], 1), i=[1]),
    case("tile", [X], np.tile(X, (2, 3)), i=[2, 3]),
    case("slice", [X], X[1:3, 2:], i=[1, 2, 2, -1]),
    case("stridedslice", [X], X[1, :3:2], i=[2, 0, 0, 0, 1, 1, 1, 2, 3, 1, 2]),
    case("pad", [X, ints([1, 0], [0, 2])], np.pad(X, [(1, 0), (0, 2)], "reflect"), i=[1]),
    case("pad", [ROW, ints([1, 2])], np.pad(ROW, (1, 2), constant_values=3), i=[0], t=[3]),
    case("shape_of", [CUBE], ints(2, 3, 4), dtype="int32"),
    case("fill", [ints(2, 3)], np.full((2, 3), 7), t=[7], dtype="int32"),
    case("range", [], np.arange(1, 3, 0.5), t=[1, 3, 0.5], dtype="float32"),
    case("onehot", [ints(2, 0)], np.eye(3)[[2, 0]].T * 4 + 1, i=[0, 3], t=[5, 1]),
    case("gather", [X], X[:, [3, 0]], i=[1, 3, 0]),
    case("gather", [X, ints(2, 2), np.int32(0)], X[[2, 2]]),
    case("gather_nd", [X, ints([0, 1], [2, 3])], X[[0, 2], [1, 3]]),
    case("scatter_add", [X, ints(1, 1), Y[:2]], X + np.outer([0, 1, 0], Y[0] + Y[1]), b=[1]),
    case("unsorted_segment_sum", [ROW, ints(1, 0, 1, 1)], np.bincount([1, 0, 1, 1], ROW, 3), i=[3]),
]
LAYERS = [
    case("mmul", [X, Y], 2 * X.T @ Y, i=[1, 0, 0], t=[2, 0]),
    case("tensordot", [CUBE, X], np.tensordot(CUBE, X, ([2, 1], [1, 0])), i=[2, 2, 1, 2, 1, 0]),
    case("matrix_inverse", [SQUARE], np.linalg.inv(SQUARE)),
    case("xw_plus_b", [SQUARE, X, ROW[None]], SQUARE @ X + ROW),
    case("biasadd", [CUBE, X[:, 0]], CUBE + X[:, :1], b=[1]),
    case("softmax", [X], special.softmax(X, 0), i=[0]),
    case(
        "batchnorm",
        [X, ROW, UNIT[0], Y[0]],
        (X - ROW) / (UNIT[0] + 0.1) ** 0.5 + Y[0],
        i=[0, 1, 1],
        t=[0.1],
    ),
    case("layer_norm", [X, ROW], (X - X.mean(1)[:, None]) / X.std(1)[:, None] * ROW, i=[1], b=[1]),
    case("upsampling3d", [CUBE[None, None]], CUBE[None, None].repeat(2, 2), i=[2, 1, 1, 2, 1]),
    case("upsampling2d", [CUBE[None]], CUBE[None].repeat(2, 3), i=[1, 2, 1]),
    case("huber_loss", [X, np.float32(1), Y], special.huber(0.5, X - Y).sum(), i=[1], t=[0.5]),
    case(
        "softmax_cross_entropy_loss_with_logits",
        [X, UNIT],
        -(UNIT * special.log_softmax(X, 0)).sum(0),
        i=[0],
    ),
    case("mean_sqerr_loss", [X, np.float64(2), Y], 2 * ((X - Y) ** 2).mean(), i=[3]),
]


@pytest.mark.parametrize(
    ("op", "inputs", "expected", "arguments"), [*ELEMENTWISE, *REDUCTIONS, *SHAPES, *LAYERS]
)
def test_matches_numpy(tmp_path, op, inputs, expected, arguments):
    check(tmp_path, op, inputs, expected, arguments)


def in_layout(w, layout):
    """PyTorch's weights in ND4J's layouts."""
    spatial = range(2, w.ndim)
    return w.transpose([(*spatial, 1, 0), range(w.ndim), (0, *spatial, 1)][layout])


@pytest.mark.parametrize("layout", [0, 1, 2])
@pytest.mark.parametrize("channels_last", [0, 1])
@pytest.mark.parametrize(
    ("op", "function", "x", "w"),
    [
        ("conv1d", "conv1d", (2, 3, 9), (4, 3, 2)),
        ("conv2d", "conv2d", (2, 3, 7, 8), (4, 3, 2, 3)),
        ("conv3dnew", "conv3d", (1, 3, 5, 6, 5), (4, 3, 2, 3, 1)),
        ("deconv2d", "conv_transpose2d", (2, 3, 4, 5), (3, 4, 2, 3)),
        ("deconv3d", "conv_transpose3d", (1, 3, 3, 4, 3), (3, 4, 2, 3, 1)),
        ("depthwise_conv2d", "conv2d", (2, 2, 7, 8), (2, 2, 2, 3)),
    ],
)
def test_convolutions_match_pytorch(tmp_path, op, function, x, w, channels_last, layout):
    torch = pytest.importorskip("torch")
    x, w, bias, rank = floats(*x), floats(*w), floats(4), len(x) - 2
    stride, padding, dilation = (2, 1, 2)[:rank], (1, 2, 0)[:rank], (1, 2, 1)[:rank]
    groups = 2 if op == "depthwise_conv2d" else 1
    filters = w.swapaxes(0, 1).reshape(4, 1, 2, 3) if groups == 2 else w
    expected = getattr(torch.nn.functional, function)(
        *map(torch.tensor, (x, filters, bias)), stride, padding, dilation=dilation, groups=groups
    ).numpy()
    if channels_last:
        x, expected = np.moveaxis(x, 1, -1), np.moveaxis(expected, 1, -1)
    i_args = [*w.shape[2:], *stride, *padding, *dilation, 0, channels_last, layout]
    check(tmp_path, op, [x, in_layout(w, layout), bias], expected, {"i": i_args})


@pytest.mark.parametrize(
    ("op", "t_args", "mean", "deviation"),
    [("random_normal", [3, 2], 3, 2), ("randomuniform", [1, 7], 4, 3**0.5)],
)
def test_random_tensors(tmp_path, op, t_args, mean, deviation):
    (values,) = run(tmp_path, op, [ints(100, 400)], 1, {"t": t_args})
    np.testing.assert_allclose([values.mean(), values.std()], [mean, deviation], atol=0.1)


def test_causal_convolution_reads_only_the_past(tmp_path):
    expected = np.convolve(ROW, [3, 0, 2])[None, None, :4]
    inputs = [ROW[None, None], np.float32([2, 3]).reshape(2, 1, 1)]
    check(tmp_path, "conv1d", inputs, expected, {"i": [2, 1, 0, 2, 2, 0]})


@pytest.mark.parametrize("layout", [0, 1, 2])
def test_bidirectional_lstm_matches_pytorch(tmp_path, layout):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    lstm, x, h0, c0 = torch.nn.LSTM(3, 4, bidirectional=True), floats(5, 2, 3), *floats(2, 2, 2, 4)
    with torch.no_grad():
        y, (h, c) = lstm(torch.tensor(x), (torch.tensor(h0), torch.tensor(c0)))
    w, r, bias, other_bias = (
        np.stack([p.detach().numpy().T for p in pair]) for pair in zip(*lstm.all_weights)
    )
    order = [(0, 1, 2), (1, 0, 2), (1, 2, 0)][layout]
    inputs = [x.transpose(order), w, r, bias + other_bias, h0, c0]
    arguments = {"i": [layout, 3, 2, 0, 0], "t": [0], "b": [1, 0, 1, 1, 0, 1, 1, 1]}
    check(tmp_path, "lstmLayer", inputs, [y.numpy().transpose(order), h, c], arguments)


def test_gru_cell(tmp_path):
    x, h, w, wc, b, bc = X, floats(3, 2), floats(6, 4), floats(6, 2), floats(4), floats(2)
    r = special.expit(x @ w[:4, :2] + h @ w[4:, :2] + b[:2])
    u = special.expit(x @ w[:4, 2:] + h @ w[4:, 2:] + b[2:])
    c = np.tanh(x @ wc[:4] + (r * h) @ wc[4:] + bc)
    check(tmp_path, "gruCell", [x, h, w, wc, b, bc], [r, u, c, u * h + (1 - u) * c], {})


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("scaled", [0, 1])
@pytest.mark.parametrize("masks", [[], [[[1, 0, 1, 1], [0, 0, 0, 0]]]], ids=["open", "masked"])
def test_attention(tmp_path, masks, scaled, dtype):
    def attended(q, k, v):
        scores = k.swapaxes(-1, -2) @ q / k.shape[-2] ** (scaled / 2)
        for mask in masks:
            scores += (mask.reshape(2, *[1] * (q.ndim - 3), 4, 1) - 1) * 1e9
        return v @ special.softmax(scores, -2)

    masks = [np.array(mask, dtype) for mask in masks]
    shapes = (2, 3, 5), (2, 3, 4), (2, 6, 4), (2, 2, 3), (2, 2, 3), (2, 3, 6), (6, 7)
    q, k, v, wq, wk, wv, wo = inputs = [floats(*shape).astype(dtype) / 2 for shape in shapes]
    arguments = {"i": [scaled, 0]}
    check(tmp_path, "dot_product_attention", [q, k, v, *masks], attended(q, k, v), arguments)
    heads = attended(wq @ q[:, None], wk @ k[:, None], wv @ v[:, None])
    joined = np.einsum("nhpt,hpo->not", heads, wo.reshape(2, 3, 7))
    check(tmp_path, "multi_head_dot_product_attention", inputs + masks, joined, arguments)


@pytest.mark.parametrize("layout", [0, 1, 2])
def test_separable_convolution(tmp_path, layout):
    x, w, mixing, bias = floats(2, 3, 5, 6), floats(2, 3, 2, 3), floats(4, 6, 1, 1), floats(4)
    windows = np.lib.stride_tricks.sliding_window_view(x, (2, 3), (2, 3))[:, :, ::2]
    expected = np.einsum("nchwij,mcij,ocm->nohw", windows, w, mixing.reshape(4, 3, 2))
    inputs = [x, in_layout(w, layout), in_layout(mixing, layout), bias]
    i_args = [2, 3, 2, 1, 0, 0, 1, 1, 0, 0, layout]
    check(tmp_path, "sconv2d", inputs, expected + bias[:, None, None], {"i": i_args})


@pytest.mark.parametrize(
    ("op", "inputs", "arguments", "message"),
    [
        ("dot_product_attention", [CUBE] * 3, {"i": [1, 1]}, "not all of its i_args"),
        (
            "sconv2d",
            [floats(1, 1, 1, 1)] * 3,
            {"i": [1, 1, 1, 1, 0, 0, 1, 1, 0]},
            "one input channel",
        ),
        ("softmax", [X], {"i": [1, 7]}, r"not all of its i_args \[1, 7\]"),
        ("mmul", [SQUARE, SQUARE], {"t": [1, 1]}, "not all of its t_args"),
        ("softmax", [X, X], {}, "form with 2 inputs"),
        ((1, 7), [X, X], {}, "form with 2 inputs"),
        ("conv2d", [CUBE, CUBE], {"i": [2, 2]}, "needs at least"),
        ("pad", [ROW, ints([1, 1])], {"i": [5]}, "none of"),
        ((10, 39), [X], {"scalar": 1}, "cutoff is 1"),
        ((10, 0), [X], {}, "lacks its scalar"),
        ((17, 0), [X], {}, "bias is corrected"),
    ],
)
def test_what_is_not_understood_is_refused(tmp_path, op, inputs, arguments, message):
    with pytest.raises(samediff.SameDiffError, match=rf"op\.fb, node 'y0'.*{message}"):
        run(tmp_path, op, inputs, 1, arguments)
