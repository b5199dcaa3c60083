"""The steps of a program, in the order in which its driver takes them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

from samediff.compiler.ir.buffers import Buffer
from samediff.compiler.ir.specs import KernelSpec
from samediff.core.dtypes import DataType
from samediff.core.frozen import frozen
from samediff.core.sizes import Size, Symbol
from samediff.graph.contract.op import DynamicCustomOp
from samediff.ops.control.lists import Pop


@frozen(eq=False)
class Boxed:
    """A value that stays a Python object: text, an optional, an unknown rank or an odd type."""


@frozen(eq=False)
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


class Origin(NamedTuple):
    """Whose work a kernel does: the user's chief `node`, and each op with the node it came from."""

    node: str
    ops: Sequence[str]
    sources: Sequence[str] = ()


@dataclass(eq=False)
class Compute(Step):
    """Runs a kernel. The back end puts steps of its own in the place of this one."""

    spec: KernelSpec
    origin: Origin
    # Whether it goes on with the value that the step before it began.
    continues: bool = False
    # Whether it runs only when the weights have changed.
    prepares: bool = False
    # What it uses in the place of the spec's buffers, as a value that is computed again does.
    substitutes: Sequence[Buffer] = ()

    @property
    def buffers(self) -> Sequence[Buffer]:
        return self.substitutes or self.spec.buffers

    def on(self, others: Mapping[Buffer, Buffer]) -> Compute:
        """The same kernel, with some buffers in the place of others."""
        return replace(self, substitutes=[others.get(buffer, buffer) for buffer in self.buffers])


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


def with_computes(steps: Sequence[Step], change: Callable[[Compute], Sequence[Step]]) -> list[Step]:
    """The steps, with what `change` gives in the place of each `Compute` at any depth."""
    changed: list[Step] = []
    for step in steps:
        match step:
            case Compute():
                changed += change(step)
            case Conditional():
                then, otherwise = (with_computes(block, change) for block in step.blocks)
                changed.append(replace(step, then=then, otherwise=otherwise))
            case Repeat():
                changed.append(replace(step, body=with_computes(step.body, change)))
            case _:
                changed.append(step)
    return changed
