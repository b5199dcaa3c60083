"""The settings that scripts give ONNX Runtime. Most steer parts that samediff does not have."""

from __future__ import annotations

import enum
import os
from dataclasses import dataclass, field

CPU_PROVIDER = "CPUExecutionProvider"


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


@dataclass(kw_only=True)
class RunOptions:
    """Accepted, and without effect."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""

    def add_run_config_entry(self, key: str, value: str) -> None:
        """Accepted, and without effect."""


@dataclass(kw_only=True)
class SessionOptions:
    """`intra_op_num_threads` sets the threads; 0 is one for each core.

    The model is written to `optimized_model_filepath`, if that is set, since scripts go on to load
    it from there. The other attributes are accepted, and have no effect.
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
    _sizes: dict[str, int] = field(default_factory=dict, init=False, repr=False)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Fix the inputs' open sizes that have this name."""
        self._sizes[name] = size

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Accepted, and without effect."""


def get_available_providers() -> list[str]:
    """samediff answers to the name of ONNX Runtime's CPU provider."""
    return [CPU_PROVIDER]


def get_device() -> str:
    """Where models run."""
    return "CPU"


def set_default_logger_severity(level: int) -> None:
    """Accepted, and without effect: samediff keeps no log."""
