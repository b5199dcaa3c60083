"""Packed weights are kept on disk only if the user allows it, in private, and are never stale."""

import os
import stat

import numpy as np
import pytest
from backends.support import posix_only

import samediff
from samediff.backends import loaded

rng = np.random.default_rng(0)
X, W, V = (rng.standard_normal((64, 64), dtype=np.float32) for _ in range(3))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SAMEDIFF_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("SAMEDIFF_WEIGHT_CACHE_GB", "1")
    return tmp_path / "weights"


@pytest.fixture
def packings(monkeypatch):
    """Gains an element each time that kernels pack something."""
    calls, preparing = [], loaded.Preparing
    monkeypatch.setattr(loaded, "Preparing", lambda *a: calls.append(None) or preparing(*a))
    return calls


def check(graph, w):
    np.testing.assert_allclose(graph["y"].eval({"x": X}), X @ w, atol=1e-4)


def checked_layer(w):
    graph = samediff.SameDiff()
    graph.placeholder("x", X.shape).mmul(graph.var("w", w), name="y")
    check(graph, w)
    return graph


def test_equal_weights_are_packed_once_and_others_again(folder, packings):
    nearly = W.copy()
    nearly[-1, -1] += 1
    for w, count in ((W, 1), (W, 1), (nearly, 2), (W, 2)):
        checked_layer(w)
        assert len(packings) == count


def test_a_changed_weight_is_packed_again_and_not_kept(folder):
    checked_layer(W)
    (graph := checked_layer(W))["w"].value = V
    check(graph, V)
    checked_layer(W)
    assert len(os.listdir(folder)) == 1


@pytest.mark.parametrize("setting", ["", "0", "1e-6"], ids=["unset", "zero", "too-small"])
def test_nothing_is_kept_without_room_for_it(setting, folder, monkeypatch):
    monkeypatch.setenv("SAMEDIFF_WEIGHT_CACHE_GB", setting)
    checked_layer(W)
    assert not list(folder.glob("*"))


def test_the_entry_that_was_used_longest_ago_makes_room(folder, packings, monkeypatch):
    monkeypatch.setenv("SAMEDIFF_WEIGHT_CACHE_GB", str(2.5 * W.nbytes / 1e9))
    checked_layer(W), checked_layer(V)
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    for w in (W, -V, W):
        checked_layer(w)
    assert (len(packings), len(os.listdir(folder))) == (3, 2)


@posix_only
def test_an_entry_is_private_and_is_ignored_if_it_is_not_or_is_cut_short(folder, packings):
    checked_layer(W)
    (path,) = folder.iterdir()
    assert [stat.S_IMODE(x.stat().st_mode) for x in (folder, path)] == [0o700, 0o600]
    path.chmod(0o620)
    checked_layer(W)
    os.truncate(path, 100)
    checked_layer(W)
    assert len(packings) == 3


@pytest.mark.parametrize("setting", ["4GB", "-1", "nan", "inf"])
def test_a_setting_that_is_no_size_is_refused(setting, folder, monkeypatch):
    monkeypatch.setenv("SAMEDIFF_WEIGHT_CACHE_GB", setting)
    with pytest.raises(samediff.SameDiffError, match="number of gigabytes"):
        checked_layer(W)
