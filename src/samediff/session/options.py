"""The settings that scripts give ONNX Runtime. Most steer parts that samediff does not have."""

from __future__ import annotations

import enum
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from samediff.core.dtypes import Array
from samediff.core.errors import ArgumentError, UnknownNameError, UnsupportedError
from samediff.session import errors
from samediff.session.values import OrtValue, tensor_in

CPU_PROVIDER = "CPUExecutionProvider"
NO_ADAPTERS = "adapter files are not read. Feed the adapter's weights to `run`, by name."

# The entry that says where the data files are, for a model that is given as bytes.
DATA_FOLDER = "session.model_external_initializers_file_folder_path"
# The entries that change ONNX Runtime's results or files, each with the one value that is met.
REFUSED_ENTRIES = {
    "ep.context_enable": "0",
    "optimization.enable_cast_chain_elimination": "0",
    "optimization.enable_gelu_approximation": "0",
    "session.compile_only": "0",
    "session.disable_cpu_ep_fallback": "0",
    "session.enable_quant_qdq_cleanup": "0",
    "session.gqa_value_layout": "BNSH",
    "session.load_model_format": "ONNX",
    "session.save_model_format": "ONNX",
    "session.set_denormal_as_zero": "0",
}


class GraphOptimizationLevel(enum.IntEnum):
    """Every level compiles the same program."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    """In both modes, kernels run one after another, each on all threads."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    """The compiler chooses the order itself."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


def _table() -> Any:
    return field(default_factory=dict, init=False, repr=False)


@dataclass(kw_only=True)
class RunOptions:
    """Setting `terminate`, from any thread, stops the runs that were given these options.

    The other attributes are accepted, and have no effect.
    """

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    terminate: bool = False
    only_execute_path_to_fetches: bool = False
    _entries: dict[str, str] = _table()

    def add_run_config_entry(self, key: str, value: str) -> None:
        """Kept, and without effect: none changes a result on the CPU."""
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        """What was added."""
        return _entry(self._entries, key)

    def add_active_adapter(self, adapter: object) -> None:
        """Refused."""
        raise errors.also(UnsupportedError(NO_ADAPTERS), errors.NotImplemented)


@dataclass(kw_only=True, slots=True, weakref_slot=True)
class SessionOptions:
    """`intra_op_num_threads` sets the threads; 0 is one for each core.

    The model is written to `optimized_model_filepath`, if that is set, since scripts go on to load
    it from there. `enable_profiling` times each run, for a file named after `profile_file_prefix`.
    The other attributes are accepted, and have no effect.
    """

    intra_op_num_threads: int = 0
    optimized_model_filepath: str | os.PathLike[str] = ""
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    use_deterministic_compute: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    profile_file_prefix: str | os.PathLike[str] = "onnxruntime_profile_"
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    use_per_session_threads: bool = True
    _entries: dict[str, str] = _table()
    _sizes_by_name: dict[str, int] = _table()
    _sizes_by_denotation: dict[str, int] = _table()
    _initializers: dict[str, Array] = _table()
    _external_initializers: dict[str, Array] = _table()
    _files: dict[Path, memoryview] = _table()
    _is_cancelled: bool = field(default=False, init=False, repr=False)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Fix the inputs' dynamic dimensions that have this name."""
        self._sizes_by_name[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """Fix the inputs' dynamic dimensions that the file marks so, as with "DATA_BATCH"."""
        self._sizes_by_denotation[denotation.upper()] = size

    def add_initializer(self, name: str, value: OrtValue) -> None:
        """Use this value in place of the file's, if the file has one of that name."""
        _add_once(self._initializers, name, tensor_in(value))

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        """Use these values in place of the file's, whose data files need not exist."""
        _require_as_many(names, values)
        for name, value in zip(names, values):
            _add_once(self._external_initializers, name, tensor_in(value))

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        """Read these bytes in place of the model's data files of these names."""
        _require_as_many(names, buffers)
        _require_as_many(names, lengths)
        for name, buffer, length in zip(names, buffers, lengths):
            _add_once(self._files, Path(name), memoryview(buffer).cast("B")[:length])

    def add_session_config_entry(self, key: str, value: str) -> None:
        """A session refuses those that would change its results."""
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        """What was added."""
        return _entry(self._entries, key)

    def set_load_cancellation_flag(self, value: bool) -> None:
        """While it is set, making a session with these options fails."""
        self._is_cancelled = value

    def register_custom_ops_library(self, library_name: str) -> None:
        """Refused."""
        reason = "ONNX Runtime's libraries of ops cannot be loaded. Write the ops in Python."
        raise errors.also(UnsupportedError(reason, str(library_name)), errors.Fail)

    def _require_supported(self) -> None:
        for key, met in REFUSED_ENTRIES.items():
            if (value := self._entries.get(key) or met) != met:
                raise UnsupportedError(
                    f"the config entry {key!r} is {value!r}, but samediff can only do as {met!r} "
                    "says. Leave the entry out."
                )


def _entry(entries: Mapping[str, str], key: str) -> str:
    if key not in entries:
        raise errors.misuse(UnknownNameError.among("config entry", key, entries))
    return entries[key]


def _add_once(table: dict[Any, Any], name: str | Path, value: object) -> None:
    if name in table:
        error = ArgumentError(f"these options already hold a value for {str(name)!r}.")
        raise errors.also(error, errors.InvalidArgument, RuntimeError)
    table[name] = value


def _require_as_many(names: Sequence[str], values: Sequence[object]) -> None:
    if len(names) != len(values):
        raise errors.misuse(
            ArgumentError(f"there are {len(names)} names for {len(values)} values.")
        )
