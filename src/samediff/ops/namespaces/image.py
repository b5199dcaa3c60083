"""Colour, resizing, cropping and boxes."""

from __future__ import annotations

from typing import Literal

from samediff.graph.contract.calling import Operand
from samediff.graph.seeds import seed_or_drawn
from samediff.ops.image import colors, crop_and_resize, sampling, suppression
from samediff.ops.namespaces.namespace import T
from samediff.ops.namespaces.rearrangements import PatchExtraction


class Image(PatchExtraction[T]):
    """Colour, resizing, cropping and boxes. Channels come last, and components run from 0 to 1."""

    def rgb_to_hsv(self, x: Operand, axis: int = -1, *, name: str | None = None) -> T:
        """Hue, saturation and value. A grey has hue 0."""
        return self._apply(colors.RgbToHsv(axis), x, name=name)

    def hsv_to_rgb(self, x: Operand, axis: int = -1, *, name: str | None = None) -> T:
        """The inverse of `rgb_to_hsv`."""
        return self._apply(colors.HsvToRgb(axis), x, name=name)

    def rgb_to_yiq(self, x: Operand, axis: int = -1, *, name: str | None = None) -> T:
        """Luma and NTSC's two chroma components."""
        return self._apply(colors.RgbToYiq(axis), x, name=name)

    def yiq_to_rgb(self, x: Operand, axis: int = -1, *, name: str | None = None) -> T:
        """The inverse of `rgb_to_yiq`."""
        return self._apply(colors.YiqToRgb(axis), x, name=name)

    def rgb_to_yuv(self, x: Operand, axis: int = -1, *, name: str | None = None) -> T:
        """Luma and PAL's two chroma components."""
        return self._apply(colors.RgbToYuv(axis), x, name=name)

    def yuv_to_rgb(self, x: Operand, axis: int = -1, *, name: str | None = None) -> T:
        """The inverse of `rgb_to_yuv`."""
        return self._apply(colors.YuvToRgb(axis), x, name=name)

    def adjust_hue(
        self, x: Operand, delta: Operand, axis: int = -1, *, name: str | None = None
    ) -> T:
        """Turn the hue of RGB pixels by `delta`, of which 1 is a whole turn."""
        return self._apply(colors.AdjustHue(axis), x, delta, name=name)

    def adjust_saturation(
        self, x: Operand, factor: Operand, axis: int = -1, *, name: str | None = None
    ) -> T:
        """Multiply the saturation of RGB pixels by `factor`, up to full saturation."""
        return self._apply(colors.AdjustSaturation(axis), x, factor, name=name)

    def adjust_contrast(self, x: Operand, factor: Operand, *, name: str | None = None) -> T:
        """Scale by `factor` how far each pixel of [..., H, W, C] is from its channel's mean."""
        return self._apply(colors.AdjustContrast(), x, factor, name=name)

    def image_resize(
        self,
        x: Operand,
        size: Operand,
        method: crop_and_resize.ImageResizeMethod = "bilinear",
        *,
        preserve_aspect_ratio: bool = False,
        antialias: bool = False,
        name: str | None = None,
    ) -> T:
        """Resize [..., H, W, C] to `size` or, with `preserve_aspect_ratio`, to fit inside that.

        `antialias` widens the kernel for shrinking. Integers become float32, but for "nearest".
        """
        op = crop_and_resize.ImageResize(method, preserve_aspect_ratio, antialias)
        return self._apply(op, x, size, name=name)

    def crop_and_resize(
        self,
        x: Operand,
        boxes: Operand,
        box_indices: Operand,
        crop_size: Operand,
        extrapolation: float = 0.0,
        *,
        method: Literal["linear", "nearest"] = "linear",
        name: str | None = None,
    ) -> T:
        """Sample box i, [y1, x1, y2, x2], of image `box_indices[i]`, giving [boxes, *crop_size, C].

        0 and 1 are the centres of the outer pixels, and beyond those lies `extrapolation`.
        """
        op = sampling.CropAndResize(method, extrapolation)
        return self._apply(op, x, boxes, box_indices, crop_size, name=name)

    def random_crop(
        self, x: Operand, shape: Operand, *, seed: int | None = None, name: str | None = None
    ) -> T:
        """A block with one size of `shape` for each axis, from another random place on each run."""
        return self._apply(crop_and_resize.RandomCrop(seed_or_drawn(seed)), x, shape, name=name)

    def non_max_suppression(
        self,
        boxes: Operand,
        scores: Operand,
        max_out_size: Operand,
        iou_threshold: Operand = 0.5,
        score_threshold: Operand = None,
        *,
        name: str | None = None,
    ) -> T:
        """The int32 indices of the best boxes [n, 4], none overlapping a better one too much."""
        limits = max_out_size, iou_threshold, score_threshold
        return self._apply(suppression.NonMaxSuppression(), boxes, scores, *limits, name=name)
