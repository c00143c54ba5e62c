"""Symbolic dimensions: integer polynomials over sizes that are never negative.

Two dimensions compare equal only when they are equal on every input.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations
from typing import TypeAlias

Monomial: TypeAlias = tuple[str, ...]
Dim: TypeAlias = "int | Poly"
Shape: TypeAlias = tuple[Dim, ...]

# Past these, a dimension is treated as unknown, so that long chains stay cheap.
_MAX_EMPTY_AXES = 5
MAX_TERMS = 12
MAX_DEGREE = 8
# Slices spell "to the end" with any number that no axis reaches.
ENDLESS = 2**31 - 1


@dataclass(frozen=True, slots=True)
class Poly:
    """A dimension that is not a plain number."""

    terms: tuple[tuple[Monomial, int], ...]

    def __add__(self, other: Dim) -> Dim:
        return _collect([*self.terms, *terms_of(other)])

    def __mul__(self, other: Dim) -> Dim:
        return _collect(
            (tuple(sorted(left + right)), a * b)
            for left, a in self.terms
            for right, b in terms_of(other)
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __str__(self) -> str:
        return " + ".join(
            "*".join(([str(factor)] if factor != 1 or not names else []) + list(names))
            for names, factor in self.terms
        )


def symbol(name: str) -> Poly:
    return Poly((((name,), 1),))


def terms_of(dim: Dim) -> tuple[tuple[Monomial, int], ...]:
    return dim.terms if isinstance(dim, Poly) else (((), int(dim)),)


def names_in(dim: Dim) -> set[str]:
    return {name for names, _ in terms_of(dim) for name in names}


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    sums: dict[Monomial, int] = {}
    for names, factor in terms:
        sums[names] = sums.get(names, 0) + factor
    kept = sorted(term for term in sums.items() if term[1])
    return Poly(tuple(kept)) if any(names for names, _ in kept) else sums.get((), 0)


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def nonnegative(dim: Dim) -> bool:
    return all(factor >= 0 for _, factor in terms_of(dim))


def without(dim: Dim, names: Iterable[str]) -> Dim:
    """The size when these symbols are 0."""
    empty = set(names)
    return _collect(term for term in terms_of(dim) if empty.isdisjoint(term[0]))


def unwieldy(dim: Dim) -> bool:
    return isinstance(dim, Poly) and (
        len(dim.terms) > MAX_TERMS or any(len(names) > MAX_DEGREE for names, _ in dim.terms)
    )


@lru_cache(maxsize=4096)
def divide(dividend: Dim, divisor: Dim) -> Dim | None:
    """The quotient, if long division leaves no remainder."""
    if divisor == 0:
        return None

    def leading(dim: Dim) -> tuple[Monomial, int]:
        return max(terms_of(dim), key=lambda term: (len(term[0]), term[0][::-1]))

    names, factor = leading(divisor)
    quotient: Dim = 0
    for _ in range(4 * MAX_TERMS):
        if dividend == 0:
            return quotient
        top_names, top_factor = leading(dividend)
        rest = list(top_names)
        for name in names:
            if name not in rest:
                return None
            rest.remove(name)
        if top_factor % factor:
            return None
        step = _collect([(tuple(rest), top_factor // factor)])
        quotient, dividend = quotient + step, dividend - step * divisor
    return None


class Symbols:
    """Gives a name to each size that no polynomial expresses, and remembers how it came about."""

    def __init__(self) -> None:
        self._by_key: dict[Hashable, Poly] = {}
        self._formulas: dict[str, tuple[Callable[..., int], Shape]] = {}
        self._broadcast_of: dict[Dim, frozenset[Dim]] = {}
        self._clamp_of: dict[Dim, Dim] = {}
        # The file's name for each input axis that repeats the name of an earlier one.
        self.declared: dict[str, str] = {}
        # For some axes of one name, each choice of their lengths that the model may accept.
        self.accepted: list[list[Mapping[str, int]]] = []
        self._origins: dict[str, frozenset[str]] = {}

    def nominal(self, dim: Dim) -> Dim:
        """The size in the usual case, that axes of one name are equally long. It proves nothing."""
        if isinstance(dim, int) or not self.declared:
            return dim

        def of_symbol(name: str) -> Dim:
            members = {self.nominal(each) for each in self._broadcast_of.get(symbol(name), ())}
            return members.pop() if len(members) == 1 else symbol(self.declared.get(name, name))

        return sum(product(map(of_symbol, names)) * factor for names, factor in dim.terms)

    def origins(self, dim: Dim) -> frozenset[str]:
        """The axes and the unknown sizes that `dim` is computed from."""
        for name in self._in_order(dim, self._origins):
            operands = self._formulas[name][1] if name in self._formulas else None
            parts = [{name}] if operands is None else map(self.origins, operands)
            self._origins[name] = frozenset().union(*parts)
        return frozenset().union(*(self._origins[name] for name in names_in(dim)))

    def recipe(self, name: str) -> tuple[str, Shape] | None:
        """The op that gives this size from others, for the few that rewrites compute anew."""
        formula, operands = self._formulas.get(name, (None, ()))
        if formula in (max, min) and operands[1] == 1:
            return "Max" if formula is max else "Min", operands
        if formula is _floor_divide and isinstance(operands[1], Poly):
            return ("Div", operands) if self.is_positive(operands[1]) else None
        return ("Expand", operands) if self.joins_namesakes(name) else None

    def operands(self, dim: Dim, formula: Callable[..., int]) -> Shape | None:
        """What this formula was given, if it gave the size."""
        own, operands = self._formulas.get(str(dim), (None, ()))
        return operands if own is formula else None

    def at_least_one(self, dim: Dim) -> Dim:
        return dim if self.is_positive(dim) else self.derived(max, dim, 1)

    def is_positive(self, dim: Dim) -> bool:
        def is_raised(name: str) -> bool:
            formula, operands = self._formulas.get(name, (None, ()))
            return formula is max and any(nonnegative(each - 1) for each in operands)

        return nonnegative(dim) and any(
            factor and all(map(is_raised, names)) for names, factor in terms_of(dim)
        )

    def joins_namesakes(self, name: str) -> bool:
        """Whether this is the size of two axes of one name that were broadcast together."""
        members = [str(member) for member in self._broadcast_of.get(symbol(name), ())]
        return len({self.declared.get(member, member) for member in members}) < len(members)

    def may_stretch(self, own: Shape, other: Shape) -> bool:
        """Whether broadcasting against `other` can change the shape `own`."""
        return self.broadcast_shapes(own, other) != own

    def unknown(self, key: Hashable = None) -> Poly:
        """A size about which nothing is known, except that an equal key gives the same one."""
        key = object() if key is None else key
        if key not in self._by_key:
            self._by_key[key] = symbol(f"#{len(self._by_key)}")
        return self._by_key[key]

    def derived(self, formula: Callable[..., int], *operands: Dim) -> Dim:
        """The size `formula(*operands)`."""
        if all(isinstance(operand, int) for operand in operands):
            return formula(*operands)
        if formula in (max, min, _floor_divide, _broadcast):
            # These are spelled in the order of their names, which a second run must find the same.
            text = f"{formula.__name__}({', '.join(map(str, operands))})"
            dim = symbol(f"#{hashlib.blake2b(text.encode(), digest_size=8).hexdigest()}")
        else:
            dim = self.unknown((formula, operands))
        self._formulas[str(dim)] = (formula, operands)
        return dim

    def floor_divide(self, dividend: Dim, divisor: Dim) -> Dim:
        """For a dividend and a divisor that the caller knows not to be negative."""
        exact = divide(dividend, divisor)
        if exact is None:
            return self.derived(_floor_divide, dividend, divisor)
        for name in sorted(names_in(exact)):
            match self.recipe(name):
                case "Max", (size, _) if divide(exact, symbol(name) * self.minimum(size, 1)):
                    # max(n, 1)·min(n, 1) is n, and more factors of min(n, 1) change nothing.
                    exact = (divide(exact, symbol(name)) or 0) * size
                    while rest := divide(exact, self.minimum(size, 1)):
                        exact = rest
        return exact

    def minimum(self, a: Dim, b: Dim) -> Dim:
        """The smaller of two sizes."""
        if nonnegative(b - a) or self.recipe(str(b)) == ("Max", (a, 1)):
            return a
        if nonnegative(a - b) or self.recipe(str(a)) == ("Max", (b, 1)):
            return b
        size, limit = (b, a) if isinstance(a, int) else (a, b)
        if isinstance(limit, int) and limit >= ENDLESS:
            return size
        dim = self.derived(min, size, limit)
        if isinstance(limit, int) and limit > 1:
            self._clamp_of[dim] = size
        return dim

    def broadcast(self, a: Dim, b: Dim) -> Dim:
        if a == b or b == 1:
            return a
        if a == 1 or (isinstance(b, int) and not isinstance(a, int)):
            return b
        if _is_never_one(a) or _is_never_one(b):
            return a if _is_never_one(a) else b
        # min(n, limit) broadcasts against n only where the two are equal.
        for size, clamped in ((a, b), (b, a)):
            if clamped in self._clamp_of and self.broadcast(size, self._clamp_of[clamped]) == size:
                return size
        own, others = (self._broadcast_of.get(each, frozenset([each])) for each in (a, b))
        members = own | others
        for size, kept in ((a, own), (b, others)):
            if all(self._never_stretches(each, kept) for each in members - kept):
                return size
        if len(members) > MAX_TERMS:
            return self.derived(_broadcast, a, b)
        dim = self.derived(_broadcast, *sorted(members, key=str))
        self._broadcast_of[dim] = members
        return dim

    def _never_stretches(self, axis: Dim, others: Iterable[Dim]) -> bool:
        """Whether the model refuses every input on which `axis` alone among these is not 1."""
        names = list(map(str, others))
        return any(
            str(axis) in choices[0]
            and all(
                each[str(axis)] == 1 or any(each.get(name, 1) != 1 for name in names)
                for each in choices
            )
            for choices in self.accepted
        )

    def same_when_broadcast(self, size: Dim, result: Dim) -> bool:
        """Whether an axis that was broadcast to `result` is sure not to have been stretched."""
        return size == result or _is_never_one(size) or self._clamp_of.get(size) == result

    def broadcast_shapes(self, *shapes: Shape) -> Shape:
        result: Shape = ()
        for shape in shapes:
            if shape != result:
                rank = max(len(result), len(shape))
                result = tuple(map(self.broadcast, padded(result, rank), padded(shape, rank)))
        return result

    def evaluate(self, dim: Dim, sizes: Mapping[str, int]) -> int:
        """The value of `dim`. An axis that `sizes` lacks goes by its name, or raises KeyError."""
        return self.evaluator(sizes)(dim)

    def evaluator(self, sizes: Mapping[str, int]) -> Callable[[Dim], int]:
        """`evaluate`, for many sizes that share their parts."""
        known: dict[str, int] = {}

        def value_of(dim: Dim) -> int:
            for name in self._in_order(dim, known):
                if name in self._formulas:
                    formula, operands = self._formulas[name]
                    known[name] = formula(*map(value_of, operands))
                else:
                    known[name] = sizes[name if name in sizes else self.declared.get(name, name)]
            return sum(f * math.prod(known[name] for name in names) for names, f in terms_of(dim))

        return value_of

    def _in_order(self, dim: Dim, done: Container[str]) -> Iterator[str]:
        """Each symbol behind `dim` after those it is made of. The caller adds each to `done`."""
        pending = sorted(names_in(dim))
        while pending:
            operands = self._formulas.get(name := pending[-1], (None, ()))[1]
            parts = () if name in done else {n for each in operands for n in names_in(each)}
            if missing := sorted(each for each in parts if each not in done):
                pending += missing
            elif pending.pop() not in done:
                yield name


def padded(shape: Shape, rank: int) -> Shape:
    """The shape as broadcasting sees it at a higher rank."""
    return (1,) * (rank - len(shape)) + shape


def copies_another_size(axis: int, target: Shape, source: Shape) -> bool:
    """Whether a Reshape can run with a computed 0 here, and copy a size that is not 0."""
    dim = target[axis]
    if isinstance(dim, int) or axis >= len(source) or dim == source[axis]:
        return False
    names = sorted({name for each in (*target, *source) for name in names_in(each)})
    if len(names) > _MAX_EMPTY_AXES or not all(map(nonnegative, (dim, *source))):
        return True
    for empty in (c for count in range(len(names)) for c in combinations(names, count + 1)):
        wanted, given = ([without(d, empty) for d in shape] for shape in (target, source))
        if wanted[axis] == 0 and given[axis] != 0:
            copied = [given[i] if d == 0 and i < len(given) else d for i, d in enumerate(wanted)]
            if 0 not in given or 0 in copied or not all(map(nonnegative, copied)):
                return True
    return False


def _is_never_one(dim: Dim) -> bool:
    return math.gcd(*(factor for _, factor in terms_of(dim))) != 1 or nonnegative(dim - 2)


def _floor_divide(dividend: int, divisor: int) -> int:
    return dividend // divisor if divisor else 0


def _broadcast(*sizes: int) -> int:
    return next((size for size in sizes if size != 1), 1)
