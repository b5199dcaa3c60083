"""A graph that was compiled before needs no pass, and one that only looks like it does."""

import itertools
import math
import os
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import onnx
import pytest
from formats.onnx.models import parsed

import samediff
from samediff.backends import cpu
from samediff.compiler import cache, source
from samediff.graph.contract import registry
from samediff.ops.primitives.shapes import Permute

rng = np.random.default_rng(0)
X, W, V = (rng.standard_normal((20, 20), dtype=np.float32) for _ in range(3))


@pytest.fixture
def built(tmp_path, monkeypatch):
    """Gains an element for each program that the cache did not have."""
    programs, build = [], cpu.build_program
    monkeypatch.setenv("SAMEDIFF_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cpu, "build_program", lambda *a: programs.append(a) or build(*a))
    return programs


def run(build, x=X):
    graph = samediff.SameDiff()
    return build(graph, graph.placeholder("x", ("rows", 20))).eval({"x": x})


def looped(graph, x, steps=3):
    return graph.while_loop([0, x], lambda i, _: i < steps, lambda i, y: (i + 1, y + x))[1]


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        pytest.param(lambda g, x, w: x @ g.constant("w", w), lambda x, w: x @ w, id="packed"),
        pytest.param(
            lambda g, x, w: looped(g, x) @ g.var("w", w), lambda x, w: 4 * x @ w, id="loop"
        ),
        pytest.param(
            lambda g, x, w: x @ g.math.matrix_inverse(g.var("w", w)),
            lambda x, w: x @ np.linalg.inv(w),
            id="host-step",
        ),
    ],
)
def test_a_cached_program_serves_other_weights_and_sizes(build, expected, built):
    for x, w in ((X, W), (X[:7], V)):
        found = run(lambda g, x, w=w: build(g, x, w), x)
        np.testing.assert_allclose(found, expected(x, w), atol=1e-4)
    assert len(built) == 1


def two_weights(graph, x, is_shared):
    w = graph.constant("w", W)
    return x * w + (w if is_shared else graph.constant("v", V))


@pytest.mark.parametrize(
    ("build", "expected", "values"),
    [
        pytest.param(
            lambda g, x, c: x * g.constant("c", c), lambda c: X * c, (2.0, 3.0), id="small"
        ),
        pytest.param(lambda g, x, c: x + g.literal(c), lambda c: X + c, (W, V), id="literal"),
        pytest.param(lambda g, x, c: x.sum(c), X.sum, (0, 1), id="property"),
        pytest.param(looped, lambda c: (c + 1) * X, (2, 3), id="subgraph"),
        pytest.param(two_weights, lambda c: X * W + (W if c else V), (True, False), id="wiring"),
    ],
)
def test_what_lowering_can_see_is_part_of_the_key(build, expected, values, built):
    for c in values:
        np.testing.assert_allclose(run(lambda g, x, c=c: build(g, x, c)), expected(c), atol=1e-5)


@pytest.mark.parametrize(
    ("text", "runs", "programs"),
    [
        pytest.param(
            "(int64[1] a, float[n, 20] x) => (y) { y = ReduceSum <keepdims = 0> (x, a) }",
            [({"x": X, "a": [axis]}, X.sum(axis)) for axis in (0, 1)],
            2,
            id="pinned",
        ),
        pytest.param(
            "(seq(float[n]) x, int64 i) => (y) { y = SequenceAt (x, i) }",
            [({"x": [X[0], W[0, :3]], "i": 1}, W[0, :3])],
            1,
            id="list",
        ),
        pytest.param(
            "(string[n] x) => (y) { y = Equal (x, word) }",
            [({"x": ["a", "b"]}, [False, True])],
            1,
            id="text",
        ),
    ],
)
def test_a_cached_program_takes_odd_inputs(text, runs, programs, built):
    for feeds, expected in runs * 2:
        graph = samediff.load(parsed(text, 20, word=np.array(["b"], object)))
        np.testing.assert_allclose(graph.output(feeds)["y"], expected, atol=1e-5)
    assert len(built) == programs


def test_the_key_is_the_same_whether_equal_ops_are_one_object_or_two(built):
    shared = Permute((1, 0))
    for first, second in ((shared, shared), (Permute((1, 0)), Permute((1, 0)))):
        found = run(lambda g, x, a=first, b=second: b(-a(x)))
        np.testing.assert_array_equal(found, -X)
    assert len(built) == 1


def test_a_cached_program_with_a_pinned_input_is_found_without_lowering(built, monkeypatch):
    model = parsed("(int64[1] a, float[n, 20] x) => (y) { y = ReduceSum <keepdims = 0> (x, a) }")
    samediff.load(model).output({"x": X, "a": [1]})
    monkeypatch.setattr("samediff.compiler.passes.lowering.lower", None)
    found = samediff.load(model).output({"x": X, "a": [1]})["y"]
    np.testing.assert_allclose(found, X.sum(1), atol=1e-5)


def noise(graph, x):
    return x + graph.random.uniform(0, 1, (20, 20)) - graph.random.uniform(0, 1, (20, 20))


def noise_in_a_loop(graph, x):
    return graph.while_loop([0, x], lambda i, _: i < 2, lambda i, y: (i + 1, noise(graph, y)))[1]


@pytest.mark.parametrize("build", [noise, noise_in_a_loop])
def test_a_cached_program_draws_with_the_seeds_of_its_own_graph(build, built):
    graphs, results = [], []
    for seed, backend in itertools.product((1, 2), ("compiled", "reference")):
        np.random.seed(seed)
        graphs.append(graph := samediff.SameDiff(backend=backend))
        results.append(build(graph, graph.placeholder("x", ("rows", 20))).eval({"x": X}))
    np.testing.assert_allclose(results[::2], results[1::2], atol=1e-5)
    assert not np.allclose(results[0], results[2])
    assert len(built) == 1


def test_another_version_of_onnx_may_define_an_op_otherwise(built, monkeypatch):
    for version in ("1", "2"):
        monkeypatch.setattr(onnx, "__version__", version)
        samediff.load(parsed("(float[2] x) => (y) { y = Neg (x) }")).output({"x": [1, 2]})
    assert len(built) == 2


def test_a_process_that_is_older_than_its_source_caches_no_program(built, monkeypatch):
    monkeypatch.setattr(registry, "BEGUN_AT", 0)
    monkeypatch.setattr(cache, "source_digest", source.source_digest.__wrapped__)
    for _ in range(2):
        np.testing.assert_array_equal(run(lambda g, x: -x), -X)
    assert len(built) == 2


def test_the_digest_follows_an_edit_that_keeps_a_files_size_and_date(built, monkeypatch, tmp_path):
    monkeypatch.setattr(source, "_PACKAGE", str(package := tmp_path / "package"))
    monkeypatch.setattr(registry, "BEGUN_AT", math.inf)
    package.mkdir()
    digests = []
    for text in ("a = 1", "a = 2", "a = 1"):
        (package / "module.py").write_text(text)
        os.utime(package / "module.py", (0, 0))
        digests.append(source.source_digest.__wrapped__())
    assert digests[0] == digests[2] != digests[1]


def test_a_warm_start_imports_no_pass_and_no_scipy(tmp_path):
    onnx.save(
        parsed("(float[n, 20] x) => (y) { t = MatMul (x, w) y = Erf (t) }", w=W), tmp_path / "m"
    )
    script = """if True:
        import sys, numpy, samediff
        samediff.load("m").output({"x": numpy.ones((2, 20), "f")})
        print(*sys.modules)
    """
    environment = {**os.environ, "SAMEDIFF_CACHE_DIR": str(tmp_path)}
    cold, warm = (
        subprocess.check_output(
            [sys.executable, "-c", script], cwd=tmp_path, env=environment
        ).split()
        for _ in range(2)
    )
    passes = {b"samediff.compiler.passes.lowering", b"samediff.compiler.cpu.backend"}
    assert passes <= set(cold)
    assert passes.isdisjoint(warm)
    assert b"scipy" not in cold


def deep_model(axis):
    """Enough nodes for its types to be cached. They depend on a small constant, and on data."""
    chain = " ".join(f"t{i + 1} = Neg (t{i})" for i in range(64))
    ends = "y = ReduceSum <keepdims = 0> (t64, a) z = NonZero (y) half = Slice (x, a, a2, a, a2)"
    text = f"(float[n, m] x) => (y, z, half) {{ t0 = Neg (x) {chain} {ends} }}"
    return parsed(text, 20, a=np.array([axis]), a2=np.array([2]))


def test_a_model_that_was_loaded_before_needs_no_inference(built, monkeypatch):
    monkeypatch.setattr(registry, "_overrides", {})  # other tests' ops would turn this cache off
    for _ in range(2):
        for axis in (0, 1):
            graph = samediff.load(deep_model(axis))
            n, m = graph["x"].shape
            assert graph["y"].shape == ((m, n)[axis],)
            assert graph["half"].shape[1 - axis] == (m, n)[axis]
            assert graph["z"].shape[1] not in (n, m)
        monkeypatch.setattr(samediff.SameDiff, "infer_node", None)
    np.testing.assert_allclose(graph.output({"x": X})["y"], -X.sum(1), atol=1e-5)


def test_a_cached_training_step_changes_its_own_graph(built):
    for start in (W, V):
        graph = samediff.SameDiff()
        loss = (graph.var("w", start) * graph.placeholder("x", (20, 20))).sum()
        graph.training_config = samediff.TrainingConfig(loss, updater=samediff.Sgd(0.5))
        graph.fit_batch({"x": X})
        np.testing.assert_allclose(graph["w"].value, start - 0.5 * X, atol=1e-6)
    assert len(built) == 1


@dataclass(frozen=True)
class Doubled(samediff.CompositeOp):
    """Its author may change this code between two runs."""

    op_name = "doubled"

    def decompose(self, x):
        return x * 2


def test_a_program_with_an_op_of_the_users_is_not_cached(built):
    for _ in range(2):
        np.testing.assert_array_equal(run(lambda g, x: Doubled()(x)), 2 * X)
    assert len(built) == 2
