"""Showing what the compiler made of a graph."""

from __future__ import annotations

from samediff.backends.executable import compiled
from samediff.backends.feeds import Feeds, require_mapping
from samediff.backends.plan import Plan
from samediff.facade.running import References, Running
from samediff.graph.task import Task


class Explaining(Running):
    """The part of `SameDiff` that times kernels."""

    def explain(self, feeds: Feeds | None = None, outputs: References | None = None) -> Plan:
        """The compiled plan for these feeds: its kernels and host steps, and the time of each."""
        fed = require_mapping({} if feeds is None else feeds)
        task = Task(tuple(self.outputs if outputs is None else self.resolve(outputs)))
        values = [fed[key] for key in self._keys(task.inputs, fed)]
        return compiled(task, self._options).explain(values, 0)
