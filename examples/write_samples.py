"""Writes the files that the manual's examples read into a new folder, samples/.

    python examples/write_samples.py

model.onnx   a classifier of handwritten digits, from x [batch, 1, 8, 8] through features to logits
data.npz     200 digits that it has not seen, as x and labels; batch.npy has the first 8
photos/      60 more, as pictures in a subfolder for each of three classes; photo.png is another
"""

import contextlib
import importlib.resources
import sys
from pathlib import Path

import numpy as np
from PIL import Image

import samediff

FOLDER = Path("samples")
SEEN, HELD_OUT = slice(1000), slice(1000, 1200)
PICTURED = {"zero": 0, "one": 1, "two": 2}


def write_model(images, digits):
    graph = samediff.SameDiff()

    def layer(name, *shape):
        fans = (np.prod(shape[:-1]), shape[-1])
        weight = graph.var(f"{name}.weight", shape=shape, init="relu", fans=fans)
        return weight, graph.var(f"{name}.bias", shape=shape[-1:])

    x = graph.placeholder("x", ("batch", 1, 8, 8))
    h = graph.nn.relu(graph.cnn.conv2d(x, *layer("conv", 3, 3, 1, 8)), name="maps")
    h = graph.nn.relu(
        graph.nn.linear(h.reshape(-1, 288), *layer("hidden", 288, 32)), name="features"
    )
    logits = graph.nn.linear(h, *layer("classifier", 32, 10), name="logits")
    graph.outputs = [logits]

    labels = graph.placeholder("labels", ("batch",), "int64")
    loss = graph.loss.sparse_softmax_cross_entropy(logits, labels).mean()
    graph.training_config = samediff.TrainingConfig(loss=loss, updater=samediff.Adam(5e-3))
    graph.fit({"x": images, "labels": digits}, epochs=10, progress=False)
    graph.save("model.onnx")


def write_pictures(images, digits):
    for name, digit in PICTURED.items():
        pictures = [Image.fromarray(np.uint8(255 * x[0])) for x in images[digits == digit]]
        Path("photos", name).mkdir(parents=True, exist_ok=True)
        for number, picture in enumerate(pictures[:20]):
            picture.save(f"photos/{name}/{number}.png")
    pictures[20].save("photo.png")


def main():
    if FOLDER.exists():
        sys.exit(f"{FOLDER}/ exists already. Remove it to write the samples again.")
    with np.load(importlib.resources.files("samediff.cli") / "digits" / "digits.npz") as data:
        images, digits = data["images"][:, None] / np.float32(16), data["labels"].astype(np.int64)
    FOLDER.mkdir()
    with contextlib.chdir(FOLDER):
        write_model(images[SEEN], digits[SEEN])
        np.savez("data.npz", x=images[HELD_OUT], labels=digits[HELD_OUT])
        np.save("batch.npy", images[HELD_OUT][:8])
        write_pictures(images[HELD_OUT.stop :], digits[HELD_OUT.stop :])


if __name__ == "__main__":
    main()
