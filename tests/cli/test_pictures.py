"""Image files, as cameras and editors leave them, become the arrays that a viewer would show."""

import struct

import numpy as np
import pytest
from PIL import Image, ImageOps

import samediff as sd
from samediff.training.classifiers.preprocessing import Preprocessing


def rotated_by_exif():
    image = Image.fromarray(np.array([[0, 0], [255, 255]], np.uint8))
    image.getexif()[0x0112] = 6  # to be turned a quarter clockwise
    return image


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (Image.new("L", (5, 3), 51), 0.2),
        (Image.new("I;16", (5, 3), 51 * 257), 0.2),
        (Image.new("RGBA", (5, 3), (0, 0, 0, 51)), 0.8),
        (Image.new("RGB", (5, 3), (51, 51, 51)).quantize(), 0.2),
        (rotated_by_exif(), [[1, 0], [1, 0]]),
        (Image.fromarray(np.array([[9, 51, 102, 9]] * 2, np.uint8)), [[0.2, 0.4]] * 2),
    ],
    ids=["grey", "16-bit", "alpha", "palette", "exif", "cropped"],
)
def test_pictures_as_people_keep_them(image, expected, tmp_path):
    image.save(tmp_path / "a.png", exif=image.getexif())
    batch = Preprocessing((2, 2), (0, 0, 0), (1, 1, 1), False).batch([tmp_path / "a.png"])
    np.testing.assert_allclose(batch, np.broadcast_to(expected, (1, 3, 2, 2)), atol=1e-6)


@pytest.mark.parametrize("name", ["a.jpg", "a.tif", "a.webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_turned_as_pillow_turns_it(orientation, name, tmp_path):
    image = Image.fromarray(np.array([[0, 80], [160, 240]], np.uint8))
    image.getexif()[0x0112] = orientation
    image.save(path := tmp_path / name, exif=image.getexif())
    with Image.open(path) as saved:
        expected = np.asarray(ImageOps.exif_transpose(saved).convert("L")) / 255
    found = Preprocessing((2, 2), (0,), (1,), False).batch([path])
    np.testing.assert_allclose(found[0, 0], expected, atol=1e-6)


# Orientation 3, and a resolution that is text in place of a fraction.
MISTYPED = b"II*\0" + struct.pack("<IHHHIIHHI4sI", 8, 2, 0x112, 3, 1, 3, 0x11A, 2, 3, b"72", 0)


@pytest.mark.parametrize(("exif", "expected"), [(b"not a TIFF", [0, 1]), (MISTYPED, [1, 0])])
def test_damaged_exif_does_not_cost_the_picture(exif, expected, tmp_path):
    Image.fromarray(np.array([[0, 255]], np.uint8)).save(tmp_path / "a.png", exif=exif)
    batch = Preprocessing((1, 2), (0,), (1,), False).batch([tmp_path / "a.png"])
    assert batch.ravel().tolist() == expected


@pytest.mark.parametrize("mode", ["F", "I"])
def test_pixels_of_no_set_range_are_not_read_as_black(mode, tmp_path):
    Image.new(mode, (2, 2), 1).save(tmp_path / "a.tif")
    with pytest.raises(sd.SameDiffError, match="8 or 16"):
        Preprocessing((2, 2), (0,), (1,), False).batch([tmp_path / "a.tif"])
