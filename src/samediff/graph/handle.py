"""How variables and nodes refer to their graph."""

from __future__ import annotations

import functools
import gc
import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from samediff.graph.graph import Graph

Handle: TypeAlias = "Callable[[], Graph]"

# A full collection takes about as long as loading so many bytes does.
_LEAST_COLLECTED_BYTES = 2**24


class ItsGraph:
    """The attribute `graph` of a variable or a node, which goes through the graph's handle."""

    def __get__(self, member: Any, _: type) -> Graph:
        return self if member is None else member._handle()  # type: ignore[return-value]

    def __set__(self, member: Any, graph: Graph) -> None:
        member._handle = graph.handle


class WeakHandle:
    """Notices when the user drops a graph, which the cycles among its contents would hide.

    The user may still have a variable, so the contents pass to an heir of the same class, which is
    their graph from then on. Whether anything can reach them only Python's collector can tell, and
    it goes by the number of objects, not by their bytes. So for large weights it is called at once.
    """

    def __init__(self, graph: Graph) -> None:
        self._class, self._state = type(graph), vars(graph)
        self._original = weakref.ref(graph, functools.partial(_dropped, weakref.ref(self)))
        self._heirs: list[Graph] = []

    def __call__(self) -> Graph:
        return self._original() or self._heir()

    def _heir(self) -> Graph:
        if not self._heirs:
            heir = object.__new__(self._class)
            vars(heir).update(self._state)
            self._heirs.append(heir)  # of threads that race here, the first has the whole state
            self._state.clear()  # which the original holds until it is quite gone
        return self._heirs[0]


def _dropped(reference: weakref.ref[WeakHandle], _: object) -> None:
    if (handle := reference()) is None or sys.is_finalizing():
        return
    graph = handle()
    graph.drop_programs()
    size = sum(x.weight.array.nbytes for x in graph.variables if x.weight is not None)
    del graph, handle
    if size >= _LEAST_COLLECTED_BYTES:
        gc.collect()
