"""The manual's examples run as they are printed.

A page is one program: its Python blocks and, from its shell blocks, the commands that begin with
`samediff`, in their order. It runs in a folder of sample files, and a warning fails it.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import onnx
import pytest
from formats.nd4j.test_files import java, regression
from formats.onnx.models import ml_node
from formats.onnx.test_trees import CASES as TREES
from formats.onnx.test_trees import rows
from formats.tensorflow.graphs import const, graph_def, node, placeholder, write_saved_model
from onnxruntime.quantization import quantize_dynamic

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.DOTALL | re.MULTILINE)
COMMAND = re.compile(r"^samediff (?:\\\n|.)*", re.MULTILINE)


def program_of(page):
    """Each statement is on the line where the page has it, so that a traceback points there."""
    text, program = page.read_text(encoding="utf-8"), ""
    for block in BLOCK.finditer(text):
        statements = {0: block[2]}
        if block[1] == "sh":
            call = "__import__('subprocess').run({!r}, shell=True, check=True)"
            statements = {line.start(): call.format(line[0]) for line in COMMAND.finditer(block[2])}
        for offset, statement in statements.items():
            line = text.count("\n", 0, block.start(2) + offset)
            program += "\n" * (line - program.count("\n")) + statement
    return program


def run(arguments, folder):
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    command = [sys.executable, "-W", "error", *arguments]
    environment = os.environ | {"PATH": path}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def run_page(page, folder):
    """In a process of its own, since the ops that it defines would stay registered."""
    return run(["-c", f"exec(compile({program_of(page)!r}, {str(page)!r}, 'exec'))"], folder)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """The reader's samples, and stand-ins for files that only other tools write."""
    folder = tmp_path_factory.mktemp("manual") / "samples"
    written = run([ROOT / "examples" / "write_samples.py"], folder.parent)
    assert written.returncode == 0, written.stderr

    weight = np.ones((64, 10), np.float32)
    layers = [placeholder("x"), const("size", [-1, 64]), node("flat", "Reshape", "x", "size")]
    layers += [node("read", "Identity", "w"), node("logits", "MatMul", "flat", "read")]
    (folder / "frozen.pb").write_bytes(graph_def([*layers, const("w", weight)]).SerializeToString())
    signatures = {"serving_default": ({"x": "x:0"}, {"logits": "logits:0"})}
    write_saved_model(folder / "saved_model", layers, {"w": weight}, ["w"], signatures)
    op_type, attributes, _ = TREES["votes"]
    onnx.save(ml_node(op_type, [rows(1)], attributes)[0], folder / "forest.onnx")
    quantize_dynamic(folder / "model.onnx", folder / "model-int8.onnx", ["MatMul"])
    regression(java("Sgd", learningRate=0.1)).save(folder / "model.fb")
    return folder


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.stem, marks=() if page.parent == ROOT else pytest.mark.slow)
        for page in PAGES
        if program_of(page)
    ],
)
def test_examples_run(page, samples, tmp_path):
    for package in re.findall(r"^import (torch|jax)$", program_of(page), re.MULTILINE):
        pytest.importorskip(package)
    result = run_page(page, shutil.copytree(samples, tmp_path / "samples"))
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    "block", ["python\nx = 1\nassert x == 2", "sh\nmake demo\nsamediff inspect \\\n  absent.onnx"]
)
def test_a_broken_example_fails_at_its_line(block, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"# Title\n\n```{block}\n```\n")
    assert 'page.md", line 5' in run_page(page, tmp_path).stderr


def test_the_pictures_are_as_the_ops_draw_them(tmp_path):
    folder = ROOT / "docs" / "illustrated"
    run([folder / "draw.py"], tmp_path).check_returncode()
    drawn, kept = ({x.name: x.read_bytes() for x in f.glob("*.svg")} for f in (tmp_path, folder))
    assert drawn == kept
