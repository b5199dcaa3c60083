"""The layers that runtimes have fast kernels for. Where one would be refused or computed wrongly,
its exporter declines, and the layer is spelled out."""

from __future__ import annotations

from typing import Any

from samediff.formats.onnx.export.native import Exported, Onnx, exporter
from samediff.graph.variable import Dim, SDVariable
from samediff.ops.dims import as_dims
from samediff.ops.nn.convolution import Convolution, ConvolutionTranspose, Convolving
from samediff.ops.nn.dense import BiasAdd, Linear
from samediff.ops.nn.lrn import LocalResponseNormalization
from samediff.ops.nn.pooling import AveragePool, MaxPool, Pool
from samediff.ops.primitives.padding import PadConstant
from samediff.ops.primitives.shapes import move_axis
from samediff.ops.primitives.windows import Padding, Windows, place_windows


@exporter(Linear)
def linear(op: Linear, x: SDVariable, w: SDVariable, bias: SDVariable | None = None) -> Exported:
    if x.shape is not None or w.ndim != 2:
        return None
    return x @ w if bias is None else BiasAdd()(x @ w, bias)


@exporter(BiasAdd)
def bias_add(op: BiasAdd, x: SDVariable, bias: SDVariable) -> Exported:
    return x + bias if x.shape is None and bias.ndim == 1 and not op.nchw else None


@exporter(LocalResponseNormalization)
def lrn(op: LocalResponseNormalization, x: SDVariable) -> Exported:
    if op.even or x.ndim != 4 or min(op.alpha, op.beta, op.bias) <= 0:
        return None
    size, images = 2 * op.depth + 1, move_axis(x, op.axis, 1)
    result = Onnx("LRN", images, size=size, alpha=op.alpha * size, beta=op.beta, bias=op.bias)
    return move_axis(result.like(images), 1, op.axis)


@exporter(MaxPool, AveragePool)
def pool(op: Pool, x: SDVariable) -> Exported:
    if op.channels_last:
        return move_axis(op.replace(channels_last=False)(move_axis(x, -1, 1)), 1, -1)
    windows = op.windows(x)
    geometry, rank = _geometry(windows, op.padding), len(op.kernel)
    if geometry is None or rank > 3 or windows.exceeds:
        return None
    pads = geometry.get("pads", [0] * 2 * rank)
    if any(amount >= taps for amount, taps in zip(pads, op.kernel * 2)):
        return None
    counts_padding = isinstance(op, AveragePool) and op.count_padding
    if op.ceil_mode and op.padding == "explicit":
        # Opsets differ on a last window that would start in the padding, or that counts it.
        ends = zip(pads[rank:], windows.strides, op.kernel)
        if counts_padding or any(after + stride > taps for after, stride, taps in ends):
            return None
        geometry["ceil_mode"] = 1
    if "dilations" in geometry and any(pads):
        return None  # a window may then hold only padding, for which ONNX names no result
    return Onnx(type(op).__name__, x, count_include_pad=counts_padding or None, **geometry)


@exporter(Convolution)
def convolution(
    op: Convolution, x: SDVariable, w: SDVariable, bias: SDVariable | None = None
) -> Exported:
    if op.channels_last or op.kernel_first:
        return _in_onnx_layout(op, x, w, bias)
    windows = _windows(op, x, w)
    geometry = _geometry(windows, op.padding)
    if geometry is None:
        padded = PadConstant()(x, [0, 0, *windows.before], [0, 0, *windows.after])
        return op.replace(pads=(), padding="explicit")(padded, w, bias)
    return Onnx("Conv", x, w, bias, group=op.groups, **geometry)


@exporter(ConvolutionTranspose)
def convolution_transpose(
    op: ConvolutionTranspose,
    x: SDVariable,
    w: SDVariable,
    bias: SDVariable | None = None,
    sizes: SDVariable | None = None,
) -> Exported:
    if op.channels_last or op.kernel_first:
        return _in_onnx_layout(op, x, w, bias, sizes)
    rank = x.ndim - 2
    strides, extra = op.strides or (1,) * rank, op.output_padding or (0,) * rank
    is_plain = min(op.pads, default=0) >= 0 and all(0 <= e < s for e, s in zip(extra, strides))
    if sizes is None and op.padding == "explicit" and is_plain:
        given = {name: getattr(op, name) or None for name in ("dilations", "pads")}
        given |= {"strides": strides, "output_padding": extra}
        return Onnx("ConvTranspose", x, w, bias, group=op.groups, **given)
    # Runtimes disagree on `auto_pad` and `output_shape`, so the whole result is cut to size.
    whole = op.replace(pads=(), padding="explicit", output_padding=())(x, w)
    pads = op.pads or (0,) * 2 * rank
    wanted: list[Dim]
    if sizes is not None:
        wanted = as_dims(sizes)
    elif op.padding == "explicit":
        wanted = [whole.dim(2 + i) + (extra[i] - pads[i] - pads[rank + i]) for i in range(rank)]
    else:
        wanted = [count * stride for count, stride in zip(x.sizes[2:], strides)]
    before = _windows(op, x.graph.literal(0).broadcast_to([1, 1, *wanted]), w).before
    after = [n + cut - full for n, cut, full in zip(wanted, before, whole.sizes[2:])]
    result = PadConstant()(whole, [0, 0, *(-cut for cut in before)], [0, 0, *after])
    return result if bias is None else result + bias.reshape([bias.dim(0)] + [1] * rank)


def _in_onnx_layout(
    op: Convolving, x: SDVariable, w: SDVariable, *others: SDVariable | None
) -> SDVariable:
    x = move_axis(x, -1, 1) if op.channels_last else x
    w = w.permute([w.ndim - 1, w.ndim - 2, *range(w.ndim - 2)]) if op.kernel_first else w
    y = op.replace(channels_last=False, kernel_first=False)(x, w, *others)
    return move_axis(y, 1, -1) if op.channels_last else y


def _windows(op: Convolving, x: SDVariable, w: SDVariable) -> Windows:
    axes = range(2, x.ndim)
    kernel = [w.fixed_dim(axis) for axis in axes]
    return place_windows(x, axes, kernel, op.strides, op.dilations, op.pads, op.padding)


def _geometry(windows: Windows, padding: Padding) -> dict[str, Any] | None:
    """The attributes that place these windows, if there are any that ONNX Runtime gets right."""
    attributes: dict[str, Any] = {"kernel_shape": windows.kernel, "strides": windows.strides}
    if set(windows.dilations) != {1}:
        attributes["dilations"] = windows.dilations
    pads = windows.before + windows.after
    if all(isinstance(amount, int) and amount >= 0 for amount in pads):
        return attributes | {"pads": pads}
    skips = any(stride > taps for stride, taps in zip(windows.strides, windows.kernel))
    if padding == "explicit" or skips or "dilations" in attributes:
        return None
    return attributes | {"auto_pad": "SAME_UPPER" if padding == "same" else "SAME_LOWER"}
