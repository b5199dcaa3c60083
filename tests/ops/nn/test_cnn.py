"""Convolution, pooling and rearranging. nd4j_parity/ has more on im2col, pooling and upsampling."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from ops.harness import case, checks, normal, refusal, refusals
from ops.nd4j_parity import oracles
from ops.nd4j_parity.oracles import Geometry
from scipy import signal

from samediff import make_op
from samediff.ops import LegacyPooling2D
from samediff.ops.image.pixel_blocks import DepthToSpace, SpaceToDepth
from samediff.ops.nn.convolution import Convolution
from samediff.ops.nn.pooling import AveragePool, MaxPoolWithIndices


def spread(x, steps):
    """Zeros between the elements of the last axes."""
    sizes = [(n - 1) * step + 1 for n, step in zip(x.shape[-len(steps) :], steps)]
    result = np.zeros((*x.shape[: -len(steps)], *sizes))
    result[(..., *(slice(None, None, step) for step in steps))] = x
    return result


def conv(x, w, bias=None, stride=1, pads=0, dilation=1, groups=1):
    """For [N, C, ...] images and [out, in, ...] weights."""
    rank = x.ndim - 2
    x = np.pad(x, [(0, 0), (0, 0), *np.broadcast_to(pads, (rank, 2))])
    w, per_group = spread(w, np.broadcast_to(dilation, rank)), len(w) // groups
    y = np.array(
        [
            [signal.correlate(np.split(image, groups)[i // per_group], f, "valid", "direct")[0]
             for i, f in enumerate(w)]
            for image in x
        ]
    )  # fmt: skip
    y = y[(..., *(slice(None, None, step) for step in np.broadcast_to(stride, rank)))]
    return y if bias is None else y + bias.reshape(-1, *[1] * rank)


def deconv(x, w, strides):
    """Every product, for [in, out, ...] weights, before any padding is taken off."""
    return np.array(
        [
            [
                sum(map(signal.convolve, spread(image, strides), filters))
                for filters in w.swapaxes(0, 1)
            ]
            for image in x
        ]
    )


def channels_first(x):
    return np.moveaxis(x, -1, 1)


def channels_last(x):
    return np.moveaxis(x, 1, -1)


def oiyx(w):
    return np.moveaxis(w, (-1, -2), (0, 1))


def depthwise(x, w, bias=None, **geometry):
    return conv(x, oiyx(w.reshape(*w.shape[:2], 1, -1)), bias, groups=w.shape[2], **geometry)


def windows(x, kernel, stride, pads, fill):
    """[N, C, *positions, taps] of [N, C, ...] images."""
    x = np.pad(x, [(0, 0), (0, 0), *pads], constant_values=fill)
    view = sliding_window_view(x, kernel, range(2, x.ndim))
    view = view[(slice(None), slice(None), *[slice(None, None, stride)] * len(kernel))]
    return view.reshape(*view.shape[: x.ndim], -1)


def with_positions(x, positions):
    values = windows(x, (2, 3), 2, [(1, 1), (1, 1)], -np.inf)
    places = windows(positions, (2, 3), 2, [(1, 1), (1, 1)], -1)
    return values.max(-1), np.take_along_axis(places, values.argmax(-1)[..., None], -1)[..., 0]


def argmax_nhwc(x, _):
    positions = np.broadcast_to(np.arange(x[0].size).reshape(x.shape[1:]), x.shape)
    return tuple(map(channels_last, with_positions(channels_first(x), channels_first(positions))))


def depth_to_space(x, channels_major=False):
    n, c, h, w = x.shape
    y = np.empty((n, c // 4, 2 * h, 2 * w))
    for k, i, j in np.ndindex(c // 4, 2, 2):
        y[:, k, i::2, j::2] = x[
            :, 4 * k + 2 * i + j if channels_major else (2 * i + j) * c // 4 + k
        ]
    return y


def space_to_depth(x):
    return np.concatenate([x[:, :, i::2, j::2] for i, j in np.ndindex(2, 2)], 1)


def space_to_batch(x, blocks, paddings):
    x = np.pad(x, [(0, 0), *paddings, (0, 0)])
    return np.concatenate([x[:, i :: blocks[0], j :: blocks[1]] for i, j in np.ndindex(*blocks)])


def batch_to_space(x, *_):
    y = np.empty((2, 2 * x.shape[1], 3 * x.shape[2], x.shape[3]))
    for part, (i, j) in zip(np.split(x, 6), np.ndindex(2, 3)):
        y[:, i::2, j::3] = part
    return y[:, 1:, 2:-1]


def patches(x, _):
    columns = oracles.im2col(channels_first(x), Geometry(2, 3, 2, 1, dh=1, dw=2, same=True))
    return columns.transpose(0, 4, 5, 2, 3, 1).reshape(*columns.shape[:1], *columns.shape[4:], -1)


def dilation(x, w):
    taps = windows(channels_first(x), (2, 3), 2, [(0, 1), (0, 1)], -np.inf)
    return channels_last((taps + np.moveaxis(w, 2, 0).reshape(-1, 1, 1, 6)).max(-1))


def kernel_case(*arguments, **keywords):
    """A kernel's size is part of the program, so these rows keep their sizes fixed."""
    return case(*arguments, symbolic=False, **keywords)


def open_images(graph, x, **geometry):
    return graph.cnn.conv2d(x, FIXED_WEIGHTS.astype(x.dtype), **geometry)


FIXED_WEIGHTS = normal(3, 2, 3, 5).astype(np.float32)
PAD_ONE = [(1, 1)] * 3
CASES = [
    case(
        "cnn.max_pooling1d",
        [normal(2, 3, 8), 2],
        lambda x, _: x.reshape(2, 3, 4, 2).max(3),
        stride=2,
    ),
    case(
        "cnn.avg_pooling1d",
        [normal(2, 6, 3), 2],
        lambda x, _: (x[:, 1:] + x[:, :-1]) / 2,
        data_format="NWC",
    ),
    kernel_case(
        "cnn.conv1d",
        [normal(2, 9, 3), normal(3, 3, 5), normal(5)],
        lambda x, w, b: conv(x.mT, oiyx(w), b, pads=(4, 0), dilation=2).mT,
        padding="causal",
        dilation=2,
        data_format="NWC",
    ),
    kernel_case(
        "cnn.conv2d",
        [normal(2, 3, 7, 8), normal(3, 2, 3, 5), normal(5)],
        lambda x, w, b: conv(x, oiyx(w), b, (2, 1), [(1, 1), (0, 2)], (1, 2)),
        stride=(2, 1),
        padding=(1, (0, 2)),
        dilation=(1, 2),
    ),
    kernel_case(
        "cnn.conv2d",
        [normal(2, 4, 5, 6), normal(6, 2, 3, 3)],
        lambda x, w: conv(x, w, pads=1, groups=2),
        padding=1,
        groups=2,
        weights_format="OIYX",
        id="conv2d-groups",
    ),
    kernel_case(
        "cnn.conv2d",
        [normal(2, 6, 5, 3), normal(4, 3, 2, 3)],
        lambda x, w: channels_last(conv(channels_first(x), channels_first(w), None, 2, (0, 1))),
        stride=2,
        padding="same",
        data_format="NHWC",
        weights_format="OYXI",
        id="conv2d-same-nhwc",
    ),
    case(
        open_images,
        [normal(2, 3, 6, 5)],
        lambda x: conv(x, oiyx(FIXED_WEIGHTS), None, 2, (0, 1)),
        stride=2,
        padding="same",
        id="conv2d-any-image-size",
    ),
    kernel_case(
        Convolution(padding="same_lower"),
        [normal(1, 2, 5), normal(3, 2, 4)],
        lambda x, w: conv(x, w, pads=(2, 1)),
    ),
    kernel_case(
        "cnn.conv3d",
        [normal(2, 2, 4, 5, 6), normal(2, 3, 2, 2, 3), normal(3)],
        lambda x, w, b: conv(x, oiyx(w), b, (1, 2, 3), 1),
        stride=(1, 2, 3),
        padding=1,
    ),
    kernel_case(
        "cnn.deconv2d",
        [normal(2, 3, 4, 5), normal(3, 4, 2, 3), normal(2)],
        lambda x, w, b: deconv(x, oiyx(w), (2, 3))[..., 1:, 1:-1] + b[:, None, None],
        stride=(2, 3),
        padding=1,
        output_padding=(1, 0),
    ),
    kernel_case(
        "cnn.deconv2d",
        [normal(2, 3, 4, 5), normal(3, 2, 3, 4)],
        lambda x, w: deconv(x, w, (1, 1))[..., 1:-1, 1:-2],
        padding="same",
        weights_format="OIYX",
        id="deconv2d-same",
    ),
    kernel_case(
        "cnn.deconv3d",
        [normal(1, 2, 3, 2, 3), normal(2, 2, 3, 4, 2)],
        lambda x, w: deconv(x, oiyx(w), (2, 2, 2)),
        stride=2,
    ),
    kernel_case(
        "cnn.depthwise_conv2d",
        [normal(2, 3, 6, 7), normal(3, 2, 3, 2), normal(6)],
        lambda x, w, b: depthwise(x, w, b, stride=2, pads=1),
        stride=2,
        padding=1,
    ),
    kernel_case(
        "cnn.separable_conv2d",
        [normal(2, 3, 6, 7), normal(3, 2, 3, 2), normal(1, 1, 6, 4), normal(4)],
        lambda x, w, p, b: conv(depthwise(x, w, dilation=2), oiyx(p), b),
        dilation=2,
    ),
    kernel_case(
        "cnn.dilation2d", [normal(2, 5, 6, 3), normal(2, 3, 3)], dilation, stride=2, padding="same"
    ),
    case(
        "cnn.max_pooling2d",
        [normal(2, 3, 6, 7), (2, 3)],
        lambda x, k: windows(x, k, 2, PAD_ONE[:2], -np.inf).max(-1),
        stride=2,
        padding=1,
    ),
    case(
        "cnn.max_pooling3d",
        [normal(2, 4, 5, 4, 3), 2],
        lambda x, _: channels_last(
            windows(channels_first(x), (2, 2, 2), 1, [(0, 0)] * 3, 0).max(-1)
        ),
        data_format="NDHWC",
    ),
    case(
        "cnn.avg_pooling2d",
        [normal(2, 3, 6, 7), 3],
        lambda x, _: np.nanmean(windows(x, (3, 3), 2, [(0, 1), (1, 1)], np.nan), -1),
        stride=2,
        padding="same",
    ),
    case(
        "cnn.avg_pooling3d",
        [normal(1, 2, 3, 4, 5), (2, 3, 2)],
        lambda x, k: windows(x, k, 1, PAD_ONE, 0).mean(-1),
        padding=1,
        count_padding=True,
    ),
    case(
        AveragePool((3,), (2,), pads=(1, 1), ceil_mode=True, count_padding=True),
        [normal(2, 3, 6)],
        lambda x: np.nanmean(
            windows(np.pad(x, [(0, 0), (0, 0), (1, 1)]), (3,), 2, [(0, 1)], np.nan), -1
        ),
        id="average_pool-ceil",
    ),
    case(
        "cnn.max_pool_with_argmax",
        [normal(2, 5, 6, 3), (2, 3)],
        argmax_nhwc,
        stride=2,
        padding=1,
        data_format="NHWC",
    ),
    case(
        MaxPoolWithIndices((2, 3), (2, 2), pads=(1,) * 4, column_major=True),
        [normal(2, 3, 5, 6)],
        lambda x: with_positions(x, np.arange(x.size).reshape(2, 3, 6, 5).mT),
        id="max_pool_with_argmax-column-major",
    ),
    *(
        case(op, [normal(1, 2, 4, 5)], lambda x, kind=kind: oracles.pool(x, Geometry(2, 3), *kind))
        for op, kind in [
            (LegacyPooling2D(2, 3, type="PNORM", extra=1.5), ("PNORM", 1.5)),
            (make_op("maxpool2d", Geometry(2, 3)), ("MAX", 0)),
            (make_op("avgpool2d", Geometry(2, 3)), ("AVG", 0)),
            (make_op("pnormpool2d", [*Geometry(2, 3), 3]), ("PNORM", 3)),
        ]
    ),
    case(
        "cnn.local_response_normalization",
        [normal(2, 2, 3, 7), 2],
        lambda x, _: oracles.lrn(x, 2, 2, 3, 2, 0.75),
        bias=3,
        alpha=2,
        beta=0.75,
    ),
    case(
        "cnn.im2col",
        [normal(1, 2, 5, 6), (2, 3)],
        lambda x, _: oracles.im2col(x, Geometry(2, 3, 1, 2, 2, 0, 3, 1), 9),
        stride=(1, 2),
        padding=(2, 0),
        dilation=(3, 1),
        pad_value=9,
    ),
    kernel_case(
        "cnn.col2im",
        [normal(1, 2, 2, 3, 6, 2), (5, 6)],
        lambda x, _: oracles.col2im(x, (1, 2, 5, 6), Geometry(2, 3, 1, 2, 2, 0, 3, 1)),
        stride=(1, 2),
        padding=(2, 0),
        dilation=(3, 1),
    ),
    *(
        case(
            name,
            [normal(2, 5, 6, 3), (2, 3)],
            patches,
            stride=(2, 1),
            dilation=(1, 2),
            padding="same",
        )
        for name in ("cnn.extract_image_patches", "image.extract_image_patches")
    ),
    case("cnn.upsampling2d", [normal(2, 3, 2, 4), (2, 3)], lambda x, k: np.kron(x, np.ones(k))),
    case("cnn.upsampling3d", [normal(1, 2, 2, 3, 2), (2, 1, 3)], oracles.upsample),
    case("cnn.depth_to_space", [normal(2, 12, 2, 3), 2], lambda x, _: depth_to_space(x)),
    case(
        DepthToSpace(2, is_nhwc=True, channels_major=True),
        [normal(2, 2, 3, 12)],
        lambda x: channels_last(depth_to_space(channels_first(x), channels_major=True)),
    ),
    case("cnn.space_to_depth", [normal(2, 3, 4, 6), 2], lambda x, _: space_to_depth(x)),
    case(
        SpaceToDepth(2, is_nhwc=True),
        [normal(2, 4, 6, 3)],
        lambda x: channels_last(space_to_depth(channels_first(x))),
    ),
    case("cnn.space_to_batch", [normal(2, 3, 6, 2), (2, 3), [(1, 0), (2, 1)]], space_to_batch),
    case(
        "cnn.batch_to_space",
        [normal(12, 2, 3, 2), np.array([2, 3]), np.array([(1, 0), (2, 1)])],
        batch_to_space,
    ),
]
TestCases = checks(CASES)

IMAGES, WEIGHTS = normal(1, 3, 5, 5), normal(3, 3, 3, 4)


REFUSALS = [
    refusal("cnn.conv2d", [IMAGES, normal(3, 3, 2, 4)], "has 3 channels, but weights .* need 2"),
    refusal("cnn.conv2d", [IMAGES, WEIGHTS, normal(3)], r"bias must be \[4\]"),
    refusal("cnn.conv2d", [IMAGES, WEIGHTS], "one number or 2 of them", stride=(1, 2, 3)),
    refusal("cnn.conv2d", [IMAGES, WEIGHTS], "choices are 'valid', 'same'", padding="full"),
    refusal("cnn.conv2d", [IMAGES, WEIGHTS], "cannot be negative", padding=-1),
    refusal("cnn.conv2d", [IMAGES, WEIGHTS], "choices are 'NCHW', 'NHWC'", data_format="CHW"),
    refusal("cnn.conv2d", [IMAGES, WEIGHTS], "a window of 7 does not fit", dilation=3),
    refusal("cnn.conv3d", [IMAGES, WEIGHTS], "has 2 spatial axes"),
    refusal("cnn.depthwise_conv2d", [IMAGES, normal(3, 3, 2, 1)], "has 3 channels"),
    refusal("cnn.max_pooling2d", [IMAGES, 0], "kernel must be at least 1"),
    refusal("cnn.depth_to_space", [IMAGES, 2], "channels must be a multiple of 4, not 3"),
    refusal("cnn.space_to_depth", [IMAGES, 2], "height must be a multiple of 2, not 5"),
    refusal("cnn.space_to_batch", [IMAGES, (2, 5)], "axis 1, once padded, must be a multiple of 2"),
    refusal("cnn.space_to_batch", [IMAGES, (2,), [(-1, 0)]], "cannot be negative"),
    refusal("cnn.batch_to_space", [IMAGES, (2, 0)], "must be positive"),
]
test_bad_input_is_refused = refusals(REFUSALS)
