"""Symbolic sizes as machine code."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Mapping

from samediff.compiler.llvm.builder import KernelBuilder
from samediff.compiler.llvm.values import Value
from samediff.core.sizes import (
    Atom,
    FunctionAtom,
    Monomial,
    Size,
    Symbol,
    as_one_atom,
    from_terms,
    is_nonnegative,
)

_LONGEST_SUM = 12
_depth = operator.attrgetter("depth")


def floor_divide(a: Value, b: Value) -> Value:
    """Integer division, rounded down. It never traps: a divisor of zero gives 0."""
    if a.dtype.kind == "u":
        return b.eq(0).select(0, a // b)
    is_special = b.eq(0) | b.eq(-1)  # the lowest integer over -1 overflows
    divisor = b if b.number is not None and b.number > 0 else is_special.select(1, b)
    quotient = a / divisor
    rest = a - quotient * divisor
    rounded = (rest.ne(0) & ((rest ^ divisor) < 0)).select(quotient - 1, quotient)
    return rounded if divisor is b else is_special.select(a * b, rounded)


def size_value(
    k: KernelBuilder,
    size: Size,
    bindings: Mapping[Symbol, Value],
    outside: Callable[[Atom], Value | None],
) -> Value:
    """Evaluate `size`. `outside` may supply an atom in which no bound symbol occurs."""
    return (
        k.index(size) if isinstance(size, int) else _Evaluation(k, bindings, outside).of_size(size)
    )


class _Evaluation:
    def __init__(
        self,
        k: KernelBuilder,
        bindings: Mapping[Symbol, Value],
        outside: Callable[[Atom], Value | None],
    ) -> None:
        self._k, self._bindings, self._outside = k, bindings, outside
        self._values: dict[Atom, Value] = {}

    def of_size(self, size: Size) -> Value:
        if isinstance(size, int):
            return self._k.index(size)
        if size.atom is not None:
            return self._of_atom(size.atom)
        # Outer values first, so that each partial result is computed outside the inner loops.
        # A constant comes last, where it can be part of the instruction that uses the address.
        terms = []
        for monomial, coefficient in self._condensed(size.terms).items():
            term = self._k.index(coefficient)
            for factor in sorted(map(self._of_atom, monomial), key=_depth):
                term = factor * term
            terms.append(term)
        terms.sort(key=lambda value: (value.number is not None, value.depth))
        return functools.reduce(Value.__add__, terms)

    def _of_atom(self, atom: Atom) -> Value:
        if isinstance(atom, Symbol) and atom in self._bindings:
            return self._bindings[atom]
        if atom not in self._values:
            self._values[atom] = self._computed(atom)
        return self._values[atom]

    def _computed(self, atom: Atom) -> Value:
        if self._is_unbound(atom) and (value := self._outside(atom)) is not None:
            return value
        assert isinstance(atom, FunctionAtom), f"{atom} has no value here"
        first, *others = map(self.of_size, atom.arguments)
        if atom.function == "floordiv":
            dividend, divisor = atom.arguments
            if is_nonnegative(dividend) and is_nonnegative(divisor - 1):
                return first // others[0]
            return floor_divide(first, others[0])
        if atom.function == "broadcast":
            return functools.reduce(lambda a, b: a.eq(1).select(b, a), others, first)
        return first.min(others[0]) if atom.function == "min" else first.max(others[0])

    def _is_unbound(self, atom: Atom) -> bool:
        return atom.symbols.isdisjoint(self._bindings)

    def _condensed(self, terms: Mapping[Monomial, int]) -> Mapping[Monomial, int]:
        """Long sums come from outside if they can, since LLVM takes minutes over them."""
        if len(terms) <= _LONGEST_SUM:
            return terms
        strides: dict[Monomial, dict[Monomial, int]] = defaultdict(dict)
        for monomial, coefficient in terms.items():
            inner = tuple(atom for atom in monomial if not self._is_unbound(atom))
            strides[inner][tuple(atom for atom in monomial if atom not in inner)] = coefficient
        found = {}
        for inner, stride in strides.items():
            atom = as_one_atom(from_terms(stride)).atom if len(stride) > _LONGEST_SUM else None
            is_at_hand = atom is not None and self._outside(atom) is not None
            for outer, coefficient in ({(atom,): 1} if atom and is_at_hand else stride).items():
                found[inner + outer] = coefficient
        return found
