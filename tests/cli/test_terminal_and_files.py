"""What every command owes to the terminal, to scripts and to the user's files."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import typer
from PIL import Image
from training.onnx_models import classifier

import samediff as sd
from samediff.cli import app

HOSTILE = "\x1b]0;title\x07[red]x[/]\r\x9b2J\u202e"
PROGRAM = [sys.executable, "-m", "samediff"]


@pytest.mark.parametrize("command", typer.main.get_command(app).commands)
def test_help_has_an_example(command, samediff):
    assert f"Examples:\n    samediff {command}" in samediff(command, "--help").out


def test_the_shell_completes(samediff, monkeypatch):
    monkeypatch.setenv("_SAMEDIFF_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", "samediff convert --gr")
    monkeypatch.setenv("COMP_CWORD", "2")
    assert samediff().out.split() == ["--gradients"]


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("convert m.onnx m.onnx", "would be lost"),
        ("convert m.onnx link.onnx", "would be lost"),
        ("convert m.onnx folder.onnx", "is a folder"),
        ("convert m.onnx nowhere/t.onnx", "Create the folder"),
        ("run m.onnx -i x=a.npy -o a.npy", "would be lost"),
        ("run m.onnx -i a.npy -o a.npy/b.npy", "Create the folder"),
        ("bench m.onnx --trace m.onnx", "would be lost"),
        ("saliency m.onnx a.png -o ./a.png", "would be lost"),
        ("saliency m.onnx a.png -o a.txt", "ends in .png"),
        ("finetune m.onnx a.npy -o m.onnx", "would be lost"),
        ("finetune m.onnx a.npy -o t.onnx --curves nowhere/c.png", "Create the folder"),
    ],
)
def test_a_bad_target_is_refused_before_anything_is_read(command, words, samediff, tmp_path):
    files = [tmp_path / name for name in ("m.onnx", "a.npy", "a.png")]
    for file in files:
        file.write_text("reading this would fail")
    (tmp_path / "link.onnx").symlink_to("m.onnx")
    (tmp_path / "folder.onnx").mkdir()
    assert words in samediff(*command.split(), status=1).err
    assert {file.read_text() for file in files} == {"reading this would fail"}
    assert len(list(tmp_path.iterdir())) == 5


def test_the_data_file_of_a_renamed_model_is_kept(samediff, tmp_path):
    graph = sd.SameDiff()
    graph.outputs = [graph.placeholder("x", (999,)) + graph.constant("w", np.ones(999, "float32"))]
    graph.save("m.onnx", external_data=True)
    (tmp_path / "m.onnx").rename("old.onnx")
    (data := tmp_path / "m.onnx.data").write_bytes(np.full(999, 7, "float32").tobytes())
    before = data.stat().st_ino
    samediff("convert", "old.onnx", "m.onnx")
    assert data.stat().st_ino == before
    assert {sd.load(name)["w"].value.mean() for name in ("old.onnx", "m.onnx")} == {7}


@pytest.mark.parametrize(
    ("command", "status"),
    [
        ("run m.onnx -i a.png", 0),
        ("inspect m.onnx --nodes --weights", 0),
        ("saliency m.onnx a.png -o s.png", 0),
        ("bench m.onnx --runs 1 --kernels", 0),
        ("convert m.onnx g.onnx --gradients", 0),
        ("diff m.onnx other.onnx --backend reference", 1),
        ("run m.onnx", 1),
    ],
)
def test_names_from_a_file_stay_text(command, status, samediff):
    for path, head in (("m.onnx", "gemm"), ("other.onnx", "matmul")):
        graph = sd.load(classifier(path, head=head))
        for x in graph.variables:
            x.rename(HOSTILE + x.name)
        graph.metadata["samediff.classes"] = json.dumps([HOSTILE + str(i) for i in range(6)])
        graph.save(path)
    Image.new("RGB", (8, 8), "red").save("a.png")
    printed = "".join(samediff(*command.split(), status=status))
    assert "[red]x[/]" in printed and printed.replace("\n", "").isprintable()


def test_a_closed_pipe_ends_quietly_and_after_saving(tmp_path):
    np.save(tmp_path / "a.npy", np.ones((1, 3, 8, 8)))
    command = ["run", classifier(tmp_path / "m.onnx"), "-i", "a.npy", "-o", "y.npy"]
    reading, writing = os.pipe()
    os.close(reading)
    ended = subprocess.run(
        [*PROGRAM, *command, "--backend", "reference"],
        stdout=writing,
        stderr=subprocess.PIPE,
        cwd=tmp_path,
    )
    os.close(writing)
    assert (ended.returncode, ended.stderr.split()) == (141, [b"Wrote", b"y.npy"])
    assert np.load(tmp_path / "y.npy").shape == (1, 6)


def test_ctrl_c_ends_quietly_and_keeps_the_older_file(samediff, tmp_path, monkeypatch):
    (tmp_path / "t.onnx").write_text("older")
    classifier("m.onnx")
    monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(signal.SIGINT))
    assert samediff("convert", "m.onnx", "t.onnx", status=130).err.strip() == ""
    assert (tmp_path / "t.onnx").read_text() == "older" and len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_shows_only_at_a_terminal(is_terminal, samediff, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(type(sys.stderr), "isatty", lambda _: is_terminal)
    printed = samediff("convert", classifier("[bold]m.onnx"), "t.onnx")
    assert ("Loading [bold]m.onnx" in printed.err) == is_terminal and printed.out == ""
