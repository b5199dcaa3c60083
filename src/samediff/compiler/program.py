"""The compiler's entry, and its product.

lower -> hoist -> fuse -> kernel specs and layouts -> schedule -> emit -> plan memory -> link
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from samediff.compiler.cpu.backend import CpuBackend
from samediff.compiler.cpu.driver import Driver
from samediff.compiler.cpu.preparation import Preparation, build_preparation
from samediff.compiler.ir.buffers import RUN_NUMBER, Buffer
from samediff.compiler.ir.ops import Region
from samediff.compiler.ir.steps import Boxed, Keep, OpStep, Place, Step, all_steps, with_computes
from samediff.compiler.llvm.target import Target
from samediff.compiler.schedule.order import Scheduler
from samediff.core.sizes import Symbol, symbols_in
from samediff.graph.variable import Weight
from samediff.ops.ml.labels import Labelling


@dataclass(frozen=True)
class Program:
    """`driver` takes the arrays of `inputs`, `allocated`, `weights` and the prepared results."""

    target: Target
    driver: Driver
    # The dynamic dimensions of the inputs.
    symbols: Sequence[Symbol]
    inputs: Sequence[Place]
    outputs: Sequence[Place]
    # The outputs whose shapes are known on entry, so that they are written straight to the caller.
    allocated: Sequence[Buffer]
    weights: Mapping[Buffer, Weight]
    boxed_weights: Mapping[Boxed, Weight]
    preparation: Preparation | None
    labellings: Sequence[tuple[int, Labelling]]

    @property
    def needs_python(self) -> bool:
        """Whether a run involves more than arrays in and arrays out."""
        has_boxes = any(isinstance(x, Boxed) for x in self.inputs)
        has_ops = any(isinstance(step, OpStep) for step in self.driver.steps)
        return has_boxes or has_ops or len(self.allocated) < len(self.outputs)


def build_program(
    region: Region,
    symbols: Sequence[Symbol],
    changing: Sequence[Weight],
    backend: CpuBackend,
    recompute: bool = False,
) -> Program:
    """`symbols` are the sizes of the inputs, and `changing` the weights that the region commits."""
    scheduler = Scheduler(backend, [*symbols, RUN_NUMBER], changing)
    inputs, steps = scheduler.program(region, recompute)
    emit, target = backend.emitter(), backend.target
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
    weights, sources = weights_in(read), weights_in(made)
    shared = set(read) - set(weights)
    prepared = [buffer for buffer in made if buffer in shared]
    arrays = [*(x for x in inputs if isinstance(x, Buffer)), *allocated, *weights, *prepared]
    stored = {x.weight for x in region.graph.variables if x.weight is not None}
    return Program(
        target,
        Driver(target, steps, symbols, arrays, allocated),
        symbols,
        inputs,
        outputs,
        allocated,
        weights,
        {place: weight for place, weight in scheduler.weights.items() if isinstance(place, Boxed)},
        build_preparation(target, preparation, sources, prepared, stored) if prepared else None,
        region.labellings,
    )


def _buffers_in(steps: Sequence[Step]) -> list[Buffer]:
    return list(dict.fromkeys(buffer.owner for step in all_steps(steps) for buffer in step.buffers))
