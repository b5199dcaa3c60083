"""Seeded random graphs, on which the compiler must agree with the reference back end."""

import numpy as np

import samediff
from samediff.ops.convolution import Convolution, ConvolutionTranspose
from samediff.ops.gathering import Gather, Scatter
from samediff.ops.padding import PadConstant
from samediff.ops.pooling import AveragePool, MaxPool
from samediff.ops.reductions import CumSum
from samediff.ops.slicing import concat
from samediff.ops.upsampling import repeat_elements

SIZES = [1, 1, 2, 3, 4, 5, 7, 8, 13, 16, 17, 37]
MOST_ELEMENTS = 40_000


class RandomGraph:
    """Each value is built twice: in the graph, and eagerly, which tells its actual shape."""

    def __init__(self, seed, backend, **options):
        self.rng = np.random.default_rng(seed)
        self.graph = samediff.SameDiff(backend=backend, **options)
        self.dtype = self.pick([np.float32, np.float64])
        self.feeds, self.sources, self.shapes = {}, [], {}
        shape = [self.pick(SIZES) for _ in range(self.rng.integers(1, 5))]
        if self.chance(0.05):
            shape[self.rng.integers(len(shape))] = 0
        self.values = [self.source(shape[-3:] if np.prod(shape) > MOST_ELEMENTS else shape)]
        for _ in range(self.rng.integers(2, 10)):
            self.grow()
        self.outputs = list(dict.fromkeys([self.values[-1], self.pick(self.values)]))

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, probability):
        return self.rng.random() < probability

    def source(self, shape, array=None):
        if array is None:
            array = self.rng.standard_normal(shape).astype(self.dtype)
        name = f"x{len(self.graph.variables)}"
        if self.chance(0.3):
            x = self.graph.constant(name, array)
        else:
            declared = [self.pick([size, size, None, f"n{size}"]) for size in shape]
            x = self.graph.placeholder(name, declared, array.dtype)
            self.feeds[name] = array
        if array.dtype.kind == "f":
            self.sources.append(x)
        self.shapes[x] = tuple(shape)
        return x

    def weights(self, shape):
        array = self.rng.standard_normal(shape) / np.sqrt(max(np.prod(shape[1:]), 1))
        self.sources.append(self.graph.var(None, array.astype(self.dtype)))
        return self.sources[-1]

    def grow(self):
        x = self.values[-1] if self.chance(0.7) else self.pick(self.values)
        move = self.pick([name for name in dir(self) if name.startswith("move_")])
        shape = self.shapes[x]
        if not shape and move not in ("move_unary", "move_binary"):
            return
        y = getattr(self, move)(x, shape)
        if y is not None:
            self.shapes[y] = self.actual_shape(y)
            if np.prod(self.shapes[y]) <= MOST_ELEMENTS:
                self.values.append(y)

    def actual_shape(self, y):
        task = samediff.graph.task.Task((y,))
        values = [self.feeds[x.name] for x in task.inputs]
        return samediff.backends.reference.ReferenceExecutable(task)(values, 0)[0].shape

    def axis(self, shape):
        return int(self.rng.integers(len(shape)))

    def move_unary(self, x, shape):
        nn, math = self.graph.nn, self.graph.math
        smooth = [math.tanh, math.erf, math.sin, nn.sigmoid, nn.gelu, lambda x: x * 0.5 + 1]
        return self.pick([*smooth, lambda x: math.log(x * x + 1), lambda x: (x * x + 1) ** -0.75])(
            x
        )

    def move_binary(self, x, shape):
        same = [y for y in self.values if self.shapes[y] == shape]
        if self.chance(0.5):
            other = self.pick(same)
        else:
            other = self.source(
                [self.pick([1, n]) for n in shape][self.rng.integers(len(shape) + 1) :]
            )
        return self.pick([x.add, x.mul, x.rsub, lambda y: x / (y * y + 1)])(other)

    def move_select(self, x, shape):
        mask = self.source(shape[-1:], self.rng.random(shape[-1:]) < 0.5)
        return self.graph.where(mask, x, self.source(shape))

    def move_permute(self, x, shape):
        return x.permute(self.rng.permutation(len(shape)).tolist())

    def move_reshape(self, x, shape):
        axis, sizes = self.axis(shape), list(x.sizes)
        if shape[axis] % 2 == 0 and len(shape) < 5:
            return x.reshape([*sizes[:axis], sizes[axis] // 2, 2, *sizes[axis + 1 :]])
        if axis == 0:
            return x.reshape(-1)
        return x.reshape([*sizes[: axis - 1], sizes[axis - 1] * sizes[axis], *sizes[axis + 1 :]])

    def move_slice(self, x, shape):
        bounds = [None, None, 1, -1, 2, -3, 100]
        key = (slice(self.pick(bounds[:5]), None, self.pick([1, 1, 2, -1, -2])) for _ in shape[1:])
        return x[(slice(None, self.pick(bounds)), *key)]

    def move_pad(self, x, shape):
        before, after = ([self.pick([0, 0, 1, 3]) for _ in shape] for _ in range(2))
        return PadConstant(self.pick([0.0, 1.5]))(x, before, after)

    def move_concat(self, x, shape):
        axis = self.axis(shape)
        other = self.source([self.pick(SIZES[:6]) if i == axis else n for i, n in enumerate(shape)])
        return concat(self.pick([[x, other], [other, x, x]]), axis)

    def move_repeat(self, x, shape):
        return repeat_elements(x, {self.axis(shape): self.pick([2, 3])})

    def move_reduce(self, x, shape):
        axes = {self.axis(shape) for _ in range(self.rng.integers(1, 3))}
        reduce = x.sum if 0 in shape else self.pick([x.sum, x.mean])
        return reduce(sorted(axes), keepdims=self.chance(0.5))

    def move_normalise(self, x, shape):
        if 0 in shape:
            return None
        if self.chance(0.5):
            return self.graph.nn.softmax(x, axis=self.pick([-1, -1, 0]))
        centred = x - x.mean(-1, keepdims=True)
        return centred / ((centred * centred).mean(-1, keepdims=True) + 1) ** 0.5

    def move_scan(self, x, shape):
        return CumSum(self.chance(0.5), self.chance(0.5), self.axis(shape))(x)

    def move_matmul(self, x, shape):
        columns = self.pick([*SIZES, 70])
        if self.chance(0.5):
            return x @ self.weights((columns, shape[-1])).T
        return x @ self.source([*(self.pick([1, n]) for n in shape[:-2]), shape[-1], columns])

    def move_gather(self, x, shape):
        axis = self.axis(shape)
        if shape[axis] == 0:
            return None
        batch = int(self.rng.integers(axis + 1))
        size = [*shape[:batch], *[self.pick(SIZES[:9])] * self.pick([0, 1, 1])]
        indices = self.source(size, self.rng.integers(-shape[axis], shape[axis], size))
        taken = Gather(axis, batch)(x, indices)
        if self.chance(0.5):
            return taken
        return Scatter(axis, batch, self.pick(["add", "update"]))(x, indices, taken * 0.5)

    def window_properties(self, shape):
        """None unless `shape` is of images that a drawn window fits."""
        if len(shape) < 3 or 0 in shape[1:]:
            return None, None
        rank, channels_last = len(shape) - 2, self.chance(0.5)
        is_plain = self.chance(0.5)
        kernel = [self.pick([3, 3, 1, 5] if is_plain else [1, 2, 3]) for _ in range(rank)]
        strides, dilations = (
            [1 if is_plain else self.pick([1, 2]) for _ in kernel] for _ in range(2)
        )
        pads = [self.pick([0, 1, 2]) for _ in range(2 * rank)]
        spatial = shape[1:-1] if channels_last else shape[2:]
        fits = all(
            n + pads[i] + pads[rank + i] > (kernel[i] - 1) * dilations[i]
            for i, n in enumerate(spatial)
        )
        padding = "explicit" if fits and self.chance(0.7) else "same"
        geometry = {"strides": strides, "dilations": dilations, "pads": pads, "padding": padding}
        return kernel, geometry | {"channels_last": channels_last}

    def move_convolve(self, x, shape):
        kernel, properties = self.window_properties(shape)
        if kernel is None:
            return None
        channels = shape[-1 if properties["channels_last"] else 1]
        groups = self.pick([g for g in (1, 1, 2, channels) if channels % g == 0])
        filters = self.pick([1, 2, 9, 16, 20]) if groups <= 2 else self.pick([1, 1, 2])
        if self.chance(0.2):
            op = ConvolutionTranspose(**properties | {"pads": ()}, groups=groups)
            return op(x, self.weights((channels, filters, *kernel)))
        w = self.weights((filters * groups, channels // groups, *kernel))
        return Convolution(**properties, groups=groups)(x, w, self.weights((filters * groups,)))

    def move_pool(self, x, shape):
        kernel, properties = self.window_properties(shape)
        if kernel is None:
            return None
        if self.chance(0.5):
            return AveragePool(kernel, **properties, ceil_mode=self.chance(0.3))(x)
        # Jitter parts equal taps, between which rounding could choose differently.
        jittered = x + self.source(shape)
        return MaxPool(kernel, **properties | {"padding": "same", "dilations": ()})(jittered)

    def move_branch(self, x, shape):
        condition = self.source((), np.array(self.chance(0.5)))
        other = (lambda: x[1:] * 2) if self.chance(0.3) else (lambda: x + 1)
        return self.graph.if_cond(condition, lambda: self.graph.math.tanh(x), other)

    def move_loop(self, x, shape):
        steps = self.source((), np.array(self.rng.integers(4)))
        w = self.weights((shape[-1], shape[-1]))

        def body(i, h):
            h = self.graph.math.tanh(h @ w) if len(shape) > 1 else h * 0.5
            return i + 1, concat([h, x[:1]]) if grows else h + x

        grows = self.chance(0.3)
        return self.graph.while_loop([0, x], lambda i, h: i < steps, body)[1]


def assert_backends_agree(seed, **options):
    results = []
    for backend in ("reference", "compiled"):
        case = RandomGraph(seed, backend, **options)
        found = case.graph.output(case.feeds, case.outputs)
        rng = np.random.default_rng(seed)
        cotangents = {y: rng.standard_normal(case.shapes[y]) for y in case.outputs}
        gradients = case.graph.calculate_gradients(case.feeds, case.sources, cotangents=cotangents)
        results.append(found | {f"gradient of {name}": g for name, g in gradients.items()})
    tolerance = 1e-4 if case.dtype is np.float32 else 1e-11
    for name, expected in results[0].items():
        slack = tolerance * np.abs(expected).max(initial=1)
        np.testing.assert_allclose(results[1][name], expected, 0, slack, err_msg=name, strict=True)
