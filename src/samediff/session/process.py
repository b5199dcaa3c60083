"""ONNX Runtime's functions about the whole process: its devices, its log and its seed."""

from __future__ import annotations

from collections.abc import Callable

from samediff.graph.seeds import global_generator_state
from samediff.session.options import CPU_PROVIDER

_seed: int | None = None


def get_available_providers() -> list[str]:
    """samediff answers to the name of ONNX Runtime's CPU provider."""
    return [CPU_PROVIDER]


def get_device() -> str:
    """Where models run."""
    return "CPU"


def set_default_logger_severity(level: int) -> None:
    """Accepted, and without effect: samediff keeps no log."""


def set_seed(seed: int) -> None:
    """Later sessions draw from this seed, in the random ops that have none of their own."""
    global _seed
    _seed = seed


def origin_of_seeds() -> Callable[[], bytes]:
    return global_generator_state if _seed is None else repr(_seed).encode
