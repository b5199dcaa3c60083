"""ND4J's training configuration, respelled as the JSON of a `TrainingConfig`.

The file names Java classes. Only the last part of such a name is read, to look it up here.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from samediff.core.errors import SameDiffError, UnsupportedError

_RATE = {"learning_rate": "learningRate"}
_ADAM = _RATE | {"beta1": "beta1", "beta2": "beta2", "epsilon": "epsilon"}
_INITIAL = {"initial": "initialValue"}

# For each class, which of ND4J's fields each of ours comes from.
_UPDATERS = {
    "AMSGrad": _ADAM,
    "AdaDelta": {"rho": "rho", "epsilon": "epsilon"},
    "AdaGrad": _RATE | {"epsilon": "epsilon"},
    "AdaMax": _ADAM,
    "Adam": _ADAM,
    "Nadam": _ADAM,
    "Nesterovs": _RATE | {"momentum": "momentum"},
    "NoOp": {},
    "RmsProp": _RATE | {"decay": "rmsDecay", "epsilon": "epsilon"},
    "Sgd": _RATE,
}
_CLASSES = _UPDATERS | {
    "L1Regularization": {"coefficient": "l1"},
    "L2Regularization": {"coefficient": "l2"},
    "WeightDecay": {"coefficient": "coeff", "apply_learning_rate": "applyLR"},
    "CycleSchedule": {
        "initial": "initialLearningRate",
        "maximum": "maxLearningRate",
        "length": "cycleLength",
        "annealing_length": "annealingLength",
        "annealing_decay": "annealingDecay",
    },
    "ExponentialSchedule": _INITIAL | {"gamma": "gamma"},
    "FixedSchedule": {"value": "value"},
    "InverseSchedule": _INITIAL | {"gamma": "gamma", "power": "power"},
    "MapSchedule": {"values": "values"},
    "PolySchedule": _INITIAL | {"power": "power", "length": "maxIter"},
    "RampSchedule": {"base": "baseSchedule", "length": "numIter"},
    "SigmoidSchedule": _INITIAL | {"gamma": "gamma", "step_size": "stepSize"},
    "StepSchedule": _INITIAL | {"decay_rate": "decayRate", "step": "step"},
}
_WITH_OWN_FORMULA = {*_UPDATERS, "PolySchedule"}


class SavedTraining(NamedTuple):
    config: dict[str, Any]
    iteration: int
    epoch: int


def read_training(text: str) -> SavedTraining:
    try:
        saved = json.loads(text)
        config = {
            "class": "TrainingConfig",
            "loss": saved.get("lossVariables") or None,
            "updater": _setting(saved["updater"]),
            "regularization": list(map(_setting, saved["regularization"] or ())),
            "minimize": saved["minimize"],
            "feature_mapping": saved.get("dataSetFeatureMapping") or [],
            "label_mapping": saved.get("dataSetLabelMapping") or [],
        }
        counts = (max(int(saved.get(key, 0)), 0) for key in ("iterationCount", "epochCount"))
        return SavedTraining(config, *counts)
    except SameDiffError:
        raise
    except (ArithmeticError, AttributeError, KeyError, RecursionError, TypeError, ValueError) as e:
        raise UnsupportedError(f"its form is not known ({type(e).__name__}: {e}).") from None


def _setting(saved: Mapping[str, Any]) -> dict[str, Any]:
    name = saved["@class"].rpartition(".")[2]
    if name not in _CLASSES:
        raise UnsupportedError(f"it uses {saved['@class']!r:.100}, which is not supported.")
    record: dict[str, Any] = {"class": name}
    for ours, theirs in _CLASSES[name].items():
        value = saved.get(f"{theirs}Schedule") or saved[theirs]
        if isinstance(value, dict):
            value = _setting(value) if "@class" in value else list(map(list, value.items()))
        record[ours] = value
    if name in _WITH_OWN_FORMULA:
        record["nd4j"] = True
    if "scheduleType" in saved:
        record["per"] = saved["scheduleType"].lower()
    return record
