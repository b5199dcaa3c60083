"""Lists of tensors in machine code: immutable linked cells on a heap that lasts for one run.

A list is the address of its last cell, or 0 if it is empty. Versions of a list share their
cells, so a push or a pop takes no longer for a long list, and a tape of lists copies nothing.

Where these functions take a shape, its sizes are in the frame's argument cells. Those that can
fail set the frame's status.
"""

from __future__ import annotations

import functools

from samediff.compiler.cpu.runtime import frame as cells
from samediff.compiler.cpu.runtime.calls import ask_python
from samediff.compiler.ir.buffers import BYTE
from samediff.compiler.llvm.builder import Function, KernelBuilder, builder_of
from samediff.compiler.llvm.target import Target
from samediff.compiler.llvm.values import POINTER, Pointer, Value
from samediff.core.dtypes import INT64

# The int64 fields of a cell. The content is the address of a tensor's elements, or an inner list.
PREVIOUS, LENGTH, CONTENT, RANK, SHAPE = range(5)
HEAP_ALIGNMENT = 64


def at(address: Value) -> Pointer:
    return Pointer(address.cast("inttoptr", POINTER), INT64)


def length_of(items: Value) -> Value:
    length = builder_of(items).variable(0)
    with builder_of(items).when(items.ne(0)):
        length.value = at(items)[LENGTH]
    return length.value


def _start(target: Target, count: int) -> tuple[KernelBuilder, Pointer, list[Value]]:
    k = KernelBuilder(target, POINTER, *[INT64] * count, result=INT64)
    return k, Pointer(k.parameters[0], INT64), k.parameters[1:]


def _allocate(k: KernelBuilder, frame: Pointer, size: Value) -> Value:
    size = (size + (HEAP_ALIGNMENT - 1)) & -HEAP_ALIGNMENT
    with k.when(frame[cells.HEAP_NEXT] + size >= frame[cells.HEAP_END]):
        status = k.call(ask_python(k.target), [frame, cells.GROW_HEAP, 0, size], INT64)
        with k.when(status.ne(0)):
            k.leave(0)
    address = frame[cells.HEAP_NEXT]
    frame[cells.HEAP_NEXT] = address + size
    return address


def _copy(k: KernelBuilder, target: Value, source: Value, size: Value) -> None:
    k.call("memcpy", [at(target), at(source), size], POINTER)


@functools.cache
def keep(target: Target) -> Function:
    """(frame, address, bytes): a copy on the heap; of zeros, if the address is 0."""
    k, frame, (source, size) = _start(target, 2)
    copy = _allocate(k, frame, size)
    with k.when(source.ne(0)):
        _copy(k, copy, source, size)
    with k.when(source.eq(0)), k.loop(size) as i:
        at(copy).of(BYTE)[i] = 0
    k.leave(copy)
    return k.finish()


@functools.cache
def extend(target: Target) -> Function:
    """(frame, list, content, rank, count, bytes): the list with `count` contents, `bytes` apart."""
    k, frame, (items, content, rank, count, size) = _start(target, 5)
    last, length, cell_size = k.variable(items), length_of(items), (rank + SHAPE) * 8
    first = _allocate(k, frame, count * cell_size)
    with k.loop(count) as i:
        cell = at(first + i * cell_size)
        cell[PREVIOUS], cell[LENGTH] = last.value, length + i + 1
        cell[CONTENT], cell[RANK] = content + i * size, rank
        with k.loop(rank) as axis:
            cell[axis + SHAPE] = frame[axis + cells.ARGUMENTS]
        last.value = first + i * cell_size
    k.leave(last.value)
    return k.finish()


@functools.cache
def last_content(target: Target) -> Function:
    """(frame, list, rank): the content of the last cell, which must exist and have the shape."""
    k, frame, (items, rank) = _start(target, 2)

    def fail_when(condition: Value) -> None:
        with k.when(condition):
            frame[cells.STATUS] = cells.FAILED
            k.leave(0)

    fail_when(items.eq(0))
    fail_when(at(items)[RANK].ne(rank))
    with k.loop(rank) as axis:
        fail_when(at(items)[axis + SHAPE].ne(frame[axis + cells.ARGUMENTS]))
    k.leave(at(items)[CONTENT])
    return k.finish()


@functools.cache
def stack(target: Target) -> Function:
    """(frame, list, rank, address, bytes): copies the elements, of this many bytes, into a row."""
    k, frame, (items, rank, address, size) = _start(target, 4)
    rest = k.variable(items)
    with k.repeat() as done:
        done.when((cell := rest.value).eq(0))
        content = k.call(last_content(target), [frame, cell, rank], INT64)
        done.when(frame[cells.STATUS].ne(0))
        _copy(k, address + (at(cell)[LENGTH] - 1) * size, content, size)
        rest.value = at(cell)[PREVIOUS]
    k.leave(0)
    return k.finish()
