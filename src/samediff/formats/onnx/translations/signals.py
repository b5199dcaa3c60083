"""Fourier transforms and mel filters."""

from __future__ import annotations

from samediff.core.dtypes import FLOAT64
from samediff.formats.onnx.datatypes import dtype_from_onnx
from samediff.formats.onnx.table import translation
from samediff.formats.onnx.translations.operands import along
from samediff.formats.operands import axis_of, integer
from samediff.graph.variable import Dim, SDVariable
from samediff.ops.dims import as_dim, as_number
from samediff.ops.math.fourier import Fourier
from samediff.ops.primitives.arithmetic import Floor, maximum
from samediff.ops.primitives.gather_scatter import Gather
from samediff.ops.primitives.logic import where
from samediff.ops.primitives.padding import pad_axis
from samediff.ops.primitives.slicing import narrow
from samediff.ops.primitives.transcendental import Expm1, Log1p
from samediff.ops.tensors.creation import iota


@translation("DFT", since=20)
def dft(
    x: SDVariable,
    length: SDVariable | None = None,
    axis: SDVariable | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> SDVariable:
    which = axis_of(x, -2 if axis is None else integer(axis))
    size: Dim = 2 * (x.dim(which) - 1) if inverse and onesided else x.dim(which)
    size = size if length is None else as_dim(length)
    x = pad_axis(pad_axis(x, -1, 0, 2 - x.dim(-1)), which, 0, size - x.dim(which))
    if not inverse:
        y = Fourier(which)(x)
        return narrow(y, which, 0, size // 2 + 1) if onesided else y
    if onesided:  # a frequency that has a mirror image stands for that too
        twice = 2 * iota(size, x)
        shares = where(twice > size, 0, where(twice.eq(0) | twice.eq(size), 1, 2))
        x *= along(shares.cast_to(x.dtype), which, x)
    y = Fourier(which, inverse=True)(x) / as_number(size, x)
    return narrow(y, -1, 0, 1) if onesided else y


@translation("DFT")
def dft_along_attribute(
    x: SDVariable,
    length: SDVariable | None = None,
    *,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> SDVariable:
    return dft(x, length, x.graph.literal(axis), inverse=inverse, onesided=onesided)


@translation("STFT")
def stft(
    signal: SDVariable,
    step: SDVariable,
    window: SDVariable | None = None,
    length: SDVariable | None = None,
    *,
    onesided: int = 1,
) -> SDVariable:
    signal = signal.expand_dims(2) if signal.ndim == 2 else signal
    if length is not None:
        size = as_dim(length)
    else:
        size = signal.dim(1) if window is None else window.dim(0)
    hop = as_dim(step)
    starts = iota((signal.dim(1) - size) // hop + 1, signal) * hop
    frames = Gather(1)(signal, starts.expand_dims(1) + iota(size, signal))
    return dft(frames if window is None else frames * window.expand_dims(1), onesided=onesided)


@translation("MelWeightMatrix")
def mel_weights(
    bands: SDVariable,
    length: SDVariable,
    rate: SDVariable,
    low: SDVariable,
    high: SDVariable,
    *,
    output_datatype: int = 1,
) -> SDVariable:
    """Triangles whose corners are evenly spaced in mels, and rounded down to whole bins."""
    count, bins = as_dim(bands) + 2, as_dim(length) // 2 + 1
    bands, length, rate, low, high = (x.cast_to(FLOAT64) for x in (bands, length, rate, low, high))
    first, last = Log1p()(low / 700), Log1p()(high / 700)
    mels = first + iota(count, bands).cast_to(FLOAT64) * (last - first) / (bands + 2)
    corners = Floor()((length + 1) * 700 * Expm1()(mels) / rate)
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    at = iota(bins, bands).cast_to(FLOAT64).expand_dims(1)
    slope = where(at < peak, (at - left) / (peak - left), (right - at) / (right - peak))
    return where(at.eq(peak), 1, maximum(slope, 0)).cast_to(dtype_from_onnx(output_datatype))
