"""Draws training curves."""

from __future__ import annotations

import io
import math
from collections.abc import Mapping, Sequence

from PIL import Image, ImageDraw, ImageFont

from samediff.core.text import printable

Curve = Sequence[tuple[float, float]]

_WIDTH, _HEIGHT, _COLUMNS = 480, 320, 3
_LEFT, _TOP, _RIGHT, _BOTTOM = 70, 40, 20, 50
_COLOURS = {"training": "#1f6fb2", "validation": "#d9690f"}
_MOST_DOTS = 60  # more would run together
_OVERSAMPLING = 2  # Pillow's lines are not smoothed, so they are drawn large and shrunk


def picture_of(panels: Mapping[str, Mapping[str, Curve]]) -> bytes:
    """A PNG with a panel for each measure, and in it the curves of training and validation."""
    columns, rows = min(len(panels), _COLUMNS), math.ceil(len(panels) / _COLUMNS)
    picture = Image.new("RGB", (columns * _WIDTH, rows * _HEIGHT), "white")
    for i, (title, curves) in enumerate(panels.items()):
        picture.paste(_panel(title, curves), (i % columns * _WIDTH, i // columns * _HEIGHT))
    picture.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _panel(title: str, curves: Mapping[str, Curve]) -> Image.Image:
    k = _OVERSAMPLING
    panel = Image.new("RGB", (_WIDTH * k, _HEIGHT * k), "white")
    draw, font = ImageDraw.Draw(panel), ImageFont.load_default(13 * k)
    left, top, right, bottom = _LEFT * k, _TOP * k, (_WIDTH - _RIGHT) * k, (_HEIGHT - _BOTTOM) * k
    epochs, values = zip(*(point for curve in curves.values() for point in curve))
    across, up = _ticks(min(epochs), max(epochs), least_step=1), _ticks(min(values), max(values))

    def place(x: float, y: float) -> tuple[float, float]:
        return (
            left + (right - left) * (x - across[0]) / (across[-1] - across[0]),
            bottom - (bottom - top) * (y - up[0]) / (up[-1] - up[0]),
        )

    for value in up:
        y = place(across[0], value)[1]
        draw.line([(left, y), (right, y)], "#dddddd", k)
        draw.text((left - 6 * k, y), f"{value:.4g}", "black", font, "rm")
    for epoch in across:
        draw.text((place(epoch, up[0])[0], bottom + 6 * k), f"{epoch:g}", "black", font, "mt")
    draw.text(((left + right) / 2, bottom + 26 * k), "epoch", "black", font, "mt")
    draw.text((left, top / 2), printable(title), "black", font, "lm")
    for i, (name, curve) in enumerate(reversed(list(curves.items()))):
        draw.text((right - 75 * k * i, top / 2), name, _COLOURS[name], font, "rm")
        points = [place(*point) for point in curve]
        draw.line(points, _COLOURS[name], 2 * k, joint="curve")
        for point in points if len(points) <= _MOST_DOTS else ():
            draw.circle(point, 2.5 * k, _COLOURS[name])
    return panel.reduce(k)


def _ticks(low: float, high: float, least_step: float = 0) -> list[float]:
    """Two or more round numbers that span a range."""
    rough = max(max(high - low, abs(high) * 1e-3) / 6 or 1, 1e-300)
    unit = 10.0 ** math.floor(math.log10(rough))
    step = max(next(unit * n for n in (1, 2, 5, 10) if unit * n >= rough), least_step)
    first = math.floor(low / step)
    return [i * step for i in range(first, max(math.ceil(high / step), first + 1) + 1)]
