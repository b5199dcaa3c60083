"""Writing a graph to a file, and reading back the files that also hold the state of training."""

import copy
import itertools
import os
import warnings
from pathlib import Path
from typing import Any

from samediff.core.errors import ArgumentError, SameDiffError
from samediff.facade.differentiating import Differentiator
from samediff.facade.part import Part
from samediff.facade.running import Runner
from samediff.facade.trainers import Trainers
from samediff.formats.files import replacing
from samediff.graph.graph import Graph
from samediff.graph.inference import located
from samediff.training.adapters.editing import adapters_in, merge_adapters
from samediff.transforms.float_copies import float_copies_in, store_codes


class Files(Part):
    """Besides the graph, a file may hold what the other parts know."""

    def __init__(
        self, graph: Graph, runner: Runner, differentiator: Differentiator, trainers: Trainers
    ) -> None:
        super().__init__(graph)
        self._runner, self._differentiator, self._trainers = runner, differentiator, trainers

    def save(
        self,
        path: str | os.PathLike[str],
        opset: int | None,
        external_data: bool | None,
        keep_signature: bool,
    ) -> None:
        if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
            raise ArgumentError(f"{path!r:.60} is no path. Use one such as 'model.onnx'.", "save")
        target = Path(os.path.expanduser(os.fsdecode(path)))
        with self._runner.lock.held(), located(f"saving {target}"):
            if target.suffix.lower() == ".onnx":
                from samediff.formats.onnx.export.storing import export_onnx

                export_onnx(self.for_export(), target, opset, external_data, keep_signature)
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

        extras = Extras(
            self._runner.next_run_number(), self._differentiator.calls, *self._trainers.snapshot()
        )
        with replacing(path) as file:
            write_archive(file, self._graph, extras)

    def load_archive(self, path: Path, outputs: list[str] | None, **shaping: Any) -> None:
        from samediff.formats.archive.container import read_archive

        extras = read_archive(self._graph, path, outputs, **shaping)
        self._runner.run_numbers = itertools.count(extras.run_number)
        self._differentiator.calls = extras.gradient_calls
        self._trainers.restore(extras.training, extras.training_arrays)

    def load_nd4j(self, path: Path, outputs: list[str] | None, **shaping: Any) -> None:
        from samediff.formats.nd4j.importing import import_nd4j
        from samediff.formats.nd4j.training import read_training
        from samediff.training.config import config_from

        flat = import_nd4j(self._graph, path, outputs, **shaping)
        if outputs is not None or not flat.training_config:
            return
        try:
            saved = read_training(flat.training_config)
            self._trainers.own.set_config(config := config_from(saved.config))
        except SameDiffError as error:  # no reason to refuse a model that may only need to run
            warnings.warn(
                f"{path}: the training configuration is left out, since {error} "
                "To train, assign graph.training_config.",
                stacklevel=4,
            )
            return
        state = self._trainers.own.state
        state.iteration, state.epoch = saved.iteration, saved.epoch
        for name, arrays in flat.updater_state.items():
            state.set_updater_state(self._graph[name], config.updaters[0], arrays)

    def for_export(self) -> Graph:
        """The graph as other formats hold it: with adapters merged, and weights quantised."""
        if not (adapters_in(self._graph) or float_copies_in(self._graph)):
            return self._graph
        # Both replace arrays and write into none, so the copy can share them.
        arrays = (x.weight.array for x in self._graph.variables if x.weight is not None)
        merged = copy.deepcopy(self._graph, {id(array): array for array in arrays})
        merge_adapters(merged)
        store_codes(merged)
        return merged
