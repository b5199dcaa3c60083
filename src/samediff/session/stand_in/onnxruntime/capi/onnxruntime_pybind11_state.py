"""The names of ONNX Runtime's native module."""

# ruff: noqa: F401

from importlib.metadata import Distribution as _Distribution

import samediff as _samediff
from samediff.session import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    InferenceSession,
    IOBinding,
    OrtValue,
    RunOptions,
    SessionOptions,
    get_available_providers,
    get_device,
    set_default_logger_severity,
)
from samediff.session.descriptions import ModelMetadata, NodeArg
from samediff.session.errors import (
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    ModelLoadCanceled,
    NeverRaised,
    NoSuchFile,
    NotImplemented,
    RuntimeException,
)
from samediff.session.process import set_seed
from samediff.session.replacing import STAND_IN as _STAND_IN
from samediff.session.values import copy_tensors

from ._hardware import *  # noqa: F403
from ._refused import *  # noqa: F403

DeviceReset = EngineError = EPFail = ModelLoaded = NeverRaised
ModelRequiresCompilation = NoModel = NotFound = NeverRaised
SessionIOBinding = IOBinding


def get_all_providers() -> list[str]:
    """Programs check a provider's name against these, so the usual ones are here."""
    others = "Tensorrt CUDA MIGraphX ROCM OpenVINO Dnnl QNN CoreML Dml WebGpu Xnnpack CANN Azure"
    return [f"{name}ExecutionProvider" for name in others.split()] + get_available_providers()


def get_version_string() -> str:
    """That of the release whose interface this is."""
    return _Distribution.at(_STAND_IN / "onnxruntime.dist-info").version


def get_build_info() -> str:
    return f"samediff {_samediff.__version__}"


def print_debug_info() -> None:
    print(f"{get_build_info()}, standing in for ONNX Runtime {get_version_string()}")


def has_collective_ops() -> bool:
    return False


def _without_effect(*arguments: object, **options: object) -> None:
    """samediff has no telemetry, log or GPU libraries, and its own threads and allocator."""


create_and_register_allocator = create_and_register_allocator_v2 = _without_effect
disable_telemetry_events = enable_telemetry_events = _without_effect
set_default_logger_callback = set_default_logger_verbosity = _without_effect
preload_dlls = set_global_thread_pool_sizes = _without_effect
