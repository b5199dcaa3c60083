"""Regular expressions, image files and sampling grids."""

import io

import numpy as np
import pytest
from formats.onnx.models import assert_matches, normal, single_node
from PIL import Image

import samediff

TEXTS = ["aa", "a{,2}", "\v", "a\n", "É", "éß", "x.y", "", "a" * 60 + "!"]


@pytest.mark.parametrize(
    "pattern",
    ["a{,2}", r"\s", "a$\n", "[[:alpha:]]+", "(?i)é", r"\pL+", r"\Qx.y\E", "..", r"(\w+ ?)+"],
)
def test_patterns_are_those_of_re2(pattern):
    model, feeds = single_node("RegexFullMatch", [np.array(TEXTS, object)], {"pattern": pattern})
    assert_matches(model, feeds, "reference")


def test_a_pattern_that_only_python_knows_is_refused(capfd):
    model, feeds = single_node("RegexFullMatch", [np.array(TEXTS, object)], {"pattern": "(?=a)a"})
    with pytest.raises(samediff.SameDiffError, match="no regular expression of RE2's"):
        samediff.load(model).output(feeds)
    assert not capfd.readouterr().err


def decoded(image, file_format, pixel_format="RGB"):
    image.save(file := io.BytesIO(), file_format)
    data = np.frombuffer(file.getvalue(), np.uint8)
    model, feeds = single_node("ImageDecoder", [data], {"pixel_format": pixel_format})
    return samediff.load(model, backend="reference").output_single(feeds)


@pytest.mark.parametrize("file_format", ["PNG", "TIFF", "PPM"])
@pytest.mark.parametrize(("pixel_format", "channels"), [("Grayscale", 1), ("BGR", 3)])
def test_16_bit_greys_are_scaled(file_format, pixel_format, channels):
    found = decoded(Image.fromarray(np.uint16([[255, 0x4040, 0xFFFF]])), file_format, pixel_format)
    assert found.tolist() == [[[0] * channels, [64] * channels, [255] * channels]]


def with_palette():
    image = Image.new("P", (1, 1), 1)
    image.putpalette([0, 0, 0, 255, 0, 51])
    image.info["transparency"] = bytes([0, 128])
    return image


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("image", "file_format"),
    [
        (with_palette(), "PNG"),
        (Image.new("RGBA", (1, 1), (255, 0, 51, 7)), "PNG"),
        (Image.new("CMYK", (1, 1), (0, 255, 204, 0)), "TIFF"),
    ],
    ids=["palette", "alpha", "cmyk"],
)
def test_colours_come_out_as_rgb(image, file_format):
    assert decoded(image, file_format).tolist() == [[[255, 0, 51]]]


@pytest.mark.parametrize("dtype", ["f4", "i4"])
def test_pixels_without_a_range_are_refused(dtype):
    with pytest.raises(samediff.SameDiffError, match="which is white"):
        decoded(Image.fromarray(np.ones((2, 2), dtype)), "TIFF")


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("size", [[1, 3, 2, 4], [2, 1, 2, 3], [1, 1, 2, 2, 3], [3, 1, 2, 3, 4]])
@pytest.mark.parametrize("fed", [1, 2])
def test_affine_grid(size, align_corners, fed, backend):
    theta = normal(size[0], len(size) - 2, len(size) - 1)
    attributes = {"align_corners": align_corners}
    assert_matches(*single_node("AffineGrid", [theta, size], attributes, fed=fed), backend)


@pytest.mark.parametrize("align_corners", [0, 1])
def test_a_grid_of_one_pixel_is_its_centre(align_corners):
    theta, attributes = normal(1, 2, 3), {"align_corners": align_corners}
    model, feeds = single_node("AffineGrid", [theta, [1, 1, 1, 1]], attributes)
    np.testing.assert_array_equal(samediff.load(model).output_single(feeds)[0, 0], theta[..., 2])
