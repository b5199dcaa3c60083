"""Writes a kernel once, however many layers of a network repeat it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec

import numpy as np

from samediff.compiler.cpu.kernel import Kernel
from samediff.compiler.ir.buffers import Buffer
from samediff.compiler.ir.expressions import Expr
from samediff.core.sizes import Atom, Call, SizeExpr, Symbol

P = ParamSpec("P")


class KernelMemo:
    """Calls a generator, unless an earlier call differed only in its buffers and loop indices."""

    def __init__(self) -> None:
        self._written: dict[Hashable, tuple[Kernel, list[Buffer]]] = {}

    def __call__(self, generate: Callable[P, Kernel], *args: P.args, **kwargs: P.kwargs) -> Kernel:
        key, buffers = _outline([generate, args, list(kwargs.items())])
        if key not in self._written:
            self._written[key] = generate(*args, **kwargs), buffers
        kernel, earlier = self._written[key]
        counterparts = dict(zip(earlier, buffers))
        # A buffer that the generator was not given is scratch, which each launch has to itself.
        arguments = tuple(
            counterparts.get(x) or dataclasses.replace(x) if isinstance(x, Buffer) else x
            for x in kernel.arguments
        )
        return dataclasses.replace(kernel, arguments=arguments)


def _outline(root: object) -> tuple[Hashable, list[Buffer]]:
    """All that `root` holds, as a flat key, and its buffers in the order in which that has them.

    What compares by identity is spelled out when first met, and from then on is given by number.
    """
    key: list[object] = []
    numbers: dict[object, int] = {}
    pending: list[Any] = [root]
    while pending:
        x = pending.pop()
        if isinstance(x, Buffer | Expr | Atom):
            if x in numbers:
                key.append(numbers[x])
                continue
            numbers[x] = len(numbers)
        if (parts := _parts(x)) is None:  # as text, 0.0 is not -0.0
            key.append((type(x), repr(x) if isinstance(x, float | np.floating) else x))
        else:
            key.append((type(x), len(parts)))
            pending += parts
    return tuple(key), [x for x in numbers if isinstance(x, Buffer)]


def _parts(x: Any) -> list[Any] | None:
    """None for what stands for itself, as does a size that comes from outside the kernel."""
    match x:
        case int() | Symbol(extent=None):
            return None
        case tuple() | list():
            return list(x)
        case SizeExpr():
            return [part for atoms, factor in x.terms.items() for part in (*atoms, factor)]
        case Symbol():
            return [x.extent, x.signed]
        case Call():
            return [x.function, *x.arguments]
    if dataclasses.is_dataclass(type(x)):
        return [getattr(x, field.name) for field in dataclasses.fields(x)]
    return None
