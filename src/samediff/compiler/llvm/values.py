"""Values in machine code: scalars, vectors and pointers, with Python's operators."""

from __future__ import annotations

import functools
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from samediff.core.dtypes import BOOL, INT32, INT64, DataType, extremes

POINTER: DataType = np.dtype("V8")
Number: TypeAlias = "Value | float"

# Index arithmetic on constants is done here, so that an emitter can tell what is fixed.
_FOLDED: dict[str, Callable[[Any, Any], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "icmp slt": operator.lt,
}
_OPCODE_POSITIONS = {"f": 0, "i": 1}
_lanes = operator.attrgetter("lanes")


@functools.cache
def type_text(dtype: DataType, lanes: int = 1) -> str:
    if dtype.kind == "f":
        element = "float" if dtype.itemsize == 4 else "double"
    else:
        element = {"b": "i1", "V": "ptr"}.get(dtype.kind) or f"i{dtype.itemsize * 8}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


@functools.lru_cache(maxsize=256)
def _picks_text(lanes: tuple[int, ...]) -> str:
    return f"{type_text(INT32, len(lanes))} <{', '.join(f'i32 {lane}' for lane in lanes)}>"


@functools.cache
def mangled(dtype: DataType, lanes: int = 1) -> str:
    """A type as it appears in an intrinsic's name."""
    element = {"b": "i1", "V": "p0"}.get(dtype.kind)
    element = element or f"{'f' if dtype.kind == 'f' else 'i'}{dtype.itemsize * 8}"
    return element if lanes == 1 else f"v{lanes}{element}"


def number_text(number: float, dtype: DataType) -> str:
    if dtype.kind == "f":  # LLVM spells both widths as the bits of a double
        return "0x" + struct.pack(">d", dtype.type(number)).hex()
    return "null" if dtype.kind == "V" else str(int(number))


class InstructionWriter(Protocol):
    """What a value needs of the `KernelBuilder` that it belongs to."""

    def constant(self, number: float, dtype: DataType) -> Value: ...
    def index(self, number: Number) -> Value: ...
    def pure(self, text: str, dtype: DataType, lanes: int, *operands: Value) -> Value: ...
    def effect(self, text: str, dtype: DataType, lanes: int = 1) -> Value: ...
    def statement(self, text: str) -> None: ...
    def accessed(self, memory: Pointer, lanes: int = 1, mask: Value | None = None) -> Value: ...
    def call(
        self,
        function: str | Value,
        arguments: Sequence[Value | Pointer | int] = (),
        dtype: DataType | None = None,
        lanes: int = 1,
        pure: bool = False,
    ) -> Value: ...


class Value:
    """The result of an instruction, or a constant. A scalar beside a vector is repeated.

    `depth` is that of the outermost block in which the value exists.
    """

    __slots__ = ("depth", "dtype", "k", "lanes", "name", "number", "type")

    def __init__(
        self,
        k: InstructionWriter,
        name: str,
        dtype: DataType,
        lanes: int = 1,
        depth: int = 0,
        number: float | None = None,
    ) -> None:
        self.k, self.name, self.dtype, self.lanes = k, name, dtype, lanes
        self.depth, self.number, self.type = depth, number, type_text(dtype, lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def like(self, other: Number) -> Value:
        return other if isinstance(other, Value) else self.k.constant(other, self.dtype)

    def matched(self, *others: Number) -> list[Value]:
        """This value and the others, with as many lanes as the widest."""
        values = [self, *map(self.like, others)]
        lanes = max(map(_lanes, values))
        return [x if x.lanes == lanes else x.splat(lanes) for x in values]

    def splat(self, lanes: int) -> Value:
        if lanes == self.lanes:
            return self
        if self.number is not None:
            return Value(self.k, f"splat ({self})", self.dtype, lanes, number=self.number)
        text = f"insertelement {type_text(self.dtype, lanes)} poison, {self}, i32 0"
        return self.k.pure(text, self.dtype, lanes, self).shuffle([0] * lanes)

    def shuffle(self, lanes: Sequence[int], other: Value | None = None) -> Value:
        """The chosen lanes, where those of `other` follow this vector's."""
        if len(lanes) == 1:
            return self.k.pure(f"extractelement {self}, i32 {lanes[0]}", self.dtype, 1, self)
        if lanes == range(self.lanes):
            return self
        other = other or self
        text = f"shufflevector {self}, {other}, {_picks_text(tuple(lanes))}"
        return self.k.pure(text, self.dtype, len(lanes), self, other)

    def _instruction(self, other: Number, *opcodes: str, dtype: DataType | None = None) -> Value:
        """Opcodes are for floats, then signed integers, then (if they differ) unsigned ones."""
        a, b = self, self.like(other)
        if a.lanes != b.lanes:
            a, b = a.matched(b)
        opcode = opcodes[_OPCODE_POSITIONS.get(a.dtype.kind, -1)]
        is_fixed = a.number is not None and b.number is not None
        if is_fixed and opcode in _FOLDED and (a.dtype, a.lanes) == (INT64, 1):
            result = _FOLDED[opcode](a.number, b.number)
            if abs(result) < 2**63:
                return self.k.constant(result, dtype or INT64)
        return self.k.pure(f"{opcode} {a.type} {a.name}, {b.name}", dtype or a.dtype, a.lanes, a, b)

    def __add__(self, other: Number) -> Value:
        other = self.like(other)
        if other.number == 0 and other.lanes == 1 and self.dtype.kind != "f":
            return self
        if self.number == 0 and self.lanes == 1 and self.dtype == other.dtype == INT64:
            return other
        return self._instruction(other, "fadd", "add")

    def __sub__(self, other: Number) -> Value:
        return self._instruction(other, "fsub", "sub")

    def __mul__(self, other: Number) -> Value:
        other = self.like(other)
        if other.number == 1 and other.lanes == 1:
            return self
        return self._instruction(other, "fmul", "mul")

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: Number) -> Value:
        return self.like(other) - self

    def __truediv__(self, other: Number) -> Value:
        """Integers are truncated, and the caller must keep their divisor from being zero."""
        return self._instruction(other, "fdiv", "sdiv", "udiv")

    def __rtruediv__(self, other: Number) -> Value:
        return self.like(other) / self

    def __floordiv__(self, other: Number) -> Value:
        """For counts and indices, which are not negative. Division by zero is division by one."""
        divisor = self.like(other)
        divisor = divisor if divisor.number else divisor.eq(0).select(divisor.like(1), divisor)
        return self if divisor.number == 1 else self._instruction(divisor, "", "udiv")

    def __mod__(self, other: Number) -> Value:
        return self - self // other * other

    def __divmod__(self, other: Number) -> tuple[Value, Value]:
        return self // other, self % other

    def __neg__(self) -> Value:
        if self.dtype.kind == "f":
            return self.k.pure(f"fneg {self}", self.dtype, self.lanes, self)
        return 0 - self

    def __and__(self, other: Number) -> Value:
        return self._instruction(other, "", "and")

    def __or__(self, other: Number) -> Value:
        return self._instruction(other, "", "or")

    def __xor__(self, other: Number) -> Value:
        return self._instruction(other, "", "xor")

    def __invert__(self) -> Value:
        return self ^ (1 if self.dtype == BOOL else -1)

    def __lshift__(self, other: Number) -> Value:
        return self._instruction(other, "", "shl")

    def __rshift__(self, other: Number) -> Value:
        return self._instruction(other, "", "ashr", "lshr")

    def eq(self, other: Number) -> Value:
        return self._instruction(other, "fcmp oeq", "icmp eq", dtype=BOOL)

    def ne(self, other: Number) -> Value:
        return self._instruction(other, "fcmp une", "icmp ne", dtype=BOOL)

    def __lt__(self, other: Number) -> Value:
        return self._instruction(other, "fcmp olt", "icmp slt", "icmp ult", dtype=BOOL)

    def __le__(self, other: Number) -> Value:
        return self._instruction(other, "fcmp ole", "icmp sle", "icmp ule", dtype=BOOL)

    def __gt__(self, other: Number) -> Value:
        return self.like(other) < self

    def __ge__(self, other: Number) -> Value:
        return self.like(other) <= self

    def select(self, a: Number, b: Number) -> Value:
        """`a` where this is true, else `b`. At least one of them must be a value."""
        first = (
            a if isinstance(a, Value) else b.like(a) if isinstance(b, Value) else self.k.index(a)
        )
        condition, a, b = self.matched(first, first.like(b))
        if condition.number is not None:
            return a if condition.number else b
        return self.k.pure(f"select {condition}, {a}, {b}", a.dtype, a.lanes, condition, a, b)

    def min(self, other: Number) -> Value:
        """A NaN here stays, and one in `other` is passed over: one instruction on x86."""
        return (self > other).select(other, self)

    def max(self, other: Number) -> Value:
        return (self < other).select(other, self)

    def intrinsic(self, name: str, *others: Number) -> Value:
        """One of LLVM's functions whose arguments and result all have this type."""
        values = self.matched(*others)
        dtype, lanes = self.dtype, values[0].lanes
        return self.k.call(f"llvm.{name}.{mangled(dtype, lanes)}", values, dtype, lanes, pure=True)

    def multiply_add(self, factor: Number, addend: Number) -> Value:
        if self.dtype.kind == "f":
            return self.intrinsic("fmuladd", factor, addend)
        return self * factor + addend

    def reduced(self, combine: Callable[[Value, Value], Value]) -> Value:
        """All lanes combined, half with half."""
        if (half := self.lanes // 2) == 0:
            return self
        total = combine(self.shuffle(range(half)), self.shuffle(range(half, 2 * half)))
        total = total.reduced(combine)
        return combine(total, self.shuffle([2 * half])) if self.lanes % 2 else total

    def any(self) -> Value:
        if self.lanes == 1:
            return self
        name = f"llvm.vector.reduce.or.{mangled(BOOL, self.lanes)}"
        return self.k.call(name, [self], BOOL, pure=True)

    def convert(self, dtype: DataType) -> Value:
        """The same number in another type. A float that is out of an integer's range saturates."""
        source, lanes = self.dtype, self.lanes
        if dtype == source:
            return self
        if dtype == BOOL:
            return self.ne(0)
        if source.kind == "f" and dtype.kind != "f" and dtype.itemsize <= 2:
            # LLVM's saturating conversion would go lane by lane.
            low, high = extremes(dtype)
            clamped = self.eq(self).select(self.max(low).min(high), 0)
            return clamped.cast("fptosi", INT32).convert(dtype)
        if source.kind == "f" and dtype.kind != "f":
            name = f"llvm.fpto{'s' if dtype.kind == 'i' else 'u'}i.sat"
            name += f".{mangled(dtype, lanes)}.{mangled(source, lanes)}"
            return self.k.call(name, [self], dtype, lanes, pure=True)
        if dtype.kind == "f" and source.kind != "f":
            return self.cast("sitofp" if source.kind == "i" else "uitofp", dtype)
        if dtype.kind == "f":
            return self.cast("fpext" if dtype.itemsize > source.itemsize else "fptrunc", dtype)
        if source == BOOL or dtype.itemsize > source.itemsize:
            return self.cast("sext" if source.kind == "i" else "zext", dtype)
        return self.cast("trunc" if dtype.itemsize < source.itemsize else "bitcast", dtype)

    def bits_as(self, dtype: DataType) -> Value:
        """The same bits, in as many lanes of `dtype` as they fill."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return self.k.pure(f"bitcast {self} to {type_text(dtype, lanes)}", dtype, lanes, self)

    def cast(self, opcode: str, dtype: DataType) -> Value:
        text = f"{opcode} {self} to {type_text(dtype, self.lanes)}"
        return self.k.pure(text, dtype, self.lanes, self)


def in_pieces(function: Callable[..., Value], most_lanes: int, *operands: Value) -> Value:
    """For an intrinsic of one width: `function` on pieces of wider vectors, joined again."""
    if (lanes := operands[0].lanes) <= most_lanes:
        return function(*operands)
    low, high = (
        in_pieces(function, most_lanes, *(x.shuffle(half) for x in operands))
        for half in (range(lanes // 2), range(lanes // 2, lanes))
    )
    return low.shuffle(range(2 * low.lanes), high)


class Pointer:
    """An address, and the type of the elements there. Adding to it counts elements."""

    def __init__(self, address: Value, dtype: DataType) -> None:
        self.address, self.dtype, self.k = address, dtype, address.k

    def __add__(self, offset: Value | int) -> Pointer:
        offset = self.k.index(offset)
        if offset.number == 0 and offset.lanes == 1:
            return self
        address, kind = self.address, type_text(self.dtype)
        text = f"getelementptr {kind}, {address.type} {address.name}, {offset.type} {offset.name}"
        lanes = max(offset.lanes, address.lanes)
        return Pointer(self.k.pure(text, POINTER, lanes, address, offset), self.dtype)

    def __getitem__(self, offset: Value | int) -> Value:
        return (self + offset).load()

    def __setitem__(self, offset: Value | int, value: Number) -> None:
        (self + offset).store(value)

    def of(self, dtype: DataType) -> Pointer:
        return Pointer(self.address, dtype)

    def pinned(self) -> Pointer:
        """The same address, which LLVM will keep in a register and not work out at each use."""
        return Pointer(self.k.effect(f"freeze {self.address}", POINTER), self.dtype)

    def load(self, lanes: int = 1, mask: Value | None = None) -> Value:
        """Consecutive elements, or one from each lane's address. Lanes off the mask read zero."""
        k, dtype, address = self.k, self.dtype, self.k.accessed(self, lanes, mask)
        if mask is None and address.lanes == 1:
            text = f"load {type_text(dtype, lanes)}, {address}, align {dtype.itemsize}"
            return k.effect(text, dtype, lanes)
        arguments = [address, *self._masking(lanes, mask), k.constant(0, dtype).splat(lanes)]
        name = self._masked("gather" if address.lanes > 1 else "load", lanes, address)
        return k.call(name, arguments, dtype, lanes)

    def store(self, value: Number) -> None:
        value = value if isinstance(value, Value) else self.k.constant(value, self.dtype)
        address = self.k.accessed(self, max(value.lanes, self.address.lanes))
        if (lanes := address.lanes) == 1:
            self.k.statement(f"store {value}, {address}, align {self.dtype.itemsize}")
        else:
            arguments = [value.splat(lanes), address, *self._masking(lanes, None)]
            self.k.call(self._masked("scatter", lanes, address), arguments)

    def _masking(self, lanes: int, mask: Value | None) -> list[Value]:
        alignment = self.k.constant(self.dtype.itemsize, INT32)
        return [alignment, mask or self.k.constant(1, BOOL).splat(lanes)]

    def _masked(self, access: str, lanes: int, address: Value) -> str:
        pointers = mangled(POINTER, address.lanes)
        return f"llvm.masked.{access}.{mangled(self.dtype, lanes)}.{pointers}"

    def prefetch(self, level: int = 2, to_write: bool = False) -> None:
        """Ask for this cache line in the cache of that level. Any address is harmless."""
        options = [self.k.constant(option, INT32) for option in (to_write, 4 - level, 1)]
        self.k.call("llvm.prefetch.p0", [self.address, *options])

    def atomic_load(self) -> Value:
        return self.k.effect(f"load atomic i64, {self.k.accessed(self)} seq_cst, align 8", INT64)

    def atomic(self, operation: str, value: Value | int) -> Value:
        """Apply "add" or "xchg", and return what was there before."""
        text = f"atomicrmw {operation} {self.k.accessed(self)}, {self.k.index(value)} seq_cst"
        return self.k.effect(text, INT64)
