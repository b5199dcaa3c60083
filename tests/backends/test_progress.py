"""A long compilation shows how far it has come, but only on a terminal, and leaves no trace."""

import io
import sys

import numpy as np
import pytest

import samediff
from samediff.core import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


def written_to(stream, monkeypatch, patience):
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", patience)
    monkeypatch.setattr(progress, "_SECONDS_PER_UPDATE", 0)
    with monkeypatch.context() as patch:
        for name in ("stderr", "__stderr__"):
            patch.setattr(sys, name, stream)
        graph = samediff.SameDiff()
        y = graph.placeholder("x", (None,)) * np.random.default_rng().random()  # a new kernel
        y.eval({"x": np.ones(3, "f")})
    return stream.getvalue()


def test_each_stage_is_shown_and_then_wiped(monkeypatch, tmp_path):
    monkeypatch.setenv("SAMEDIFF_CACHE_DIR", str(tmp_path))
    text, visible = written_to(Terminal(), monkeypatch, 0), ""
    for stage in ("simplifying", "choosing kernels", "writing kernels", "machine code"):
        assert stage in text
    for update in text.split("\r"):
        visible = update + visible[len(update) :]
    assert "\n" not in text
    assert not visible.strip()


@pytest.mark.parametrize(
    ("stream", "patience", "setting"),
    [(io.StringIO, 0, "1"), (Terminal, 1000, "1"), (Terminal, 0, "0")],
    ids=["file", "quick", "off"],
)
def test_nothing_is_shown(stream, patience, setting, monkeypatch):
    monkeypatch.setenv("SAMEDIFF_PROGRESS", setting)
    assert written_to(stream(), monkeypatch, patience) == ""
