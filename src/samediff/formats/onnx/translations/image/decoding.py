"""Decoding image files."""

from __future__ import annotations

import io
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from samediff.core.dtypes import Array, DataType
from samediff.core.errors import UnsupportedError
from samediff.core.sizes import Shape, fresh_size
from samediff.formats.onnx.table import equivalent
from samediff.graph.contract.arguments import i_arg
from samediff.graph.contract.op import DynamicCustomOp

if TYPE_CHECKING:
    from PIL.Image import Image as Picture


@dataclass(frozen=True)
class DecodeImage(DynamicCustomOp):
    """The bytes of an image file as uint8 [height, width, channels]; empty if they are no image."""

    op_name = "onnx_decode_image"

    pixel_format: Literal["RGB", "BGR", "Grayscale"] = i_arg(0, default="RGB")

    def calculate_output_data_types(self, x: DataType) -> list[DataType]:
        return [self.require_same_type(x, np.dtype(np.uint8))]

    def calculate_output_shape(self, x: Shape) -> list[Shape]:
        return [(fresh_size(), fresh_size(), 1 if self.pixel_format == "Grayscale" else 3)]

    def reference(self, x: Array) -> list[Array]:
        from PIL import Image

        mode = "L" if self.pixel_format == "Grayscale" else "RGB"
        formats = ["BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM"]
        try:
            image = Image.open(io.BytesIO(x.tobytes()), formats=formats)
            pixels = np.atleast_3d(np.asarray(_with_plain_bytes(image).convert(mode)))
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
            pixels = np.zeros((0, 0, len(mode)), np.uint8)
        return [pixels[..., ::-1] if self.pixel_format == "BGR" else pixels]


def _with_plain_bytes(image: Picture) -> Picture:
    """Pillow takes the high bytes of 16-bit colours itself, but would clip 16-bit greys."""
    from PIL import Image

    if image.mode.startswith("I;16") or (image.mode == "I" and image.format != "TIFF"):
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise UnsupportedError(
            "the pixels are floats, signed or of 32 bits, so nothing says which is white. "
            "Save the image with 8 or 16 unsigned bits."
        )
    return image.convert("RGBA") if image.mode == "P" else image  # a palette may hold alphas


@equivalent("ImageDecoder")
def decode_image(*, pixel_format: str = "RGB") -> DynamicCustomOp:
    return DecodeImage().replace(pixel_format=pixel_format)
