"""Finds a formula in a graph, however its arithmetic is ordered, grouped or multiplied out.

The search starts at a node that spells one of the formula's calls, binds that call's argument, and
then expands the arithmetic below it into a polynomial to compare with the formula.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import permutations

import onnx_ir as ir

from onnxfuse.engine import guards
from onnxfuse.engine.builder import Builder
from onnxfuse.engine.calls import CALLS
from onnxfuse.engine.formula import Call, CancellationError, Formula, Number, Variable, formula
from onnxfuse.engine.rule import Replacement, Rule, first_that_fits
from onnxfuse.graph import links
from onnxfuse.graph.facts import FLOATS, Facts, scalar_of
from onnxfuse.graph.nodes import kind, operands

# How far a written constant may be from the formula's: a few units in the last place.
TOLERANCE = {
    ir.DataType.DOUBLE: 1e-14,
    ir.DataType.FLOAT: 4e-6,
    ir.DataType.FLOAT16: 2e-3,
    ir.DataType.BFLOAT16: 1.2e-2,
}
_ARITHMETIC = frozenset({"Add", "Sum", "Sub", "Mul", "Div", "Neg", "Reciprocal", "Pow"})
_MAX_DEPTH = 8
_MAX_CANDIDATES = 16
_MAX_TERMS = 12


@dataclass(frozen=True)
class Match:
    """What each part of a formula stands for in the graph."""

    values: dict[Hashable, ir.Value] = field(default_factory=dict)
    numbers: dict[Hashable, float] = field(default_factory=dict)
    # The values at which expansion stops, each as a formula.
    stops: dict[ir.Value, Formula] = field(default_factory=dict)
    nodes: tuple[ir.Node, ...] = ()
    result: ir.Value | None = None

    def __getitem__(self, part: Formula) -> ir.Value:
        return self.values[part.factors[0]]

    def get(self, part: Formula) -> ir.Value | None:
        return self.values.get(part.factors[0])

    def number(self, part: Formula, default: float = 0.0) -> float:
        return self.numbers.get(part.factors[0], default)

    def producers(self, function: str) -> list[ir.Node]:
        """The nodes that spell the calls of one function."""
        calls = (
            v for k, v in self.values.items() if isinstance(k, Call) and k.function == function
        )
        return [node for value in calls if (node := value.producer())]

    def bind(self, factor: Hashable, value: ir.Value, meaning: Formula) -> Match:
        return replace(
            self, values={**self.values, factor: value}, stops={**self.stops, value: meaning}
        )


@dataclass(frozen=True)
class _Matcher:
    facts: Facts
    tolerance: float
    scalar_variables: bool
    casts: bool

    def call(self, wanted: Call, node: ir.Node, match: Match) -> Iterator[Match]:
        ops, read = CALLS[wanted.function]
        reading = read(node, self.facts) if kind(node) in ops else None
        if reading is None or reading.argument is None or node.outputs[0] in match.stops:
            return
        argument = (wanted.argument - reading.offset) / reading.gain
        meaning = Formula.of(wanted, reading.exponent) * reading.scale
        for inner in self.formula(argument, reading.argument, match):
            bound = inner.bind(wanted, node.outputs[0], meaning)
            yield replace(bound, nodes=(*bound.nodes, node, *reading.helpers))

    def formula(self, wanted: Formula, value: ir.Value, match: Match) -> Iterator[Match]:
        """Every way in which `value` computes `wanted`."""
        unbound = [factor for factor in wanted.factors if factor not in match.values]
        calls = sorted((factor for factor in unbound if isinstance(factor, Call)), key=_simplest)
        if calls:
            for candidate in self._upstream(value):
                for inner in (
                    self.call(calls[0], node, match) if (node := candidate.producer()) else ()
                ):
                    yield from self.formula(wanted, value, inner)
        elif not match.stops:
            first = next(factor for factor in unbound if isinstance(factor, Variable))
            for candidate in self._upstream(value):
                if scalar_of(candidate) is None:
                    yield from self.formula(
                        wanted, value, match.bind(first, candidate, Formula.of(first))
                    )
        else:
            yield from self.compare([wanted], value, match)

    def compare(self, choices: Sequence[Formula], value: ir.Value, match: Match) -> Iterator[Match]:
        nodes: dict[ir.Node, None] = {}
        try:
            found = self._expand(value, match.stops, nodes, {}, 0)
        except (CancellationError, OverflowError):
            return
        if found is None:
            return
        # The order of creation keeps the choice between equal operands deterministic.
        order = {v: i for i, v in enumerate(v for node in nodes for v in operands(node))}
        atoms = sorted((f for f in found.factors if isinstance(f, ir.Value)), key=order.__getitem__)
        for wanted in choices:
            free = [f for f in wanted.factors if isinstance(f, Variable) and f not in match.values]
            free.sort(key=lambda each: each.name)
            for chosen in permutations(atoms) if len(free) == len(atoms) else ():
                numbers = self._solve(wanted, found, dict(zip(free, chosen, strict=True)))
                if numbers is not None:
                    values = dict(match.values)
                    values.update(zip(free, chosen, strict=True))
                    yield Match(
                        values, match.numbers | numbers, match.stops, (*match.nodes, *nodes), value
                    )

    def _solve(
        self, wanted: Formula, found: Formula, chosen: dict[Variable, ir.Value]
    ) -> dict[Hashable, float] | None:
        numbers: dict[Hashable, float] = {}
        rest = dict(found.terms)
        for monomial, coefficient in wanted.terms.items():
            unknown = next((f for f, _ in monomial if isinstance(f, Number)), None)
            key = frozenset((chosen.get(f, f), n) for f, n in monomial if f is not unknown)  # type: ignore[call-overload]
            actual = rest.pop(key, 0.0)
            if unknown is not None and math.isfinite(actual):
                numbers[unknown] = actual / coefficient
            elif not math.isclose(actual, coefficient, rel_tol=self.tolerance):
                return None
        return None if rest else numbers

    def _expand(
        self,
        value: ir.Value,
        stops: dict[ir.Value, Formula],
        nodes: dict[ir.Node, None],
        seen: dict[ir.Value, Formula | None],
        depth: int,
    ) -> Formula | None:
        """The polynomial of `value`, or None if it does not depend on any stop."""
        if value in stops or value in seen:
            return stops.get(value) or seen[value]
        node = self._arithmetic_producer(value)
        seen[value] = None
        if node is None or depth > _MAX_DEPTH:
            return None
        inputs = operands(node)
        parts = [self._expand(each, stops, nodes, seen, depth + 1) for each in inputs]
        if all(part is None for part in parts):
            return None
        terms = [part or self._leaf(each, node) for part, each in zip(parts, inputs, strict=True)]
        nodes[node] = None
        result = seen[value] = _apply(node, terms)
        if len(result.terms) > _MAX_TERMS:
            raise OverflowError
        return result

    def _leaf(self, value: ir.Value, reader: ir.Node) -> Formula:
        constant = None if self.scalar_variables else scalar_of(value)
        # A constant of shape [1,1,1] can raise the rank, and is then more than a number.
        ranks = [self.facts.rank(each) or 0 for each in operands(reader) if each is not value]
        if constant is None or (self.facts.rank(value) or 0) > max([1, *ranks]):
            return Formula.of(value)
        return formula(constant)

    def _arithmetic_producer(self, value: ir.Value) -> ir.Node | None:
        node = value.producer()
        if node is not None and self.casts and kind(node) == "Cast":
            return (
                node if {self.facts.dtype(v) for v in (value, *node.inputs)} <= {*FLOATS} else None
            )
        if node is None or kind(node) not in _ARITHMETIC or len(node.inputs) > 3:
            return None
        return (
            None if kind(node) == "Pow" and scalar_of(node.inputs[1]) not in (-1, 1, 2, 3) else node
        )

    def _upstream(self, value: ir.Value) -> list[ir.Value]:
        """The value and what arithmetic made it from, nearest first."""
        found = [value]
        for each in found:
            node = self._arithmetic_producer(each)
            if node is not None and len(found) < _MAX_CANDIDATES:
                found += [v for v in dict.fromkeys(operands(node)) if v not in found]
        return found

    def downstream(self, start: ir.Node) -> list[ir.Value]:
        """What arithmetic makes of a node's output, farthest first."""
        found = [start.outputs[0]]
        for each in found:
            for reader in links.readers(each):
                if len(found) >= _MAX_CANDIDATES:
                    break
                result = reader.outputs[0]
                if (
                    reader.graph is start.graph
                    and result not in found
                    and self._arithmetic_producer(result)
                ):
                    found.append(result)
        return found[:0:-1]


def _simplest(wanted: Call) -> tuple[int, int]:
    powers = (abs(power) for term in wanted.argument.terms for _, power in term)
    return max(powers, default=0), len(wanted.argument.terms)


def _apply(node: ir.Node, terms: list[Formula]) -> Formula:
    match node.op_type:
        case "Sub":
            return terms[0] - terms[1]
        case "Mul":
            return terms[0] * terms[1]
        case "Div":
            return terms[0] / terms[1]
        case "Neg":
            return -terms[0]
        case "Reciprocal":
            return terms[0] ** -1
        case "Pow":
            return terms[0] ** int(scalar_of(node.inputs[1]) or 1)
    return sum(terms[1:], terms[0])


def find(
    anchor: Formula,
    choices: Sequence[Formula],
    node: ir.Node,
    facts: Facts,
    *,
    scalars: bool,
    casts: bool = False,
) -> Iterator[Match]:
    """Every match, longest first, of one of `choices` in which `node` spells the `anchor` call."""
    wanted, dtype = anchor.factors[0], facts.dtype(node.outputs[0])
    assert isinstance(wanted, Call)
    if dtype not in FLOATS:
        return
    matcher = _Matcher(facts, TOLERANCE[dtype], scalars, casts)
    for inner in matcher.call(wanted, node, Match()):
        for value in matcher.downstream(node):
            yield from matcher.compare(choices, value, inner)


Replace = Callable[[Match, Builder], Replacement]


def formula_rule(
    name: str, *forms: tuple[Formula, Sequence[Formula]], scalars: bool = False, casts: bool = False
) -> Callable[[Replace], Rule]:
    """Make a fusion of a function that builds the replacement for a match.

    Each form is a call to start from, and the formulas around it. With `scalars`, a variable may
    be a constant of one element. With `casts`, a Cast between float types counts as no step.
    """

    def define(build_replacement: Replace) -> Rule:
        def replace_match(match: Match, build: Builder) -> Replacement:
            build.claim(*match.nodes)
            new = build_replacement(match, build)
            if new is None or match.result is None:
                return None
            replaced = {match.result: new} if isinstance(new, ir.Value) else dict(new)
            guards.release_interior(build, replaced)
            return replaced

        def rewrite(node: ir.Node, build: Builder) -> Replacement:
            search = partial(find, node=node, facts=build.facts, scalars=scalars, casts=casts)
            found = (m for form in forms for m in search(*form))
            return first_that_fits(found, replace_match, build)

        calls = [anchor.factors[0] for anchor, _ in forms]
        roots = frozenset(
            op for each in calls if isinstance(each, Call) for op in CALLS[each.function][0]
        )
        summary = (build_replacement.__doc__ or "").partition("\n")[0]
        return Rule(name, summary, roots, rewrite, "fusion")

    return define
