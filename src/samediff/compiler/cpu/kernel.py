"""A kernel, and the builder's view of the arguments that it gets at run time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from samediff.compiler.cpu.runtime.frame import ARGUMENTS, FAILED, STATUS
from samediff.compiler.ir.buffers import THREADS, Buffer
from samediff.compiler.ir.specs import KernelSpec
from samediff.compiler.ir.steps import Origin, Step
from samediff.compiler.llvm import bounds_checks
from samediff.compiler.llvm.bounds_checks import CheckedBuilder
from samediff.compiler.llvm.builder import Function
from samediff.compiler.llvm.sizes import size_value
from samediff.compiler.llvm.storage import memory_type
from samediff.compiler.llvm.target import Target
from samediff.compiler.llvm.values import POINTER, Pointer, Value
from samediff.core.dtypes import INT64, DataType
from samediff.core.frozen import frozen
from samediff.core.sizes import Atom, Size, Symbol, ceildiv, symbols_in

# A core's prefetcher follows strides far beyond their end. Were the next thread's scratch there, it
# would take that from the other core again and again, and two threads would be no quicker than one.
_SCRATCH_GAP = 65536


@frozen
class Kernel:
    """`function(frame, begin, end, thread)` does a range of `items`, which are independent."""

    kind: str
    function: Function
    arguments: tuple[Buffer | Atom, ...]
    items: Size
    # As its spec gives them.
    work: Size
    multiply_adds: Size

    def times(self, count: Size) -> Kernel:
        """One that does nothing where `count` is 0, and is this one where it is 1."""
        amounts = (self.items * count, self.work * count, self.multiply_adds * count)
        return Kernel(self.kind, self.function, self.arguments, *amounts)

    @property
    def bytes(self) -> Size:
        """The size of the tensors that it reads and writes, without the threads' scratch."""
        sizes = (argument.bytes for argument in self.arguments if isinstance(argument, Buffer))
        return sum((size for size in sizes if THREADS not in symbols_in(size)), 0)


@dataclass(eq=False)
class Launch(Step):
    """A `Compute` whose kernel has been written."""

    kernel: Kernel
    origin: Origin
    continues: bool

    @property
    def buffers(self) -> Sequence[Buffer]:
        return [argument for argument in self.kernel.arguments if isinstance(argument, Buffer)]


class _Given(Atom):
    """A fixed number among a kernel's arguments."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.size = number  # type: ignore[assignment]

    def __str__(self) -> str:
        return str(self.size)


def first_argument(target: Target) -> int:
    """The cell of a kernel's first argument. In the checking mode, its report comes before that."""
    return ARGUMENTS + bounds_checks.REPORT_CELLS * target.checks


class KernelWriter(CheckedBuilder):
    """Buffers and sizes become arguments as they are first used.

    No name or address gets into the text, so equal kernels are compiled once.
    """

    def __init__(self, target: Target) -> None:
        super().__init__(target, POINTER, INT64, INT64, INT64)
        frame, self.begin, self.end, self.thread = self.parameters
        self._frame = Pointer(frame, INT64)
        self._arguments: dict[Buffer | Atom, Value] = {}
        self._bounded: dict[str, Pointer] = {}

    def pointer(self, buffer: Buffer) -> Pointer:
        return self._within(buffer, 0, buffer.owner.bytes)

    def given(self, number: int) -> Value:
        """It is passed at run time, so kernels that differ only in such numbers share code."""
        return self._argument(_Given(number), INT64)

    def scratch(self, dtype: DataType, count: Size) -> Pointer:
        """Room that this thread has to itself. It starts on a cache line."""
        buffer = Buffer.row_major(
            dtype,
            (THREADS.size, stride := ceildiv(count, 64) * 64 + _SCRATCH_GAP // dtype.itemsize),
        )
        return self._within(buffer, self.thread * self.size(stride), count * dtype.itemsize)

    def array(self, dtype: DataType, count: int) -> Pointer:
        memory, room = super().array(dtype, count), count * dtype.itemsize
        if not self.target.checks:
            return memory
        bounds_checks.poison(memory, room)
        return self._bound(memory, room, label=-1)

    def size(self, size: Size, bindings: Mapping[Symbol, Value] | None = None) -> Value:
        return size_value(self, size, bindings or {}, lambda atom: self._argument(atom, INT64))

    def fail(self) -> None:
        """End the run once this kernel is done."""
        self.report(STATUS, FAILED)

    def report(self, cell: int, value: Value | int) -> None:
        self._frame[cell] = value

    def kernel(self, spec: KernelSpec, items: Size) -> Kernel:
        for memory in self._bounded.values():
            bounds_checks.release(memory)
        arguments = tuple(self._arguments)
        # That is over a third of LLVM's time, and on x86 only the shared micro-kernels gain by it.
        function = replace(self.finish(), reduces_strength=not self.target.is_x86)
        return Kernel(spec.kind, function, arguments, items, spec.work, spec.multiply_adds)

    def _within(self, buffer: Buffer, start: Value | int, room: Size) -> Pointer:
        """The part of `buffer` that begins at element `start` and has `room` bytes."""
        memory = Pointer(self._argument(buffer.owner, POINTER), memory_type(buffer.dtype)) + start
        if not self.target.checks:
            return memory
        return self._bound(memory, room, label=list(self._arguments).index(buffer.owner))

    def _bound(self, memory: Pointer, room: Size, label: int) -> Pointer:
        if (name := memory.address.name) not in self._bounded:
            with self.at_entry():
                report = self._frame + ARGUMENTS
                self._bounded[name] = bounds_checks.bounded(memory, self.size(room), label, report)
        return self._bounded[name].of(memory.dtype)

    def _argument(self, key: Buffer | Atom, dtype: DataType) -> Value:
        if key not in self._arguments:
            cell = self._frame + (first_argument(self.target) + len(self._arguments))
            text = f"load {'ptr' if dtype == POINTER else 'i64'}, {cell.address}"
            self._arguments[key] = self.pure(text, dtype, 1)
        return self._arguments[key]
