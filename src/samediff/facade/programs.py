"""What has been compiled for a graph."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, TypeVar

from samediff.core.locks import GraphLock
from samediff.facade.expressions import Expressions

if TYPE_CHECKING:
    from samediff.training.step.stepper import Stepper

T = TypeVar("T")

# Each keeps the memory of its largest run.
MOST_PROGRAMS = 32
_MOST_SHORTCUTS = 256


class Programs:
    """Serves one version of a graph. It does not refer to the graph, and so can go before it."""

    def __init__(self, version: int, lock: GraphLock) -> None:
        self.version, self._lock = version, lock
        # From the arguments of a call straight to what it needs. Any may be forgotten.
        self.shortcuts: dict[Hashable, Any] = {}
        # By trainer, and by what they watch. They hold the programs of training.
        self.steppers: dict[object, dict[Hashable, Stepper]] = {}
        self.expressions = Expressions()
        # The one that was asked for last comes last.
        self._recent: dict[Hashable, Any] = {}

    def shortcut(self, key: Hashable, make: Callable[[], T]) -> T:
        found: T | None = self.shortcuts.get(key)
        if found is None:
            with self._lock.held():
                found = make()
                if len(self.shortcuts) >= _MOST_SHORTCUTS:
                    self.shortcuts.clear()
                self.shortcuts[key] = found
        return found

    def program(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` gives, kept while it is among the latest to be used."""
        with self._lock.held():
            found: T | None = self._recent.pop(key, None)
            if found is None:
                found = make()
                # A shortcut passes by the order of use, and would keep what is dropped here.
                self.shortcuts.clear()
                if len(self._recent) >= MOST_PROGRAMS:
                    del self._recent[next(iter(self._recent))]
            self._recent[key] = found
            return found
