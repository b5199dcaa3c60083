"""Turns pictures, as people keep them, into what a model takes."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from samediff.core.dtypes import Array, is_float
from samediff.core.errors import ArgumentError, FileError, ShapeError
from samediff.graph.graph import Graph, Reference
from samediff.training.settings import is_number

METADATA_KEY = "samediff.preprocessing"

_IMAGENET_MEAN, _IMAGENET_STD, _IMAGENET_SIZE = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), 224
# Pillow's limit on pixels is no OSError, and it reports some damage as SyntaxError or ValueError.
_READING_ERRORS = (OSError, SyntaxError, ValueError, Image.DecompressionBombError)
_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"}
_SUFFIXES |= {".jpe", ".ppm", ".pgm"}
# What each EXIF orientation asks for.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Preprocessing:
    """Scale to cover `size`, crop the centre, then (pixel / 255 - mean) / std for each channel."""

    size: tuple[int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    channels_last: bool
    rank: int = 4  # of a batch. Grey pictures may go without a channel axis (3), or as rows (2)

    @classmethod
    def of(
        cls,
        graph: Graph,
        input_name: Reference,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        size: Sequence[float] | None = None,
    ) -> Preprocessing:
        """What is given; or else what the model records; or else what its input suggests."""
        x = graph[input_name]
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
        defaults: dict[str, Sequence[float]] = {"mean": [0], "std": [1]}
        if not is_float(x.dtype):
            defaults["std"] = [1 / 255]
        elif channels == 3:
            defaults = {"mean": _IMAGENET_MEAN, "std": _IMAGENET_STD}
        defaults |= {"size": [_IMAGENET_SIZE]} | _recorded(graph)
        sides = _spread("size", size or defaults["size"], 2)
        if any(side < 1 or side % 1 for side in sides):
            raise ArgumentError(f"the size cannot be {_text(sides)}. Use whole numbers from 1.")
        if size and any(n not in (None, side) for n, side in zip(fixed, sides)):
            raise ShapeError(
                f"{x.name!r} is {x.type}, so the size cannot be {_text(sides)}. If the model can "
                "take that, declare it with --shape."
            )
        result = cls(
            (fixed[0] or int(sides[0]), fixed[1] or int(sides[1])),
            _spread("mean", mean or defaults["mean"], channels or 1),
            _spread("std", std or defaults["std"], channels or 1),
            channels_last,
            rank,
        )
        if min(result.std) <= 0:
            raise ArgumentError(f"the std cannot be {_text(result.std)}. Use numbers above 0.")
        return result

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one example."""
        if self.rank < 4:
            return self.size if self.rank == 3 else (math.prod(self.size),)
        return (*self.size, len(self.mean)) if self.channels_last else (len(self.mean), *self.size)

    def record_in(self, graph: Graph) -> None:
        record = {key: value for key, value in dataclasses.asdict(self).items() if key != "rank"}
        graph.metadata[METADATA_KEY] = json.dumps(record)

    def batch(self, pictures: Iterable[Path | Array]) -> Array:
        """From image files, or from uint8 arrays that are [H, W] or [H, W, C]."""
        pixels = np.stack([self._pixels(picture) for picture in pictures])
        pixels = pixels.reshape(len(pixels), *self.size, len(self.mean))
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

    def _pixels(self, picture: Path | Array) -> Array:
        if isinstance(picture, np.ndarray):
            is_grey = picture.ndim == 3 and picture.shape[2] == 1
            image = _flattened(Image.fromarray(picture[..., 0] if is_grey else picture))
        else:
            image = read_picture(picture, 2 * max(self.size))
        image = image.convert("RGB" if len(self.mean) == 3 else "L")
        return np.asarray(ImageOps.fit(image, self.size[::-1], Image.Resampling.BILINEAR))

    def __str__(self) -> str:
        layout = {2: "rows", 3: "NHW"}.get(self.rank, "NHWC" if self.channels_last else "NCHW")
        return (
            f"{'RGB' if len(self.mean) == 3 else 'grey'}, scaled and centre-cropped to "
            f"{self.size[0]}x{self.size[1]}, (pixel / 255 - mean) / std with mean "
            f"{_text(self.mean)} and std {_text(self.std)}, "
            f"as {layout}"
        )


def is_picture_file(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def read_picture(path: Path, least_side: int) -> Image.Image:
    """A file's picture as a viewer shows it. It may come smaller, but not below `least_side`."""
    try:
        return _flattened(_decoded(path, least_side))
    except _READING_ERRORS as error:
        reason = getattr(error, "strerror", None) or error
        raise FileError(f"it cannot be read as an image: {reason}.", str(path)) from None


def is_readable(path: Path) -> bool:
    """Whether a file decodes. At its coarsest that is quick, and still finds one cut short."""
    try:
        _decoded(path, 1)
    except _READING_ERRORS:
        return False
    return True


def _decoded(path: Path, least_side: int) -> Image.Image:
    """The picture, upright. A JPEG decodes many times faster at a fraction of its size."""
    with Image.open(path) as image:
        if image.mode == "F" or (image.mode, image.format) == ("I", "TIFF"):
            raise ValueError("its pixels have no set range. Save it with 8 or 16 unsigned bits")
        image.draft(None, (least_side, least_side))
        image.load()
        # ImageOps.exif_transpose also rewrites the other tags, and fails on any that is mistyped.
        try:
            turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
        except _READING_ERRORS:
            turn = None
        return image.copy() if turn is None else image.transpose(turn)


def _flattened(image: Image.Image) -> Image.Image:
    """In 8-bit grey or RGB, laid on white."""
    if image.mode.startswith("I"):  # converting 16 bits would clip them, and not scale
        image = Image.fromarray((np.asarray(image).clip(0, 2**16 - 1) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def _with_channels(shape: list[int | None]) -> list[int | None]:
    """As [N, 1, H, W], if it is the shape of grey pictures without a channel axis."""
    match shape:
        case [batch, int(count)] if math.isqrt(count) ** 2 == count:
            return [batch, 1, math.isqrt(count), math.isqrt(count)]
        case [batch, height, width] if 3 not in shape:  # which would be one picture in colour
            return [batch, 1, height, width]
    return shape


def _recorded(graph: Graph) -> dict[str, Sequence[float]]:
    if METADATA_KEY not in graph.metadata:
        return {}
    try:
        record = json.loads(graph.metadata[METADATA_KEY])
        return {name: list(record[name]) for name in ("size", "mean", "std")}
    except (LookupError, TypeError, ValueError) as error:
        raise FileError(f"the model's metadata {METADATA_KEY!r} is damaged: {error!r}.") from None


def _spread(name: str, values: Sequence[float], count: int) -> tuple[float, ...]:
    if len(values) not in (1, count) or not all(map(is_number, values)):
        wanted = "one number" if count == 1 else f"one number or {count}"
        raise ArgumentError(f"the {name} needs {wanted}, but is {list(values)}.")
    return tuple(map(float, values)) * (count // len(values))


def _text(values: Sequence[float]) -> str:
    return ",".join(f"{value:g}" for value in values)
