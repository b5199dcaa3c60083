"""Shows listeners the passes that train nothing: validation, evaluation and inference."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from samediff.backends.feeds import Feeds
from samediff.core.dtypes import Array
from samediff.graph.graph import Reference
from samediff.training.listeners.base import Listener, Progress, active_in, relay
from samediff.training.step.tracing import checked_feeds, trace

# Like `graph.output`.
Compute: TypeAlias = Callable[[Feeds, Sequence[Reference]], dict[str, Array]]


@dataclass
class Observing:
    """`compute` tells no listener. `next_run_number` is what its random ops will draw from."""

    compute: Compute
    next_run_number: Callable[[], int]
    training: bool = False

    @contextmanager
    def operation(self, listeners: Iterable[Listener], at: Progress) -> Iterator[Compute]:
        """Gives a `compute` that the listeners who are active in `at.operation` see."""
        active = active_in(at.operation, listeners)
        with ExitStack() as stack:
            for listener in active:
                if not listener.is_active("training") or at.operation != "validation":
                    stack.callback(listener.close)
                listener.operation_start(at)
            yield partial(self._batch, active, at)
            relay("operation_end", active, at)()

    def _batch(
        self,
        listeners: Sequence[Listener],
        at: Progress,
        feeds: Feeds,
        wanted: Sequence[Reference],
    ) -> dict[str, Array]:
        required = [(each, at.graph[x]) for each in listeners for x in each.required_variables()]
        extra = [x for _, x in required]
        if watchers := [each for each in listeners if each.watches_ops(at)]:
            outputs = [*at.graph.resolve(wanted), *extra]
            hooks = (relay(hook, watchers, at) for hook in ("op_execution", "pre_op_execution"))
            values = checked_feeds(at.graph, outputs, feeds)
            trace(outputs, values, self.next_run_number(), *hooks, training=self.training)
        results = self.compute(feeds, [*wanted, *extra])
        at.values = {x.name: results[x.name] for x in extra}
        for listener, x in required:
            listener.activation_available(at, x, at.values[x.name])
        names = (x if isinstance(x, str) else x.name for x in wanted)
        return {name: results[name] for name in names}
