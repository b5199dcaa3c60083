"""A kernel, and the builder's view of the arguments that it gets at run time."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from samediff.compiler.buffers import THREADS, Buffer
from samediff.compiler.kernels.storage import memory_type
from samediff.compiler.machine.builder import Function, KernelBuilder
from samediff.compiler.machine.frame import ARGUMENTS, FAILED, STATUS
from samediff.compiler.machine.indices import size_value
from samediff.compiler.machine.target import Target
from samediff.compiler.machine.values import POINTER, Pointer, Value
from samediff.core.dtypes import INT64, DataType
from samediff.core.sizes import Atom, Size, Symbol, symbols_in


@dataclass(frozen=True)
class Kernel:
    """`function(frame, begin, end, thread)` does a range of `items`, which are independent."""

    kind: str
    function: Function
    arguments: tuple[Buffer | Atom, ...]
    items: Size
    # About how many simple operations on single elements it takes in all.
    work: Size
    # Those of its matrix products, without any that only fill a tile.
    multiply_adds: Size = 0

    @property
    def bytes(self) -> Size:
        """The size of the tensors that it reads and writes, without the threads' scratch."""
        sizes = (argument.bytes for argument in self.arguments if isinstance(argument, Buffer))
        return sum((size for size in sizes if THREADS not in symbols_in(size)), 0)


class KernelWriter(KernelBuilder):
    """Buffers and sizes become arguments as they are first used.

    No name or address gets into the text, so equal kernels are compiled once.
    """

    def __init__(self, target: Target) -> None:
        super().__init__(target, POINTER, INT64, INT64, INT64)
        frame, self.begin, self.end, self.thread = self.parameters
        self._frame = Pointer(frame, INT64)
        self._arguments: dict[Buffer | Atom, Value] = {}

    def pointer(self, buffer: Buffer) -> Pointer:
        return Pointer(self._argument(buffer.owner, POINTER), memory_type(buffer.dtype))

    def scratch(self, dtype: DataType, count: int) -> Pointer:
        """Room that this thread has to itself. It starts on a cache line."""
        count = -(-count // 64) * 64
        return self.pointer(Buffer.row_major(dtype, (THREADS.size, count))) + self.thread * count

    def size(self, size: Size, bindings: Mapping[Symbol, Value] | None = None) -> Value:
        return size_value(self, size, bindings or {}, lambda atom: self._argument(atom, INT64))

    def fail(self, status: int = FAILED) -> None:
        """End the run once this kernel is done."""
        self._frame[STATUS] = status

    def kernel(self, kind: str, items: Size, work: Size, multiply_adds: Size = 0) -> Kernel:
        return Kernel(kind, self.finish(), tuple(self._arguments), items, work, multiply_adds)

    def _argument(self, key: Buffer | Atom, dtype: DataType) -> Value:
        if key not in self._arguments:
            cell = self._frame + (ARGUMENTS + len(self._arguments))
            text = f"load {'ptr' if dtype == POINTER else 'i64'}, {cell.address}"
            self._arguments[key] = self.pure(text, dtype, 1)
        return self._arguments[key]
