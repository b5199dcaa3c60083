"""Symbolic sizes: integer polynomials over symbols, floor divisions, minima and maxima.

One algebra serves tensor shapes and the compiler's loop indices. An expression is kept in a
canonical form, so that sizes that are equal by ordinary algebra compare equal.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeAlias

import numpy as np

from samediff.core.errors import DataTypeError

# No axis is longer. A bound lets `min(n, INT64_MAX)`, an exporter's "to the end", simplify to n.
LONGEST_AXIS = 2**40

Function: TypeAlias = Literal["floordiv", "min", "max", "broadcast"]
Bounds: TypeAlias = tuple[float, float]

# A product of sums that would have more terms is left unexpanded, since they multiply.
_MOST_TERMS = 64

_USE_DIM = "To compute with it, use x.dim(axis) for x.shape[axis], and x.shape_of() for x.shape."

_serials = itertools.count()


def next_serial() -> int:
    """A number above the serial of every symbol so far, and below that of every later one."""
    return next(_serials)


class Atom:
    """A factor that the polynomial algebra does not look into. Atoms compare by identity."""

    bounds: Bounds
    symbols: frozenset[Symbol]

    def __init__(self) -> None:
        self.serial = next_serial()

    @property
    def size(self) -> SizeExpr:
        return SizeExpr({(self,): 1})


class Symbol(Atom):
    """An unknown integer: a size, a value read from a tensor, or an index below `extent`."""

    def __init__(self, name: str = "?", signed: bool = False, extent: Size | None = None) -> None:
        super().__init__()
        self.name, self.signed, self.extent = name, signed, extent
        self.symbols = frozenset([self])
        if signed:
            self.bounds = (-math.inf, math.inf)
        else:
            self.bounds = (0, LONGEST_AXIS if extent is None else max(bounds(extent)[1] - 1, 0))

    def __reduce__(self) -> tuple[Any, ...]:
        return Symbol, (self.name, self.signed, self.extent)  # a copy needs a serial of its own

    def __str__(self) -> str:
        return self.name


class FunctionAtom(Atom):
    """A function of sizes. These are interned, so deep expressions compare in constant time."""

    def __init__(self, function: Function, arguments: tuple[Size, ...]) -> None:
        super().__init__()
        self.function, self.arguments = function, arguments
        self.symbols = symbols_in(*arguments)
        self.bounds = _call_bounds(function, [bounds(argument) for argument in arguments])
        self.depth: int = 1 + max(map(depth_of, arguments))

    def __reduce__(self) -> tuple[Any, ...]:
        return _interned, (self.function, self.arguments)

    def __str__(self) -> str:
        if self.depth > 3:  # nobody could read it, and its text may be exponentially long
            return "?"
        if self.function == "floordiv":
            return "({} // {})".format(*map(_bracketed, self.arguments))
        texts = dict.fromkeys(map(str, self.arguments))
        return (
            f"{self.function}({', '.join(texts)})"
            if len(texts) > 1
            else _bracketed(self.arguments[0])
        )


Monomial: TypeAlias = tuple[Atom, ...]


class SizeExpr:
    """A size that is not a plain integer. It also compares equal to its text, such as "batch"."""

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms

    @cached_property
    def atom(self) -> Atom | None:
        """The atom that this expression consists of, if it is no more than that."""
        (monomial, coefficient), *others = self.terms.items()
        return monomial[0] if not others and coefficient == 1 and len(monomial) == 1 else None

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset().union(*(atom.symbols for term in self.terms for atom in term))

    @cached_property
    def bounds(self) -> Bounds:
        low: float = 0
        high: float = 0
        for monomial, coefficient in self.terms.items():
            term: Bounds = (coefficient, coefficient)
            for atom in monomial:
                corners = [a * b if a and b else 0 for a in term for b in atom.bounds]
                term = (_saturated(min(corners)), _saturated(max(corners)))
            low, high = low + term[0], high + term[1]
        return low, high

    @cached_property
    def _hash(self) -> int:
        if isinstance(self.atom, Symbol) and self.atom.name != "?":
            return hash(self.atom.name)
        return hash(frozenset(self.terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_copied_terms, (list(self.terms.items()),)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, SizeExpr):
            return self.terms == other.terms
        return isinstance(other, str) and str(self) == other

    def __add__(self, other: Size) -> Size:
        terms = dict(self.terms)
        for monomial, coefficient in terms_of(other).items():
            terms[monomial] = terms.get(monomial, 0) + coefficient
        return from_terms(terms)

    def __mul__(self, other: Size) -> Size:
        counts = len(self.terms), len(terms_of(other))
        if min(counts) > 1 and math.prod(counts) > _MOST_TERMS:
            return as_one_atom(self) * as_one_atom(other)
        terms: dict[Monomial, int] = {}
        for right, factor in terms_of(other).items():
            for left, coefficient in self.terms.items():
                monomial = tuple(sorted(left + right, key=_serial)) if right else left
                terms[monomial] = terms.get(monomial, 0) + coefficient * factor
        return from_terms(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return floordiv(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return floordiv(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - other * floordiv(self, other)

    def __rmod__(self, other: Size) -> Size:
        return other - self * floordiv(other, self)

    def refuse_as_number(self, *_: object) -> NoReturn:
        raise DataTypeError(f"the size {self} has no value until the graph runs. {_USE_DIM}")

    if not TYPE_CHECKING:  # to a type checker, these remain mistakes
        __index__ = __truediv__ = __rtruediv__ = __pow__ = refuse_as_number
        __lt__ = __le__ = __gt__ = __ge__ = refuse_as_number

    def __repr__(self) -> str:
        if any(symbol.signed for symbol in self.symbols):
            return "?"  # it depends on data
        texts = []
        for monomial, coefficient in sorted(self.terms.items(), key=lambda term: not term[0]):
            number = [str(abs(coefficient))] if abs(coefficient) != 1 or not monomial else []
            texts += ["-" if coefficient < 0 else "+", "*".join([*number, *map(str, monomial)])]
        return ("-" if texts[0] == "-" else "") + " ".join(texts[1:])


Size: TypeAlias = int | SizeExpr
Shape: TypeAlias = tuple[Size, ...]


def fresh_size(name: str = "?") -> SizeExpr:
    """A size that equals no other, as far as anyone can prove."""
    return Symbol(name).size


def terms_of(size: Size) -> Mapping[Monomial, int]:
    return size.terms if isinstance(size, SizeExpr) else {(): _whole(size)}


def _whole(number: Any) -> int:
    if isinstance(number, int | np.integer | np.bool_):
        return int(number)
    raise DataTypeError(f"a size from a shape combines with integers, not {number!r}. {_USE_DIM}")


def from_terms(terms: Mapping[Monomial, int]) -> Size:
    kept = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
    return SizeExpr(kept) if any(kept) else kept.get((), 0)


def bounds(size: Size) -> Bounds:
    return size.bounds if isinstance(size, SizeExpr) else (size, size)


def symbols_in(*sizes: object) -> frozenset[Symbol]:
    return frozenset().union(*(size.symbols for size in sizes if isinstance(size, SizeExpr)))


def calls_within(size: Size, is_done: Callable[[FunctionAtom], bool]) -> list[FunctionAtom]:
    """Each after those in its arguments, so that working through them needs no deep recursion."""
    found: set[FunctionAtom] = set()
    pending = [size]
    while pending:
        for atom in itertools.chain.from_iterable(terms_of(pending.pop())):
            if isinstance(atom, FunctionAtom) and atom not in found and not is_done(atom):
                found.add(atom)
                pending += atom.arguments
    return sorted(found, key=_serial)


def as_symbol(size: object) -> Symbol | None:
    """The symbol that `size` is, if it is a bare one."""
    return size.atom if isinstance(size, SizeExpr) and isinstance(size.atom, Symbol) else None


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def is_nonnegative(size: Size) -> bool:
    """Whether `size >= 0` can be proved."""
    if bounds(size)[0] >= 0:
        return True
    # An index that is subtracted does its worst at the end of its range, which may cancel.
    for monomial, coefficient in terms_of(size).items():
        for atom in monomial:
            if coefficient < 0 and isinstance(atom, Symbol) and isinstance(atom.extent, SizeExpr):
                slope = coefficient_of(size, atom)
                if slope is not None and bounds(slope)[1] <= 0:
                    return is_nonnegative(size + slope * (atom.extent - 1 - atom.size))
    return False


def coefficient_of(size: Size, symbol: Symbol) -> Size | None:
    """How much `size` grows when `symbol` grows by one; None if it is not linear in `symbol`."""
    slope = {}
    for monomial, coefficient in terms_of(size).items():
        others = tuple(atom for atom in monomial if symbol not in atom.symbols)
        if len(others) < len(monomial):
            if len(others) + 1 < len(monomial) or symbol not in monomial:
                return None
            slope[others] = coefficient
    return from_terms(slope)


def floordiv(a: Size, b: Size) -> Size:
    """a // b, rounded down. Dividing by 0 gives 0, unless the divisor `cancels`."""
    if isinstance(b, int):
        if isinstance(a, int) or b == 0:
            return a // b if b else 0
        if b < 0:
            return floordiv(-a, -b)
    quotient, rest = _divide_terms(a, b)
    if rest == 0 or (is_nonnegative(rest) and is_nonnegative(b - 1 - rest)):
        return quotient
    if isinstance(b, int):
        if isinstance(rest, int):
            return quotient + rest // b
        if (common := math.gcd(b, *(c for term, c in rest.terms.items() if term))) > 1:
            reduced = from_terms({term: c // common for term, c in rest.terms.items()})
            return quotient + floordiv(reduced, b // common)
    return quotient + _call("floordiv", (rest, b))


def cancels(a: Size, b: Size) -> bool:
    """Whether `floordiv` takes a factor `b` out of `a`, which is right unless `b` comes to 0."""
    return isinstance(b, SizeExpr) and _divide_terms(a, b)[0] != 0


def ceildiv(a: Size, b: Size) -> Size:
    return floordiv(a + b - 1, b)


def minimum(a: Size, b: Size) -> Size:
    if is_nonnegative(b - a) or _is_call_on(a, "min", b) or _is_call_on(b, "max", a):
        return a
    if is_nonnegative(a - b) or _is_call_on(b, "min", a) or _is_call_on(a, "max", b):
        return b
    return _call("min", _in_order([a, b]))


def maximum(a: Size, b: Size) -> Size:
    smaller = minimum(a, b)
    return b if smaller == a else a if smaller == b else _call("max", _in_order([a, b]))


def as_one_atom(size: Size) -> SizeExpr:
    """The same number, in a form that the algebra does not look into."""
    return _interned("max", (size, size)).size


def broadcast(*sizes: Size) -> Size:
    """The size that these broadcast to, supposing that they do: the first that is not 1."""
    members: dict[Size, None] = {}
    for size in sizes:
        call = size.atom if isinstance(size, SizeExpr) else None
        nested = (
            call.arguments
            if isinstance(call, FunctionAtom) and call.function == "broadcast"
            else None
        )
        members.update(dict.fromkeys(nested or [size]))
    members.pop(1, None)
    if fixed := [size for size in members if isinstance(size, int)]:
        return fixed[0]
    return _call("broadcast", _in_order(members)) if len(members) > 1 else next(iter(members), 1)


def is_less(a: Size, b: Size) -> Size:
    """1 where a < b, else 0."""
    return minimum(maximum(b - a, 0), 1)


def is_equal(a: Size, b: Size) -> Size:
    """1 where a == b, else 0."""
    return 1 - is_less(a, b) - is_less(b, a)


_FUNCTIONS: dict[Function, Callable[..., Size]] = {
    "floordiv": floordiv,
    "min": minimum,
    "max": maximum,
    "broadcast": broadcast,
}


class Substitution:
    """Replaces symbols by sizes. It remembers the calls it has seen, which expressions share."""

    def __init__(self, values: Mapping[Symbol, Size]) -> None:
        self._symbols = frozenset(values)
        self._values: dict[Atom, Size] = dict(values.items())

    def __call__(self, size: Size) -> Size:
        if not isinstance(size, SizeExpr) or size.symbols.isdisjoint(self._symbols):
            return size
        for call in calls_within(size, self._is_done):
            self._values[call] = _FUNCTIONS[call.function](*map(self, call.arguments))
        total: Size = 0
        for monomial, coefficient in size.terms.items():
            total += product([coefficient, *map(self._of_atom, monomial)])
        return total

    def _is_done(self, call: FunctionAtom) -> bool:
        return call in self._values or call.symbols.isdisjoint(self._symbols)

    def _of_atom(self, atom: Atom) -> Size:
        return self._values.get(atom, atom.size)


_calls: weakref.WeakValueDictionary[object, FunctionAtom] = weakref.WeakValueDictionary()


def _call(function: Function, arguments: tuple[Size, ...]) -> Size:
    return _interned(function, arguments).size


def _from_copied_terms(terms: list[tuple[Monomial, int]]) -> Size:
    return from_terms({tuple(sorted(monomial, key=_serial)): c for monomial, c in terms})


def _interned(function: Function, arguments: tuple[Size, ...]) -> FunctionAtom:
    call = _calls.get((function, arguments))
    if call is None:
        call = _calls.setdefault((function, arguments), FunctionAtom(function, arguments))
    return call


def _call_bounds(function: Function, arguments: list[Bounds]) -> Bounds:
    lows, highs = zip(*arguments)
    if function != "floordiv":
        low = max(lows) if function == "max" else min(lows)
        return low, min(highs) if function == "min" else max(highs)
    (low, high), (least, most) = arguments
    if least < 0:
        return -math.inf, math.inf
    if least != most:
        return min(low, 0), max(high, 0)
    return low // least if math.isfinite(low) else low, high // least if high < math.inf else high


def _divide_terms(a: Size, b: Size) -> tuple[Size, Size]:
    """q and r with a = q b + r, where q takes every term of a that b visibly divides."""
    divisor = terms_of(b)
    lead = max(divisor, key=_term_order)
    quotient: Size = 0
    for monomial in sorted(terms_of(a), key=_term_order, reverse=True):
        coefficient, factors = terms_of(a).get(monomial, 0), list(monomial)
        if coefficient % divisor[lead] or any(factors.count(f) < lead.count(f) for f in lead):
            continue
        for atom in lead:
            factors.remove(atom)
        term = from_terms({tuple(factors): coefficient // divisor[lead]})
        quotient, a = quotient + term, a - term * b
    return quotient, a


def _is_call_on(size: Size, function: Function, argument: Size) -> bool:
    call = size.atom if isinstance(size, SizeExpr) else None
    return (
        isinstance(call, FunctionAtom) and call.function == function and argument in call.arguments
    )


def _serial(atom: Atom) -> int:
    return atom.serial


def _term_order(monomial: Monomial) -> tuple[int, list[int]]:
    return len(monomial), [atom.serial for atom in reversed(monomial)]


def _in_order(sizes: Iterable[Size]) -> tuple[Size, ...]:
    return tuple(
        sorted(
            sizes, key=lambda size: sorted((_term_order(m), c) for m, c in terms_of(size).items())
        )
    )


def depth_of(size: Size) -> int:
    atoms = (atom for monomial in terms_of(size) for atom in monomial)
    return max((atom.depth for atom in atoms if isinstance(atom, FunctionAtom)), default=0)


def _saturated(bound: float) -> float:
    """Keeps products of bounds within what a float can be added to."""
    return math.copysign(math.inf, 1 if bound > 0 else -1) if abs(bound) > 2**512 else bound


def _bracketed(size: Size) -> str:
    return f"({size})" if len(terms_of(size)) > 1 else str(size)
