"""The compiler's entry, and its product.

lower -> hoist -> fuse -> kernel specs and layouts -> schedule -> emit -> plan memory -> link
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, cast

from samediff.compiler.cpu.driver import Driver
from samediff.compiler.cpu.kernel import Launch
from samediff.compiler.cpu.preparation import Preparation, build_preparation
from samediff.compiler.ir.steps import Boxed, OpStep, Step
from samediff.compiler.llvm.builder import Function
from samediff.compiler.llvm.target import Target
from samediff.compiler.schedule.scheduled import Signature, scheduled
from samediff.core.frozen import frozen
from samediff.core.sizes import Symbol
from samediff.graph.variable import Weight

if TYPE_CHECKING:
    from samediff.compiler.cpu.backend import CpuBackend
    from samediff.compiler.ir.ops import Region


@frozen
class Program(Signature):
    """`driver` takes the arrays of `inputs`, `allocated`, `weights` and the prepared results."""

    target: Target
    driver: Driver
    preparation: Preparation | None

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
    on_written: Callable[[Function], None] = lambda function: None,
) -> Program:
    """`on_written` is given each kernel's function as soon as that exists."""

    def on_emitted(step: Step) -> None:
        on_written(cast(Launch, step).kernel.function)

    plan = scheduled(region, symbols, changing, backend, recompute, on_emitted)
    target, preparation = backend.target, None
    if plan.prepared:
        stored = {x.weight for x in region.graph.variables if x.weight is not None}
        preparation = build_preparation(
            target, plan.preparation, plan.sources, plan.prepared, stored
        )
    return Program(
        **{field.name: getattr(plan, field.name) for field in fields(Signature)},
        target=target,
        driver=Driver(target, plan.steps, symbols, plan.arrays, plan.allocated),
        preparation=preparation,
    )
