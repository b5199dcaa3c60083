"""Reading, writing, grouping and ordering by index."""

import functools

import numpy as np
from ops.harness import case, checks, integers, normal, positive

from samediff.ops.math.sorting import Unique
from samediff.ops.tensors.selection import GatherNd, PutAlongAxis, ScatterNd, TakeAlongAxis

REPEATS = np.array([[3, -5], [0, 3]], np.int32)
LIMITS = np.finfo(np.float32)


def scattered(combine, x, indices, updates):
    y = x.copy()
    for place in np.ndindex(indices.shape):
        y[indices[place]] = combine(y[indices[place]], updates[place])
    return y


def segmented(reduce, empty, x, ids, count=None):
    rows = (x[ids == i] for i in range(ids.max() + 1 if count is None else count))
    return np.array(
        [reduce(r, 0) if len(r) else np.full(r.shape[1:], empty, x.dtype) for r in rows]
    )


def added_at(x, key, updates):
    y = x.copy()
    np.add.at(y, key, updates)
    return y


def largest(x, k):
    order = np.array([sorted(range(len(row)), key=lambda i: -row[i])[:k] for row in x])
    return np.take_along_axis(x, order, 1), order


SCATTERS = {
    "update": lambda old, new: new,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.maximum,
    "min": np.minimum,
}
SEGMENTS = {
    "sum": (np.sum, 0),
    "mean": (np.mean, 0),
    "prod": (np.prod, 1),
    "max": (np.max, 0),
    "min": (np.min, 0),
}
UNSORTED = {
    "sum": (np.sum, 0),
    "mean": (np.mean, 0),
    "prod": (np.prod, 1),
    "sqrt_n": (lambda x, axis: x.sum(axis) / np.sqrt(len(x)), 0),
    "max": (np.max, 0),
    "min": (np.min, 0),
}

CASES = [
    case(
        "take_along_axis",
        [normal(3, 5), integers(-5, 5, 3, 2), 1],
        np.take_along_axis,
        id="base.take_along_axis",
    ),
    case(
        "take_along_axis",
        [normal(3, 4, 1), integers(0, 3, 5, 1, 2), 0],
        np.take_along_axis,
        symbolic=False,
        id="take_along_axis-broadcast",
    ),
    case("gather", [normal(3, 5, 2), integers(-5, 5, 2, 4), 1], np.take),
    case("math.embedding_lookup", [normal(5, 3), integers(0, 5, 2, 4)], lambda x, i: x[i]),
    case("gather_nd", [normal(3, 4, 2), integers(-3, 3, 5, 2)], lambda x, i: x[*i.T]),
    case(
        GatherNd(1),
        [normal(2, 4, 3), integers(0, 4, 2, 5, 1)],
        lambda x, i: np.take_along_axis(x, i, 1),
        id="gather_nd-batch",
    ),
    case(
        ScatterNd("add"),
        [normal(3, 2, 4), integers(-2, 2, 7, 2), normal(7, 4)],
        lambda x, i, u: added_at(x, tuple(i.T), u),
    ),
    case(
        TakeAlongAxis(),
        [normal(3, 5), integers(-5, 5, 3, 7)],
        lambda x, i: np.take_along_axis(x, i, 1),
    ),
    case(
        TakeAlongAxis(0),
        [normal(3, 5), integers(-3, 3, 4, 2)],
        lambda x, i: np.take_along_axis(x[:, :2], i, 0),
        id="take_along_axis-narrower",
    ),
    case(
        PutAlongAxis(0, "add"),
        [normal(3, 5), integers(-3, 3, 4, 5), normal(4, 5)],
        lambda x, i, u: added_at(x, (i, np.arange(5)), u),
    ),
    *(
        case(
            f"scatter_{name}",
            [positive(5, 3), REPEATS, positive(2, 2, 3)],
            functools.partial(scattered, combine),
        )
        for name, combine in SCATTERS.items()
    ),
    *(
        case(
            f"segment_{name}",
            [normal(6, 2), np.array([0, 0, 1, 3, 3, 3])],
            functools.partial(segmented, *rule),
        )
        for name, rule in SEGMENTS.items()
    ),
    *(
        case(
            f"unsorted_segment_{name}",
            [normal(2, 3, 2), np.int32([[2, 0, -1], [2, 1, 2]]), 3],
            functools.partial(segmented, *rule),
        )
        for name, rule in UNSORTED.items()
    ),
    case(
        "unsorted_segment_max",
        [np.float32([-np.inf, 1]), np.array([0, 2]), np.array(3)],
        lambda *_: np.float32([-np.inf, LIMITS.min, 1]),
        derivatives=0,
        id="unsorted_segment_max-empty",
    ),
    case(
        "dynamic_partition",
        [normal(2, 3, 2), np.array([[2, 0, 0], [2, 0, 2]]), 3],
        lambda x, p, n: [x[p == i] for i in range(n)],
    ),
    case(
        "dynamic_stitch",
        [[np.array([4, 0]), np.array(1), np.array([0])], [normal(2, 3), normal(3), normal(1, 3)]],
        lambda _, xs: np.array([xs[2][0], xs[1], np.zeros(3), np.zeros(3), xs[0][0]]),
    ),
    case("invert_permutation", [np.int32([3, 4, 0, 2, 1])], lambda x: np.int32([2, 4, 3, 0, 1])),
    case("sort", [normal(5, 3), 0], np.sort),
    case(
        "argsort", [np.float32([2, np.nan, 1, 2])], lambda x: np.array([2, 0, 3, 1]), derivatives=0
    ),
    case("top_k", [normal(3, 7), np.array(4)], largest),
    case("top_k", [integers(0, 3, 3, 7), 4], largest, id="top_k-ties"),
    case(Unique(), [integers(0, 5, 11)], lambda x: np.unique(x, True, True, True)),
    case(
        Unique(1),
        [integers(0, 2, 2, 9)],
        lambda x: np.unique(x, True, True, True, 1),
        id="unique-axis",
    ),
    case(
        Unique(ordered=False),
        [np.array(["b", "a", "b", "c"], object)],
        lambda x: (x[[0, 1, 3]], np.array([0, 1, 3]), np.array([0, 1, 0, 2]), np.array([2, 1, 1])),
        id="unique-strings-unordered",
    ),
    case(
        "math.list_diff",
        [np.array([5, 1, 2, 5, 3]), np.array([3, 1])],
        lambda *_: (np.array([5, 2, 5]), np.array([0, 2, 3])),
    ),
]
TestCases = checks(CASES)
