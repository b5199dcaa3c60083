"""`samediff demo`: the whole journey of a model, on handwritten digits."""

from __future__ import annotations

import importlib.resources
import math
import tempfile
import time
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import samediff
from samediff.cli.arguments import Backend, BackendOption, Threads
from samediff.cli.targets import require_target
from samediff.cli.terminal import note, print_table
from samediff.core.dtypes import Array
from samediff.graph.graph import Graph

_HELD_OUT, _BATCH_SIZE, _FEATURES = 360, 32, 64


def demo(
    keep: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Leave the two ONNX files here.")
    ] = None,
    backend: BackendOption = Backend.compiled,
    threads: Threads = None,
) -> None:
    """Train on digits, save, load, and tune for a new task."""
    start, rng = time.perf_counter(), np.random.default_rng(0)
    images, digits = _digits(rng)
    note(f"{len(images):,} handwritten digits (Alpaydin and Kaynak, UCI, CC BY 4.0).")
    with tempfile.TemporaryDirectory() as scratch:
        folder = keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        first, second = folder / "digits.onnx", folder / "parity.onnx"
        for target in (first, second):
            require_target(target)

        note("\n1. Train a convolutional network, with LRN and pooling, to name the digit.")
        graph = samediff.SameDiff(backend=backend.value, threads=threads)
        _train(graph, _head(_features(graph, rng), 10, "digit", rng), images, digits, epochs=12)
        graph.save(first)

        note(f"\n2. Load {first.name}, replace its head, and tune it to tell odd from even.")
        graph = samediff.load(first, backend=backend.value, threads=threads)
        results = [("Which digit?", _accuracy(graph, images, digits), first)]
        graph.make_trainable(["conv*", "hidden*"])
        _train(graph, _head(graph["features"], 2, "parity", rng), images, digits % 2, epochs=5)
        graph.save(second)

        graph = samediff.load(second, backend=backend.value, threads=threads)
        results.append(("Odd or even?", _accuracy(graph, images, digits % 2), second))

    note(f"\nDone in {time.perf_counter() - start:.1f} s.")
    print(f"Held-out accuracy of the saved files, on {_HELD_OUT} digits:")
    print_table(
        (task, f"{share:.1%}", path if keep else path.name) for task, share, path in results
    )


def _digits(rng: np.random.Generator) -> tuple[Array, Array]:
    """Images and labels in random order. The first of them are held out."""
    resource = importlib.resources.files("samediff.cli") / "digits" / "digits.npz"
    with resource.open("rb") as file, np.load(file) as data:
        order = rng.permutation(len(data["labels"]))
        return data["images"][order, None] / np.float32(16), data["labels"][order].astype(np.int64)


def _features(graph: samediff.SameDiff, rng: np.random.Generator) -> samediff.SDVariable:
    x = graph.placeholder("image", shape=("batch", 1, 8, 8))
    for name, before, after in (("conv1", 1, 16), ("conv2", 16, 32)):
        weights = _layer(graph, name, (3, 3, before, after), rng)
        x = graph.nn.relu(graph.cnn.conv2d(x, *weights, padding=1))
    x = graph.cnn.local_response_normalization(x, depth=2, alpha=0.02, beta=0.75, axis=1)
    x = graph.cnn.max_pooling2d(x, 2, stride=2).reshape(-1, 32 * 4 * 4)
    x = graph.nn.linear(x, *_layer(graph, "hidden", (32 * 4 * 4, _FEATURES), rng))
    return graph.nn.relu(x, name="features")


def _head(
    features: samediff.SDVariable, classes: int, name: str, rng: np.random.Generator
) -> samediff.SDVariable:
    weights, bias = _layer(features.graph, name, (_FEATURES, classes), rng)
    return (features @ weights).add(bias, name=name)


def _layer(
    graph: Graph, name: str, shape: tuple[int, ...], rng: np.random.Generator
) -> tuple[samediff.SDVariable, samediff.SDVariable]:
    weights = rng.standard_normal(shape, np.float32) * math.sqrt(2 / math.prod(shape[:-1]))
    bias = np.zeros(shape[-1], np.float32)
    return graph.var(f"{name}.weights", weights), graph.var(f"{name}.bias", bias)


def _train(
    graph: samediff.SameDiff, logits: samediff.SDVariable, images: Array, labels: Array, epochs: int
) -> None:
    data = {"image": images[_HELD_OUT:], "label": labels[_HELD_OUT:]}
    label = graph.placeholder("label", shape=("examples",), dtype="int64")
    loss = graph.loss.sparse_softmax_cross_entropy(logits, label).mean()
    rate = samediff.CosineSchedule(5e-3, epochs * math.ceil(len(data["label"]) / _BATCH_SIZE))
    graph.outputs = [logits]
    graph.training_config = samediff.TrainingConfig(loss=loss, updater=samediff.AdamW(rate))
    graph.fit(data, epochs, _BATCH_SIZE)


def _accuracy(graph: samediff.SameDiff, images: Array, labels: Array) -> float:
    held_out = {"image": images[:_HELD_OUT], "label": labels[:_HELD_OUT]}
    return float(graph.evaluate(held_out).accuracy())
