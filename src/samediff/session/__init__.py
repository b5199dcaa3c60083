"""ONNX Runtime's Python interface, so that a script needs only `import samediff as ort`."""

from samediff.session.binding import IOBinding
from samediff.session.inference import InferenceSession
from samediff.session.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from samediff.session.process import (
    get_available_providers,
    get_device,
    set_default_logger_severity,
)
from samediff.session.replacing import replace_onnxruntime
from samediff.session.values import OrtValue

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "get_available_providers",
    "get_device",
    "replace_onnxruntime",
    "set_default_logger_severity",
]
