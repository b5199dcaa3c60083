"""A program as far as all back ends make it alike: its steps, and the memory that they share."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from samediff.compiler.ir.buffers import RUN_NUMBER, Buffer
from samediff.compiler.ir.steps import Boxed, Compute, Keep, Place, Step, all_steps, with_computes
from samediff.core import progress
from samediff.core.frozen import frozen
from samediff.core.sizes import Symbol, symbols_in
from samediff.graph.variable import Weight
from samediff.ops.ml.labels import Labelling

if TYPE_CHECKING:
    from samediff.compiler.backend import Backend
    from samediff.compiler.ir.ops import Region


@frozen
class Signature:
    """What a run is given, and what it gives."""

    # The dynamic dimensions of the inputs.
    symbols: Sequence[Symbol]
    inputs: Sequence[Place]
    outputs: Sequence[Place]
    # The outputs whose shapes are known on entry, so that they are written straight to the caller.
    allocated: Sequence[Buffer]
    weights: Mapping[Buffer, Weight]
    boxed_weights: Mapping[Boxed, Weight]
    labellings: Sequence[tuple[int, Labelling]]


@frozen
class Scheduled(Signature):
    """The `preparation` makes what the `steps` read as `prepared`, from the weights `sources`."""

    steps: Sequence[Step]
    preparation: Sequence[Step]
    sources: Mapping[Buffer, Weight]
    prepared: Sequence[Buffer]

    @property
    def arrays(self) -> list[Buffer]:
        """The memory that a run is given. It finds room for the rest itself."""
        fed = (x for x in self.inputs if isinstance(x, Buffer))
        return [*fed, *self.allocated, *self.weights, *self.prepared]


def scheduled(
    region: Region,
    symbols: Sequence[Symbol],
    changing: Sequence[Weight],
    backend: Backend,
    recompute: bool = False,
    on_emitted: Callable[[Step], None] | None = None,
) -> Scheduled:
    """`symbols` are the sizes of the inputs, and `changing` the weights that the region commits.

    `on_emitted` is given the back end's own steps as early as can be.
    """
    from samediff.compiler.schedule.order import Scheduler  # a cached program needs no pass

    scheduler = Scheduler(backend, [*symbols, RUN_NUMBER], changing)
    emitter, numbers = backend.emitter(), itertools.count()
    early: dict[Step, Sequence[Step]] = {}

    def emit_early(steps: Sequence[Step]) -> None:
        for step in steps:
            if on_emitted and isinstance(step, Compute):
                early[step] = emitter(step)
                for emitted in early[step]:
                    on_emitted(emitted)

    def emit(step: Compute) -> Sequence[Step]:
        progress.report("writing kernels", next(numbers), total)
        if step not in early:
            emit_early([step])
        return early.pop(step) if step in early else emitter(step)

    scheduler.on_steps = emit_early
    inputs, steps = scheduler.program(region, recompute)
    total = sum(isinstance(step, Compute) for step in all_steps([*steps, *scheduler.preparation]))
    steps, preparation = with_computes(steps, emit), with_computes(scheduler.preparation, emit)
    outputs = [scheduler.places[y] for y in region.results]
    allocated = [
        y for y in outputs if isinstance(y, Buffer) and symbols_in(*y.shape) <= set(symbols)
    ]
    # The other outputs are copied out of their slots after the run, so those must last until then.
    steps.append(Keep([y for y in outputs if isinstance(y, Buffer)]))

    def weights_in(buffers: Sequence[Buffer]) -> dict[Buffer, Weight]:
        return {
            buffer: scheduler.weights[buffer] for buffer in buffers if buffer in scheduler.weights
        }

    read, made = _buffers_in(steps), _buffers_in(preparation)
    weights = weights_in(read)
    shared = set(read) - set(weights)
    return Scheduled(
        symbols,
        inputs,
        outputs,
        allocated,
        weights,
        {place: weight for place, weight in scheduler.weights.items() if isinstance(place, Boxed)},
        region.labellings,
        steps,
        preparation,
        weights_in(made),
        [buffer for buffer in made if buffer in shared],
    )


def _buffers_in(steps: Sequence[Step]) -> list[Buffer]:
    return list(dict.fromkeys(buffer.owner for step in all_steps(steps) for buffer in step.buffers))
