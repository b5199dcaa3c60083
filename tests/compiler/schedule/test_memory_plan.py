"""The memory plan, at sizes that it did not know when it was made."""

import itertools

import numpy as np
import pytest

from samediff.compiler.ir.buffers import Buffer
from samediff.compiler.ir.steps import Keep, Move
from samediff.compiler.schedule.memory_plan import plan_memory
from samediff.core.sizes import Substitution, Symbol

N, M = Symbol("n"), Symbol("m")
n, m = N.size, M.size


def floats(*shape):
    return Buffer.row_major(np.dtype("float32"), shape)


@pytest.mark.parametrize("sizes", [(0, 0), (0, 5), (1, 1), (3, 0), (200, 7)])
def test_buffers_that_live_together_lie_apart(sizes):
    shapes = [(n * m,), (8 * n + 1, m), (m, 4 * n + 1), (16 * n * m + 3,), (n, m)]
    shapes += [(n * m + m,), (n + 1, 8 * m + 1)]
    buffers = [floats(*shape, 1024) for shape in shapes]
    plan, actual = plan_memory([Keep(buffers)], (), [N, M]), Substitution(dict(zip([N, M], sizes)))
    assert sum(map(len, plan.arenas.values())) == len(buffers)
    for arena, offsets in plan.arenas.items():
        spans = sorted((actual(start), actual(start + b.bytes)) for b, start in offsets.items())
        assert all(a[1] <= b[0] for a, b in itertools.pairwise(spans))
        assert spans[-1][1] <= actual(arena.bytes)


def test_near_multiples_of_the_batch_take_turns_in_one_memory():
    buffers = floats(n, 65536), floats(64 * n + 1, 1024), floats(16 * n, 4096)
    (arena,) = plan_memory([Keep([buffer]) for buffer in buffers], (), [N]).slots
    assert Substitution({N: 100})(arena.bytes) < 1.02 * 100 * 65536 * 4


@pytest.mark.parametrize("batch", [1, n])
def test_a_network_s_layers_take_turns_around_two_centres(batch):
    layers = [floats(batch, size, 1024) for size in (64, 96, 32, 80, 16, 24)]
    plan = plan_memory([Keep(pair) for pair in itertools.pairwise(layers)], (), [N])
    ((arena, offsets),), actual = plan.arenas.items(), Substitution({N: 1})
    centres = [actual(2 * offsets[x] + x.bytes) // 2 for x in layers]
    assert centres == [(96 + 32) * 4096, 48 * 4096] * 3
    assert actual(arena.bytes) == (96 + 64) * 4096


def test_a_small_state_of_a_loop_never_gets_the_memory_of_a_large_value():
    large, state, following = floats(m, 2048), floats(2048), floats(2048)
    slots = plan_memory([Keep([large]), Move([(state, following)])], (), []).slots
    assert slots[large] not in (slots[state], slots[following])
