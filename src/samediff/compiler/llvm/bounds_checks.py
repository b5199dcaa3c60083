"""The checking mode: each load and store is compared with the bounds of its own buffer.

An address carries a tag in its top bits, which no system uses. The tag stays with it through
arithmetic, calls and tables, and names the row of a table that holds its bounds. So emitters
need not know of this mode. An address without a tag, such as the frame's, is taken as it is.
"""

from __future__ import annotations

from samediff.compiler.llvm.builder import KernelBuilder, builder_of
from samediff.compiler.llvm.values import POINTER, Pointer, Value
from samediff.core.dtypes import INT32, INT64

# The cells of a report. It is empty while the count of bytes is 0.
BYTES, OFFSET, ROOM, LABEL = range(REPORT_CELLS := 4)

_ADDRESS_BITS = 48
_TAGS = 2 ** (64 - _ADDRESS_BITS)
_IS_TAKEN, _START, _ROOM, _LABEL, _REPORT = range(_ROW := 5)
# Where a stray access goes instead: more than the widest vector.
_DUMP_CELLS = 4096


class CheckedBuilder(KernelBuilder):
    """For functions that touch tensors. Its loads and stores are checked if its target's are."""

    def accessed(self, memory: Pointer, lanes: int = 1, mask: Value | None = None) -> Value:
        return _checked(self, memory, lanes, mask) if self.target.checks else memory.address


def bounded(memory: Pointer, room: Value | int, label: int, report: Pointer) -> Pointer:
    """`memory`, of which only `room` bytes may be touched from now until it is released."""
    return Pointer(
        builder_of(memory).call_shared(_tag, [memory, room, label, report], POINTER), memory.dtype
    )


def release(memory: Pointer) -> None:
    builder_of(memory).call_shared(_release, [memory], INT64)


def poison(memory: Pointer, room: Value | int) -> None:
    """With all bits set, a float of any width is a NaN."""
    memory.k.call("memset", [memory, memory.k.constant(255, INT32), room], POINTER)


def _checked(k: KernelBuilder, memory: Pointer, lanes: int, mask: Value | None) -> Value:
    """The address to use in place of `memory`'s. Under a mask, each lane gets one of its own."""
    size = memory.dtype.itemsize
    if mask is None and memory.address.lanes == 1:
        return k.call_shared(_check, [memory, lanes * size], POINTER)
    each = (memory if memory.address.lanes > 1 else memory + k.lane_numbers(lanes)).address
    table = k.reserve(f"{each.type}, align 8")
    k.statement(f"store {each if mask is None else mask.select(each, 0)}, {table}, align 8")
    k.call_shared(_check_each, [table, lanes, size], INT64)
    return k.effect(f"load {each.type}, {table}, align 8", POINTER, lanes)


def _table(k: KernelBuilder) -> None:
    k.leave(k.static(INT64, _TAGS * _ROW + _DUMP_CELLS).address)


def _row(tag: Value) -> Pointer:
    return Pointer(builder_of(tag).call_shared(_table, [], POINTER), INT64) + tag * _ROW


def _parts(address: Value) -> tuple[Value, Value]:
    bits = address.cast("ptrtoint", INT64)
    return (bits >> _ADDRESS_BITS) & (_TAGS - 1), bits & (2**_ADDRESS_BITS - 1)


def _tag(k: KernelBuilder) -> None:
    address, room, label, report = k.parameters
    start = _parts(address)[1]
    with k.repeat():
        tag = _row(k.index(0)).atomic("add", 1) % (_TAGS - 1) + 1
        row = _row(tag)
        with k.when((row + _IS_TAKEN).atomic("xchg", 1).eq(0)):
            row[_START], row[_ROOM], row[_LABEL] = start, room, label
            row.of(POINTER)[_REPORT] = report
            k.leave(((tag << _ADDRESS_BITS) | start).cast("inttoptr", POINTER))


def _release(k: KernelBuilder) -> None:
    k.leave((_row(_parts(k.parameters[0])[0]) + _IS_TAKEN).atomic("xchg", 0))


def _check(k: KernelBuilder) -> None:
    address, size = k.parameters
    tag, start = _parts(address)
    with k.when(tag.eq(0)):
        k.leave(address)
    row = _row(tag)
    offset, room = start - row[_START], row[_ROOM]
    with k.when((offset >= 0) & (offset + size <= room)):
        k.leave(start.cast("inttoptr", POINTER))
    report = Pointer(row.of(POINTER)[_REPORT], INT64)
    with k.when((report + BYTES).atomic("xchg", size).eq(0)):
        report[OFFSET], report[ROOM], report[LABEL] = offset, room, row[_LABEL]
    k.leave(_row(k.index(_TAGS)).address)


def _check_each(k: KernelBuilder) -> None:
    table, count, size = Pointer(k.parameters[0], POINTER), *k.parameters[1:]
    with k.loop(count) as lane:
        table[lane] = k.call_shared(_check, [table[lane], size], POINTER)
    k.leave(0)
