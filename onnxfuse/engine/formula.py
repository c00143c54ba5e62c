"""Formulas that rules state, kept as polynomials so that every spelling has one form."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import TypeAlias

# Each factor with its exponent, which may be negative.
Monomial: TypeAlias = frozenset[tuple[Hashable, int]]


class CancellationError(ArithmeticError):
    """x/x is not 1 where x is 0, so such a product has no polynomial."""


@dataclass(frozen=True)
class Variable:
    """Any tensor."""

    name: str


@dataclass(frozen=True)
class Number:
    """Any constant of one element. It must be the whole coefficient of one term."""

    name: str


@dataclass(frozen=True)
class Call:
    """A function that is not arithmetic. `engine.calls` knows how graphs spell each."""

    function: str
    argument: Formula


class Formula:
    def __init__(self, terms: Iterable[tuple[Monomial, float]]) -> None:
        sums: dict[Monomial, float] = {}
        for monomial, coefficient in terms:
            sums[monomial] = sums.get(monomial, 0.0) + coefficient
        self.terms = {monomial: total for monomial, total in sums.items() if total}
        self.factors = list(dict.fromkeys(f for monomial in self.terms for f, _ in monomial))

    @classmethod
    def of(cls, factor: Hashable, exponent: int = 1) -> Formula:
        return cls([(frozenset([(factor, exponent)]), 1.0)])

    def __hash__(self) -> int:
        return hash(frozenset(self.terms))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and self.terms == other.terms

    def __add__(self, other: Formula | float) -> Formula:
        return Formula([*self.terms.items(), *formula(other).terms.items()])

    def __mul__(self, other: Formula | float) -> Formula:
        return Formula(
            (_multiply(left, right), a * b)
            for left, a in self.terms.items()
            for right, b in formula(other).terms.items()
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Formula:
        return self * -1

    def __sub__(self, other: Formula | float) -> Formula:
        return self + -other

    def __truediv__(self, other: Formula | float) -> Formula:
        return self * formula(other) ** -1

    def __pow__(self, exponent: int) -> Formula:
        if exponent < 0:
            if len(self.terms) != 1:
                raise CancellationError
            ((monomial, coefficient),) = self.terms.items()
            inverse = frozenset((factor, -power) for factor, power in monomial)
            return Formula([(inverse, 1 / coefficient)]) ** -exponent
        return self if exponent == 1 else self * self ** (exponent - 1)


def formula(value: Formula | float) -> Formula:
    return value if isinstance(value, Formula) else Formula([(frozenset(), value)])


def _multiply(left: Monomial, right: Monomial) -> Monomial:
    powers = dict(left)
    for factor, power in right:
        if powers.get(factor, 0) * power < 0:
            raise CancellationError
        powers[factor] = powers.get(factor, 0) + power
    return frozenset(powers.items())


def variable(name: str) -> Formula:
    return Formula.of(Variable(name))


def number(name: str) -> Formula:
    return Formula.of(Number(name))


def call(function: str, argument: Formula) -> Formula:
    return Formula.of(Call(function, argument))
