"""Draws these pages' pictures into the current folder. Every number in them is computed."""

from pathlib import Path

import numpy as np

from samediff import ops

CELL, GAP, MARGIN = 38, 30, 14
INK, PLAIN, BLUE, ORANGE, GREEN, PINK = "#222", "#fff", "#bcd9f7", "#ffd9a3", "#c4e8bd", "#f3c8e0"


class Picture:
    """Captioned grids and arrows, from left to right, centred on one line."""

    def __init__(self, rows):
        self.parts, self.right = [], MARGIN
        self.middle = MARGIN + rows * CELL / 2

    def text(self, x, y, text):
        self.parts.append(f'<text x="{x:g}" y="{y + 5:g}">{text}</text>')

    def cells(self, left, top, values, fills):
        for (row, column), value in np.ndenumerate(values):
            x, y = left + column * CELL, top + row * CELL
            place = f'x="{x:g}" y="{y:g}" width="{CELL}" height="{CELL}"'
            self.parts.append(f'<rect {place} fill="{fills[row, column]}" stroke="#777"/>')
            self.text(x + CELL / 2, y + CELL / 2, f"{round(value, 2):g}")

    def grid(self, caption, values, *highlights):
        """Each highlight is a colour and the index of the cells that get it."""
        values = np.atleast_2d(values)
        fills = np.full(values.shape, PLAIN, object)
        for colour, index in highlights:
            fills[index] = colour
        height, width = (CELL * size for size in values.shape)
        room = max(width, 7 * len(caption))
        self.cells(self.right + (room - width) / 2, self.middle - height / 2, values, fills)
        self.text(self.right + room / 2, 2 * self.middle + 4, caption)
        self.right += room + GAP

    def arrow(self, label):
        length = 7 * len(label) + 16
        self.right -= GAP / 2
        path = f"M{self.right:g} {self.middle:g}h{length}m-8 -5l8 5l-8 5"
        self.parts.append(f'<path d="{path}" fill="none" stroke="{INK}"/>')
        self.text(self.right + length / 2, self.middle - 15, label)
        self.right += length + GAP / 2

    def save(self, name):
        size = f'width="{self.right - GAP + MARGIN:g}" height="{2 * self.middle + 22:g}"'
        font = f'font-family="sans-serif" font-size="13" text-anchor="middle" fill="{INK}"'
        # The paper keeps the ink readable on a dark page.
        paper = f'<rect {size} rx="6" fill="{PLAIN}"/>'
        lines = [f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>', paper, *self.parts]
        Path(f"{name}.svg").write_text("\n".join([*lines, "</svg>\n"]), "utf-8", newline="\n")


def im2col():
    x = np.arange(1.0, 13).reshape(1, 1, 3, 4)
    picture = Picture(rows=4)
    picture.grid("x[0, 0]", x[0, 0], (BLUE, np.s_[:2, :2]), (ORANGE, np.s_[1:, 2:]))
    picture.arrow("2 by 2 windows")
    y = ops.Im2col(2, 2)(x).reshape(4, 6)
    picture.grid("y[0, 0], a column per window", y, (BLUE, np.s_[:, 0]), (ORANGE, np.s_[:, -1]))
    picture.save("im2col")


def size_at():
    picture = Picture(rows=3)
    for caption, rows, colour in (("x in one run", 2, BLUE), ("x in the next", 3, ORANGE)):
        x = np.arange(5.0, 5 + 4 * rows).reshape(rows, 4)
        picture.grid(caption, x, (colour, np.s_[:, 0]))
        picture.arrow("axis 0")
        picture.grid("y", ops.SizeAt(0)(x), (colour, 0))
    picture.save("size-at")


def pooling():
    x = np.array([[[[1.0, 2, 0, 3], [2, 4, 4, 0], [5, 1, 1, 1], [1, 3, 1, 1]]]])
    picture = Picture(rows=4)
    picture.grid("x[0, 0]", x[0, 0], (BLUE, np.s_[:2, :2]), (ORANGE, np.s_[2:, 2:]))
    picture.arrow("2 by 2, stride 2")
    for caption, kind, extra in (
        ("MAX", "MAX", 0),
        ("AVG", "AVG", 0),
        ("PNORM, p = 2", "PNORM", 2),
    ):
        y = ops.LegacyPooling2D(2, 2, sh=2, sw=2, type=kind, extra=extra)(x)
        picture.grid(caption, y[0, 0], (BLUE, (0, 0)), (ORANGE, (1, 1)))
    picture.save("pooling")


def lrn():
    x = np.array([3.0, 4, 0, 1, 2, 2])
    picture = Picture(rows=1)
    picture.grid("the channels of x at one pixel", x, (BLUE, np.s_[0, :2]), (ORANGE, np.s_[0, 3:]))
    picture.arrow("depth 1, bias 0")
    y = ops.LocalResponseNormalization(depth=1, bias=0)(x)
    picture.grid("y: 3 / √(9 + 16), 2 / √(1 + 4 + 4)", y, (BLUE, (0, 0)), (ORANGE, (0, 4)))
    picture.save("lrn")


def upsampling3d():
    x = np.arange(1.0, 5).reshape(1, 1, 1, 2, 2)
    y = ops.Upsampling3d(2, 2, 2, ncdhw=True)(x)
    picture = Picture(rows=4)

    def plane(caption, values):
        colours = enumerate((BLUE, ORANGE, GREEN, PINK), 1)
        picture.grid(caption, values, *((colour, values == value) for value, colour in colours))

    plane("x at depth 0", x[0, 0, 0])
    picture.arrow("scales 2, 2, 2")
    for depth, values in enumerate(y[0, 0]):
        plane(f"y at depth {depth}", values)
    picture.save("upsampling3d")


if __name__ == "__main__":
    for draw in (im2col, size_at, pooling, lrn, upsampling3d):
        draw()
