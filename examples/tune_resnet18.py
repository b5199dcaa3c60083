"""Tunes a ResNet-18 that was trained on ImageNet to new classes, with `samediff finetune`.

    python examples/tune_resnet18.py [FOLDER [OPTION ...]]

FOLDER has a subfolder of images for each class, and the options go to `samediff finetune`. Without
it, the classes are handwritten digits, 40 of each. Files are written to the current folder.
"""

import importlib.resources
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.numpy import load_file

import samediff
from samediff.cli import main


def resnet18(weights):
    """The hub has this model's weights but no ONNX file, so its graph is written out here."""
    graph = samediff.SameDiff()

    def stored(layer, *names):
        return [graph.constant(f"{layer}.{name}", weights[f"{layer}.{name}"]) for name in names]

    def convolve(x, layer, norm, stride=1):
        (w,) = stored(layer, "weight")
        x = graph.cnn.conv2d(x, w, stride=stride, padding=w.shape[-1] // 2, weights_format="OIYX")
        return graph.nn.batch_norm(
            x, *stored(norm, "running_mean", "running_var", "weight", "bias")
        )

    x = graph.placeholder("image", ("batch", 3, "height", "width"))
    x = graph.nn.relu(convolve(x, "conv1", "bn1", stride=2))
    x = graph.cnn.max_pooling2d(x, 3, stride=2, padding=1)
    for block in (f"layer{stage}.{i}" for stage in range(1, 5) for i in range(2)):
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        y = graph.nn.relu(convolve(x, f"{block}.conv1", f"{block}.bn1", stride))
        if stride > 1:
            x = convolve(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = graph.nn.relu(x + convolve(y, f"{block}.conv2", f"{block}.bn2"))
    w, bias = stored("fc", "weight", "bias")
    graph.outputs = [(x.mean((2, 3)) @ w.T).add(bias, name="logits")]
    return graph


def write_digits(folder, each=40):
    data = np.load(importlib.resources.files("samediff.cli") / "digits" / "digits.npz")
    for digit in range(10):
        (folder / str(digit)).mkdir(parents=True, exist_ok=True)
        for i, pixels in enumerate(data["images"][data["labels"] == digit][::4][:each]):
            Image.fromarray(pixels * 15).save(folder / str(digit) / f"{i}.png")


if __name__ == "__main__":
    arguments = sys.argv[1:]
    if not arguments:
        write_digits(Path("digits"))
        arguments = ["digits", "--size", "64", "--batch-size", "16", "--lr", "5e-4"]
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    resnet18(weights).save("resnet18.onnx")
    main(["finetune", "resnet18.onnx", "-o", "resnet18-tuned.onnx", *arguments])
