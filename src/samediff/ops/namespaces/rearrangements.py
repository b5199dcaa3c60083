"""The functions of `cnn` that only move pixels about."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from samediff.graph.contract.calling import Operand
from samediff.ops.image import patches, pixel_blocks
from samediff.ops.namespaces.geometry import PerAxis, choice, per_axis
from samediff.ops.namespaces.namespace import Namespace, T
from samediff.ops.nn import im2col, upsampling

Format2D: TypeAlias = Literal["NCHW", "NHWC"]
Format3D: TypeAlias = Literal["NCDHW", "NDHWC"]


class PatchExtraction(Namespace[T]):
    """The function that `cnn` and `image` both have."""

    def extract_image_patches(
        self,
        x: Operand,
        kernel: PerAxis,
        *,
        stride: PerAxis = 1,
        padding: Literal["same", "valid"] = "valid",
        dilation: PerAxis = 1,
        name: str | None = None,
    ) -> T:
        """The windows of [N, H, W, C] images, as [N, oH, oW, kH * kW * C]."""
        window = _nd4j_window(kernel, stride, 0, dilation)
        is_same = choice("padding", padding, ["valid", "same"]) == 1
        del window["ph"], window["pw"]
        return self._apply(
            patches.ExtractImagePatches(**window, is_same_mode=is_same), x, name=name
        )


class Rearrangements(PatchExtraction[T]):
    """The functions of `cnn` that only move pixels about."""

    def im2col(
        self,
        x: Operand,
        kernel: PerAxis,
        *,
        stride: PerAxis = 1,
        padding: PerAxis | Literal["same", "valid"] = 0,
        dilation: PerAxis = 1,
        pad_value: float = 0.0,
        data_format: Format2D = "NCHW",
        name: str | None = None,
    ) -> T:
        """The windows of images, as [N, C, kH, kW, oH, oW]."""
        is_same = isinstance(padding, str) and choice("padding", padding, ["valid", "same"]) == 1
        window = _nd4j_window(kernel, stride, 0 if isinstance(padding, str) else padding, dilation)
        op = im2col.Im2col(
            **window, is_same_mode=is_same, data_format=data_format, pad_value=pad_value
        )
        return self._apply(op, x, name=name)

    def col2im(
        self,
        columns: Operand,
        size: PerAxis,
        *,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        name: str | None = None,
    ) -> T:
        """Add [N, C, kH, kW, oH, oW] columns onto their pixels in [N, C, *size] images."""
        window = _nd4j_window(size, stride, padding, dilation)
        op = im2col.Col2im(window.pop("kh"), window.pop("kw"), **window)
        return self._apply(op, columns, name=name)

    def upsampling2d(
        self, x: Operand, scale: PerAxis, *, data_format: Format2D = "NCHW", name: str | None = None
    ) -> T:
        """Repeat each pixel along height and width."""
        height, width = per_axis("scale", scale, 2)
        op = upsampling.Upsampling2d(height, width, not _is_nhwc(data_format))
        return self._apply(op, x, name=name)

    def upsampling3d(
        self,
        x: Operand,
        scale: PerAxis,
        *,
        data_format: Format3D = "NCDHW",
        name: str | None = None,
    ) -> T:
        """Repeat each voxel along depth, height and width."""
        depth, height, width = per_axis("scale", scale, 3)
        ncdhw = choice("data_format", data_format, ["NCDHW", "NDHWC"]) == 0
        return self._apply(upsampling.Upsampling3d(depth, height, width, ncdhw), x, name=name)

    def depth_to_space(
        self,
        x: Operand,
        block_size: int,
        *,
        data_format: Format2D = "NCHW",
        name: str | None = None,
    ) -> T:
        """Spread channels over square blocks of pixels, in TensorFlow's order."""
        op = pixel_blocks.DepthToSpace(block_size, _is_nhwc(data_format))
        return self._apply(op, x, name=name)

    def space_to_depth(
        self,
        x: Operand,
        block_size: int,
        *,
        data_format: Format2D = "NCHW",
        name: str | None = None,
    ) -> T:
        """The inverse of `depth_to_space`."""
        op = pixel_blocks.SpaceToDepth(block_size, _is_nhwc(data_format))
        return self._apply(op, x, name=name)

    def space_to_batch(
        self,
        x: Operand,
        blocks: Sequence[int],
        paddings: Operand = None,
        *,
        name: str | None = None,
    ) -> T:
        """Pad the axes after the batch, then make each place within a block an example of its own.

        `blocks` has a size, and `paddings` a (before, after) pair, for each of those axes.
        """
        paddings = [(0, 0)] * np.size(blocks) if paddings is None else paddings
        return self._apply(pixel_blocks.SpaceToBatch(), x, blocks, paddings, name=name)

    def batch_to_space(
        self, x: Operand, blocks: Sequence[int], crops: Operand = None, *, name: str | None = None
    ) -> T:
        """The inverse of `space_to_batch`, with `crops` in place of its paddings."""
        crops = [(0, 0)] * np.size(blocks) if crops is None else crops
        return self._apply(pixel_blocks.BatchToSpace(), x, blocks, crops, name=name)


def _is_nhwc(data_format: str) -> bool:
    return choice("data_format", data_format, ["NCHW", "NHWC"]) == 1


def _nd4j_window(
    kernel: PerAxis, stride: PerAxis, padding: PerAxis, dilation: PerAxis
) -> dict[str, Any]:
    """kh, kw, sh, sw, ph, pw, dh and dw."""
    given = {"kernel": kernel, "stride": stride, "padding": padding, "dilation": dilation}
    return {
        role[0] + axis: amount
        for role, value in given.items()
        for axis, amount in zip("hw", per_axis(role, value, 2))
    }
