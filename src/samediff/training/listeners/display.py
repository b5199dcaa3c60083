"""Listeners that show training as it goes: printed lines, a progress bar, and event files."""

from __future__ import annotations

import os
import sys
import time
from typing import Any

from samediff.core.errors import FileError, UnsupportedError
from samediff.training.listeners.base import Listener, Progress
from samediff.training.settings import checked_count


class ScoreListener(Listener):
    """Prints the loss to stderr every so many iterations, and each epoch's record."""

    first_rank_only = True

    def __init__(self, frequency: int = 10) -> None:
        self.frequency = checked_count("frequency", frequency)

    def iteration_done(self, at: Progress) -> None:
        if at.state.iteration % self.frequency == 0:
            print(f"iteration {at.state.iteration}: loss {at.loss:.4g}", file=sys.stderr)

    def epoch_end(self, at: Progress) -> None:
        print(_epoch_summary(at), file=sys.stderr)


class ProgressBar(Listener):
    """On stderr: a line for each epoch and, on a terminal, a bar with the loss and time left."""

    first_rank_only = True

    def __init__(self) -> None:
        self._bar: Any = None

    def operation_start(self, at: Progress) -> None:
        from rich import console, progress

        terminal = console.Console(stderr=True, highlight=False)
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}"),
            progress.BarColumn(),
            progress.TextColumn("{task.fields[loss]}"),
            progress.TimeRemainingColumn(),
            console=terminal,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
            disable=not terminal.is_terminal,
        )
        total = at.batches_per_epoch and at.batches_per_epoch * len(at.epochs)
        self._task = self._bar.add_task("", total=total, completed=self._done(at), loss="")
        if terminal.is_terminal:
            self._bar.start()

    def epoch_start(self, at: Progress) -> None:
        self._bar.update(self._task, description=f"epoch {len(at.history) + 1}/{len(at.epochs)}")

    def iteration_done(self, at: Progress) -> None:
        self._bar.update(self._task, completed=self._done(at), loss=f"loss {at.loss:<9.4g}")

    def epoch_end(self, at: Progress) -> None:
        self._bar.console.print(_epoch_summary(at), markup=False, soft_wrap=True)

    def close(self) -> None:
        if self._bar is not None and self._bar.live.is_started:
            self._bar.stop()

    @staticmethod
    def _done(at: Progress) -> int:
        return len(at.history) * (at.batches_per_epoch or 0) + at.state.position


class TensorBoardListener(Listener):
    """Writes the loss and learning rate every `frequency` iterations, and each epoch's record."""

    first_rank_only = True

    def __init__(self, folder: str | os.PathLike[str], frequency: int = 1) -> None:
        self.folder = os.path.expanduser(folder)
        self.frequency = checked_count("frequency", frequency)
        self._writer: Any = None

    def operation_start(self, at: Progress) -> None:
        try:
            from tensorboard.summary.writer.event_file_writer import EventFileWriter
        except ImportError:
            raise UnsupportedError(
                "event files need the tensorboard package. Install samediff[tensorflow]."
            ) from None
        try:
            os.makedirs(self.folder, exist_ok=True)
            self._writer = EventFileWriter(self.folder, flush_secs=10)
        except OSError as error:
            raise FileError(f"cannot write events in {self.folder}: {error.strerror}.") from None

    def iteration_done(self, at: Progress) -> None:
        if at.state.iteration % self.frequency == 0:
            values = {"loss": at.loss, "learning_rate": at.learning_rate}
            self._write("iteration", at.state.iteration, values)

    def epoch_end(self, at: Progress) -> None:
        self._write("epoch", at.state.epoch, at.history.records[-1])
        self._writer.flush()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None

    def _write(self, group: str, step: int, values: dict[str, float]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        event = Event(wall_time=time.time(), step=step)
        for name, value in values.items():
            if name != "epoch":
                event.summary.value.add(tag=f"{group}/{name}", simple_value=value)
        self._writer.add_event(event)


def _epoch_summary(at: Progress) -> str:
    """The latest epoch in one line: its losses, and the first metric of validation."""
    record = at.history.records[-1]
    shown = ["loss", "validation_loss"]
    metrics = [name for name in record if name.startswith("validation_") and name not in shown]
    measures = (
        f"{n.replace('_', ' ')} {record[n]:.4g}" for n in shown + metrics[:1] if n in record
    )
    return f"epoch {len(at.history)}/{len(at.epochs)}: {', '.join(measures)}"
