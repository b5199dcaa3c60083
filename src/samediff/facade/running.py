"""Running a graph, and its gradients."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from samediff.backends.executable import Executable, prepare
from samediff.backends.feeds import keys_for, require_mapping
from samediff.backends.options import BackendName, Options, Precision
from samediff.core.dtypes import Array
from samediff.core.errors import GradientError, quoted
from samediff.core.types import TensorType, ValueType
from samediff.graph.graph import Graph, Reference, nodes_needed_for
from samediff.graph.task import Task
from samediff.graph.variable import SDVariable
from samediff.ops.shapes import Identity
from samediff.transforms.copying import copy_into
from samediff.transforms.gradients import gradients

T = TypeVar("T")
Feeds = Mapping[Any, Any]
References = Reference | Iterable[Reference]


class Running(Graph):
    """The part of `SameDiff` that runs."""

    def __init__(
        self,
        *,
        backend: BackendName = "compiled",
        threads: int | None = None,
        precision: Precision = "float32",
        device: str = "cpu",
    ) -> None:
        super().__init__()
        self._options = Options(backend, threads, precision, device)
        self._run_numbers = itertools.count()
        self._cache: tuple[int, dict[Hashable, Any]] = (self.version, {})

    def output(
        self, feeds: Feeds | None = None, outputs: References | None = None
    ) -> dict[str, Array]:
        """Compute `outputs` (by default the graph's), keyed by the names as they were asked for."""
        feeds = {} if feeds is None else feeds
        wanted = self.outputs if outputs is None else _as_list(outputs)

        def plan() -> tuple[list[str], Executable, list[Any]]:
            executable = self._forward(self.resolve(wanted))
            return _names(wanted), executable, self._keys(executable.task.inputs, feeds)

        names, executable, keys = self._cached((*wanted, None, *require_mapping(feeds)), plan)
        return dict(zip(names, executable([feeds[key] for key in keys], next(self._run_numbers))))

    def calculate_gradients(
        self,
        feeds: Feeds | None,
        wrt: References,
        loss: References | None = None,
        cotangents: Feeds | None = None,
    ) -> dict[str, Array]:
        """The gradient of `loss` for each of `wrt`. A loss that is no scalar is summed.

        `cotangents` maps outputs to arrays, and adds the gradient of sum(output * cotangent).
        With neither, the loss is the graph's own.
        """
        wanted = _as_list(wrt)
        return dict(zip(_names(wanted), self._differentiate(feeds, wanted, loss, cotangents)))

    def grad(self, loss: References, wrt: References) -> list[SDVariable]:
        """Add the gradients of `loss` to the graph, as variables named `<name>-grad`."""
        mark, variables = self.mark(), self.resolve(wrt)
        with self.undoing_on_error():
            results = gradients(self.resolve(loss), variables)
        needed = set(nodes_needed_for(results))
        self.remove([node for node in self.nodes_since(mark) if node not in needed])
        named = [self._named_gradient(x, result) for x, result in zip(variables, results)]
        self.gradient_nodes.update(self.nodes_since(mark))
        return named

    def _named_gradient(self, x: SDVariable, result: SDVariable) -> SDVariable:
        return self.add_node(
            Identity(), [result], output_names=[self.unused_name(f"{x.name}-grad")]
        ).outputs[0]

    def _default_losses(self) -> list[SDVariable]:
        """What is differentiated when no loss is named."""
        if losses := self.loss_variables:
            return losses
        if len(outputs := self.outputs) != 1:
            found = quoted(y.name for y in outputs[:8]) or "none"
            raise GradientError(f"no loss is named, and the outputs are {found}. Pass loss=.")
        return outputs

    def _differentiate(
        self,
        feeds: Feeds | None,
        wrt: References,
        loss: References | None,
        cotangents: Feeds | None,
        outputs: References = (),
    ) -> list[Array]:
        """The gradients for `wrt`, followed by `outputs` from the same pass."""
        feeds, cotangents = (require_mapping({} if m is None else m) for m in (feeds, cotangents))
        if loss is None:
            loss = () if cotangents else self._default_losses()
        groups = tuple(tuple(self.resolve(group)) for group in (loss, wrt, cotangents, outputs))

        def plan() -> tuple[Executable, list[SDVariable]]:
            private = Graph.scratch()
            copies = copy_into(private, itertools.chain(*groups))
            losses, variables, seeded, forward = ([copies[x] for x in group] for group in groups)
            seeds = [
                private.add_input(_feedable(y), private.unused_name(f"cotangent of {y.name}"))
                for y in seeded
            ]
            results = gradients(losses, variables, zip(seeded, seeds))
            return self._prepare(Task((*results, *forward))), seeds

        executable, seeds = self._cached(groups, plan)
        given = dict(zip(seeds, cotangents.values()))
        fed = [x for x in executable.task.inputs if x not in given]
        given.update(zip(fed, (feeds[key] for key in self._keys(fed, feeds))))
        return executable([given[x] for x in executable.task.inputs], next(self._run_numbers))

    def _forward(self, outputs: Sequence[SDVariable]) -> Executable:
        return self._cached(("forward", *outputs), lambda: self._prepare(Task(tuple(outputs))))

    def _prepare(self, task: Task) -> Executable:
        return prepare(task, self._options)

    def _keys(self, inputs: Sequence[SDVariable], feeds: Feeds) -> list[Any]:
        return keys_for(self, inputs, list(feeds))

    def _cached(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` gives, kept until the graph is next edited."""
        version, table = self._cache
        if version != self.version:
            version, table = self._cache = self.version, {}
        if key not in table:
            table[key] = make()
        result: T = table[key]
        return result


def _feedable(y: SDVariable) -> ValueType:
    """The type of a cotangent for `y`: its fixed sizes, and any others."""
    if y.shape is None:
        return y.type
    return TensorType.with_open_sizes(y.dtype, [s if isinstance(s, int) else None for s in y.shape])


def _as_list(references: References) -> list[Reference]:
    return [references] if isinstance(references, str | SDVariable) else list(references)


def _names(references: Iterable[Reference]) -> list[str]:
    return [r if isinstance(r, str) else r.name for r in references]
