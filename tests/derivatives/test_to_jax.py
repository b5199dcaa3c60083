"""`graph.to_jax()`, judged by the same models written in JAX."""

import subprocess
import sys

import numpy as np
import pytest
from derivatives.models import MODELS, WEIGHTS, X, assert_close

import samediff

jax = pytest.importorskip("jax")


@pytest.mark.parametrize("name", MODELS)
def test_jit_grad_and_vmap_match_jax(name):
    build, formula = MODELS[name]
    function = build().to_jax()

    def results(model):
        step = jax.value_and_grad(lambda w, x: (model(w, x[None]) ** 2).sum(), (0, 1))
        return jax.tree.leaves(jax.jit(jax.vmap(step, (None, 0)))(WEIGHTS[name], X))

    ours = results(lambda w, x: function(x, weights=w))
    theirs = results(lambda w, x: formula(jax.numpy, x, *map(w.get, WEIGHTS[name])))
    for a, b in zip(ours, theirs, strict=True):
        assert_close(a, b)


def test_it_differentiates_twice_with_the_stored_weights():
    build, formula = MODELS["loop"]
    ours, x = build(backend="reference").to_jax(), X[:1, :2]

    def theirs(x):
        return formula(jax.numpy, x, *WEIGHTS["loop"].values())

    assert_close(ours(x), theirs(x))
    assert_close(*(jax.jit(jax.jacrev(jax.jacrev(f)))(x) for f in (ours, theirs)))


def test_the_seed_decides_the_mask_of_both_passes():
    graph = samediff.SameDiff()
    graph.nn.dropout(graph.placeholder("x", (64,)), 0.5, name="y")
    function, x = graph.to_jax("y"), np.ones(64, np.float32)

    @jax.jit
    def both(seed):
        y, back = jax.vjp(lambda x: function(x, training=True, seed=seed), x)
        return y, back(x)[0]

    assert_close(*both(1))
    assert not np.array_equal(both(1)[0], both(2)[0])
    assert_close(function(x), x)


def test_integers_pass_and_bad_feeds_are_refused_while_tracing():
    graph = samediff.SameDiff()
    picked = graph.gather(graph.placeholder("x", (3,)), graph.placeholder("at", (None,), "int64"))
    graph.outputs = [picked, picked.argmax(0)]
    function, x, at = graph.to_jax(), np.float32([1, 5, 2]), np.array([2, 1, 1])

    assert jax.jit(function)(x, at)[1] == 1
    assert_close(jax.grad(lambda x: function(x, at=at)[0].sum())(x), np.float32([0, 2, 1]))
    with pytest.raises(samediff.SameDiffError, match="feed 'x'"):
        jax.jit(function)(x[:2], at)


def test_neither_library_is_imported_before_it_is_asked_for():
    check = (
        "import sys, samediff; samediff.SameDiff(); assert not {'jax', 'torch'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.mark.parametrize("make_key", ["key", "PRNGKey"])
def test_a_key_decides_what_is_drawn(make_key):
    graph = samediff.SameDiff(backend="reference")
    graph.nn.dropout(graph.placeholder("x", (64,)), 0.5, name="y")
    function, ones = graph.to_jax("y"), np.ones(64, "float32")
    first, second = jax.random.split(getattr(jax.random, make_key)(0))
    dropped = jax.jit(lambda key: function(ones, training=True, seed=key))

    assert (dropped(first) == function(ones, training=True, seed=first)).all()
    assert (dropped(first) != dropped(second)).any()


def test_draws_that_jit_would_repeat_need_a_seed():
    graph = samediff.SameDiff(backend="reference")
    x, ones = graph.placeholder("x", (64,)), np.ones(64, "float32")
    dropped, noisy = (
        graph.to_jax([graph.nn.dropout(x, 0.5)]),
        graph.to_jax([graph.random.normal(x)]),
    )

    for function in (noisy, lambda x: dropped(x, training=True)):
        with pytest.raises(samediff.SameDiffError, match="seed="):
            jax.jit(function)(ones)
        gradient = jax.grad(lambda x, function=function: (function(x) ** 2).sum())
        assert (gradient(ones) != gradient(ones)).any()
    assert (jax.jit(dropped)(ones) == 1).all()
