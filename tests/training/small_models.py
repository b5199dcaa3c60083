"""Graphs and data that the training tests share."""

import numpy as np

import samediff


def regression(backend="reference", dtype="float32", summed=False, dropout=0.0, **config):
    """A two-layer network with a squared error, and its configuration."""
    rng, graph = np.random.default_rng(0), samediff.SameDiff(backend=backend)
    x, y = graph.placeholder("x", ("n", 3), dtype), graph.placeholder("y", ("n", 2), dtype)
    w, b, v = (
        graph.var(name, rng.normal(0, 0.5, shape).astype(dtype))
        for name, shape in (("w", (3, 5)), ("b", (5,)), ("v", (5, 2)))
    )
    hidden = graph.math.tanh(x @ w + b)
    if dropout:
        hidden = graph.nn.dropout(hidden, dropout, seed=0)
    graph.outputs = [hidden.mmul(v, name="out")]
    squares = (graph["out"] - y) * (graph["out"] - y)
    loss = squares.sum(name="loss") if summed else squares.mean(name="loss")
    graph.training_config = samediff.TrainingConfig(loss, loss_is_sum=summed, **config)
    return graph


def examples(count=22, dtype="float32"):
    x = np.random.default_rng(1).standard_normal((count, 3))
    return {"x": x.astype(dtype), "y": np.sin(x[:, :2] + x[:, 1:]).astype(dtype)}


def rows(data, start, stop):
    return {name: array[start:stop] for name, array in data.items()}


def weights(graph):
    return np.concatenate([graph[name].value.ravel() for name in "wbv"])
