"""A differentiable graph engine: run, differentiate, edit, tune and write back a model file."""

import importlib
from typing import TYPE_CHECKING

from samediff.core.collector import collecting_seldom

with collecting_seldom():
    from samediff import ops
    from samediff.core.errors import SameDiffError
    from samediff.facade.samediff import SameDiff
    from samediff.formats.nd4j.named_ops import make_op
    from samediff.graph.contract.arguments import b_arg, d_arg, i_arg, t_arg
    from samediff.graph.contract.composite import CompositeOp
    from samediff.graph.contract.foreign import Attributes, Input, Onnx, TensorFlow
    from samediff.graph.contract.identity import OpType
    from samediff.graph.contract.op import DynamicCustomOp
    from samediff.graph.variable import Node, SDVariable, VariableType
    from samediff.loading import load, load_array
    from samediff.ops.namespaces.eager import (
        base,
        bitwise,
        cnn,
        image,
        linalg,
        loss,
        math,
        nn,
        random,
        rnn,
    )
    from samediff.ops.namespaces.tensor_array import TensorArray

if TYPE_CHECKING:
    from samediff.language.model import LanguageModel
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
        replace_onnxruntime,
        set_default_logger_severity,
    )
    from samediff.training.config import TrainingConfig
    from samediff.training.evaluation.classification import Evaluation, EvaluationBinary
    from samediff.training.evaluation.curves import (
        ROC,
        EvaluationCalibration,
        ROCBinary,
        ROCMultiClass,
    )
    from samediff.training.evaluation.regression import CustomEvaluation, RegressionEvaluation
    from samediff.training.history import History
    from samediff.training.listeners.base import HistoryListener, Listener
    from samediff.training.listeners.checkpoints import CheckpointListener
    from samediff.training.listeners.debugging import (
        ExecDebuggingListener,
        OpBenchmarkListener,
        ProfilingListener,
    )
    from samediff.training.listeners.display import ProgressBar, ScoreListener, TensorBoardListener
    from samediff.training.listeners.early_stopping import EarlyStopping
    from samediff.training.step.diagnosis import NotFiniteError
    from samediff.training.updaters.optimizers import (
        AdaDelta,
        AdaGrad,
        Adam,
        AdaMax,
        AdamW,
        AMSGrad,
        Nadam,
        Nesterovs,
        NoOp,
        RmsProp,
        Sgd,
        Updater,
    )
    from samediff.training.updaters.regularization import (
        L1Regularization,
        L2Regularization,
        WeightDecay,
    )
    from samediff.training.updaters.schedules import (
        CosineSchedule,
        CycleSchedule,
        ExponentialSchedule,
        FixedSchedule,
        InverseSchedule,
        MapSchedule,
        PolySchedule,
        RampSchedule,
        Schedule,
        SigmoidSchedule,
        StepSchedule,
    )

__version__ = "0.1.0"

__all__ = [
    "ROC",
    "AMSGrad",
    "AdaDelta",
    "AdaGrad",
    "AdaMax",
    "Adam",
    "AdamW",
    "Attributes",
    "CheckpointListener",
    "CompositeOp",
    "CosineSchedule",
    "CustomEvaluation",
    "CycleSchedule",
    "DynamicCustomOp",
    "EarlyStopping",
    "Evaluation",
    "EvaluationBinary",
    "EvaluationCalibration",
    "ExecDebuggingListener",
    "ExecutionMode",
    "ExecutionOrder",
    "ExponentialSchedule",
    "FixedSchedule",
    "GraphOptimizationLevel",
    "History",
    "HistoryListener",
    "IOBinding",
    "InferenceSession",
    "Input",
    "InverseSchedule",
    "L1Regularization",
    "L2Regularization",
    "LanguageModel",
    "Listener",
    "MapSchedule",
    "Nadam",
    "Nesterovs",
    "NoOp",
    "Node",
    "NotFiniteError",
    "Onnx",
    "OpBenchmarkListener",
    "OpType",
    "OrtValue",
    "PolySchedule",
    "ProfilingListener",
    "ProgressBar",
    "ROCBinary",
    "ROCMultiClass",
    "RampSchedule",
    "RegressionEvaluation",
    "RmsProp",
    "RunOptions",
    "SDVariable",
    "SameDiff",
    "SameDiffError",
    "Schedule",
    "ScoreListener",
    "SessionOptions",
    "Sgd",
    "SigmoidSchedule",
    "StepSchedule",
    "TensorArray",
    "TensorBoardListener",
    "TensorFlow",
    "TrainingConfig",
    "Updater",
    "VariableType",
    "WeightDecay",
    "b_arg",
    "base",
    "bitwise",
    "cnn",
    "d_arg",
    "get_available_providers",
    "get_device",
    "i_arg",
    "image",
    "linalg",
    "load",
    "load_array",
    "loss",
    "make_op",
    "math",
    "nn",
    "onnx_backend",
    "ops",
    "random",
    "replace_onnxruntime",
    "rnn",
    "set_default_logger_severity",
    "t_arg",
]

# The modules whose public names load on first use. The last needs onnx, which is slow to import.
_LATE_MODULES = (
    "training.listeners.checkpoints",
    "training.config",
    "training.listeners.debugging",
    "training.step.diagnosis",
    "training.listeners.display",
    "training.listeners.early_stopping",
    "training.evaluation.classification",
    "training.evaluation.curves",
    "training.evaluation.regression",
    "training.history",
    "training.listeners.base",
    "training.updaters.regularization",
    "training.updaters.schedules",
    "training.updaters.optimizers",
    "session",
)


def __getattr__(name: str) -> object:
    if name == "onnx_backend":
        return importlib.import_module(f"{__name__}.{name}")
    if name == "LanguageModel":
        return importlib.import_module(f"{__name__}.language.model").LanguageModel
    for path in _LATE_MODULES if name in __all__ else ():
        if hasattr(module := importlib.import_module(f"{__name__}.{path}"), name):
            return globals().setdefault(name, getattr(module, name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    """For completion: the public names, loaded or not, and none of the layers beneath them."""
    return [*__all__, "__version__"]
