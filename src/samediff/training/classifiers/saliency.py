"""Which pixels a classifier's answer is sensitive to, and a picture of that."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageFilter

from samediff.core.dtypes import FLOAT32, Array
from samediff.core.errors import GradientError, GraphError, UnknownNameError
from samediff.graph.graph import Graph
from samediff.graph.variable import SDVariable
from samediff.training.classifiers.batch_size import baked_batch_size
from samediff.training.classifiers.head import (
    SQUASHING,
    class_scores,
    logits_behind,
    probabilities,
    recorded_classes,
)
from samediff.training.classifiers.pictures import read_picture
from samediff.training.classifiers.preprocessing import Preprocessing
from samediff.transforms.retyping import convert_data_types

_NOISE = 0.1  # of the input's range: SmoothGrad's authors advise 0.1 to 0.2
_LONGEST_SIDE = 1024
_BLUR = 1 / 90  # of the map's shorter side, so that single pixels merge into regions
_BRIGHTEST = 99.5  # the percentile that gets the last colour, so that no outlier dims the rest
_COLOURS = np.array([(40, 10, 110), (150, 30, 120), (235, 80, 40), (255, 180, 20), (255, 255, 190)])


@dataclass(frozen=True)
class Saliency:
    """`gradients` has the chosen logit's largest absolute gradient among each pixel's channels."""

    gradients: Array
    chosen: int
    classes: list[str]
    probabilities: Array

    def drawn_on(self, picture: Path) -> Image.Image:
        """The upright picture in grey, aglow with the gradients, and dark where it was cropped."""
        photo = read_picture(picture, _LONGEST_SIDE).convert("L")
        photo.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
        height, width = self.gradients.shape
        scale = min(photo.width / width, photo.height / height)
        size = max(round(width * scale), 1), max(round(height * scale), 1)
        left, top = (photo.width - size[0]) // 2, (photo.height - size[1]) // 2
        seen = np.s_[top : top + size[1], left : left + size[0]]

        levels = Image.fromarray((255 * _scaled(self.gradients)).astype(np.uint8))
        levels = levels.resize(size, Image.Resampling.BILINEAR)
        heat = np.asarray(levels.filter(ImageFilter.GaussianBlur(_BLUR * min(size))))
        heat = _scaled(heat - heat.min() if np.ptp(heat) else heat)  # noise leaves a floor
        stops = np.linspace(0, 1, len(_COLOURS))
        colours = np.stack([np.interp(heat, stops, channel) for channel in _COLOURS.T], axis=-1)

        grey, opacity = np.asarray(photo.convert("RGB"), np.float32), 0.9 * heat[..., None]
        pixels = 0.2 * grey
        pixels[seen] = 0.6 * grey[seen] * (1 - opacity) + colours * opacity
        return Image.fromarray(pixels.astype(np.uint8))


def scores_to_explain(graph: Graph, name: str | None) -> SDVariable:
    """As `class_scores`, but also a single score, or scores whose number the file leaves open."""
    found = [graph[name]] if name else [y for y in graph.outputs if y.is_differentiable]
    return found[0] if len(found) == 1 else class_scores(graph, name)


def saliency_of(
    scores: SDVariable,
    x: SDVariable,
    picture: Array,
    preprocessing: Preprocessing,
    others: Mapping[str, Any],
    wanted: str | None = None,
    samples: int = 0,
) -> Saliency:
    """For the class named or numbered `wanted`, or the likeliest. `picture` is a batch of one.

    With `samples`, the magnitudes are averaged over that many noisy copies of the picture. The
    graph gains the gradient's nodes, and an integer input becomes a float.
    """
    copies = baked_batch_size([x]) or 1
    feeds = {**others, x.name: picture.repeat(copies, axis=0)}
    # A probability near 1 has almost no gradient.
    graph, logits = scores.graph, logits_behind(scores, SQUASHING)
    values = graph.output(feeds, [scores, logits])
    found = values[scores.name]
    if sum(size != 1 for size in found.shape) > 1 + (copies > 1) or found.size % copies:
        raise GraphError(
            f"{scores.name!r} is {list(found.shape)}, and so no score for each class. Name the "
            "scores with --scores; `samediff inspect --nodes` lists the tensors."
        )
    if values[logits.name].size != found.size:  # some classes are cut out after the softmax
        logits = scores
    row = found.reshape(copies, -1)[0].astype(np.float64)
    classes = recorded_classes(graph) or []
    if len(classes) != len(row):
        classes = list(map(str, range(len(row))))
    best = int(values[logits.name].reshape(copies, -1)[0].argmax())
    chosen = best if wanted is None else _number_of(wanted, classes)

    if not x.is_differentiable:
        convert_data_types(graph, {x: FLOAT32})
    (gradient,) = graph.grad(logits.reshape(copies, -1)[0, chosen], [x])
    rng, spread = np.random.default_rng(0), _NOISE * np.ptp(picture)
    total = np.zeros(preprocessing.size)
    for _ in range(samples or 1):
        noise = rng.normal(0, spread if samples else 0, picture.shape).astype(np.float32)
        gradients = gradient.eval(feeds | {x.name: (picture + noise).repeat(copies, axis=0)})[0]
        total += np.abs(preprocessing.as_picture(gradients).astype(np.float64)).max(axis=-1)
    if not (np.isfinite(total).all() and total.any()):
        raise GradientError(
            f"the gradient of {logits.name!r} is not finite. Check --mean and --std."
            if total.any()
            else f"the gradient of {logits.name!r} is zero for every pixel, so there is "
            "nothing to show. Check --mean and --std; of an integer model, use the float form."
        )
    gradients = (total / (samples or 1)).astype(np.float32)
    return Saliency(gradients, chosen, classes, probabilities(scores, row[None])[0])


def _number_of(wanted: str, classes: list[str]) -> int:
    if wanted in classes:
        return classes.index(wanted)
    if wanted.isdecimal() and int(wanted) < len(classes):
        return int(wanted)
    raise UnknownNameError.among("class", wanted, classes)


def _scaled(values: Array) -> Array:
    top = np.percentile(values, _BRIGHTEST) or values.max() or 1
    return np.asarray(np.minimum(values / top, 1))
