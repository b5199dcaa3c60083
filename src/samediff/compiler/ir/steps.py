"""The steps of a program, in the order in which its driver takes them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from samediff.compiler.cpu.kernel import Kernel
from samediff.compiler.ir.buffers import Buffer
from samediff.core.dtypes import DataType
from samediff.core.sizes import Size, Symbol
from samediff.graph.contract.op import DynamicCustomOp
from samediff.ops.control.lists import Pop


@dataclass(frozen=True, eq=False)
class Boxed:
    """A value that stays a Python object: text, an optional, an unknown rank or an odd type."""


@dataclass(frozen=True, eq=False)
class Linked:
    """A list on the run's heap. The driver keeps its address as it keeps a size: in a symbol."""

    handle: Symbol
    dtype: DataType
    depth: int


Place: TypeAlias = Buffer | Linked | Boxed


@dataclass(eq=False)
class Step:
    @property
    def buffers(self) -> Sequence[Buffer]:
        """The memory that it touches itself."""
        return ()

    @property
    def blocks(self) -> Sequence[Sequence[Step]]:
        return ()


@dataclass(eq=False)
class Launch(Step):
    kernel: Kernel
    ops: Sequence[str]
    origin: str
    # The user's node that each of `ops` came from.
    sources: Sequence[str] = ()
    # Whether it goes on with the value that the launch before it began.
    continues: bool = False

    @property
    def buffers(self) -> Sequence[Buffer]:
        return [argument for argument in self.kernel.arguments if isinstance(argument, Buffer)]

    def on(self, others: Mapping[Buffer, Buffer]) -> Launch:
        """The same machine code, with some buffers in the place of others."""
        arguments = (
            others.get(x, x) if isinstance(x, Buffer) else x for x in self.kernel.arguments
        )
        return replace(self, kernel=replace(self.kernel, arguments=tuple(arguments)))


@dataclass(eq=False)
class OpStep(Step):
    """An op that needs no kernel. Its results give values to the symbols in `binds`."""

    op: DynamicCustomOp
    inputs: Sequence[Place]
    outputs: Sequence[Place]
    binds: Sequence[Symbol]
    origin: str

    @property
    def buffers(self) -> Sequence[Buffer]:
        return [place for place in (*self.inputs, *self.outputs) if isinstance(place, Buffer)]


class HostStep(OpStep):
    """It runs through its NumPy reference."""


@dataclass(eq=False)
class ListStep(OpStep):
    """The driver does it itself."""

    # Whether its list points into its tensor, which then has to last while the list is read.
    borrows: bool = False

    @property
    def lent(self) -> Sequence[Buffer]:
        """The results that stay on the heap, and so need no slot."""
        return [y for y in self.outputs if isinstance(y, Buffer) and isinstance(self.op, Pop)]


@dataclass(eq=False)
class Check(Step):
    """Fails the run if a margin is negative."""

    margins: Sequence[Size]


@dataclass(eq=False)
class Read(Step):
    """Gives symbols the values at these offsets of a buffer."""

    source: Buffer
    offsets: dict[Symbol, int]

    @property
    def buffers(self) -> Sequence[Buffer]:
        return [self.source]


@dataclass(eq=False)
class Move(Step):
    """Hands each source's memory to its target, and gives symbols new values, all at once."""

    pairs: list[tuple[Buffer, Buffer]] = field(default_factory=list)
    values: dict[Symbol, Size] = field(default_factory=dict)

    @property
    def buffers(self) -> Sequence[Buffer]:
        return [buffer for pair in self.pairs for buffer in pair]


@dataclass(eq=False)
class Keep(Step):
    """Does nothing, but these buffers last until here."""

    kept: Sequence[Buffer]

    @property
    def buffers(self) -> Sequence[Buffer]:
        return self.kept


@dataclass(eq=False)
class Conditional(Step):
    """Takes one of two blocks. `binds` are the symbols that both give values to."""

    condition: Buffer
    then: Sequence[Step]
    otherwise: Sequence[Step] = ()
    binds: Sequence[Symbol] = ()
    # Whether it overwrites weights, and so must not be interrupted.
    commits: bool = False

    @property
    def buffers(self) -> Sequence[Buffer]:
        return [self.condition]

    @property
    def blocks(self) -> Sequence[Sequence[Step]]:
        return self.then, self.otherwise


@dataclass(eq=False)
class Repeat(Step):
    """Takes `body`, and again while the condition holds. It changes the symbols in `binds`."""

    condition: Buffer
    body: Sequence[Step]
    binds: Sequence[Symbol]

    @property
    def buffers(self) -> Sequence[Buffer]:
        return [self.condition]

    @property
    def blocks(self) -> Sequence[Sequence[Step]]:
        return [self.body]


def all_steps(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        for block in step.blocks:
            yield from all_steps(block)
