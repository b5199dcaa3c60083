"""Writing a graph to a file, and reading back the files that also hold the state of training."""

import itertools
import os
import warnings
from pathlib import Path
from typing import Any

from samediff.core.errors import ArgumentError, SameDiffError
from samediff.facade.training import Training
from samediff.formats.files import replacing
from samediff.graph.inference import located


class Saving(Training):
    """The part of `SameDiff` that writes files."""

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        opset: int | None = None,
        external_data: bool | None = None,
        keep_signature: bool = True,
    ) -> None:
        """Write the graph in the format that the suffix names. A failure harms no older file.

        A .samediff file holds the whole graph and the state of its training, and takes no options.

        An .onnx file holds what `outputs` need, in inference mode. Its `opset` is by default the
        source file's, or else the lowest from 17 that holds the graph. With `external_data`, the
        default over 2 GB or if the source had it, weights go to `<path>.data`. Without
        `keep_signature`, inputs and outputs declare the graph's shapes and not the source file's.
        """
        if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
            raise ArgumentError(f"{path!r:.60} is no path. Use one such as 'model.onnx'.", "save")
        target = Path(os.path.expanduser(os.fsdecode(path)))
        with self._lock.held(), located(f"saving {target}"):
            if target.suffix.lower() == ".onnx":
                from samediff.formats.onnx.export.storing import export_onnx

                export_onnx(self._for_export(), target, opset, external_data, keep_signature)
            elif target.suffix.lower() != ".samediff":
                raise ArgumentError(
                    "the name must end in .onnx or, to keep the state of training, in .samediff."
                )
            elif (opset, external_data, keep_signature) != (None, None, True):
                raise ArgumentError("opset, external_data and keep_signature are for .onnx files.")
            else:
                self._save_archive(target)

    def _save_archive(self, path: Path) -> None:
        from samediff.formats.archive.container import Extras, write_archive

        extras = Extras(self._next_run_number(), self._gradient_calls, *self._training_snapshot())
        with replacing(path) as file:
            write_archive(file, self, extras)

    def _load_archive(self, path: Path, outputs: list[str] | None, **shaping: Any) -> None:
        from samediff.formats.archive.container import read_archive

        extras = read_archive(self, path, outputs, **shaping)
        self._run_numbers = itertools.count(extras.run_number)
        self._gradient_calls = extras.gradient_calls
        self._restore_training(extras.training, extras.training_arrays)

    def _load_nd4j(self, path: Path, outputs: list[str] | None, **shaping: Any) -> None:
        from samediff.formats.nd4j.importing import import_nd4j
        from samediff.formats.nd4j.training import read_training
        from samediff.training.config import config_from

        flat = import_nd4j(self, path, outputs, **shaping)
        if outputs is not None or not flat.training_config:
            return
        try:
            saved = read_training(flat.training_config)
            self.training_config = config = config_from(saved.config)
        except SameDiffError as error:  # no reason to refuse a model that may only need to run
            warnings.warn(
                f"{path}: the training configuration is left out, since {error} "
                "To train, assign graph.training_config.",
                stacklevel=3,
            )
            return
        state = self.training_state
        state.iteration, state.epoch = saved.iteration, saved.epoch
        for name, arrays in flat.updater_state.items():
            state.set_updater_state(self[name], config.updater, arrays)
