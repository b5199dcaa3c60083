"""Gradients: as arrays, as variables, and checked against finite differences."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np

from samediff.backends.executable import Executable
from samediff.backends.feeds import Feeds, require_mapping
from samediff.core.checks import shape_text
from samediff.core.dtypes import Array, as_array
from samediff.core.errors import ArgumentError, GradientError, ShapeError, quoted
from samediff.core.types import TensorType
from samediff.facade.part import Part
from samediff.facade.running import References, Runner, names_of
from samediff.facade.variants import as_in_training, feedable, inner_keys, inputs_for, without
from samediff.graph.graph import Graph, sources_of
from samediff.graph.task import Task
from samediff.graph.variable import SDVariable, VariableType
from samediff.transforms.copying import copy_into
from samediff.transforms.derivatives import batched_inputs
from samediff.transforms.finite_differences import Tolerance, require_close_gradients
from samediff.transforms.gradients import gradients
from samediff.transforms.named_gradients import (
    Derivative,
    NamedGradients,
    add_named_gradients,
    derived_anew,
)

# The losses, what is differentiated for, the outputs that have cotangents, other outputs, and
# the computed variables that are fed.
_Groups = tuple[tuple[SDVariable, ...], ...]


class Differentiator(Part):
    """Computes a graph's gradients, and remembers the `calls` that added some to it."""

    def __init__(
        self, graph: Graph, runner: Runner, default_losses: Callable[[], list[SDVariable]]
    ) -> None:
        super().__init__(graph)
        self._runner, self._default_losses = runner, default_losses
        self.calls: list[NamedGradients] = []

    def grad(
        self,
        loss: References | None,
        wrt: References,
        cotangents: Any,
        per_example: bool | References,
    ) -> list[SDVariable]:
        resolve = self._graph.resolve
        seeded: list[SDVariable] = []
        is_mapping = isinstance(cotangents, Mapping)
        if loss is None:
            loss = () if is_mapping and cotangents else self._default_losses()
        losses = resolve(loss)
        if is_mapping:
            seeded, cotangents = resolve(cotangents), list(cotangents.values())
        elif cotangents is not None:
            losses, seeded = [], losses
        batched: list[SDVariable] = []
        if per_example is not False:
            if seeded:
                raise ArgumentError("per_example takes no cotangents. Multiply the loss by them.")
            batched = batched_inputs(losses) if per_example is True else resolve(per_example)
            if not batched:
                raise GradientError("the loss reads no placeholder with an axis of examples.")
        with self._graph.undoing_on_error():
            seeds = self._seeds("cotangents", () if cotangents is None else cotangents, seeded)
            return self.add(Derivative("grad", losses + seeded, resolve(wrt), seeds, batched))

    def jvp(self, outputs: References, wrt: References, tangents: Any) -> list[SDVariable]:
        ys, xs = self._graph.resolve(outputs), self._graph.resolve(wrt)
        with self._graph.undoing_on_error():
            return self.add(Derivative("jvp", ys, xs, self._seeds("tangents", tangents, xs)))

    def _seeds(self, title: str, given: Any, like: Sequence[SDVariable]) -> list[SDVariable]:
        """Tangents or cotangents as variables, from variables, names or arrays."""
        graph, given = self._graph, given if isinstance(given, list | tuple) else [given]
        if len(given) != len(like):
            raise ArgumentError(
                f"found {len(given)} {title}, but one is needed for each of "
                f"{quoted(names_of(like))}. Pass a list of variables or arrays."
            )
        mark = graph.mark()
        seeds = [
            graph[seed] if isinstance(seed, str | SDVariable) else graph.literal(seed, x.dtype)
            for seed, x in zip(given, like)
        ]
        graph.gradient_nodes.update(graph.nodes_since(mark))  # or they would count as outputs
        return seeds

    def add(self, derivative: Derivative) -> list[SDVariable]:
        call = add_named_gradients(self._graph, derivative)
        if not self._graph.open_traces:
            self.calls.append(call)
        return [node.outputs[0] for node in call.named]

    def deriving_anew(self) -> AbstractContextManager[None]:
        """Around an edit, so that the gradients of `grad` follow it."""
        return derived_anew(self._graph, self.calls) if self.calls else nullcontext()

    def differentiate(
        self,
        feeds: Feeds | None,
        wrt: References,
        loss: References | None,
        cotangents: Feeds | None,
        outputs: References = (),
        training: bool = False,
    ) -> list[Array]:
        """The gradients for `wrt`, followed by `outputs` from the same pass."""
        feeds, cotangents = (require_mapping({} if m is None else m) for m in (feeds, cotangents))
        if loss is None:
            loss = () if cotangents else self._default_losses()
        resolve = self._graph.resolve
        inner = inner_keys(self._graph, feeds)
        groups = tuple([tuple(resolve(group)) for group in (loss, wrt, cotangents, outputs, inner)])
        key = groups, training, training and self._runner.batch_statistics
        executable, seeds, literals = self._runner.programs.shortcut(
            key, lambda: self._gradient_call(key)
        )
        given = dict(zip(seeds, [*cotangents.values(), *map(feeds.__getitem__, inner.values())]))
        given.update(literals)
        fed = [x for x in executable.task.inputs if x not in given]
        given.update(zip(fed, (feeds[k] for k in self._runner.keys(fed, without(feeds, inner)))))
        try:
            arrays = executable(
                [given[x] for x in executable.task.inputs], next(self._runner.run_numbers)
            )
        except ShapeError:  # if a cotangent is to blame, say so in the user's terms
            values = self._graph.output(feeds, _tensors(groups[2])).values()
            _require_shapes(
                groups[2], list(cotangents.values()), [np.array(y.shape) for y in values]
            )
            raise
        count = len(groups[1]) + len(groups[3])
        _require_shapes(groups[2], list(cotangents.values()), arrays[count:])
        return arrays[:count]

    def _gradient_call(
        self, call: tuple[_Groups, bool, bool]
    ) -> tuple[Executable, list[SDVariable], dict[SDVariable, Array]]:
        """The program, its inputs for cotangents and inner feeds, and the values of literals."""
        groups, *mode = call
        programs = self._runner.programs
        expressions = programs.expressions
        key, fed = expressions.formula([*itertools.chain(*groups)])
        fed = {x: op for x, op in fed.items() if x not in groups[4]}
        executable, seeds, inputs = programs.program(
            (key, *map(len, groups), *mode),
            partial(self._gradient_program, groups, list(fed), *mode),
        )
        expressions.note(self._graph, groups[0], partial(programs.shortcuts.pop, call, None))
        expressions.retire(self._graph, partial(self._in_use, groups))
        return executable, seeds, {x: op.array for x, op in zip(inputs, fed.values())}

    def _gradient_program(
        self, groups: _Groups, literals: Sequence[SDVariable], training: bool, statistics: bool
    ) -> tuple[Executable, list[SDVariable], list[SDVariable]]:
        private = Graph.scratch()
        inputs = [private.add_input(x.tensor_type.without_elements(), x.name) for x in literals]
        given = dict(zip(literals, inputs)) | inputs_for(private, groups[4])
        copies = copy_into(private, itertools.chain(*groups), given)
        if training and copies:
            again = as_in_training(list(copies.values()), statistics)
            copies, inputs = {x: again[y] for x, y in copies.items()}, [again[x] for x in inputs]
            private = next(iter(again.values())).graph
        losses, variables, seeded, forward, inner = ([copies[x] for x in group] for group in groups)
        seeds = [
            private.add_input(feedable(y), private.unused_name(f"cotangent of {y.name}"))
            for y in seeded
        ]
        results = gradients(losses, variables, zip(seeded, seeds))
        shapes = [y.shape_of() for y in _tensors(seeded)]
        task = Task((*results, *forward, *shapes), training=training)
        return self._runner.prepare(task), [*seeds, *inner], inputs

    def _in_use(self, groups: _Groups) -> set[SDVariable]:
        """What this call, or the graph itself, refers to."""
        graph = self._graph
        outputs = graph.outputs if graph.has_fixed_outputs else ()
        used = {*itertools.chain(*groups), *graph.loss_variables, *outputs}
        with suppress(GradientError):
            used.update(self._default_losses())
        return used

    def check(
        self,
        wide: Differentiator,
        feeds: Feeds | None,
        wrt: References | None,
        losses: Sequence[SDVariable],
        tolerance: Tolerance,
    ) -> None:
        """Compare gradients with central differences, both from `wide`, that of a float64 copy."""
        graph, copy = self._graph, wide._graph
        if wrt is None:
            sources = (x for x in sources_of(losses) if x.is_differentiable)
            wrt = [x for x in sources if x.variable_type is not VariableType.CONSTANT]
        feeds = require_mapping({} if feeds is None else feeds)
        fed = dict(zip((graph[k].name if k in graph else k for k in feeds), feeds.values()))
        variables, losses = (copy.resolve(names_of(xs)) for xs in (graph.resolve(wrt), losses))
        for x, found in zip(variables, wide.differentiate(fed, variables, losses, None)):
            require_close_gradients(x, found, losses, fed, tolerance)


def _tensors(variables: Sequence[SDVariable]) -> list[SDVariable]:
    return [x for x in variables if isinstance(x.type, TensorType)]


def _require_shapes(
    outputs: Sequence[SDVariable], cotangents: Sequence[Any], shapes: Sequence[Array]
) -> None:
    """A cotangent of size 1 where the output's size is dynamic would otherwise be broadcast."""
    tensors = [(y, g) for y, g in zip(outputs, cotangents) if isinstance(y.type, TensorType)]
    for (y, cotangent), shape in zip(tensors, shapes):
        if (found := list(as_array(cotangent).shape)) != shape.tolist():
            raise ShapeError(
                f"found {shape_text(found)}, but it must be {shape_text(shape.tolist())}.",
                f"the cotangent of {y.name!r}",
            )
