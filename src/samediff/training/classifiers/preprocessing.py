"""Turns pictures, as people keep them, into what a model takes."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from samediff.core.dtypes import Array, is_float
from samediff.core.errors import ArgumentError, FileError, ShapeError
from samediff.graph.graph import Graph
from samediff.graph.variable import SDVariable
from samediff.training.classifiers.input_scaling import white_level
from samediff.training.classifiers.pictures import flattened, read_picture
from samediff.training.settings import is_number

METADATA_KEY = "samediff.preprocessing"

_IMAGENET_SIZE = 224
_CHANNEL_COUNTS = 1, 3, 4


class _Convention(NamedTuple):
    mean: Sequence[float]
    std: Sequence[float]
    is_bgr: bool = False


_UNIT, _SIGNED = _Convention([0], [1]), _Convention([0.5], [0.5])
_BYTES = _Convention([0], [1 / 255])
_IMAGENET = _Convention((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_CAFFE = _Convention((103.939 / 255, 116.779 / 255, 123.68 / 255), [1 / 255], is_bgr=True)
_MNIST = _Convention([0.1307], [0.3081])
# By the number of channels, with the most usual first.
_CONVENTIONS: dict[int, Sequence[_Convention]] = {
    3: (_IMAGENET, _UNIT, _SIGNED, _BYTES, _CAFFE),
    1: (_UNIT, _SIGNED, _MNIST, _BYTES),
}


class Given(NamedTuple):
    """What the user has said about the preprocessing."""

    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    size: Sequence[float] | None = None
    is_bgr: bool | None = None

    def __bool__(self) -> bool:
        return any(value is not None for value in self)


@dataclass(frozen=True)
class Preprocessing:
    """Scale to cover `size`, crop the centre, then (pixel / 255 - mean) / std for each channel.

    `mean` and `std` are in the order in which the model takes the channels.
    """

    size: tuple[int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    channels_last: bool
    rank: int = 4  # of a batch. Grey pictures may go without a channel axis (3), or as rows (2)
    is_bgr: bool = False
    filter: Image.Resampling = Image.Resampling.BILINEAR
    # If the mean and std are a guess: all the usual ones, of which they are the first.
    candidates: tuple[Preprocessing, ...] = field(default=(), compare=False)

    @classmethod
    def of(cls, x: SDVariable, given: Given) -> Preprocessing:
        """What is given; or else what the model records; or else what its graph suggests."""
        shape = [n if isinstance(n, int) else None for n in x.shape or ()]
        rank, shape = len(shape), _with_channels(shape)
        if len(shape) != 4 or not {shape[1], shape[3]} & {1, 3}:
            raise ShapeError(
                f"{x.name!r} is {x.type}, which takes no pictures: those need [N, C, H, W] or "
                "[N, H, W, C] with 1 or 3 channels, or else [N, H, W] or [N, H * H] in grey. "
                "Declare the shape with --shape, or feed arrays."
            )
        channels_last = shape[1] not in (1, 3)
        channels, fixed = (shape[3], shape[1:3]) if channels_last else (shape[1], shape[2:])
        stated = recorded(x.graph) | {k: v for k, v in given._asdict().items() if v is not None}
        sides = _spread("size", stated.get("size", [_IMAGENET_SIZE]), 2)
        if any(side < 1 or side % 1 for side in sides):
            raise ArgumentError(f"the size cannot be {_text(sides)}. Use whole numbers from 1.")
        if given.size and any(n not in (None, side) for n, side in zip(fixed, sides)):
            raise ShapeError(
                f"{x.name!r} is {x.type}, so the size cannot be {_text(sides)}. If the model can "
                "take that, declare it with --shape."
            )
        size = fixed[0] or int(sides[0]), fixed[1] or int(sides[1])
        count, resampling = channels or 1, stated.get("filter", Image.Resampling.BILINEAR)
        plain = cls(size, (0,) * count, (1,) * count, channels_last, rank, filter=resampling)
        settled = {key: stated[key] for key in _Convention._fields if key in stated}
        usual = _CONVENTIONS[count]
        if not is_float(x.dtype):
            usual = (_BYTES,)
        elif not {"mean", "std"} <= settled.keys() and (white := white_level(x, plain.shape)):
            usual = (_BYTES if white == 255 else _UNIT,)
        found = tuple(dict.fromkeys(plain._under(each._replace(**settled)) for each in usual))
        is_guess = len(found) > 1 and not {"mean", "std"} <= settled.keys()
        return replace(found[0], candidates=found if is_guess else ())

    def scaled_as(self, other: Preprocessing) -> Preprocessing:
        """With the mean and std of `other`, if that has as many channels."""
        is_alike = len(other.mean) == len(self.mean)
        return self._under(_Convention(other.mean, other.std, other.is_bgr)) if is_alike else self

    def _under(self, convention: _Convention) -> Preprocessing:
        count = len(self.mean)
        mean, std = _spread("mean", convention.mean, count), _spread("std", convention.std, count)
        if min(std) <= 0:
            raise ArgumentError(f"the std cannot be {_text(std)}. Use numbers above 0.")
        is_bgr = convention.is_bgr and count == 3
        return replace(self, mean=mean, std=std, is_bgr=is_bgr, candidates=())

    @property
    def channel_order(self) -> str:
        return "grey" if len(self.mean) == 1 else "BGR" if self.is_bgr else "RGB"

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one example."""
        if self.rank < 4:
            return self.size if self.rank == 3 else (math.prod(self.size),)
        return (*self.size, len(self.mean)) if self.channels_last else (len(self.mean), *self.size)

    def record_in(self, graph: Graph) -> None:
        record = {
            "size": self.size,
            "crop": "center",
            "filter": self.filter.name.lower(),
            "channel_order": self.channel_order,
            "scale": 1 / 255,
            "mean": self.mean,
            "std": self.std,
            "channels_last": self.channels_last,
        }
        graph.metadata[METADATA_KEY] = json.dumps(record)

    def pictures_in(self, array: Array) -> Array:
        """A batch of uint8 pictures in any layout, as [N, H, W] or [N, H, W, C]."""
        if array.ndim == 3:
            return array
        if array.ndim == 2 and (side := math.isqrt(array.shape[1])) ** 2 == array.shape[1]:
            return array.reshape(-1, side, side)
        views = [array, np.moveaxis(array, 1, -1)] if array.ndim == 4 else []
        views = [view for view in views if view.shape[3] in _CHANNEL_COUNTS]
        if not views:
            raise ShapeError(
                f"{list(array.shape)} holds no pictures: those are [N, H, W], or have 1, 3 or 4 "
                "channels, as [N, C, H, W] or [N, H, W, C]."
            )
        return max(  # of equals the first, which is the model's own layout
            views if self.channels_last else views[::-1],
            key=lambda view: (view.shape[1:3] == self.size, view.shape[3] == len(self.mean)),
        )

    def batch(self, pictures: Iterable[Path | Array]) -> Array:
        """From image files, or from uint8 arrays that are [H, W] or [H, W, C]."""
        return self.values(self.pixels(pictures))

    def pixels(self, pictures: Iterable[Path | Array]) -> Array:
        """The pictures at the model's size, as uint8 [N, H, W, C] in grey or RGB."""
        pixels = np.stack([self._fitted(picture) for picture in pictures])
        return pixels.reshape(len(pixels), *self.size, len(self.mean))

    def values(self, pixels: Array) -> Array:
        """What the model is fed for them."""
        pixels = pixels[..., ::-1] if self.is_bgr else pixels
        # Worked out in float64, so that where it should change nothing, whole numbers stay whole.
        levels = (np.arange(256)[:, None] / 255 - self.mean) / np.array(self.std)
        values = levels.astype(np.float32)[pixels, np.arange(len(self.mean))]
        values = values if self.channels_last else np.moveaxis(values, -1, 1)
        return np.ascontiguousarray(values.reshape(len(values), *self.shape))

    def as_picture(self, example: Array) -> Array:
        """An array in the layout of one example, as [H, W, C]."""
        if self.channels_last:
            return example
        return np.moveaxis(example.reshape(len(self.mean), *self.size), 0, -1)

    def _fitted(self, picture: Path | Array) -> Array:
        if isinstance(picture, np.ndarray):
            is_grey = picture.ndim == 3 and picture.shape[2] == 1
            image = flattened(Image.fromarray(picture[..., 0] if is_grey else picture))
        else:
            image = read_picture(picture, 2 * max(self.size))
        image = image.convert("RGB" if len(self.mean) == 3 else "L")
        return np.asarray(ImageOps.fit(image, self.size[::-1], self.filter))

    def __str__(self) -> str:
        layout = {2: "rows", 3: "NHW"}.get(self.rank, "NHWC" if self.channels_last else "NCHW")
        return (
            f"{self.channel_order}, scaled and centre-cropped to "
            f"{self.size[0]}x{self.size[1]}, (pixel / 255 - mean) / std with mean "
            f"{_text(self.mean)} and std {_text(self.std)}, "
            f"as {layout}"
        )


def recorded(graph: Graph) -> dict[str, Any]:
    """What the metadata says, if anything. A record needs only the size, the mean and the std."""
    if METADATA_KEY not in graph.metadata:
        return {}
    try:
        record = json.loads(graph.metadata[METADATA_KEY])
        found = {name: list(record[name]) for name in ("size", "mean", "std")}
        if (factor := record.get("scale", 1 / 255) * 255) != 1:
            found |= {name: [value / factor for value in found[name]] for name in ("mean", "std")}
        if record.get("crop", "center") != "center":
            raise ValueError(f"only the centre can be cropped, not {record['crop']!r}")
        is_bgr = {"RGB": False, "grey": False, "BGR": True}[record.get("channel_order", "RGB")]
        resampling = Image.Resampling[str(record.get("filter", "bilinear")).upper()]
        return {**found, "is_bgr": is_bgr, "filter": resampling}
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise FileError(f"the model's metadata {METADATA_KEY!r} is damaged: {error!r}.") from None


def holds_pictures(array: Array, x: SDVariable, given: Given) -> bool:
    """Whether an array for this input is pixels that a preprocessing turns into its floats."""
    if array.dtype != np.uint8 or not is_float(x.dtype) or x.shape is None:
        return False
    if len(x.shape) == 4:
        return array.ndim in (3, 4)
    # Bytes of a lower rank may as well be a mask or counts, unless something speaks of pictures.
    is_only = sum(y.is_differentiable and bool(y.consumers) for y in x.graph.inputs) == 1
    is_meant = bool(given or recorded(x.graph))
    return is_only and is_meant and len(x.shape) in (2, 3) and array.ndim in (2, 3, 4)


def _with_channels(shape: list[int | None]) -> list[int | None]:
    """As [N, 1, H, W], if it is the shape of grey pictures without a channel axis."""
    match shape:
        case [batch, int(count)] if math.isqrt(count) ** 2 == count:
            return [batch, 1, math.isqrt(count), math.isqrt(count)]
        case [batch, height, width] if 3 not in shape:  # which would be one picture in colour
            return [batch, 1, height, width]
    return shape


def _spread(name: str, values: Sequence[float], count: int) -> tuple[float, ...]:
    if len(values) not in (1, count) or not all(map(is_number, values)):
        wanted = "one number" if count == 1 else f"one number or {count}"
        raise ArgumentError(f"the {name} needs {wanted}, but is {list(values)}.")
    return tuple(map(float, values)) * (count // len(values))


def _text(values: Sequence[float]) -> str:
    return ",".join(f"{value:g}" for value in values)
