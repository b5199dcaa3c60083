"""Seeded random graphs, with feeds for them at several sizes."""

import itertools

import numpy as np
from compiler.random_moves import (
    MOVES,
    SIZES,
    attend,
    convolve,
    convolve_for_winograd,
    multiply_codes,
)

import samediff
from samediff.core.dtypes import BFLOAT16, is_float
from samediff.core.sizes import as_symbol
from samediff.graph.evaluation import Run, running
from samediff.graph.graph import sources_of
from samediff.graph.subgraph import Subgraph

MOST_ELEMENTS = 70_000
INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "int32", "uint32", "int64", "uint64"]
TYPES = [*["float32"] * 24, *["float64"] * 5, "float16", "float16", BFLOAT16, *INTEGERS]


class Open(int):
    """A size that other feeds change: freely, or to follow this axis of `x`."""

    def __new__(cls, size, x=None, axis=None):
        self = super().__new__(cls, size)
        self.x, self.axis = x, axis
        return self


class RandomGraph:
    """Each move draws from a seed of its own, so that some can be `skipped` to shrink a graph."""

    MOST_MOVES = 7

    def __init__(self, seed, skipped=()):
        self.rng = np.random.default_rng([seed, 0])
        self.graph = samediff.SameDiff(backend="reference")
        # What each value is on the first feeds, which tells the moves their actual shapes.
        self.arrays, self.recipes = {}, {}
        self.numbers = itertools.count()
        self.is_open = self.chance(0.5)
        self.move_count = self.pick([1, 2, 2, 2, 3, 3, 3, 4, 4, self.MOST_MOVES])
        # Chance alone would seldom bring these moves the shapes that their own generators want.
        layer = self.pick(
            [convolve] * 3 + [convolve_for_winograd, multiply_codes, attend] + [None] * 16
        )
        dtype = np.dtype("float32" if layer and self.chance(0.7) else self.pick(TYPES))
        self.values = [self.source(self.first_shape(layer), dtype, is_fed=True)]
        turn = self.pick([0, 0, 1]) % self.move_count
        for number in range(self.move_count):
            self.rng = np.random.default_rng([seed, 1 + number])
            if number not in skipped:
                self.grow(layer if number == turn else None)
        self.rng = np.random.default_rng([seed, 100])
        extra = [self.pick(self.values)] * self.chance(0.3)
        self.outputs = list(dict.fromkeys([self.values[-1], *extra]))

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, probability):
        return self.rng.random() < probability

    def axis(self, shape):
        """Counted from either end."""
        return int(self.rng.integers(-len(shape), len(shape)))

    def size(self, choices=SIZES):
        size = 0 if self.chance(0.015) else self.pick(choices)
        return Open(size) if self.is_open and self.chance(0.5) else size

    def first_shape(self, layer):
        if layer is attend:
            batch = [self.size([2, 3]), self.pick([4, 5])] if self.chance(0.6) else [self.size([9])]
            return [*batch, self.size([13, 16, 17, 37]), self.pick([2, 4, 5, 8])]
        if layer or self.chance(0.05):
            rank = self.pick([1, 2, 2, 2, 3])
            channels = [16, 17, 24, 32, 37] + [3, 8] * (layer is not convolve_for_winograd)
            sides = [self.size(SIZES[2 : 13 - 2 * rank]) for _ in range(rank)]
            shape = [self.size([1, 2, 3]), *sides]
            shape.insert(self.pick([1, len(shape)]), self.pick(channels))
            return shape
        shape = [self.size() for _ in range(self.pick([0, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5]))]
        if shape and self.chance(0.1):  # long enough to be taken in chunks
            shape = shape[:2]
            shape[self.axis(shape)] = self.size([101, 257, 521, 1031])
        while np.prod(shape) > MOST_ELEMENTS:
            shape.pop(0)
        return shape

    def shape(self, x):
        sizes = enumerate(self.arrays[x].shape)
        return [n if x.shape and isinstance(x.dims[i], int) else Open(n, x, i) for i, n in sizes]

    def source(self, shape, dtype, draw=None, limits=(), is_fed=False):
        """A placeholder or a stored value. `draw(rng, shape, *limits)` gives its elements."""
        draw = draw or (_normal if is_float(np.dtype(dtype)) else _whole)
        array = np.asarray(draw(self.rng, list(map(int, shape)), *limits)).astype(dtype)
        name = f"x{next(self.numbers)}"
        if is_fed or any(isinstance(n, Open) for n in [*shape, *limits]) or self.chance(0.4):
            x = self.graph.placeholder(name, list(map(self.declared, shape)), dtype)
            self.recipes[x] = shape, draw, limits
        elif is_float(array.dtype) and self.chance(0.6):
            x = self.graph.var(name, array)
        else:
            x = self.graph.constant(name, array)
        self.arrays[x] = array
        return x

    def declared(self, size):
        if not isinstance(size, Open):
            return None if self.is_open and self.chance(0.04) else size
        if size.x is None:
            return self.pick([None, f"n{self.rng.integers(10**6)}"])
        symbol = as_symbol(size.x.dims[size.axis]) if size.x.shape else None
        return symbol.name if symbol and symbol.name.startswith("n") and self.chance(0.8) else None

    def grow(self, wanted):
        """A move may not suit the value, as a float's op does not suit an integer."""
        moves = [move for move in MOVES if move[0] is wanted] or MOVES
        any(self.attempt(*self.pick(moves if tries < 3 else MOVES)) for tries in range(20))

    def attempt(self, move, least_rank):
        x = self.values[-1] if self.chance(0.8) else self.pick(self.values)
        if self.arrays[x].ndim < least_rank:
            return False
        try:
            y = move(self, x, self.shape(x))
            if isinstance(y, list | tuple):
                y = self.pick(y) if y else None
            if y is None or evaluate(y, self.arrays).size > MOST_ELEMENTS:
                return False
        except samediff.SameDiffError:
            return False
        self.values.append(y)
        return True

    def gradients(self):
        floats = [y for y in self.outputs if is_float(y.dtype)]
        wrt = [x for x in sources_of(floats) if is_float(x.dtype) and x in self.arrays]
        if not wrt:
            return {}
        terms = [(y * self.source(self.shape(y), y.dtype)).sum().cast_to(float) for y in floats]
        wrt = [x for x in wrt if self.chance(0.7)] or wrt[:1]
        return dict(zip(wrt, self.graph.grad(sum(terms[1:], terms[0]), wrt)))

    def feeds(self):
        return {x.name: self.arrays[x] for x in self.recipes}

    def other_feeds(self):
        """With new values for the open sizes. They may not fit the graph."""
        arrays = {x: x.weight.array for x in self.graph.variables if x.weight}

        def resolved(size):
            if not isinstance(size, Open):
                return size
            if size.x is None:
                return self.pick([0, 1, 1, *(n for n in SIZES if n <= 2 * size + 2), size + 1])
            try:
                return evaluate(size.x, arrays).shape[size.axis]
            except (samediff.SameDiffError, IndexError):
                return int(size)

        for x, (shape, draw, limits) in self.recipes.items():
            array = draw(self.rng, list(map(resolved, shape)), *map(resolved, limits))
            arrays[x] = np.asarray(array).astype(x.dtype)
        return {x.name: arrays[x] for x in self.recipes}


def evaluate(y, arrays):
    """The array of `y`, which joins those that are known."""
    if y not in arrays:
        arrays.update((x, x.weight.array) for x in sources_of([y]) if x.weight)
        with running(Run(0, training=False)):
            (arrays[y],) = Subgraph.between(list(arrays), [y]).evaluate(list(arrays.values()))
    return arrays[y]


def _normal(rng, shape):
    return rng.standard_normal(shape)


def _whole(rng, shape):
    """Small numbers, or those that a cast spreads over all of a type's range."""
    most = rng.choice([3, 9, 200, 2**63 - 1])
    return rng.integers(-most, most, shape)
