"""The commands that have no file of tests to themselves, and the errors of all."""

import json
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest
from cli.models import X
from formats.onnx.models import parsed
from training.onnx_models import classifier, run_onnxruntime

import samediff as sd


def test_demo(samediff, tmp_path):
    printed = samediff("demo", "--keep", "models")
    accuracies = [float(x) for x in re.findall(r"([\d.]+)%", printed.out)]
    assert len(accuracies) == 2 and min(accuracies) >= 97
    assert "epoch 1/" not in printed.err  # which is no terminal
    ops = {node.op_type for node in onnx.load(tmp_path / "models/parity.onnx").graph.node}
    assert {"Conv", "LRN", "MaxPool"} <= ops


def test_python_dash_m_gives_help_with_examples():
    command = [sys.executable, "-m", "samediff", "run", "--help"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "samediff run model.onnx --input x=batch.npy" in printed


def test_version(samediff):
    assert re.fullmatch(r"samediff \d+\.\d+\S*\n", samediff("--version").out)


@pytest.mark.parametrize("given", ["x=a.npy", "a.npy", "named.npz", "x=other.npz"])
def test_run_saves_the_outputs(given, samediff):
    np.save("a.npy", X)
    np.savez("named.npz", x=np.asfortranarray(X))
    np.savez_compressed("other.npz", anything=X)
    printed = samediff("run", classifier("m.onnx"), "--input", given, "--save", "out.npz")
    assert "y: float32[4, 6]" in printed.out
    np.testing.assert_allclose(np.load("out.npz")["y"], run_onnxruntime("m.onnx", X), atol=1e-5)


def test_inspect(samediff):
    printed = samediff("inspect", classifier("m.onnx"), "--weights", "--nodes").out
    assert "x  float32[batch, 3, 8, 8]" in printed
    assert "216 parameters in 5 tensors" in printed  # 162 + 6 + 6 + 36 + 6, and no statistics
    assert re.search(r"fc.weight +float32\[6, 6\]", printed)


def test_a_shape_that_is_refused_can_be_vouched_for(samediff):
    text = "(float[1, 4] x) => (y) { y = Softmax <axis = 0> (x) }"
    onnx.save(parsed(text), "m.onnx")
    command = "inspect", "m.onnx", "--shape", "x=batch,4"
    assert "--trust-shapes" in samediff(*command, status=1).err
    assert "[batch, 4]" in samediff(*command, "--trust-shapes").out


def test_convert_there_and_back(samediff):
    samediff("convert", classifier("m.onnx", batch=1), "m.samediff", "--shape", "x=n,3,8,8")
    samediff("convert", "m.samediff", "back.onnx", "--output", "logits", "--shape", "x=n,3,8,8")
    expected = np.concatenate([run_onnxruntime("m.onnx", x[None]) for x in X])
    np.testing.assert_allclose(run_onnxruntime("back.onnx", X), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("inspect missing.onnx", "missing.onnx"),
        ("inspect a.npy", "a.npy"),
        ("run m.onnx", "no value is fed for 'x'"),
        ("run m.onnx -i z=a.npy", "no placeholder is named 'z'"),
        ("run m.onnx -i x=missing.npy", "missing.npy: it cannot be read"),
        ("run m.onnx -i x=m.onnx", "no .npy or .npz file"),
        ("run m.onnx -i x=small.npy", "Add a batch axis"),
        ("run m.onnx -i a.npy -i x=a.npy", "fed twice"),
        ("run m.onnx -i a.npy --save out.txt", "ends in .npz"),
        ("run m.onnx -i a.npy --shape x", "Write it as"),
        ("run m.onnx -i photos/red/empty.jpg", "cannot be read as an image"),
        ("convert m.onnx m.txt", "m.txt"),
        ("finetune m.onnx photos -o nowhere/t.onnx", "Create the folder"),
        ("finetune m.onnx photos/red/more -o t.onnx", "no subfolders with images"),
        ("finetune m.onnx photos/red -o t.onnx", "only the class 'more'"),
        ("finetune m.onnx a.npy -o t.onnx", "needs 'x' and 'labels'"),
        ("finetune m.onnx photos -o t.onnx --size 32", "--shape"),
        ("finetune m.onnx photos -o t.onnx --mean 1,2", "one number or 3"),
        ("finetune m.onnx photos -o t.onnx --std 0", "above 0"),
        ("finetune m.onnx photos -o t.onnx --scores relu", "--scores"),
        ("finetune m.onnx photos -o t.onnx --head norm.bias", "--head"),
        ("evaluate m.onnx photos", "the model has 6"),
    ],
)
def test_errors_are_one_message(command, words, samediff, photos):
    classifier("m.onnx")
    np.save("a.npy", X)
    np.save("small.npy", X[0])
    printed = samediff(*command.split(), status=1)
    assert words in printed.err.splitlines()[-1]
    assert printed.out == ""


@pytest.mark.parametrize(
    ("options", "rows"), [([], 1), (["--shape", "x=7,8"], 7), (["--input", "a.npy"], 3)]
)
def test_bench_runs_at_the_sizes_asked_for(samediff, tmp_path, options, rows):
    graph = sd.SameDiff()
    w = graph.constant("w", np.ones((8, 32), np.float32))
    graph.outputs = [graph.placeholder("x", ("batch", 8)) @ w]
    graph.save("model.onnx")
    np.save("a.npy", np.ones((3, 8), np.float32))
    printed = samediff("bench", "model.onnx", "--runs", 2, "--kernels", "--trace", "t", *options)
    assert "Median of 2 runs" in printed.out and "0 host steps" in printed.out
    assert ("Use --shape" in printed.err) == (not options)
    events = json.loads((tmp_path / "t").read_text())["traceEvents"]
    assert sum(event["args"]["multiply_adds"] for event in events) == rows * 8 * 32


@pytest.mark.parametrize(
    ("declared", "fed"),
    [
        ([("n", 3, "h", "w")], [[1, 3, 64, 64]]),
        ([(1, None)], [[1, 64]]),
        ([("n", "length"), (2, "n", 8)], [[1, 64], [2, 1, 8]]),
        ([(None, None), (2, None, 8)], [[1, 64], [2, 1, 8]]),
        ([(1, 5), (2, None, 8)], [[2, 1, 8]]),
        ([(1, None, 8)], [[1, 64, 8]]),
    ],
)
def test_bench_makes_up_one_example_of_some_length(samediff, declared, fed):
    graph = sd.SameDiff()
    graph.outputs = [-graph.placeholder(f"x{i}", shape) for i, shape in enumerate(declared)]
    graph.save("model.samediff")
    printed = samediff("bench", "model.samediff", "--runs", 1)
    assert re.findall(r" as (\[.*?\])", printed.err) == list(map(str, fed))


def test_bench_asks_for_an_input_that_it_cannot_make_up(samediff):
    graph = sd.SameDiff()
    graph.outputs = [graph.placeholder("x", None) * 2]
    graph.save("model.samediff")
    assert "--input x=FILE" in samediff("bench", "model.samediff", status=1).err


@pytest.mark.parametrize("command", ["bench", "view"])
def test_an_input_named_without_its_suffix_is_not_made_up_as_well(command, samediff):
    graph = sd.SameDiff()
    graph.outputs = [-graph.placeholder("x:0", (None,))]
    graph.save("m.samediff")
    np.save("x.npy", np.ones(3, np.float32))
    printed = samediff(command, "m.samediff", "--input", "x=x.npy").err
    assert "Feeding" not in printed and "Warning" not in printed
