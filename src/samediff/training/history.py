"""What training measured, epoch by epoch."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

from samediff.core.errors import ArgumentError, UnknownNameError
from samediff.formats.files import replacing

# Beyond this an axis overflows. Such a value is left out, as NaN and infinity are.
_LARGEST_DRAWN = 1e300


@dataclass
class History:
    """One record for each epoch; `history["loss"]` is one measure across them.

    A record has "epoch" (from 0), "seconds"; "loss" and each of several losses, for all the
    examples together; the means over batches of "learning_rate" and each regularisation score; each
    evaluation's metrics; and with validation data, the loss and metrics again behind "validation_".
    """

    records: list[dict[str, float]] = field(default_factory=list)

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for record in self.records for name in record))

    @property
    def loss_curve(self) -> list[float]:
        return [record["loss"] for record in self.records]

    def __getitem__(self, name: str) -> list[float]:
        """The values from the epochs that measured it."""
        if name not in self.names:
            raise UnknownNameError.among("measure", name, self.names)
        return [record[name] for record in self.records if name in record]

    def save_picture(self, path: str | os.PathLike[str]) -> None:
        """Draw the curves to a PNG file, with training and validation side by side."""
        if not os.fspath(path).lower().endswith(".png"):
            raise ArgumentError("the name must end in .png.", os.fspath(path))
        if (picture := self._repr_png_()) is None:
            raise ArgumentError("no epoch has finished, so there are no curves to draw.")
        with replacing(os.path.expanduser(path)) as file:
            file.write(picture)

    def _repr_png_(self) -> bytes | None:
        """How a notebook draws it. Given None, it shows the text."""
        from samediff.training.plotting import picture_of

        panels: dict[str, dict[str, list[tuple[float, float]]]] = {}
        for record in self.records:
            for name, value in record.items():
                if name not in ("epoch", "seconds") and abs(value) < _LARGEST_DRAWN:
                    measure = name.removeprefix("validation_")
                    side = "training" if measure == name else "validation"
                    curve = panels.setdefault(measure, {}).setdefault(side, [])
                    curve.append((record["epoch"] + 1, value))
        return picture_of(panels) if panels else None

    def __len__(self) -> int:
        return len(self.records)
