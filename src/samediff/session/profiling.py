"""A session's profile, in the form of ONNX Runtime's: a Chrome trace of its runs and kernels."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any

from samediff.backends.plan import Plan
from samediff.core.errors import FileError
from samediff.session.options import CPU_PROVIDER

_MOST_EVENTS = 1_000_000  # as in ONNX Runtime; a service may never end its profile


class Profile:
    def __init__(self, prefix: str | os.PathLike[str]) -> None:
        self.start_time_ns, self._start = time.time_ns(), time.perf_counter()
        self._name = f"{os.fspath(prefix)}_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}.json"
        self._path = os.path.abspath(self._name)
        self._events: list[dict[str, Any]] = []

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._add("Session", name, start, time.perf_counter() - start, {})

    def add_kernels(self, plan: Plan) -> None:
        """Those of a run that has just ended, end to end. A loop's turns are added up."""
        start = time.perf_counter() - plan.seconds
        for step in plan.steps:
            details = {"op_name": "+".join(step.ops), "provider": CPU_PROVIDER, "nodes": step.nodes}
            self._add("Node", f"{step.node}_kernel_time", start, step.seconds, details)
            start += step.seconds

    def write(self) -> str:
        try:
            with open(self._path, "w", encoding="utf-8") as file:
                json.dump(self._events, file)
        except OSError as error:
            raise FileError(f"it cannot be written: {error.strerror}.", self._name) from None
        return self._name

    def _add(
        self, category: str, name: str, start: float, seconds: float, details: dict[str, Any]
    ) -> None:
        if len(self._events) < _MOST_EVENTS:
            event = {"cat": category, "name": name, "ph": "X", "args": details}
            thread = {"pid": os.getpid(), "tid": threading.get_native_id()}
            times = {"ts": round((start - self._start) * 1e6), "dur": round(seconds * 1e6)}
            self._events.append(event | thread | times)
