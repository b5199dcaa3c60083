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
    terms_of,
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
    if isinstance(size, int):
        return k.index(size)

    values: dict[Atom, Value] = {}

    def of_atom(atom: Atom) -> Value:
        if atom not in values:
            values[atom] = computed(atom)
        return values[atom]

    def computed(atom: Atom) -> Value:
        if isinstance(atom, Symbol) and atom in bindings:
            return bindings[atom]
        if atom.symbols.isdisjoint(bindings) and (value := outside(atom)) is not None:
            return value
        assert isinstance(atom, FunctionAtom), f"{atom} has no value here"
        first, *others = map(of_size, atom.arguments)
        if atom.function == "floordiv":
            dividend, divisor = atom.arguments
            if is_nonnegative(dividend) and is_nonnegative(divisor - 1):
                return first // others[0]
            return floor_divide(first, others[0])
        if atom.function == "broadcast":
            return functools.reduce(lambda a, b: a.eq(1).select(b, a), others, first)
        return first.min(others[0]) if atom.function == "min" else first.max(others[0])

    def condensed(terms: Mapping[Monomial, int]) -> Mapping[Monomial, int]:
        """Long sums come from outside if they can, since LLVM takes minutes over them."""
        if len(terms) <= _LONGEST_SUM:
            return terms
        strides: dict[Monomial, dict[Monomial, int]] = defaultdict(dict)
        for monomial, coefficient in terms.items():
            inner = tuple(atom for atom in monomial if not atom.symbols.isdisjoint(bindings))
            strides[inner][tuple(atom for atom in monomial if atom not in inner)] = coefficient
        found = {}
        for inner, stride in strides.items():
            atom = as_one_atom(from_terms(stride)).atom if len(stride) > _LONGEST_SUM else None
            is_at_hand = atom is not None and outside(atom) is not None
            for outer, coefficient in ({(atom,): 1} if atom and is_at_hand else stride).items():
                found[inner + outer] = coefficient
        return found

    def of_size(size: Size) -> Value:
        if isinstance(size, int):
            return k.index(size)
        if size.atom is not None:
            return of_atom(size.atom)
        # Outer values first, so that each partial result is computed outside the inner loops.
        # A constant comes last, where it can be part of the instruction that uses the address.
        terms = []
        for monomial, coefficient in condensed(terms_of(size)).items():
            term = k.index(coefficient)
            for factor in sorted(map(of_atom, monomial), key=_depth):
                term = factor * term
            terms.append(term)
        terms.sort(key=lambda value: (value.number is not None, value.depth))
        return functools.reduce(Value.__add__, terms)

    return of_size(size)
