"""Gradients: as arrays, as variables, and checked against finite differences."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np

from samediff.backends.executable import Executable
from samediff.backends.feeds import Feeds, require_mapping
from samediff.core.checks import shape_text
from samediff.core.dtypes import FLOAT64, Array, DataTypeLike, as_array, as_dtype
from samediff.core.errors import GradientError, ShapeError
from samediff.core.types import TensorType, ValueType
from samediff.facade.expressions import Expressions
from samediff.facade.running import References, Running, as_list, names_of
from samediff.graph.graph import Graph, sources_of
from samediff.graph.task import Task
from samediff.graph.variable import SDVariable, VariableType
from samediff.transforms.copying import copy_into
from samediff.transforms.finite_differences import Tolerance, require_close_slopes
from samediff.transforms.gradients import gradients
from samediff.transforms.named_gradients import add_named_gradients, derived_anew
from samediff.transforms.retyping import convert_data_types, float_sources

# The losses, what is differentiated for, the outputs that have cotangents, and other outputs.
_Groups = tuple[tuple[SDVariable, ...], ...]


class Differentiating(Running):
    """The part of `SameDiff` that differentiates."""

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
        return self.calculate_gradients_and_outputs(feeds, wrt, (), loss, cotangents)[0]

    def calculate_gradients_and_outputs(
        self,
        feeds: Feeds | None,
        wrt: References,
        outputs: References | None = None,
        loss: References | None = None,
        cotangents: Feeds | None = None,
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        """What `calculate_gradients` and `output` give, from one pass."""
        wrt, outputs = as_list(wrt), self.outputs if outputs is None else as_list(outputs)
        arrays = iter(self._differentiate(feeds, wrt, loss, cotangents, outputs))
        return dict(zip(names_of(wrt), arrays)), dict(zip(names_of(outputs), arrays))

    def grad(self, loss: References | None, wrt: References) -> list[SDVariable]:
        """Add the gradients of `loss` (None for the graph's own) as variables named `<name>-grad`.

        After an edit, they are those of the edited graph.
        """
        losses = self._default_losses() if loss is None else self.resolve(loss)
        call = add_named_gradients(self, losses, self.resolve(wrt))
        if not self.open_traces:
            self._gradient_calls.append(call)
        return [node.outputs[0] for node in call.named]

    def check_gradients(
        self,
        feeds: Feeds | None = None,
        wrt: References | None = None,
        loss: References | None = None,
        *,
        step: float = 1e-5,
        max_relative_error: float = 1e-5,
        min_absolute_error: float = 1e-6,
        max_elements: int | None = None,
    ) -> bool:
        """True if gradients match central differences; else a `GradientError` says where not.

        It works on a float64 copy. `wrt` defaults to the float variables and placeholders that the
        loss reads. `max_elements` limits how many elements of each are tried.
        """
        losses = self._default_losses() if loss is None else self.resolve(loss)
        if wrt is None:
            sources = (x for x in sources_of(losses) if x.is_differentiable)
            wrt = [x for x in sources if x.variable_type is not VariableType.CONSTANT]
        wide = self.dup()
        wide.convert_data_types(dict.fromkeys(float_sources(wide), FLOAT64))
        wide._run_numbers = itertools.count(0, 0)  # random ops must draw the same values each time
        feeds = require_mapping({} if feeds is None else feeds)
        fed = dict(zip((self[k].name if k in self else k for k in feeds), feeds.values()))
        variables, names = wide.resolve(names_of(self.resolve(wrt))), names_of(losses)
        found = wide.calculate_gradients(fed, variables, names)
        tolerance = Tolerance(step, max_relative_error, min_absolute_error, max_elements)
        for x in variables:
            require_close_slopes(x, found[x.name], wide.resolve(names), fed, tolerance)
        return True

    def convert_data_types(self, dtypes: Mapping[Any, DataTypeLike]) -> None:
        """Give placeholders and stored values other data types. What is computed follows."""
        with self._editing():
            convert_data_types(self, {self[x]: as_dtype(dtype) for x, dtype in dtypes.items()})

    @contextmanager
    def _editing(self) -> Iterator[None]:
        calls = self._gradient_calls
        with super()._editing(), derived_anew(self, calls) if calls else nullcontext():
            yield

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
        executable, seeds, literals = self._shortcut(groups, lambda: self._gradient_call(groups))
        given = dict(zip(seeds, cotangents.values()))
        given.update(literals)
        fed = [x for x in executable.task.inputs if x not in given]
        given.update(zip(fed, (feeds[key] for key in self._keys(fed, feeds))))
        try:
            arrays = executable([given[x] for x in executable.task.inputs], next(self._run_numbers))
        except ShapeError:  # if a cotangent is to blame, say so in the user's terms
            values = self.output(feeds, _tensors(groups[2])).values()
            _require_shapes(
                groups[2], list(cotangents.values()), [np.array(y.shape) for y in values]
            )
            raise
        count = len(groups[1]) + len(groups[3])
        _require_shapes(groups[2], list(cotangents.values()), arrays[count:])
        return arrays[:count]

    def _gradient_call(
        self, groups: _Groups
    ) -> tuple[Executable, list[SDVariable], dict[SDVariable, Array]]:
        """The program, its inputs for the cotangents, and the values of its inputs for literals."""
        programs = self._programs
        expressions = programs.lasting("expressions", Expressions)
        key, fed = expressions.formula([*itertools.chain(*groups)])
        executable, seeds, inputs = programs.program(
            (key, *map(len, groups)), partial(self._gradient_program, groups, list(fed))
        )
        expressions.note(self, groups[0], partial(programs.shortcuts.pop, groups, None))
        expressions.retire(self, partial(self._in_use, groups))
        return executable, seeds, {x: op.array for x, op in zip(inputs, fed.values())}

    def _gradient_program(
        self, groups: _Groups, literals: Sequence[SDVariable]
    ) -> tuple[Executable, list[SDVariable], list[SDVariable]]:
        private = Graph.scratch()
        inputs = [private.add_input(x.tensor_type.without_elements(), x.name) for x in literals]
        copies = copy_into(private, itertools.chain(*groups), dict(zip(literals, inputs)))
        losses, variables, seeded, forward = ([copies[x] for x in group] for group in groups)
        seeds = [
            private.add_input(_feedable(y), private.unused_name(f"cotangent of {y.name}"))
            for y in seeded
        ]
        results = gradients(losses, variables, zip(seeded, seeds))
        shapes = [y.shape_of() for y in _tensors(seeded)]
        return self._prepare(Task((*results, *forward, *shapes))), seeds, inputs

    def _in_use(self, groups: _Groups) -> set[SDVariable]:
        """What this call, or the graph itself, refers to."""
        used = {*itertools.chain(*groups), *self._losses, *(self._outputs or ())}
        with suppress(GradientError):
            used.update(self._default_losses())
        return used


def _tensors(variables: Sequence[SDVariable]) -> list[SDVariable]:
    return [x for x in variables if isinstance(x.type, TensorType)]


def _feedable(y: SDVariable) -> ValueType:
    """The type of a cotangent for `y`: its fixed sizes, and any others."""
    if y.shape is None:
        return y.type
    return TensorType.with_open_sizes(y.dtype, [s if isinstance(s, int) else None for s in y.shape])


def _require_shapes(
    outputs: Sequence[SDVariable], cotangents: Sequence[Any], shapes: Sequence[Array]
) -> None:
    """A cotangent of size 1 where the output's size is open would otherwise be broadcast."""
    tensors = [(y, g) for y, g in zip(outputs, cotangents) if isinstance(y.type, TensorType)]
    for (y, cotangent), shape in zip(tensors, shapes):
        if (found := list(as_array(cotangent).shape)) != shape.tolist():
            raise ShapeError(
                f"found {shape_text(found)}, but it must be {shape_text(shape.tolist())}.",
                f"the cotangent of {y.name!r}",
            )
