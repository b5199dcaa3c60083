"""Lowered graphs, kernel specs and steps as text, for tests and for `SAMEDIFF_DUMP`."""

from __future__ import annotations

import dataclasses
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from samediff.compiler.ir.buffers import Buffer
from samediff.compiler.ir.expressions import Apply, Constant, Expr, Load, Store, walk
from samediff.compiler.ir.specs import KernelSpec
from samediff.compiler.ir.steps import Compute, Step
from samediff.core.sizes import Size, SizeExpr, Substitution, Symbol
from samediff.graph.contract.op import DynamicCustomOp
from samediff.graph.variable import Node


def is_dumping() -> bool:
    return os.environ.get("SAMEDIFF_DUMP", "") not in ("", "0")


def dump(title: str, text: Callable[[], str]) -> None:
    if is_dumping():
        print(f"== {title} ==\n{text()}\n", file=sys.stderr)


def graph_text(nodes: Iterable[Node], remark: Callable[[Node], str] = lambda node: "") -> str:
    def line(node: Node) -> str:
        outputs = ", ".join(f"{y.name}: {y.type}" for y in node.outputs)
        call = f"{node.op.op_name}({', '.join(x.name for x in node.inputs)})"
        return f"{outputs} = {call}  # {node.source} {remark(node)}".rstrip()

    return "\n".join(map(line, nodes))


def steps_text(steps: Sequence[Step]) -> str:
    printer = _Printer()
    lines = list(printer.lines(steps))
    return "\n".join([*printer.declarations, *lines])


class _Printer:
    """It numbers buffers and loop symbols as it meets them."""

    def __init__(self) -> None:
        self.declarations: list[str] = []
        self._buffers: dict[Buffer, str] = {}
        self._symbols: dict[Symbol, Size] = {}
        self._shared: dict[Expr, str | None] = {}

    def lines(self, steps: Sequence[Step], indent: str = "") -> Iterator[str]:
        for step in steps:
            if isinstance(step, Compute):
                yield f"{indent}# {step.origin.node}: {' '.join(step.origin.ops)}"
                yield from self._spec_lines(step.spec, indent)
                pairs = zip(step.spec.buffers, step.buffers)
                if moved := [f"{self(a)} is {self(b)}" for a, b in pairs if a is not b]:
                    yield f"{indent}  where {', '.join(moved)}"
            elif step.blocks:
                for block in filter(None, step.blocks):
                    word = type(step).__name__ if block is step.blocks[0] else "Otherwise"
                    yield f"{indent}{word} {self(step.buffers)}:"
                    yield from self.lines(block, indent + "  ")
            elif any(_fields(step).values()):
                yield indent + self(step)

    def _spec_lines(self, spec: KernelSpec, indent: str) -> Iterator[str]:
        yield f"{indent}{type(spec).__name__}"
        for name, value in _fields(spec).items():
            parts = value if isinstance(value, list | tuple) else [value]
            if parts and all(isinstance(part, KernelSpec) for part in parts):
                yield f"{indent}  {name}:"
                for part in parts:
                    yield from self._spec_lines(part, indent + "    ")
            elif parts:
                roots = walk(part for part in parts if isinstance(part, Expr))
                uses = Counter(operand for expr in roots for operand in expr.operands)
                self._shared = {x: None for x, count in uses.items() if count > 1 and x.operands}
                yield f"{indent}  {name}: {self(value)}"

    def __call__(self, x: Any) -> str:
        match x:
            case Buffer():
                return self._buffer(x)
            case Expr() if x in self._shared:  # written out once, or the text could be exponential
                if (name := self._shared[x]) is None:
                    name = self._shared[x] = f"t{sum(map(bool, self._shared.values()))}"
                    return f"({name} := {self._expression(x)})"
                return name
            case Expr():
                return self._expression(x)
            case Symbol(extent=extent) if extent is not None:
                return f"{self(x.size)} < {self(extent)}"
            case SizeExpr():
                for s in sorted(x.symbols - set(self._symbols), key=lambda s: s.serial):
                    name = s.name if s.extent is None else f"i{len(self._symbols)}"
                    self._symbols[s] = Symbol(name, s.signed, s.extent).size
                return str(Substitution(self._symbols)(x))
            case DynamicCustomOp():
                return x.op_name
            case dict():
                return self([[*pair] for pair in x.items()])
            case _ if type(x) in (list, tuple):
                return f"[{', '.join(map(self, x))}]"
            case _ if (fields := _fields(x)) and "__str__" not in vars(type(x)):
                return (
                    f"{type(x).__name__}({', '.join(f'{k}={self(v)}' for k, v in fields.items())})"
                )
        return str(x)

    def _expression(self, x: Expr) -> str:
        match x:
            case Constant():
                return str(x.number)
            case Store():
                return f"{self(x.buffer)}[{self(x.offset)}] = {', '.join(map(self, x.values))}"
            case Load():
                return f"{self(x.buffer)}[{self(x.offset)}]"
            case Apply():
                return f"{x.op.op_name}({', '.join(map(self, x.arguments))})"
        _, *parts = _fields(x).values()
        return f"{type(x).__name__}({', '.join(map(self, parts))})"

    def _buffer(self, buffer: Buffer) -> str:
        if (owner := buffer.owner) not in self._buffers:
            self._buffers[owner] = f"b{len(self._buffers)}"
            layout = "" if owner.is_row_major else f" in the order {list(owner.order)}"
            self.declarations.append(f"{self(owner)}: {owner.dtype}{self(owner.shape)}{layout}")
        return self._buffers[owner]


def _fields(x: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(type(x)):
        return {field.name: getattr(x, field.name) for field in dataclasses.fields(x)}
    return x._asdict() if hasattr(x, "_asdict") else {}
