"""Colours, resizing, sampling and boxes."""

import colorsys
import itertools

import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator
from ops.harness import case, checks, integers, normal, refusal, refusals, uniform
from PIL import Image
from scipy import ndimage

import samediff
from samediff import SameDiff
from samediff.ops.image.resizing import Resize
from samediff.ops.image.sampling import GridSample
from samediff.ops.image.suppression import BatchedNonMaxSuppression


def by_onnx(op_type, inputs, **attributes):
    feeds = {f"x{i}": x for i, x in enumerate(inputs) if x is not None}
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    node = helper.make_node(op_type, names, ["y"], **attributes)
    return ReferenceEvaluator(node).run(None, feeds)[0]


def per_pixel(function):
    return lambda x, *others: np.apply_along_axis(lambda p: function(*p, *others), -1, x)


def adjusted(r, g, b, turn, factor):
    h, s, v = colorsys.rgb_to_hsv(r, g, b)
    return colorsys.hsv_to_rgb((h + turn) % 1, min(s * factor, 1), v)


def to_yuv(r, g, b):
    y = 0.299 * r + 0.587 * g + 0.114 * b
    return y, 0.492111 * (b - y), 0.877283 * (r - y)


def to_yiq(r, g, b):
    (y, u, v), angle = to_yuv(r, g, b), np.radians(33)
    return y, v * np.cos(angle) - u * np.sin(angle), v * np.sin(angle) + u * np.cos(angle)


def inverse(function):
    return lambda x: x @ np.linalg.inv(per_pixel(function)(np.eye(3)))


def resized_by(kernel):
    """Each result as a weighted mean of the whole input; `kernel` gets distances and the step."""

    def oracle(x, size, *_):
        for axis, new in zip((-3, -2), size):
            step = x.shape[axis] / new
            distances = abs(np.arange(x.shape[axis]) + 0.5 - (np.arange(new)[:, None] + 0.5) * step)
            weights = kernel(distances, step)
            x = np.moveaxis(np.tensordot(weights / weights.sum(1)[:, None], x, (1, axis)), 0, axis)
        return x

    return oracle


def mitchell(d, _, b=1 / 3, c=1 / 3):
    near = np.polyval([12 - 9 * b - 6 * c, 12 * b + 6 * c - 18, 0, 6 - 2 * b], d)
    far = np.polyval([-b - 6 * c, 6 * b + 30 * c, -12 * b - 48 * c, 8 * b + 24 * c], d)
    return np.select([d < 1, d < 2], [near, far])


def area_mean(x, size, _):
    fine = x.repeat(size[0], 1).repeat(size[1], 2)
    return fine.reshape(len(x), size[0], x.shape[1], size[1], x.shape[2], -1).mean((2, 4))


def crops(images, boxes, indices, size, fill, order=1):
    result = []
    for (top, left, bottom, right), image in zip(boxes, images[indices]):
        rows, columns = (
            (np.linspace(a, b, count) if count > 1 else [(a + b) / 2]) * np.array(n - 1)
            for a, b, count, n in zip((top, left), (bottom, right), size, image.shape)
        )
        points = np.meshgrid(rows, columns, range(image.shape[2]), indexing="ij")
        result.append(ndimage.map_coordinates(image, points, order=order, cval=fill))
    return np.array(result)


def boxes(*shape):
    return uniform(0, 1, *shape, 4)


def resize_case(op, shape, sizes=None, scales=None, roi=None):
    attributes = {
        "axes": op.axes,
        "mode": op.method,
        "coordinate_transformation_mode": op.coordinates,
        "nearest_mode": op.rounding,
        "cubic_coeff_a": op.cubic_a,
        "antialias": int(op.antialias),
        "exclude_outside": int(op.exclude_outside),
        "extrapolation_value": op.extrapolation,
    }

    def oracle(x, *_):
        given = (None if value is None else np.array(value) for value in (roi, scales, sizes))
        return by_onnx("Resize", [x, *given], **attributes)

    name = "-".join(map(str, ["resize", op.method, op.coordinates, sizes or scales]))
    # ONNX's evaluator works out cubic weights in float32.
    tolerance = 1e-5 if op.method != "cubic" else 1e-2
    return case(op, [normal(*shape), sizes, scales, roi], oracle, id=name, tolerance=tolerance)


def grid_case(op, shape, grid_shape):
    def oracle(x, grid):
        options = {"mode": op.method, "padding_mode": op.padding}
        return by_onnx("GridSample", [x, grid], align_corners=int(op.align_corners), **options)

    inputs = [normal(*shape), uniform(-1.7, 1.7, *grid_shape)]
    return case(op, inputs, oracle, id=f"grid-{op.method}-{op.padding}", tolerance=1e-2)


def pixels():
    return uniform(0, 1, 2, 4, 5, 3)


CASES = [
    case("image.rgb_to_hsv", [pixels()], per_pixel(colorsys.rgb_to_hsv)),
    case(
        "image.rgb_to_hsv",
        [np.array([[0, 0.5, 1, 1], [0, 0.5, 1, 0], [0, 0.5, 0, 1]]), 0],
        lambda x, _: per_pixel(colorsys.rgb_to_hsv)(x.T).T,
        id="rgb_to_hsv-greys-and-ties",
        derivatives=0,
    ),
    case("image.hsv_to_rgb", [pixels()], per_pixel(colorsys.hsv_to_rgb)),
    # The standards give these matrices to six digits, and float64 is held to a thousandth.
    case("image.rgb_to_yuv", [pixels()], per_pixel(to_yuv), tolerance=1e-3),
    case("image.yuv_to_rgb", [pixels()], inverse(to_yuv), tolerance=1e-3),
    case("image.rgb_to_yiq", [pixels()], per_pixel(to_yiq), tolerance=1e-3),
    case("image.yiq_to_rgb", [pixels()], inverse(to_yiq), tolerance=1e-3),
    case("image.adjust_hue", [pixels(), -0.3], lambda x, d: per_pixel(adjusted)(x, d, 1)),
    case(
        "image.adjust_hue",
        [normal(4, 3), 1 / 3],
        lambda x, _: np.roll(x, 1, -1),
        id="adjust_hue-negative-components",
    ),
    case("image.adjust_saturation", [pixels(), 1.5], lambda x, f: per_pixel(adjusted)(x, 0, f)),
    case(
        "image.adjust_contrast",
        [pixels(), normal()],
        lambda x, f: f * x + (1 - f) * x.mean((1, 2), keepdims=True),
    ),
    *(
        case("image.image_resize", [pixels(), (3, 7), method], oracle, id=f"image_resize-{method}")
        for method, oracle in {
            "bilinear": resized_by(lambda d, _: (1 - d).clip(0)),
            "bicubic": resized_by(lambda d, _: mitchell(d, _, b=0, c=0.5)),
            "mitchell": resized_by(mitchell),
            "lanczos5": resized_by(lambda d, _: np.sinc(d) * np.sinc(d / 5) * (d < 5)),
            "area": area_mean,
            "nearest": lambda x, *_: x[:, [0, 2, 3]][:, :, [0, 1, 1, 2, 3, 3, 4]],
        }.items()
    ),
    case(
        "image.image_resize",
        [normal(9, 4, 1), np.array([4, 7]), "gaussian"],
        resized_by(lambda d, step: np.exp(-2 * (s := d / max(step, 1)) * s) * (s < 1.5)),
        antialias=True,
        id="image_resize-antialias",
    ),
    case(
        "image.image_resize",
        [pixels(), (8, 99), "nearest"],
        lambda x, *_: x.repeat(2, 1).repeat(2, 2),
        preserve_aspect_ratio=True,
        id="image_resize-aspect-ratio",
    ),
    resize_case(Resize((1, 2), "nearest", "asymmetric", "floor"), (2, 3, 4), scales=(2.0, 3.0)),
    resize_case(Resize((1, 2), "nearest", "asymmetric", "ceil"), (2, 3, 4), sizes=(6, 3)),
    resize_case(Resize((0, 1, 2), "nearest"), (2, 3, 4), sizes=(2, 9, 7)),
    resize_case(Resize((1,), "nearest", "align_corners", "round_prefer_ceil"), (2, 3), (5,)),
    resize_case(Resize((2, 0), "linear", "align_corners"), (4, 2, 5), sizes=(7, 1)),
    resize_case(Resize((0, 1), "linear", "half_pixel_symmetric"), (5, 7), scales=(1.25, 0.625)),
    resize_case(Resize((0, 1), "linear", "pytorch_half_pixel"), (5, 7), sizes=(1, 9)),
    resize_case(Resize((0, 1), "linear", antialias=True), (9, 7), scales=(0.375, 1.25)),
    resize_case(Resize((0, 1), "cubic", "asymmetric"), (5, 7), sizes=(8, 4)),
    resize_case(Resize((1,), "cubic", antialias=True, exclude_outside=True), (2, 9), (4,)),
    resize_case(
        Resize((0, 1), "linear", "tf_crop_and_resize", extrapolation=9),
        (5, 7),
        sizes=(4, 3),
        roi=(0.25, -0.5, 1.25, 0.75),
    ),
    grid_case(GridSample(), (2, 3, 4, 5), (2, 3, 6, 2)),
    grid_case(GridSample("nearest", "reflection"), (2, 3, 4, 5), (2, 3, 6, 2)),
    grid_case(GridSample("linear", "border", True), (1, 2, 3, 4, 5), (1, 2, 3, 2, 3)),
    grid_case(GridSample("cubic", "reflection", True), (2, 2, 5), (2, 9, 1)),
    case("image.crop_and_resize", [pixels(), 1.2 * boxes(4), integers(0, 2, 4), (3, 4), 7], crops),
    case(
        "image.crop_and_resize",
        [pixels(), boxes(3), integers(0, 2, 3), np.array([1, 4]), 0],
        lambda *inputs: crops(*inputs, order=0),
        method="nearest",
        id="crop_and_resize-nearest-one-row",
    ),
    case("image.random_crop", [normal(3, 4), (3, 4)], lambda x, _: x, id="random_crop-whole"),
    case(
        "image.non_max_suppression",
        [
            np.array([[0, 0, 2, 2], [2, 2, 0, 0.1], [1, 0, 3, 2], [5, 5, 6, 6], [7, 7, 8, 8]]),
            np.array([0.8, 0.9, 0.7, 0.95, 0.2]),
            *(9, 0.5, 0.3),
        ],
        lambda *_: np.int32([3, 1, 2]),
    ),
    case(
        BatchedNonMaxSuppression(center_boxes=True),
        [boxes(2, 12), uniform(0, 1, 2, 3, 12), np.array([4]), np.array([0.1]), np.array([0.3])],
        lambda *inputs: by_onnx("NonMaxSuppression", inputs, center_point_box=1),
    ),
    *(
        case(
            lambda g, x, size, op: op(x, size),
            [normal(9, 4, 1), (4, 7), Resize((0, 1), method, antialias=True, exclude_outside=True)],
            resized_by(lambda d, step, kernel=kernel: kernel(d / max(step, 1))),
            id=f"resize-{method}",
        )
        for method, kernel in {
            "box": lambda d: np.heaviside(0.5 - d, 0.5),
            "lanczos1": lambda d: np.sinc(d) ** 2 * (d < 1),
        }.items()
    ),
]
TestCases = checks(CASES)


@pytest.mark.parametrize("size", [(5, 7), (31, 9)])
@pytest.mark.parametrize(
    ("method", "pillow"),
    [("bilinear", "BILINEAR"), ("bicubic", "BICUBIC"), ("lanczos3", "LANCZOS")],
)
def test_antialiased_resizing_is_pillows(method, pillow, size):
    x = uniform(0, 1, 17, 23).astype(np.float32)
    expected = Image.fromarray(x).resize(size[::-1], Image.Resampling[pillow])
    found = samediff.image.image_resize(x[..., None], size, method, antialias=True)
    np.testing.assert_allclose(found[..., 0], np.asarray(expected), atol=1e-6, strict=True)


def test_resizing_integers_rounds_and_saturates(backend):
    graph, x = SameDiff(backend=backend), np.uint8([0, 0, 255, 255])
    found = Resize((0,), "cubic")(graph.placeholder("x", (4,), "uint8"), [8]).eval({"x": x})
    exact = by_onnx("Resize", [x.astype(float), None, None, np.array([8])], mode="cubic")
    assert exact.min() < -1
    np.testing.assert_array_equal(found, exact.round().clip(0, 255).astype("uint8"), strict=True)


@pytest.mark.parametrize("shape", [(1, 2, 2, 1), None])
def test_interpolated_photographs_are_float32(shape):
    graph, values = SameDiff(backend="reference"), np.uint8([0, 255, 0, 255]).reshape(1, 2, 2, 1)
    x = graph.placeholder("x", shape, "uint8")
    resized = graph.image.image_resize(x, (1, 1))
    for y in resized, graph.image.crop_and_resize(x, [[0.0, 0, 1, 1]], [0], (1, 1)):
        assert y.dtype == np.float32
        np.testing.assert_array_equal(y.eval({x: values}), np.float32([[[[127.5]]]]), strict=True)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("method", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("align_corners", [False, True])
def test_grid_sampling_is_pytorchs(method, padding, align_corners):
    torch = pytest.importorskip("torch")
    x, grid = normal(2, 3, 4, 5), uniform(-4, 4, 2, 6, 7, 2)
    mode = method if method == "nearest" else f"bi{method}"
    sample = torch.nn.functional.grid_sample
    expected = sample(torch.tensor(x), torch.tensor(grid), mode, padding, align_corners)
    np.testing.assert_allclose(
        GridSample(method, padding, align_corners)(x, grid), expected, 0, 1e-12
    )


def test_random_crops_reach_every_place_and_the_gradient_follows(backend):
    graph, values = SameDiff(backend=backend), np.arange(1, 13, dtype="float32").reshape(3, 4)
    x = graph.placeholder("x", (None, 4))
    y = graph.image.random_crop(x, (2, 2), seed=0)
    (slope,) = graph.grad(y.sum(), [x])
    corners = set()
    for _ in range(50):
        crop, chosen = graph.output({x: values}, [y, slope]).values()
        row, column = divmod(int(crop[0, 0]) - 1, 4)
        np.testing.assert_array_equal(crop, values[row : row + 2, column : column + 2])
        np.testing.assert_array_equal(chosen, np.isin(values, crop))
        corners.add((row, column))
    assert corners == set(itertools.product(range(2), range(3)))


REFUSALS = [
    refusal("image.rgb_to_hsv", [normal(3, 4)], "must hold 3 components"),
    refusal("image.image_resize", [normal(3, 4), (2, 2)], "has no axis -3"),
    refusal("image.image_resize", [pixels(), (2, 2, 2)], r"size must be \[2\]"),
    refusal("image.image_resize", [pixels(), (2, -2)], "cannot be negative"),
    refusal("image.image_resize", [pixels(), (2, 2), "spline"], "the choices are 'bilinear'"),
    refusal("image.image_resize", [normal(0, 3, 1), (2, 2)], "empty"),
    refusal("image.random_crop", [normal(3, 4), (2, 5)], r"\[2, 5\] does not fit in \[3, 4\]"),
    refusal("image.non_max_suppression", [boxes(3), normal(4), 2], r"boxes must be \[4, 4\]"),
]
test_bad_input_is_refused = refusals(REFUSALS)


def test_float32_colour_adjustments_are_right_to_the_last_bits(backend):
    rgb = np.random.default_rng(0).random((32, 32, 3), dtype=np.float32)
    exact, graph = rgb.astype(np.float64), samediff.SameDiff(backend=backend)
    x = graph.placeholder("x", shape=rgb.shape)
    turned, spread = graph.image.adjust_hue(x, 0.5), graph.image.adjust_contrast(x, 2.0)
    expected = per_pixel(adjusted)(exact, 0.5, 1), 2 * exact - exact.mean((0, 1))
    for y, values in zip((turned, spread), expected):
        np.testing.assert_allclose(y.eval({x: rgb}), values, rtol=0, atol=2.5e-7)
