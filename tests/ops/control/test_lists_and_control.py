"""The ops that hold lists or subgraphs, each in a small program."""

import numpy as np
from ops.harness import case, checks, normal

from samediff.ops.control.lists import (
    AddLists,
    ListLength,
    Pop,
    Push,
    StackList,
    UnstackList,
    empty_list_for,
)


def rotated(graph, x):
    rest, last = Pop()(UnstackList()(x))
    front = Push()(empty_list_for(graph, last.type), last * last)
    return StackList()(front), StackList()(Push()(rest, x[0])), ListLength()(rest)


def added(graph, x, y):
    return StackList()(AddLists()(UnstackList()(x), UnstackList()(y)))


def read_twice(graph, x):
    items = UnstackList()(x)
    return Pop()(items)[1] * Pop()(Pop()(items)[0])[1] + StackList()(items)


def cube(graph, x):
    return graph.while_loop([1, x], lambda i, y: i < 3, lambda i, y: (i + 1, y * x))[1]


def cube_gradient(graph, a):
    power = graph.while_loop([1, a], lambda i, y: i < 2, lambda i, y: (i + 1, y @ a @ a))[1]
    return graph.grad(power.sum(), a)


def cube_gradient_formula(a):
    powers = [np.linalg.matrix_power(a.T, n) for n in range(3)]
    return sum(powers[n] @ np.ones_like(a) @ powers[2 - n] for n in range(3))


def square_or_negate(graph, x):
    return graph.if_cond((x * x).sum() > 0, lambda: x * x, lambda: -x)


CASES = [
    case(
        rotated,
        [normal(3, 2)],
        lambda x: (x[-1:] ** 2, x[[0, 1, 0]], np.int64(2)),
        id="push-and-pop",
    ),
    case(
        added, [normal(2, 3), normal(4, 3)], lambda x, y: y + np.pad(x, [(2, 0), (0, 0)]), id="add"
    ),
    case(read_twice, [normal(3, 2)], lambda x: x[2] * x[1] + x, id="list-read-twice"),
    case(cube, [normal(2, 3)], lambda x: x**3, id="while"),
    case(cube_gradient, [normal(3, 3)], cube_gradient_formula, id="while-gradient"),
    case(square_or_negate, [normal(2, 3)], np.square, id="if"),
    case(
        lambda g, x: g.grad(x.mean() ** 2, x),
        [normal(4)],
        lambda x: 0 * x + x.mean() / 2,
        id="grad",
    ),
]
TestCases = checks(CASES)
