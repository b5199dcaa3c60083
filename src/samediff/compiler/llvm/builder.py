"""Writes one function of LLVM IR. `with k.loop` is a loop in the machine code; `for` unrolls.

An instruction without side effects goes into the outermost block that has its operands, and is
written only once there. That leaves LLVM little to do but select instructions, which keeps
compilation quick.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import cast

from samediff.compiler.llvm.target import Target
from samediff.compiler.llvm.values import POINTER, Number, Pointer, Value, number_text, type_text
from samediff.core.dtypes import INT64, DataType
from samediff.core.frozen import frozen

ENTRY = "entry_point"


@dataclass
class _Block:
    lines: list[str] = field(default_factory=list)
    known: dict[tuple[str, DataType], Value] = field(default_factory=dict)


@frozen
class Function:
    """A function's IR, and the other generated functions that it calls, by their names there."""

    text: str
    target: Target
    callees: tuple[tuple[str, Function], ...] = ()
    optimise: bool = True
    # Whether LLVM turns the products in its loops' addresses into running sums.
    reduces_strength: bool = True


class Variable:
    """A value that changes. It ends up in a register."""

    def __init__(self, k: KernelBuilder, initial: Value) -> None:
        self._k, self._dtype, self._lanes = k, initial.dtype, initial.lanes
        self._address = k.reserve(initial.type)
        self.value = initial

    @property
    def value(self) -> Value:
        text = f"load {type_text(self._dtype, self._lanes)}, {self._address}"
        return self._k.effect(text, self._dtype, self._lanes)

    @value.setter
    def value(self, new: Number) -> None:
        new = new if isinstance(new, Value) else self._k.constant(new, self._dtype)
        self._k.statement(f"store {new.splat(self._lanes)}, {self._address}")


class KernelBuilder:
    def __init__(self, target: Target, *parameters: DataType, result: DataType | None = None):
        self.target, self._result = target, result
        self.parameters = [Value(self, f"%p{i}", dtype) for i, dtype in enumerate(parameters)]
        self._numbers = itertools.count()
        self._integers: dict[tuple[float, DataType], Value] = {}
        self._reserved: list[str] = []
        self._blocks = [_Block()]
        self._declarations: dict[str, str] = {}
        self._callees: dict[Function, str] = {}
        self._has_exit = False

    def finish(self, optimise: bool = True) -> Function:
        self.statement("ret void" if self._result is None else "unreachable")
        result = "void" if self._result is None else type_text(self._result)
        # Without these attributes, LLVM splits 512-bit vectors in two on most CPUs that have them.
        bits = self.target.vector_bytes * 8
        attributes = f'nounwind "min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
        head = f"define {result} @{ENTRY}({', '.join(map(str, self.parameters))}) {attributes} {{"
        lines = [*self._declarations.values(), head, *self._reserved, *self._blocks[0].lines, "}"]
        callees = tuple((name, function) for function, name in self._callees.items())
        # Values refer to their builder, so only the cycle collector would free these.
        self._blocks.clear()
        # Checked code is slow whatever LLVM does with it, so it is at least compiled quickly.
        optimise = optimise and not self.target.checks
        return Function("\n".join(lines), self.target, callees, optimise, reduces_strength=optimise)

    # Values

    def constant(self, number: float, dtype: DataType) -> Value:
        if dtype.kind == "f":
            return Value(self, number_text(number, dtype), dtype, number=number)
        if (value := self._integers.get(key := (number, dtype))) is None:
            value = Value(self, number_text(number, dtype), dtype, number=int(number))
            self._integers[key] = value
        return value

    def index(self, number: Number) -> Value:
        return number if isinstance(number, Value) else self.constant(number, INT64)

    def lane_numbers(self, lanes: int) -> Value:
        return self.indices(range(lanes))

    def indices(self, numbers: Sequence[int]) -> Value:
        return Value(self, f"<{', '.join(f'i64 {n}' for n in numbers)}>", INT64, len(numbers))

    def variable(self, initial: Number) -> Variable:
        return Variable(self, self.index(initial))

    def array(self, dtype: DataType, count: int) -> Pointer:
        """Room on the stack, for a small table."""
        return Pointer(self.reserve(f"[{count} x {type_text(dtype)}], align 64"), dtype)

    def static(self, dtype: DataType, count: int) -> Pointer:
        """Zeros that belong to this function, and keep their changes from call to call."""
        name, kind = f"@v{next(self._numbers)}", f"[{count} x {type_text(dtype)}]"
        self._declarations[name] = f"{name} = internal global {kind} zeroinitializer, align 64"
        return Pointer(Value(self, name, POINTER), dtype)

    def reserve(self, kind: str) -> Value:
        name = f"%v{next(self._numbers)}"
        self._reserved.append(f"{name} = alloca {kind}")
        return Value(self, name, POINTER)

    # Instructions

    def pure(self, text: str, dtype: DataType, lanes: int, *operands: Value) -> Value:
        """An instruction that may run earlier than asked, and whether or not it is needed."""
        depth = 0
        for operand in operands:
            if operand.depth > depth:
                depth = operand.depth
        # LLVM's integers have no sign, so one text may stand for two types.
        block, key = self._blocks[depth], (text, dtype)
        if (value := block.known.get(key)) is None:
            block.known[key] = value = Value(self, f"%v{next(self._numbers)}", dtype, lanes, depth)
            block.lines.append(f"{value.name} = {text}")
        return value

    def effect(self, text: str, dtype: DataType, lanes: int = 1) -> Value:
        value = Value(self, f"%v{next(self._numbers)}", dtype, lanes, len(self._blocks) - 1)
        self._blocks[-1].lines.append(f"{value.name} = {text}")
        return value

    @contextmanager
    def at_entry(self) -> Iterator[None]:
        """What is written here goes before the blocks that are open."""
        blocks, self._blocks = self._blocks, self._blocks[:1]
        yield
        self._blocks = blocks

    def statement(self, text: str) -> None:
        self._blocks[-1].lines.append(text)

    def forget_loads(self) -> None:
        """Keep LLVM from spilling sums in order to hold a loaded value until its next use."""
        self.statement('fence syncscope("singlethread") seq_cst')

    def call(
        self,
        function: str | Function | Value,
        arguments: Sequence[Value | Pointer | int] = (),
        dtype: DataType | None = None,
        lanes: int = 1,
        pure: bool = False,
    ) -> Value:
        """Call an intrinsic or a C function by name, a generated function, or an address."""
        values = [a.address if isinstance(a, Pointer) else self.index(a) for a in arguments]
        result = "void" if dtype is None else type_text(dtype, lanes)
        if isinstance(function, Value):
            callee = function.name
        else:
            callee = self._declared(function, result, values)
        text = f"call {result} {callee}({', '.join([f'{x.type} {x.name}' for x in values])})"
        if dtype is None:
            self.statement(text)
            return self.index(0)
        return self.pure(text, dtype, lanes, *values) if pure else self.effect(text, dtype, lanes)

    def call_shared(
        self,
        write: Callable[[KernelBuilder], None],
        arguments: Sequence[Value | Pointer | int],
        dtype: DataType,
    ) -> Value:
        """Call the function that `write` writes, which is never checked."""
        kinds = (POINTER if isinstance(a, Pointer) else self.index(a).dtype for a in arguments)
        return self.call(_written(write, self.target.unchecked, dtype, *kinds), arguments, dtype)

    def accessed(self, memory: Pointer, lanes: int = 1, mask: Value | None = None) -> Value:
        """The address through which these elements are loaded or stored."""
        return memory.address

    def address_of(self, function: Function) -> Value:
        return Value(self, self._declared(function, "void", ()), POINTER)

    def _declared(self, function: str | Function, result: str, arguments: Sequence[Value]) -> str:
        if isinstance(function, Function):
            function = self._callees.setdefault(function, f"callee{len(self._callees)}")
        if function not in self._declarations:
            signature = ", ".join(x.type for x in arguments)
            self._declarations[function] = f"declare {result} @{function}({signature})"
        return f"@{function}"

    # Control

    @contextmanager
    def loop(self, *bounds: Value | int) -> Iterator[Value]:
        """Takes what `range` does, with a positive step."""
        start, stop, step = map(
            self.index, {1: (0, *bounds, 1), 2: (*bounds, 1), 3: bounds}[len(bounds)]
        )
        if None not in (start.number, stop.number, step.number) and (
            start.number < stop.number <= start.number + step.number  # type: ignore[operator]
        ):
            yield start
            return
        first, body, latch, end = self._labels(4)
        with self._nested(start < stop, first, end):
            self.statement(f"br label %{body}\n{body}:")
            position = self.effect(
                f"phi i64 [{start.name}, %{first}], [%{body}.next, %{latch}]", INT64
            )
            yield position
            self.statement(f"br label %{latch}\n{latch}:")
            self.statement(f"%{body}.next = add nsw {position}, {step.name}")
            self.statement(f"%{body}.more = icmp slt i64 %{body}.next, {stop.name}")
            self.statement(f"br i1 %{body}.more, label %{body}, label %{end}")

    @contextmanager
    def repeat(self) -> Iterator[Exit]:
        """A loop that goes on until its exit is taken."""
        body, end = self._labels(2)
        with self._nested(None, body, end):
            yield Exit(self, end)
            self.statement(f"br label %{body}")

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        body, end = self._labels(2)
        with self._nested(condition, body, end):
            yield
            self.statement(f"br label %{end}")

    def leave(self, result: Number | None = None) -> None:
        """Return from the function."""
        self.jump("ret void" if result is None else f"ret {self.index(result)}")

    def leave_when(self, condition: Value) -> None:
        """Return without a result. All such places share one block, which saves LLVM time."""
        (onward,), is_first = self._labels(1), not self._has_exit
        self.statement(f"br {condition}, label %exit, label %{onward}")
        self.statement("exit:\nret void\n" * is_first + f"{onward}:")
        self._has_exit = True

    def jump(self, terminator: str) -> None:
        (unreachable,) = self._labels(1)
        self.statement(f"{terminator}\n{unreachable}:")

    @contextmanager
    def _nested(self, condition: Value | None, body: str, end: str) -> Iterator[None]:
        branch = f"{condition}, label %{body}, label %{end}" if condition else f"label %{body}"
        self._blocks.append(_Block([f"br {branch}\n{body}:"]))
        yield
        lines = self._blocks.pop().lines
        self._blocks[-1].lines += [*lines, f"{end}:"]

    def _labels(self, count: int) -> list[str]:
        return [f"b{next(self._numbers)}" for _ in range(count)]


def builder_of(x: Value | Pointer) -> KernelBuilder:
    return cast(KernelBuilder, x.k)


@functools.cache
def _written(
    write: Callable[[KernelBuilder], None], target: Target, result: DataType, *parameters: DataType
) -> Function:
    write(k := KernelBuilder(target, *parameters, result=result))
    return k.finish()


@dataclass
class Exit:
    """The way out of a `repeat` loop."""

    k: KernelBuilder
    label: str

    def when(self, condition: Value) -> None:
        with self.k.when(condition):
            self.k.jump(f"br label %{self.label}")
