"""Structural patterns: a rule states the subgraph that it wants as a nested expression.

    X = anything()
    GATED = result_of("Mul", X, result_of("Sigmoid", X))

The engine tries both orders of a commutative op. A part that is used twice stands for one value.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.journal import Role
from onnxfuse.engine.rule import Replacement, Rule, first_that_fits
from onnxfuse.graph.facts import scalar_of, tensor_of
from onnxfuse.graph.nodes import COMMUTATIVE, made_by, operand


@dataclass(frozen=True, eq=False)
class Pattern:
    ops: tuple[str, ...] = ()
    operands: tuple[Pattern, ...] = ()
    test: Callable[[ir.Value], bool] = lambda _value: True
    choices: tuple[Pattern, ...] = ()


def anything(test: Callable[[ir.Value], bool] = lambda _value: True) -> Pattern:
    """Any value that passes the test."""
    return Pattern(test=test)


def exactly(value: ir.Value) -> Pattern:
    return anything(lambda x: x is value)


def constant(number: float | None = None) -> Pattern:
    """Any constant, or one whose only element is this number."""
    return anything(
        lambda x: tensor_of(x) is not None if number is None else scalar_of(x) == number
    )


def result_of(ops: str | Iterable[str], *operands: Pattern) -> Pattern:
    """The first output of one of these ops. Inputs after those that are given may be anything."""
    return Pattern(tuple(ops.split() if isinstance(ops, str) else ops), operands)


def either(*choices: Pattern) -> Pattern:
    return Pattern(choices=choices)


@dataclass(frozen=True)
class Found:
    """What each part of a pattern stands for in the graph."""

    values: dict[Pattern, ir.Value] = field(default_factory=dict)

    def __getitem__(self, part: Pattern) -> ir.Value:
        return self.values[part]

    def __contains__(self, part: Pattern) -> bool:
        return part in self.values

    def node(self, part: Pattern) -> ir.Node:
        node = self.values[part].producer()
        assert node is not None
        return node

    @property
    def nodes(self) -> list[ir.Node]:
        return [self.node(part) for part in self.values if part.ops]


def matches(pattern: Pattern, x: ir.Value | None, found: Found | None = None) -> Iterator[Found]:
    """Every way in which `x` has this structure."""
    found = found or Found()
    if x is None or pattern in found:
        yield from [found] if x is not None and found[pattern] is x else ()
        return
    node = made_by(x, *pattern.ops)
    if not pattern.test(x) or (pattern.ops and node is None):
        return
    found = Found({**found.values, pattern: x})
    if pattern.choices:
        for choice in pattern.choices:
            yield from matches(choice, x, found)
    elif node is None:
        yield found
    else:
        inputs = [operand(node, index) for index in range(len(pattern.operands))]
        swappable = node.op_type in COMMUTATIVE and len(set(inputs)) == len(node.inputs) == 2
        for order in (inputs, inputs[::-1]) if swappable else (inputs,):
            yield from _all_match(list(zip(pattern.operands, order, strict=True)), found)


def _all_match(pairs: list[tuple[Pattern, ir.Value | None]], found: Found) -> Iterator[Found]:
    if not pairs:
        yield found
    for first in matches(*pairs[0], found) if pairs else ():
        yield from _all_match(pairs[1:], first)


def first_match(pattern: Pattern, x: ir.Value | None) -> Found | None:
    return next(matches(pattern, x), None)


Replace = Callable[[Found, Builder], Replacement]


def structure_rule(
    name: str, pattern: Pattern, role: Role = "simplification"
) -> Callable[[Replace], Rule]:
    """Make a rule of a function that builds the replacement for the pattern's result."""

    def define(replace: Replace) -> Rule:
        def rewrite(node: ir.Node, build: Builder) -> Replacement:
            return first_that_fits(matches(pattern, node.outputs[0]), replace, build)

        summary = (replace.__doc__ or "").partition("\n")[0]
        return Rule(name, summary, frozenset(pattern.ops), rewrite, role)

    return define
