"""The ways in which a random graph `g` grows: each makes a new value of `x`, or gives None."""

import importlib
import math
import typing

import numpy as np

from samediff.core.dtypes import BFLOAT16, is_float
from samediff.graph.contract.arguments import properties_of
from samediff.graph.contract.op import input_counts
from samediff.graph.contract.registry import op_class, op_named
from samediff.ops.nn.upsampling import repeat_elements

SIZES = [1, 1, 2, 3, 4, 5, 7, 8, 13, 16, 17, 37]
MOVES = []


def move(weight, least_rank=0):
    def register(function):
        MOVES.extend([(function, least_rank)] * weight)
        return function

    return register


def _ops_in(*modules):
    return [
        value.op_name
        for module in (importlib.import_module(f"samediff.ops.{name}") for name in modules)
        for value in vars(module).values()
        if isinstance(value, type) and value.__module__ == module.__name__
        if "op_name" in vars(value)
    ]


def _drawn(g, name, shape, **properties):
    """The op, with any axes, flags and choices that `properties` leave open drawn at random."""
    hints = typing.get_type_hints(op_class(name))
    for field, *_, required in properties_of(op_class(name)):
        if field in properties:
            continue
        if field == "axis" and shape:
            properties[field] = g.axis(shape)
        elif field == "axes" and shape:
            count = g.rng.integers(1, len(shape) + 1)
            properties[field] = sorted(g.rng.permutation(len(shape))[:count].tolist())
        elif hints[field] is bool:
            properties[field] = g.chance(0.5)
        elif typing.get_origin(hints[field]) is typing.Literal:
            properties[field] = g.pick(typing.get_args(hints[field]))
        elif required and hints[field] in (int, float):
            properties[field] = 2
        elif field == "search":
            properties[field] = op_named(g.pick(["argmax", "argmin"]))
        elif field == "dtype":
            properties[field] = g.pick(["float32", "int32", "uint8", "int64"])
    return op_named(name, **properties)


def _peer(g, x, shape, broadcasts=True):
    """An earlier value like `x`, or a new one."""
    if g.chance(0.4):
        return g.pick([y for y in g.values if (y.dtype, g.shape(y)) == (x.dtype, shape)])
    if broadcasts and g.chance(0.6):
        shape = [g.pick([1, n, n]) for n in shape][g.rng.integers(len(shape) + 1) :]
    return g.source(shape, x.dtype)


def _weights(g, x, shape, terms):
    if not is_float(x.dtype):
        return g.source(shape, x.dtype)
    return g.source(shape, x.dtype, lambda rng, s: rng.standard_normal(s) / max(terms, 1) ** 0.5)


def _indices(g, shape, limit, signed=True):
    def draw(rng, shape, limit):
        return rng.integers(-limit * signed, max(limit, 1), shape)

    return g.source(shape, g.pick(["int32", "int64"]), draw, [limit])


def _flags(g, shape):
    return g.source(shape, bool, lambda rng, shape: rng.random(shape) < 0.6)


def _with(shape, axis, *sizes):
    axis %= len(shape)
    return [*shape[:axis], *sizes, *shape[axis + 1 :]]


def _from_registry(names, broadcasts=True):
    def apply(g, x, shape):
        op = _drawn(g, g.pick(names), shape)
        least, most = input_counts(type(op))
        count = g.pick([least, min(least + 2, most)])
        inputs = [x, *(_peer(g, x, shape, broadcasts) for _ in range(count - 1))]
        return op.outputs(*(inputs[::-1] if broadcasts and g.chance(0.3) else inputs))

    return apply


_ELEMENTWISE = (
    "nn.activations",
    "primitives.arithmetic",
    "math.bits",
    "math.functions",
    "primitives.logic",
    "nn.activation_gradients",
)
move(14)(_from_registry(_ops_in(*_ELEMENTWISE, "primitives.transcendental", "math.trigonometry")))
move(7)(_from_registry(_ops_in("primitives.reductions", "math.statistics")))
move(3)(
    _from_registry(
        _ops_in("math.distances", "nn.losses", "image.colors", "linalg.matrices", "math.sorting"),
        False,
    )
)


@move(8)
def arithmetic(g, x, shape):
    other = g.pick([0, 1, 2, 3]) if g.chance(0.2) else _peer(g, x, shape)
    return g.pick([x.add, x.mul, x.rsub, lambda y: g.graph.math.max(x, y)])(other)


@move(1)
def power(g, x, shape):
    return (x * x + 1) ** -0.75 if g.chance(0.3) else x ** g.pick([0, 1, 2, 3, -1, 0.5, 1.5])


@move(3)
def cast(g, x, shape):
    floats = ["float32", "float32", "float32", "float64", "float16", BFLOAT16]
    return x.cast_to(g.pick([*floats, "int8", "uint8", "int32", "int64", "uint64", "bool"]))


@move(2)
def select(g, x, shape):
    mask = _flags(g, shape[-1:]) if g.chance(0.5) else x > _peer(g, x, shape)
    return g.graph.where(mask, x, _peer(g, x, shape))


@move(2, least_rank=1)
def compute_with_sizes(g, x, shape):
    a, b = x.dim(g.axis(shape)), x.dim(g.axis(shape))
    size = g.pick([a * b - 3, (a + 2) // (b + 1), a % 3, (2 - a) // 2, a // g.graph.literal(2)])
    if g.chance(0.5):
        return x + g.graph.range(shape[-1] if x.shape is None else x.dim(-1)).cast_to(x.dtype)
    return x * (g.graph.literal(0) + size).cast_to(x.dtype)


@move(5, least_rank=2)
def permute(g, x, shape):
    return x.permute(g.rng.permutation(len(shape)).tolist())


@move(5, least_rank=1)
def reshape(g, x, shape):
    axis, sizes, factor = g.axis(shape) % len(shape), list(x.sizes), g.pick([1, 2, 2, 3, 4])
    if shape[axis] % factor == 0 and len(shape) < 5 and g.chance(0.7):
        return x.reshape(
            _with(sizes, axis, *g.pick([[-1, factor], [factor, sizes[axis] // factor]]))
        )
    if axis == 0:
        return x.reshape(g.pick([-1, sizes[::-1], [sizes[0], -1]]))
    return x.reshape([*sizes[: axis - 1], sizes[axis - 1] * sizes[axis], *sizes[axis + 1 :]])


@move(5, least_rank=1)
def slice_(g, x, shape):
    def part():
        if g.chance(0.1):
            return g.pick([0, -1, None])
        start = _indices(g, [], 3) if g.chance(0.1) else g.pick([None, None, None, 1, -3, 2])
        stop = g.pick([None, None, None, None, -1, 100, 5])
        return slice(start, stop, g.pick([1, 1, 1, 2, 3, 5, -1, -2]))

    return x[tuple(part() if g.chance(0.6) else slice(None) for _ in shape)]


@move(4, least_rank=1)
def pad(g, x, shape):
    amounts = [[g.pick([0, 0, 0, 1, 3]) for _ in range(2)] for _ in shape]
    if g.chance(0.3):
        return g.graph.nn.pad(x, amounts, g.pick(["reflect", "symmetric", "edge", "wrap"]))
    before, after = np.transpose(amounts)
    before = _indices(g, [len(shape)], 2) if g.chance(0.15) else before - g.chance(0.1)
    return op_named("pad_constant", fill=g.pick([0.0, -0.0, 2.0]))(x, before, after)


@move(4, least_rank=1)
def join(g, x, shape):
    axis = g.axis(shape)
    if g.chance(0.25):
        return g.graph.stack([x, _peer(g, x, shape, broadcasts=False)], axis)
    other = g.source(_with(shape, axis, g.size(SIZES[:8])), x.dtype)
    return g.graph.concat(g.pick([[x, other], [other, x, x], [x * 2, other]]), axis)


@move(3, least_rank=1)
def repeat(g, x, shape):
    axis, count = g.axis(shape) % len(shape), g.pick([2, 2, 3, 4])
    if g.chance(0.5):
        return repeat_elements(x, {axis: count})
    if g.chance(0.5):
        return g.graph.tile(x, _with([1] * len(shape), axis, count))
    return x.expand_dims(axis).broadcast_to(_with(x.sizes, axis, count, x.dim(axis)))


@move(2, least_rank=1)
def rearrange(g, x, shape):
    name = g.pick(["reverse", "split", "unstack", "depth_to_space", "space_to_depth"])
    return _drawn(g, name, shape).outputs(x)


@move(5, least_rank=1)
def normalise(g, x, shape):
    name = g.pick(["layer_norm", "rms_norm", "group_norm", "instance_norm", "lrn", "softmax"])
    if name in ("layer_norm", "rms_norm") and g.chance(0.7):
        return op_named(name)(x, g.source(shape[-1:], x.dtype))
    given = {"group_norm": {"groups": g.pick([1, 2])}, "lrn": {"depth": 2, "alpha": 0.5}}
    return _drawn(g, name, shape, **given.get(name, {}))(x)


@move(8, least_rank=1)
def multiply_matrices(g, x, shape):
    columns, terms = g.size([*SIZES, 32, 70, 131]), shape[-1]
    if g.chance(0.3):
        return x @ _weights(g, x, [columns, terms], terms).T
    batch = [g.pick([1, n]) for n in shape[:-2]] * g.chance(0.5)
    if len(shape) > 1 and g.chance(0.3):
        return _weights(g, x, [*batch, columns, shape[-2]], shape[-2]) @ x
    y = x @ _weights(g, x, [*batch, terms, columns], terms)
    return y + g.source([columns] if y.shape else [], x.dtype) if g.chance(0.3) else y


@move(1, least_rank=2)
def einsum(g, x, shape):
    letters = "abcdefgh"[: len(shape)]
    sizes = dict(zip(letters, shape)) | {"z": g.size()}
    other = [a for a in g.rng.permutation(list(sizes)) if g.chance(0.6)]
    result = [a for a in g.rng.permutation(sorted({*letters, *other})) if g.chance(0.6)]
    w = _weights(g, x, [sizes[a] for a in other], 8)
    return g.graph.einsum(f"{letters},{''.join(other)}->{''.join(result)}", [x, w])


@move(3, least_rank=2)
def attend(g, x, shape):
    *batch, queries, width = shape
    length = g.size(SIZES if g.chance(0.3) else [13, 16, 17, 37, 70])
    keys, values = (g.source([*batch, length, n], x.dtype) for n in (width, g.size()))
    if g.chance(0.3):
        keys, values, length = x, x, queries
    if g.chance(0.5):
        mask = _flags(g, [g.pick([1, queries]), length]) if g.chance(0.4) else None
        return g.graph.nn.attention(x, keys, values, mask, causal=g.chance(0.3))
    scores = g.graph.mmul(x, keys, transpose_b=True) * 0.25
    scores = scores + g.source([length], x.dtype) if g.chance(0.5) else scores
    shares = g.graph.nn.softmax(scores)
    if g.chance(0.2):
        shares = g.graph.nn.dropout(shares, 0.3, training=True, seed=1)
    return shares @ values


@move(4, least_rank=1)
def gather(g, x, shape):
    axis = g.axis(shape) % len(shape)
    batch = int(g.rng.integers(axis + 1)) * g.chance(0.4)
    indices = _indices(g, shape[:batch] + [g.size(SIZES[:10])] * g.pick([0, 1, 1]), shape[axis])
    taken = op_named("gather", axis=axis, batch_axes=batch)(x, indices)
    if g.chance(0.6):
        return taken
    return _drawn(g, "scatter", shape, axis=axis, batch_axes=batch)(x, indices, taken * 2)


@move(2, least_rank=1)
def pick_elements(g, x, shape):
    axis, kind = g.axis(shape), g.rng.integers(6)
    if kind == 0:
        return x[_flags(g, shape[:1])]
    if kind == 1:
        return g.graph.unsorted_segment_sum(x, _indices(g, shape[:1], 3, signed=False), 3)
    if kind == 5:
        labels = _indices(g, shape[:-1], shape[-1], signed=False)
        return g.graph.loss.sparse_softmax_cross_entropy(x, labels)
    if kind == 2:
        return g.graph.one_hot(g.graph.argmax(x, axis), 5, dtype=x.dtype)
    indices = _indices(g, _with(shape, axis, g.size(SIZES[:8])), shape[axis])
    taken = op_named("take_along_axis", axis=axis)(x, indices)
    return taken if kind == 3 else _drawn(g, "put_along_axis", shape, axis=axis)(x, indices, -taken)


def _windows(g, shape):
    """A kernel, and the properties that place it on images of this shape."""
    rank, is_plain = len(shape) - 2, g.chance(0.55)
    if is_plain and g.chance(0.7):
        kernel = [g.pick([3, 3, 3, 3, 1, 2, 4, 5] if rank < 3 else [3, 3, 2])] * rank
    else:
        kernel = [g.pick([1, 2, 3, 3, 5] if rank < 3 else [1, 2, 3]) for _ in range(rank)]
    steps = [[1 if is_plain else g.pick(n) for _ in kernel] for n in ([1, 2, 2, 3], [1, 1, 2])]
    pads = [g.pick([0, 1, 1, 2]) for _ in range(2 * rank)]
    return kernel, {
        **dict(zip(["strides", "dilations"], steps)),
        **g.pick([{"padding": "same"}, {"padding": "explicit", "pads": pads}]),
        "channels_last": (shape[-1] > shape[1]) != g.chance(0.15),
    }


@move(8, least_rank=3)
def convolve(g, x, shape):
    kernel, properties = _windows(g, shape)
    channels = int(shape[-1 if properties["channels_last"] else 1])
    groups = g.pick([n for n in (1, 1, 1, 2, channels or 1, channels or 1) if channels % n == 0])
    filters = (
        g.pick([1, 3, 8, 9, 16, 16, 17, 19, 24, 32, 40]) if groups <= 2 else g.pick([1, 1, 1, 2])
    )
    if channels % (members := g.pick([2, 4, 8])) == 0 < channels and g.chance(0.4):
        groups, filters = channels // members, members
    elif channels >= 8 and g.chance(0.2):
        groups, filters = 1, g.pick([2, 3, 4])
    terms = channels // groups * math.prod(kernel)
    if len(shape) > 5 or math.prod(shape) * filters * math.prod(kernel) > 2e7:
        return None
    if g.chance(0.15):
        op = op_named("convolution_transpose", **properties, groups=groups)
        return op(x, _weights(g, x, [channels, filters, *kernel], terms))
    w = _weights(g, x, [filters * groups, channels // groups, *kernel], terms)
    bias = [g.source([filters * groups], x.dtype)] * g.chance(0.5)
    y = op_named("convolution", **properties, groups=groups)(x, w, *bias)
    return g.graph.nn.relu(y) if g.chance(0.2) else y


@move(1, least_rank=3)
def convolve_for_winograd(g, x, shape):
    rank, channels_last = len(shape) - 2, shape[-1] > shape[1]
    channels, filters = int(shape[-1 if channels_last else 1]), g.pick([16, 17, 24, 35])
    kernel = [g.pick([3, 3, 3, 1, 2] + [4, 5] * (rank < 3)) for _ in range(rank)]
    if rank > 3 or math.prod(shape) * filters * math.prod(kernel) > 2e7:
        return None
    groups = 2 if channels == 32 and g.chance(0.5) else 1
    op = op_named(
        "convolution",
        dilations=[g.pick([1, 1, 1, 1, 2]) for _ in kernel],
        groups=groups,
        channels_last=channels_last,
        **g.pick([{"padding": "same"}, {"pads": g.rng.integers(3, size=2 * rank).tolist()}]),
    )
    shape = [filters * groups, channels // groups, *kernel]
    return op(x, _weights(g, x, shape, math.prod(shape[1:])))


def _codes(g, shape, dtype):
    """Often only the ends of the range, where a sum that saturates would show."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    choices = g.pick([range(low, high + 1)] * 2 + [[low, low + 1, high], [high]])
    return g.source(shape, dtype, lambda rng, shape: rng.choice(choices, shape))


@move(5, least_rank=2)
def multiply_codes(g, x, shape):
    """A quantised layer. Its scales are powers of two, so that the reference's floats are exact."""
    dtype, w_dtype = g.pick(["uint8", "uint8", "int8"]), g.pick(["int8", "int8", "uint8"])
    scale, zero = np.float32(g.pick([2**-5, 2**-5, 2**-20])), _codes(g, [], dtype)
    codes = op_named("quantize", dtype=dtype)(x.cast_to("float32"), scale, zero)
    filters, properties = g.pick([2, 8, 16, 17, 24, 35, 70]), None
    if 3 <= len(shape) <= 5 and g.chance(0.8):
        kernel, properties = _windows(g, shape)
        channels = int(shape[-1 if properties["channels_last"] else 1])
        groups = channels if channels and g.chance(0.25) else 1
        filters, properties["groups"] = filters if groups == 1 else groups, groups
        if math.prod(shape) * filters * math.prod(kernel) > 2e7:
            return None
        w = _codes(g, [filters, channels // groups, *kernel], w_dtype)
    else:
        w = _codes(g, [shape[-1], filters], w_dtype)
    w_zero = _codes(g, g.pick([[], [filters]]), w_dtype)
    if g.chance(0.5):
        op = (
            op_named("integer_convolution", **properties)
            if properties
            else op_named("integer_matmul")
        )
        return op(codes, w, zero, w_zero)
    scales = np.full(g.shape(w_zero), 2**-7, np.float32)
    w = op_named("dequantize", axis=0 if properties else 1)(w, scales, w_zero)
    x = op_named("dequantize")(codes, scale, zero)
    return op_named("convolution", **properties)(x, w) if properties else x @ w


@move(6, least_rank=3)
def pool(g, x, shape):
    kernel, properties = _windows(g, shape)
    name = g.pick(["average_pool", "max_pool"] * 3 + ["norm_pool", "max_pool_with_argmax"])
    return _drawn(g, name, shape, kernel=kernel, **properties).outputs(x)


@move(3, least_rank=4)
def take_patches(g, x, shape):
    cnn, kernel = g.graph.cnn, [g.pick([1, 2, 3]) for _ in range(2)]
    placing = {"stride": g.pick([1, 2]), "padding": g.pick([0, 1]), "dilation": g.pick([1, 1, 2])}
    if g.chance(0.3):
        size = [g.pick(SIZES), g.pick(SIZES)]
        return g.graph.image.image_resize(x, size, g.pick(["nearest", "bilinear", "bicubic"]))
    columns = cnn.im2col(x, kernel, **placing)
    return cnn.col2im(columns, list(map(int, shape[2:])), **placing) if g.chance(0.4) else columns


@move(1, least_rank=3)
def recur(g, x, shape):
    width = g.pick([1, 3, 8])
    w, r = (_weights(g, x, [n, 3 * width], n) for n in (shape[-1], width))
    return list(g.graph.rnn.gru(x, g.source([shape[1], width], x.dtype), w, r))


def _inner(g, x, shape):
    """A body of one move, drawn once however often it is traced."""
    seed, (function, least_rank) = g.rng.integers(2**32), g.pick(MOVES)

    def body(h):
        if len(shape) < least_rank:
            return h + x
        g.rng, g.arrays[h] = np.random.default_rng(seed), g.arrays[x]
        values, g.values = g.values, [h]
        try:
            y = function(g, h, shape)
        finally:
            g.values = values
            g.arrays = {v: a for v, a in g.arrays.items() if v is x or v is not h}
        return h if y is None else y[0] if isinstance(y, list | tuple) else y

    return body


@move(3)
def branch(g, x, shape):
    condition = _flags(g, []) if g.chance(0.7) or not shape else g.graph.size(x) > 20
    then, otherwise = (_inner(g, x, shape) if g.chance(0.6) else lambda h: h * 2 for _ in range(2))
    return g.graph.if_cond(condition, lambda: then(x), lambda: otherwise(x))


@move(4)
def loop(g, x, shape):
    steps, kind = _indices(g, [], 4, signed=False), g.rng.integers(6) * bool(shape)
    w = _weights(g, x, shape[-1:] * 2, shape[-1]) if kind == 1 and shape[-1] < 50 else None
    inner = _inner(g, x, shape)

    def body(i, h, other):
        if w is not None:
            return i + 1, h @ w + other, other
        if kind == 2:
            return i + 1, g.graph.concat([h, x[:1]]), other
        if kind == 3:
            return i + 1, g.graph.scatter_add(h, i % 2, other[0]), other
        if kind == 4:
            return i + 1, h + inner(h).sum(), other
        return i + 1, other + h, h

    return g.graph.while_loop([0, x, x * 2], lambda i, *_: i < steps, body)[1:]


@move(1, least_rank=1)
def collect(g, x, shape):
    def body(i, items):
        return i + 1, items.write(i, x[i] * x[0])

    items = g.graph.tensor_array(x.dtype)
    count = g.graph.size_at(x, 0).cast_to("int64")
    return g.graph.while_loop([0, items], lambda i, _: (i < count) & (i < 5), body)[1].stack()
