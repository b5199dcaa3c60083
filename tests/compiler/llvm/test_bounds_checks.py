"""The checking mode, judged on kernels that are made wrong on purpose."""

import numpy as np
import pytest

import samediff
from samediff.compiler.cpu.gemm import blocked
from samediff.compiler.cpu.kernel import KernelWriter
from samediff.compiler.cpu.loops import scope
from samediff.ops.primitives.gather_scatter import Gather, Scatter
from samediff.ops.primitives.padding import PadConstant

X = np.arange(64, dtype=np.float32)
ORDER = np.random.default_rng(0).permutation(64)


@pytest.fixture(autouse=True)
def checking(monkeypatch, no_cached_programs):
    monkeypatch.setenv("SAMEDIFF_CHECK", "1")


def run(build, x=X):
    graph = samediff.SameDiff()
    return build(graph.placeholder("x", (None, *x.shape[1:]))).rename("y").eval({"x": x})


def run_long_product():
    """A short sum would go to another generator."""
    return run(lambda x: x @ np.ones((1024, 40), "f4"), np.ones((8, 1024), "f4"))


ACCESSES = [
    pytest.param("_load", lambda x: x + 1, X + 1, id="load"),
    pytest.param("_store", lambda x: x + 1, X + 1, id="store"),
    pytest.param("_load", lambda x: x[::-1], X[::-1], id="reversed"),
    pytest.param("_load", lambda x: PadConstant()(x, [3], [13]), np.pad(X, (3, 13)), id="masked"),
    pytest.param("_load", lambda x: Gather()(x, ORDER), X[ORDER], id="gathered"),
    pytest.param("_store", lambda x: Scatter()(x, ORDER, x), X[ORDER.argsort()], id="scattered"),
]


@pytest.mark.parametrize("shift", [-1, 1])
@pytest.mark.parametrize(("access", "build", "expected"), ACCESSES)
def test_an_access_one_element_out_is_caught(access, build, expected, shift, monkeypatch):
    np.testing.assert_array_equal(run(build), expected)
    right = getattr(scope.Scope, access)

    def wrong(scope, memory, *rest):
        return right(scope, memory + shift * (memory.dtype == X.dtype), *rest)

    monkeypatch.setattr(scope.Scope, access, wrong)
    with pytest.raises(AssertionError, match=r"kernel of '.*' \(.*float32\[.*\], which has 256\."):
        run(build)


@pytest.mark.parametrize(("memory", "name"), [("array", "on its stack"), ("scratch", "threads")])
def test_too_little_room_of_a_kernels_own_is_caught(memory, name, monkeypatch):
    right = getattr(KernelWriter, memory)
    monkeypatch.setattr(KernelWriter, memory, lambda k, dtype, count: right(k, dtype, 2))
    with pytest.raises(AssertionError, match=f"the contraction kernel .*{name}"):
        run_long_product()


def test_bounds_follow_an_address_into_another_function(monkeypatch):
    right = blocked.call_micro_kernel

    def wrong(tile, rows, terms, *rest, **options):
        right(tile, rows, terms._replace(a=terms.a + 1), *rest, **options)

    monkeypatch.setattr(blocked, "call_micro_kernel", wrong)
    with pytest.raises(AssertionError, match="touches 4 bytes at byte 32768 of its argument"):
        run_long_product()


@pytest.mark.parametrize("columns", [8, 1024], ids=["slot", "arena"])
def test_memory_that_was_never_written_reads_as_nan(columns, monkeypatch):
    right = KernelWriter.kernel

    def idle(k, spec, items):
        return right(k, spec, 0 if spec.kind == "contraction" else items)

    monkeypatch.setattr(KernelWriter, "kernel", idle)
    assert np.isnan(run(lambda x: (x @ np.ones((8, columns), "f4")).sum(), X.reshape(8, 8)))
    assert np.isnan(run(lambda x: x @ np.ones((8, columns), "f4"), X.reshape(8, 8))).all()
