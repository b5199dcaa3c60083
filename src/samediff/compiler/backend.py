"""What a back end supplies to the passes, which know nothing of any machine."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

from samediff.compiler.ir.steps import Compute, Step
from samediff.core.dtypes import DataType
from samediff.ops.primitives.elementwise import Elementwise
from samediff.transforms.rewriting import Rule


class Backend(Protocol):
    """It is a value: equal ones compile a graph to the same program."""

    def rules(self, training: bool) -> Sequence[Rule]:
        """Rewrites that choose its kernels. They meet a convolution or attention still whole."""

    def holds(self, dtype: DataType) -> bool:
        """Whether its kernels can load and store this type."""

    def computes(self, op: Elementwise, dtype: DataType) -> bool:
        """Whether it has code for an elementwise op whose first operand has this type."""

    def emitter(self) -> Callable[[Compute], Sequence[Step]]:
        """For one program, what writes each kernel's code and gives the steps that launch it."""
