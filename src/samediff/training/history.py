"""What training measured, epoch by epoch."""

from __future__ import annotations

from dataclasses import dataclass, field

from samediff.core.errors import UnknownNameError


@dataclass
class History:
    """One record for each epoch; `history["loss"]` is one measure across them.

    A record has "epoch" (from 0), "seconds"; the means over batches of "loss", "learning_rate",
    each of several losses and each regularisation score; each evaluation's metrics; and with
    validation data, the loss and metrics again behind "validation_".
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

    def __len__(self) -> int:
        return len(self.records)
