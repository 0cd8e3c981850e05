"""Sizes that are known only at run time, as formulas in the sizes of the inputs.

A formula computes as an int does. `==` holds only where two are the same at every size, and `<` raises `NeedsFixedSize`
unless it has one answer for all sizes. So code that was written for ints either stays right, or says that it cannot.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

_LONGEST_TEXT = 200
_PROBES = (1, 2, 3, 5, 9, 17, 33, 65)
_MOST_PROBED_SYMBOLS = 4


class NeedsFixedSize(Exception):
    """A formula was used where only a number will do."""


Function = Literal["quotient", "larger", "smaller", "either"]
_FUNCTIONS: dict[Function, Callable[[int, int], int]] = {
    "quotient": lambda a, b: a // b if b else 0,
    "larger": max,
    "smaller": min,
    "either": lambda a, b: b if a == 1 else a,
}


@dataclass(frozen=True, order=True)
class Atom:
    """A symbol, or a function of two sizes. The function `either` gives the size that two broadcast to."""

    text: str
    low: float = field(compare=False)
    high: float = field(compare=False)
    typical: int = field(compare=False)
    function: Function | None = field(default=None, compare=False)
    operands: tuple[Size, ...] = field(default=(), compare=False)


Monomial = tuple[Atom, ...]


class Formula:
    """A polynomial in atoms, with whole coefficients. One that is constant is an int instead."""

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: (-len(term[0]), term[0])))
        products = ([str(n)] * (n != 1 or not atoms) + [a.text for a in atoms] for atoms, n in self.terms.items())
        self._text = " + ".join("*".join(factors) for factors in products)

    @functools.cached_property
    def symbols(self) -> frozenset[str]:
        atoms = {atom for monomial in self.terms for atom in monomial}
        own = frozenset(atom.text for atom in atoms if atom.function is None)
        return own | symbols_in(size for atom in atoms for size in atom.operands)

    @property
    def is_symbol(self) -> bool:
        return self.symbols == {self._text}

    def __repr__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and self.terms == other.terms

    def __index__(self) -> int:
        raise NeedsFixedSize(self._text)

    def __truediv__(self, other: object) -> float:
        raise NeedsFixedSize(self._text)

    __rtruediv__ = __truediv__

    def __add__(self, other: Size) -> Size:
        terms = Counter(self.terms)
        terms.update(_terms(other))
        return _size(terms)

    def __mul__(self, other: Size) -> Size:
        terms = Counter[Monomial]()
        for (left, a), (right, b) in itertools.product(self.terms.items(), _terms(other).items()):
            terms[tuple(sorted(left + right))] += a * b
        return _size(terms)

    def __radd__(self, other: int) -> Size:
        return self + other

    def __rmul__(self, other: int) -> Size:
        return self * other

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: int) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _quotient(self, other)

    def __rfloordiv__(self, other: int) -> Size:
        return _quotient(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other

    def __lt__(self, other: Size) -> bool:
        low, high = bounds(self - other)
        if low < 0 <= high:
            raise NeedsFixedSize(self._text)
        return high < 0

    def __le__(self, other: Size) -> bool:
        return self < other + 1

    def __gt__(self, other: Size) -> bool:
        return not self <= other

    def __ge__(self, other: Size) -> bool:
        return not self < other


Size = int | Formula
Shape = tuple[Size, ...]


def symbol(name: str, typical: int = 1) -> Formula:
    """Choices that affect only speed are made for its `typical` value."""
    return Formula({(Atom(name, 0, math.inf, typical),): 1})


def symbols_in(sizes: Iterable[Size]) -> frozenset[str]:
    return frozenset[str]().union(*(size.symbols for size in sizes if isinstance(size, Formula)))


def is_fixed(sizes: Iterable[Size]) -> bool:
    return not any(isinstance(size, Formula) for size in sizes)


def product(sizes: Iterable[Size]) -> Size:
    return functools.reduce(operator.mul, sizes, 1)


def ceil_div(size: Size, divisor: Size) -> Size:
    return (size + divisor - 1) // divisor


def larger(a: Size, b: Size) -> Size:
    low, high = bounds(a - b)
    return a if low >= 0 else b if high <= 0 else _function("larger", *sorted((a, b), key=str))


def smaller(a: Size, b: Size) -> Size:
    low, high = bounds(a - b)
    return b if low >= 0 else a if high <= 0 else _function("smaller", *sorted((a, b), key=str))


def flag(size: Size) -> Size:
    """1 where the size is positive, and else 0."""
    return smaller(larger(size, 0), 1)


def chosen(condition: Size, if_positive: Size, otherwise: Size) -> Size:
    return otherwise + flag(condition) * (if_positive - otherwise)


def broadcast_size(a: Size, b: Size) -> Size:
    """What two sizes broadcast to, where they can."""
    if a == b or isinstance(a, int) or isinstance(b, int):
        return max(a, b, key=lambda size: (size != 1, isinstance(size, int)))
    a, b = sorted((a, b), key=lambda size: (len(str(size)), str(size)))
    return a if not may_repeat(a, b) else b if not may_repeat(b, a) else _function("either", a, b)


@functools.cache
def may_repeat(size: Size, other: Size) -> bool:
    """Whether `size` can be 1 where `other` is not. It tries only small inputs, so False needs a run-time check."""
    names = sorted(symbols_in((size, other)))
    trials = (dict(zip(names, each, strict=True)) for each in itertools.product(_PROBES, repeat=len(names)))
    return len(names) > _MOST_PROBED_SYMBOLS or any(evaluate(size, at) == 1 != evaluate(other, at) for at in trials)


def evaluate(size: Size, values: Mapping[str, int]) -> int:
    def of(atom: Atom) -> int:
        if atom.function is None:
            return values[atom.text]
        return _FUNCTIONS[atom.function](*(evaluate(each, values) for each in atom.operands))

    return sum(n * math.prod(map(of, atoms)) for atoms, n in _terms(size).items())


def typical(size: Size) -> int:
    return sum(n * math.prod(atom.typical for atom in atoms) for atoms, n in _terms(size).items())


def bounds(size: Size) -> tuple[float, float]:
    low = high = 0.0
    for atoms, n in _terms(size).items():
        ends: list[float] = [n]
        for atom in atoms:
            ends = [a * b if a and b else 0 for a in (min(ends), max(ends)) for b in (atom.low, atom.high)]
        low, high = low + min(ends), high + max(ends)
    return low, high


def _terms(size: Size) -> Mapping[Monomial, int]:
    if isinstance(size, float):
        raise NeedsFixedSize
    return size.terms if isinstance(size, Formula) else {(): operator.index(size)}


def _size(terms: Mapping[Monomial, int]) -> Size:
    kept = {atoms: n for atoms, n in terms.items() if n}
    return Formula(kept) if any(kept) else kept.get((), 0)


def _function(name: Function, a: Size, b: Size) -> Formula:
    (a_low, a_high), (b_low, b_high) = bounds(a), bounds(b)
    if name == "quotient" and isinstance(b, int):
        low, high = (end // b if math.isfinite(end) else end for end in (a_low, a_high))
    elif name == "quotient":
        low, high = (0, a_high) if min(a_low, b_low) >= 0 else (-math.inf, math.inf)
    else:
        low, high = (
            (max if name == "larger" else min)(a_low, b_low),
            (min if name == "smaller" else max)(a_high, b_high),
        )
    text = f"{name}({a}, {b})"
    text = text if len(text) <= _LONGEST_TEXT else f"{name}#{hashlib.sha256(text.encode()).hexdigest()[:24]}"
    return Formula({(Atom(text, low, high, _FUNCTIONS[name](typical(a), typical(b)), name, (a, b)),): 1})


def _quotient(size: Size, divisor: Size) -> Size:
    """Rounded down. Its form is canonical, so that two ways to halve an image twice give equal formulas."""
    if isinstance(divisor, Formula):
        exact = _exact_quotient(size, divisor)
        return _function("quotient", size, divisor) if exact is None else exact
    if divisor < 0:
        return _quotient(-size, -divisor)
    whole = _size({atoms: n // divisor for atoms, n in _terms(size).items()})
    rest = size - whole * divisor
    if not isinstance(rest, Formula):
        return whole
    if (common := math.gcd(divisor, *(n for atoms, n in rest.terms.items() if atoms))) > 1:
        return whole + _size({atoms: n // common for atoms, n in rest.terms.items()}) // (divisor // common)
    for atoms, n in rest.terms.items():
        if n == len(atoms) == 1 and atoms[0].function == "quotient" and isinstance(inner := atoms[0].operands[1], int):
            return whole + (atoms[0].operands[0] + (rest - Formula({atoms: 1})) * inner) // (inner * divisor)
    return whole + _function("quotient", rest, divisor)


def _exact_quotient(size: Size, divisor: Formula) -> Size | None:
    """Long division, if it leaves nothing."""
    quotient: Size = 0
    leading, count = next(iter(divisor.terms.items()))
    while size != 0:
        atoms, n = next(iter(_terms(size).items()))
        if n % count or Counter(leading) - Counter(atoms):
            return None
        term = _size({tuple(sorted((Counter(atoms) - Counter(leading)).elements())): n // count})
        quotient, size = quotient + term, size - term * divisor
    return quotient
