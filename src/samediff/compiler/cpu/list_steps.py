"""The driver's code for the list ops."""

from __future__ import annotations

from collections.abc import Sequence

from samediff.compiler.cpu.driver_frame import FrameWriter
from samediff.compiler.cpu.runtime import linked_lists as linked
from samediff.compiler.cpu.runtime.frame import ARGUMENTS
from samediff.compiler.ir.buffers import Buffer
from samediff.compiler.ir.steps import Linked, ListStep
from samediff.compiler.llvm.values import Value
from samediff.core.sizes import Size, Symbol, as_symbol, product
from samediff.ops.control.lists import EmptyList, ListLength, Pop, Push, StackList, UnstackList


def write_list_step(d: FrameWriter, step: ListStep) -> None:
    match step.op, step.inputs, step.outputs:
        case EmptyList(), [], [Linked(result)]:
            d.assign({result: d.k.index(0)})
        case ListLength(), [Linked(items)], [Buffer() as length]:
            d.reserve(length)
            d.pointer(length).store(linked.length_of(d.size(items.size)))
        case Push(), [Linked(items), Linked(element)], [Linked(result)]:
            d.assign(
                {result: d.call(linked.extend, d.size(items.size), d.size(element.size), 0, 1, 0)}
            )
        case Push(), [Linked(items), Buffer() as x], [Linked(result)]:
            d.assign({result: _extended(d, d.size(items.size), x, 1, x.shape, step.borrows)})
        case UnstackList(), [Buffer() as x], [Linked(result)]:
            d.assign({result: _extended(d, d.k.index(0), x, x.shape[0], x.shape[1:], step.borrows)})
        case Pop(), [Linked(items), *like], [Linked(rest), element]:
            _pop(d, d.size(items.size), bool(like), rest, element, step.binds)
        case StackList(), [Linked(items), *element_shape], [Buffer() as y]:
            handle, count = d.size(items.size), as_symbol(y.shape[0])
            assert count is not None
            if not element_shape:
                d.fail_when(handle.eq(0))
            d.assign({count: linked.length_of(handle)})
            _bind_shape(d, handle, y.shape[1:], step.binds)
            d.reserve(y)
            size = d.size(product(y.shape[1:]) * y.dtype.itemsize)
            d.call(linked.stack, handle, _pass_shape(d, y.shape[1:]), d.address(y), size)
        case _:
            raise AssertionError(f"{step.op} on {step.inputs} has no machine code")


def _pass_shape(d: FrameWriter, shape: Sequence[Size]) -> int:
    for position, size in enumerate(shape, ARGUMENTS):
        d.frame[position] = d.size(size)
    return len(shape)


def _extended(
    d: FrameWriter, items: Value, x: Buffer, count: Size, shape: Sequence[Size], borrows: bool
) -> Value:
    content = d.address(x) if borrows else d.call(linked.keep, d.address(x), d.size(x.bytes))
    size = d.size(product(shape) * x.dtype.itemsize)
    return d.call(linked.extend, items, content, _pass_shape(d, shape), d.size(count), size)


def _bind_shape(
    d: FrameWriter, items: Value, shape: Sequence[Size], binds: Sequence[Symbol]
) -> None:
    """Read the sizes that inference left open off the last element."""
    axes = {s: axis for axis, s in enumerate(map(as_symbol, shape)) if s is not None and s in binds}
    if axes:
        d.fail_when(items.eq(0))
        d.fail_when(linked.at(items)[linked.RANK].ne(len(shape)))
        d.assign({symbol: linked.at(items)[linked.SHAPE + axis] for symbol, axis in axes.items()})


def _pop(
    d: FrameWriter,
    items: Value,
    may_be_empty: bool,
    rest: Symbol,
    element: object,
    binds: Sequence[Symbol],
) -> None:
    """A tensor is not copied: its buffer is lent the cell's memory."""
    k, is_tensor = d.k, isinstance(element, Buffer)
    shape = element.shape if isinstance(element, Buffer) else ()
    _bind_shape(d, items, shape, binds)
    rank = _pass_shape(d, shape)
    size = d.size(element.bytes) if isinstance(element, Buffer) else k.index(0)
    previous, content = k.variable(0), k.variable(0)
    has_element = items.ne(0) | (not may_be_empty)
    with k.when(has_element):
        content.value = d.call(linked.last_content, items, rank)
        previous.value = linked.at(items)[linked.PREVIOUS]
    if is_tensor and may_be_empty:
        with k.when(~has_element):
            content.value = d.call(linked.keep, 0, size)
    d.assign({rest: previous.value})
    if isinstance(element, Linked):
        d.assign({element.handle: content.value})
    elif isinstance(element, Buffer):
        d.frame[d.layout.buffer_cells[element]] = content.value
