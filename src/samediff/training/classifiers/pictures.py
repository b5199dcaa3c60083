"""Reads image files as people keep them."""

from __future__ import annotations

import contextlib
import functools
import struct
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from samediff.core.errors import FileError

# Pillow's limit on pixels is no OSError, and it reports some damage as SyntaxError or ValueError.
_READING_ERRORS = (OSError, EOFError, SyntaxError, ValueError, Image.DecompressionBombError)
_HEIC_SUFFIXES = {".heic", ".heif", ".hif"}


def is_picture_file(path: Path) -> bool:
    return path.suffix.lower() in _suffixes()


def read_picture(path: Path, least_side: int) -> Image.Image:
    """A file's picture as a viewer shows it. It may come smaller, but not below `least_side`."""
    try:
        return flattened(_decoded(path, least_side))
    except _READING_ERRORS as error:
        raise FileError(f"it cannot be read as an image: {_reason(error)}.", str(path)) from None


def fault_of(path: Path) -> str | None:
    """Why a file does not decode. At its coarsest that is quick, and still finds one cut short."""
    try:
        _decoded(path, 1)
    except _READING_ERRORS as error:
        return _reason(error)
    return None


def flattened(image: Image.Image) -> Image.Image:
    """In 8-bit grey or RGB, laid on white."""
    if image.mode.startswith("I"):  # converting 16 bits would clip them, and not scale
        image = Image.fromarray((np.asarray(image).clip(0, 2**16 - 1) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def _decoded(path: Path, least_side: int) -> Image.Image:
    """The picture, upright. A JPEG decodes many times faster at a fraction of its size."""
    if not _reads_heic() and path.suffix.lower() in _HEIC_SUFFIXES:
        raise ValueError("HEIC needs pillow-heif. Install samediff[heic]")
    with Image.open(path) as image:
        if image.mode == "F" or (image.mode, image.format) == ("I", "TIFF"):
            raise ValueError("its pixels have no set range. Save it with 8 or 16 unsigned bits")
        image.draft(None, (least_side, least_side))
        image.load()
        # After turning the pixels, Pillow rewrites the other tags, and fails on a mistyped one.
        with contextlib.suppress(*_READING_ERRORS, AttributeError, TypeError, struct.error):
            ImageOps.exif_transpose(image, in_place=True)
        return image.copy()


def _reason(error: Exception) -> str:
    return str(getattr(error, "strerror", None) or error).strip()


@functools.cache
def _reads_heic() -> bool:
    try:
        import pillow_heif
    except ImportError:
        return False
    pillow_heif.register_heif_opener()
    return True


@functools.cache
def _suffixes() -> set[str]:
    """Pillow also knows videos, PostScript and tables of data, which its media types tell apart."""
    formats = Image.registered_extensions().items()
    found = {suffix for suffix, name in formats if Image.MIME.get(name, "").startswith("image/")}
    return found | _HEIC_SUFFIXES
