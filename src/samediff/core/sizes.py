"""Symbolic sizes: integer polynomials over symbols, floor divisions, minima and maxima.

One algebra serves tensor shapes and the compiler's loop indices. An expression is kept in a
canonical form, so that sizes that are equal by ordinary algebra compare equal. Calls are
interned and simplified once, so the cost of an operation does not grow with their depth.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeAlias

import numpy as np

from samediff.core.errors import DataTypeError
from samediff.core.lazy import lazy

# No axis is longer. A bound lets `min(n, INT64_MAX)`, an exporter's "to the end", simplify to n.
LONGEST_AXIS = 2**40

Function: TypeAlias = Literal["floordiv", "min", "max", "broadcast"]
Bounds: TypeAlias = tuple[float, float]

# A product of sums that would have more terms is left unexpanded, since they multiply.
_MOST_TERMS = 64
_HUGE = 2**512

_USE_DIM = "To compute with it, use x.dim(axis) for x.shape[axis], and x.shape_of() for x.shape."

_serials = itertools.count()
_serial = operator.attrgetter("serial")
_remembered = functools.lru_cache(maxsize=2**13, typed=True)
_NO_SYMBOLS: frozenset[Symbol] = frozenset()


def next_serial() -> int:
    """A number above the serial of every symbol so far, and below that of every later one."""
    return next(_serials)


class Atom:
    """A factor that the polynomial algebra does not look into. Atoms compare by identity."""

    bounds: Bounds
    symbols: frozenset[Symbol]
    # How many calls lie inside each other.
    depth = 0

    def __init__(self) -> None:
        self.serial = next_serial()

    @lazy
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

    def anew(self) -> Symbol:
        """Another unknown of the same sort."""
        return Symbol(self.name, self.signed, self.extent)

    def __str__(self) -> str:
        return self.name


class FunctionAtom(Atom):
    """A function of sizes. These are interned, so deep expressions compare in constant time."""

    def __init__(self, function: Function, arguments: tuple[Size, ...]) -> None:
        super().__init__()
        self.function, self.arguments = function, arguments
        self.symbols = symbols_in(*arguments)
        self.bounds = _call_bounds(function, [bounds(argument) for argument in arguments])
        self.depth = 1 + max((atom.depth for atom in atoms_in(*arguments)), default=0)

    def applied_to(self, arguments: Iterable[Size]) -> Size:
        """The same function of other arguments."""
        return _FUNCTIONS[self.function](*arguments)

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

    @lazy
    def atom(self) -> Atom | None:
        """The atom that this expression consists of, if it is no more than that."""
        if len(self.terms) > 1:
            return None
        ((monomial, coefficient),) = self.terms.items()
        return monomial[0] if coefficient == 1 and len(monomial) == 1 else None

    @lazy
    def symbols(self) -> frozenset[Symbol]:
        return _union([atom.symbols for monomial in self.terms for atom in monomial])

    @lazy
    def bounds(self) -> Bounds:
        low: float = 0
        high: float = 0
        for monomial, coefficient in self.terms.items():
            term: Bounds = (coefficient, coefficient)
            for atom in monomial:
                term = _product_bounds(term, atom.bounds)
            low, high = low + term[0], high + term[1]
        return low, high

    @lazy
    def _hash(self) -> int:
        # Indices all have the same name, and no user meets them.
        if isinstance(atom := self.atom, Symbol) and atom.name != "?" and atom.extent is None:
            return hash(atom.name)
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
        return self._plus(other, 1)

    def __sub__(self, other: Size) -> Size:
        return self._plus(other, -1)

    def _plus(self, other: Size, factor: int) -> Size:
        if type(other) is int and not other:
            return self
        terms = self.terms.copy()
        _accumulate(terms, other, factor)
        return _from_nonzero_terms(terms)

    def __mul__(self, other: Size) -> Size:
        if not isinstance(other, SizeExpr):
            if (factor := other if type(other) is int else _whole(other)) in (0, 1):
                return self if factor else 0
            return SizeExpr({monomial: c * factor for monomial, c in self.terms.items()})
        counts = len(self.terms), len(other.terms)
        if counts[0] * counts[1] > _MOST_TERMS and min(counts) > 1:
            return as_one_atom(self) * as_one_atom(other)
        terms: dict[Monomial, int] = {}
        for right, factor in other.terms.items():
            for left, coefficient in self.terms.items():
                monomial = left + right
                if left and right and left[-1].serial > right[0].serial:
                    monomial = tuple(sorted(monomial, key=_serial))
                terms[monomial] = terms.get(monomial, 0) + coefficient * factor
        return from_terms(terms) if min(counts) > 1 else SizeExpr(terms)  # else none can cancel

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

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
    if isinstance(number, (int, np.integer, np.bool_)):
        return int(number)
    raise DataTypeError(f"a size from a shape combines with integers, not {number!r}. {_USE_DIM}")


def from_terms(terms: Mapping[Monomial, int]) -> Size:
    return _from_nonzero_terms({monomial: c for monomial, c in terms.items() if c})


def _from_nonzero_terms(terms: dict[Monomial, int]) -> Size:
    return SizeExpr(terms) if any(terms) else terms.get((), 0)


def _accumulate(terms: dict[Monomial, int], size: Size, factor: int = 1) -> None:
    """Add `factor * size`, and drop the terms that cancel."""
    for monomial, coefficient in terms_of(size).items():
        if total := terms.get(monomial, 0) + factor * coefficient:
            terms[monomial] = total
        else:
            terms.pop(monomial, None)


def bounds(size: Size) -> Bounds:
    return size.bounds if isinstance(size, SizeExpr) else (size, size)


def symbols_in(*sizes: object) -> frozenset[Symbol]:
    return _union([size.symbols for size in sizes if isinstance(size, SizeExpr)])


def _union(sets: list[frozenset[Symbol]]) -> frozenset[Symbol]:
    return sets[0] if len(sets) == 1 else _NO_SYMBOLS.union(*sets)


def atoms_in(*sizes: object) -> list[Atom]:
    """Those that the sizes are polynomials in, as they are met."""
    expressions = (size.terms for size in sizes if isinstance(size, SizeExpr))
    return [atom for terms in expressions for monomial in terms for atom in monomial]


def calls_within(size: Size, is_done: Callable[[FunctionAtom], bool]) -> list[FunctionAtom]:
    """Each after those in its arguments, so that working through them needs no deep recursion."""
    found: set[FunctionAtom] = set()
    pending = [size]
    while pending:
        for monomial in terms_of(pending.pop()):
            for atom in monomial:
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
    if not isinstance(size, SizeExpr) or symbol not in size.symbols:
        return 0
    slope = {}
    for monomial, coefficient in size.terms.items():
        others = tuple([atom for atom in monomial if symbol not in atom.symbols])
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
    return _quotient(a, b)


@_remembered
def _quotient(a: Size, b: Size) -> Size:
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


@_remembered
def minimum(a: Size, b: Size) -> Size:
    if isinstance(a, int) and isinstance(b, int):
        return min(a, b)
    if is_nonnegative(b - a) or _is_call_on(a, "min", b) or _is_call_on(b, "max", a):
        return a
    if is_nonnegative(a - b) or _is_call_on(b, "min", a) or _is_call_on(a, "max", b):
        return b
    return _call("min", _in_order([a, b]))


@_remembered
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
    """Replaces atoms by sizes. It remembers the calls it has seen, which expressions share."""

    def __init__(self, values: Mapping[Symbol, Size] | Mapping[Atom, Size]) -> None:
        self._values: dict[Atom, Size] = dict(values.items())
        self._symbols = _union([atom.symbols for atom in values])

    def __call__(self, size: Size) -> Size:
        if not isinstance(size, SizeExpr) or size.symbols.isdisjoint(self._symbols):
            return size
        values = self._values
        if size.atom in values:
            return values[size.atom]
        terms: dict[Monomial, int] = {}
        for monomial, coefficient in size.terms.items():
            term: Size = coefficient
            for atom in monomial:
                if atom.depth and not self._is_done(atom):
                    for call in calls_within(atom.size, self._is_done):
                        values[call] = call.applied_to(map(self, call.arguments))
                term = term * values.get(atom, atom.size)
            _accumulate(terms, term)
        return _from_nonzero_terms(terms)

    def _is_done(self, call: Atom) -> bool:
        return call in self._values or call.symbols.isdisjoint(self._symbols)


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


def _product_bounds(first: Bounds, second: Bounds) -> Bounds:
    corners = [a * b if a and b else 0 for a in first for b in second]
    low, high = min(corners), max(corners)
    return (low, high) if low >= -_HUGE and high <= _HUGE else (_saturated(low), _saturated(high))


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
    if isinstance(b, int):
        terms = sorted(terms_of(a).items(), key=lambda term: _term_order(term[0]), reverse=True)
        return (
            from_terms({monomial: c // b for monomial, c in terms if c % b == 0}),
            from_terms({monomial: c for monomial, c in terms_of(a).items() if c % b}),
        )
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


def _term_order(monomial: Monomial) -> tuple[int, list[int]]:
    return len(monomial), [atom.serial for atom in reversed(monomial)]


def _in_order(sizes: Iterable[Size]) -> tuple[Size, ...]:
    return tuple(
        sorted(
            sizes, key=lambda size: sorted((_term_order(m), c) for m, c in terms_of(size).items())
        )
    )


def _saturated(bound: float) -> float:
    """Keeps products of bounds within what a float can be added to."""
    return math.copysign(math.inf, 1 if bound > 0 else -1) if abs(bound) > _HUGE else bound


def _bracketed(size: Size) -> str:
    return f"({size})" if len(terms_of(size)) > 1 else str(size)
