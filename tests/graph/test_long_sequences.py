"""A compiled LSTM's cost as its steps grow, in counts that never vary."""

import tracemalloc

import numpy as np
import pytest

from samediff import SameDiff


def lstm_gradient(steps):
    """A graph with a fixed number of steps, its feeds and its gradients."""
    graph = SameDiff(backend="compiled")
    x = graph.placeholder("x", (steps, 2, 8))
    weights = [graph.var(name, shape=(8, 32), init="xavier") for name in "wu"]
    y = graph.rnn.lstm_layer(x, *weights)[0]
    return graph, {x: np.ones(x.shape, "float32")}, graph.grad(y.sum(), weights)


def first_run(steps):
    graph, feeds, gradients = lstm_gradient(steps)
    graph.output(feeds, gradients)


def peak_memory(steps):
    tracemalloc.start()
    first_run(steps)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def plan(steps):
    graph, feeds, gradients = lstm_gradient(steps)
    return graph.explain(feeds, gradients)


@pytest.mark.slow
def test_an_lstm_compiles_to_the_same_kernels_and_its_gradient_is_linear(count_calls):
    short, long = plan(1000), plan(4000)

    assert [k.ops for k in long.kernels] == [k.ops for k in short.kernels]
    assert not long.host_steps
    for cost in ("multiply_adds", "bytes"):
        totals = [sum(getattr(k, cost) or 0 for k in plan.kernels) for plan in (short, long)]
        assert 3.5 * totals[0] < totals[1] < 4.1 * totals[0]
    assert count_calls(first_run, 4000) < 1.1 * count_calls(first_run, 1000)
    assert peak_memory(4000) < 4.5 * peak_memory(1000)
