"""Attributes drawn at random, in combination, with sizes both fixed and dynamic."""

import numpy as np
import pytest
from formats.onnx.models import assert_matches, normal, single_node

INT64_MAX = 2**63 - 1


def draw_windows(rng):
    rank = rng.integers(1, 4)
    kernel, strides, dilations = (rng.integers(1, high, rank) for high in (4, 4, 3))
    attributes = {"kernel_shape": kernel, "strides": strides}
    if rng.random() < 0.4:  # ONNX Runtime refuses or misplaces these with dilations
        attributes["auto_pad"] = str(rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"]))
        attributes["strides"] = np.minimum(strides, kernel)
    else:
        attributes |= {"dilations": dilations, "pads": rng.integers(0, np.tile(kernel, 2))}
    return kernel, (kernel - 1) * dilations + rng.integers(2, 6, rank), attributes


def draw_convolution(rng):
    kernel, sizes, attributes = draw_windows(rng)
    groups = int(rng.integers(1, 4))
    inputs = [normal(2, 2 * groups, *sizes), normal(3 * groups, 2, *kernel), normal(3 * groups)]
    return "Conv", inputs, attributes | {"group": groups}, 1


def draw_transposed_convolution(rng):
    kernel, sizes, attributes = draw_windows(rng)
    groups, strides = int(rng.integers(1, 3)), attributes["strides"]
    if "auto_pad" not in attributes and rng.random() < 0.4:
        whole = (sizes - 1) * strides + (kernel - 1) * attributes["dilations"] + 1
        attributes["output_shape"] = whole - rng.integers(0, kernel)
    else:
        attributes["output_padding"] = rng.integers(0, strides)
    inputs = [normal(2, 2 * groups, *sizes), normal(2 * groups, 3, *kernel), normal(3 * groups)]
    return "ConvTranspose", inputs, attributes | {"group": groups}, 1


def draw_pooling(rng):
    _, sizes, attributes = draw_windows(rng)
    op_type = str(rng.choice(["MaxPool", "AveragePool", "LpPool"]))
    setting = {"MaxPool": "storage_order", "AveragePool": "count_include_pad", "LpPool": "p"}
    attributes[setting[op_type]] = int(rng.integers(2)) + 2 * (op_type == "LpPool")
    attributes["ceil_mode"] = int(rng.integers(2)) * ("auto_pad" not in attributes)
    return op_type, [normal(2, 3, *sizes)], attributes, 1 + (op_type == "MaxPool")


def draw_resize(rng):
    sizes, mode = rng.integers(2, 8, 2), str(rng.choice(["nearest", "linear", "cubic"]))
    coordinates = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
    attributes = {"mode": mode, "coordinate_transformation_mode": str(rng.choice(coordinates))}
    if mode == "nearest":
        roundings = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
        attributes["nearest_mode"] = str(rng.choice(roundings))
    elif mode == "cubic":
        attributes |= {"exclude_outside": int(rng.integers(2)), "cubic_coeff_a": -0.5}
    if rng.random() < 0.5:
        target = [np.float32([1, 1, *rng.choice([0.5, 0.75, 1.25, 2, 3], 2)])]
    else:
        target = [None, np.int64([1, 2, *rng.integers(1, 12, 2)])]
    return "Resize", [normal(1, 2, *sizes), None, *target], attributes, 1


def draw_slice(rng):
    shape = rng.integers(1, 7, 3)
    axes = rng.permutation(3)[: rng.integers(1, 4)]
    starts = rng.choice([*range(-8, 9), INT64_MAX, -INT64_MAX], len(axes))
    steps = rng.choice([-3, -2, -1, 1, 1, 2, 3], len(axes))
    ends = np.where(rng.random(len(axes)) < 0.5, np.sign(steps) * INT64_MAX, rng.integers(-8, 9))
    inputs = [normal(*shape), starts, ends, axes - 3 * rng.integers(2), steps]
    return "Slice", inputs, {}, 1


DRAWS = [draw_convolution, draw_transposed_convolution, draw_pooling, draw_resize, draw_slice]


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 40))]
)
@pytest.mark.parametrize("draw", DRAWS)
def test_drawn_attributes(draw, seed, backend):
    op_type, inputs, attributes, outputs = draw(np.random.default_rng(seed))
    attributes = {name: np.asarray(value).tolist() for name, value in attributes.items()}
    fed = 3 if op_type == "Slice" and seed % 3 == 0 else 1
    model, feeds = single_node(op_type, inputs, attributes, 21, outputs, fed)
    if seed % 2:
        for size in model.graph.input[0].type.tensor_type.shape.dim:
            size.dim_param = "any"
    assert_matches(model, feeds, backend)


@pytest.mark.parametrize(
    ("length", "scale", "coordinates"), [(20, 0.3, "half_pixel"), (10, 1.2, "asymmetric")]
)
@pytest.mark.parametrize("rounding", ["round_prefer_ceil", "round_prefer_floor"])
def test_a_tie_between_pixels_survives_a_float32_scale(
    length, scale, coordinates, rounding, backend
):
    inputs = [np.arange(length, dtype=np.float32), None, np.float32([scale])]
    attributes = {"nearest_mode": rounding, "coordinate_transformation_mode": coordinates}
    assert_matches(*single_node("Resize", inputs, attributes), backend)
