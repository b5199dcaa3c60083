"""Trains a small 3-D U-Net to tell balls from rods in noisy, synthetic volumes.

    python examples/train_unet3d.py

unet3d.onnx and unet3d.png are written to the current folder.
"""

import math

import numpy as np

import samediff
from samediff.ops import Upsampling3d

SIDE, BATCH_SIZE, BATCHES, EPOCHS = 16, 4, 40, 8
CLASSES = ["background", "ball", "rod"]


def batch(rng, count):
    """Each volume has a ball and a rod of the same brightness: only shape tells them apart."""
    labels, grid = np.zeros((count, SIDE, SIDE, SIDE), np.int64), np.indices((SIDE,) * 3).T
    for volume in labels:
        offsets, direction = grid - rng.uniform(3, SIDE - 4, 3), rng.standard_normal(3)
        across = np.cross(offsets, direction / np.linalg.norm(direction))
        volume[np.linalg.norm(across, axis=-1) < 1.4] = 2
        offsets = grid - rng.uniform(3, SIDE - 4, 3)
        volume[np.linalg.norm(offsets, axis=-1) < rng.uniform(2.5, 4)] = 1
    noise = rng.normal(0, 0.2, labels.shape)
    return {"volume": ((labels > 0) + noise).astype(np.float32)[:, None], "labels": labels}


class Stream:
    """New volumes on every pass, made a batch at a time."""

    def __init__(self, rng):
        self.rng = rng

    def __len__(self):
        return BATCHES

    def __iter__(self):
        return (batch(self.rng, BATCH_SIZE) for _ in range(BATCHES))


def unet(graph, rng):
    def convolve(x, channels, side=3):
        shape = (side, side, side, x.shape[1], channels)
        w = rng.standard_normal(shape, np.float32) * math.sqrt(2 / math.prod(shape[:-1]))
        bias = graph.var(None, np.zeros(channels, np.float32))
        return graph.cnn.conv3d(x, graph.var(None, w), bias, padding=side // 2)

    def level(x, channels, depth):
        x = graph.nn.relu(convolve(x, channels))
        if depth:
            coarse = level(graph.cnn.max_pooling3d(x, 2, stride=2), 2 * channels, depth - 1)
            x = graph.concat(
                [x, Upsampling3d(2, 2, 2, True)(convolve(coarse, channels, 1))], axis=1
            )
        return graph.nn.relu(convolve(x, channels))

    volume = graph.placeholder("volume", ("batch", 1, SIDE, SIDE, SIDE))
    return convolve(level(volume, 8, depth=2), len(CLASSES), side=1).rename("logits")


if __name__ == "__main__":
    rng, graph = np.random.default_rng(0), samediff.SameDiff()
    graph.outputs = [logits := unet(graph, rng)]
    labels = graph.placeholder("labels", ("batch", SIDE, SIDE, SIDE), "int64")
    loss = graph.loss.sparse_softmax_cross_entropy(logits.permute(0, 2, 3, 4, 1), labels).mean()
    rate = samediff.RampSchedule(samediff.CosineSchedule(6e-3, EPOCHS * BATCHES), 10)
    graph.training_config = samediff.TrainingConfig(loss, samediff.Adam(rate), clip_norm=1.0)

    held_out = batch(rng, 32)
    history = graph.fit(Stream(rng), EPOCHS, validation=held_out, progress=True)
    history.save_picture("unet3d.png")
    graph.save("unet3d.onnx")

    evaluation = samediff.load("unet3d.onnx").evaluate(held_out)
    for index, name in enumerate(CLASSES):
        print(f"Dice of {name:<12}{evaluation.f1(index):.4f}")
