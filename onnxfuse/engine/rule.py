"""What a rule is."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias, TypeVar

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.engine.journal import Role
from onnxfuse.graph import links
from onnxfuse.ops import DeclinedError
from onnxfuse.ops.definition import Results

# The value that replaces the node's output, a mapping from old values to new, or no match.
Replacement: TypeAlias = ir.Value | Mapping[ir.Value, ir.Value] | None
Rewrite: TypeAlias = Callable[[ir.Node, Builder], Replacement]

T = TypeVar("T")

ANY_OP = "*"


@dataclass(frozen=True)
class Rule:
    name: str
    summary: str
    roots: frozenset[str]
    rewrite: Rewrite
    role: Role = "simplification"
    # It moves, merges or runs whole nodes, so it need not know what their attributes mean.
    verbatim: bool = False


def in_place_of(node: ir.Node, results: Results) -> dict[ir.Value, ir.Value]:
    """A replacement for a node's outputs, in order. Declines if one that is read gets none."""
    found = [results] if isinstance(results, ir.Value) else results
    replaced = {old: new for old, new in zip(node.outputs, found, strict=False) if new is not None}
    for value in node.outputs:
        if value not in replaced and links.is_used(value):
            raise DeclinedError(f"its output '{value.name}' is read")
    return replaced


def replacing(results: Callable[[ir.Node, Builder], Results]) -> Rewrite:
    return lambda node, build: in_place_of(node, results(node, build))


def first_that_fits(
    candidates: Iterable[T], attempt: Callable[[T, Builder], Replacement], build: Builder
) -> Replacement:
    """The replacement for the first candidate that has one. Else the last decline is raised."""
    declined = None
    for candidate in candidates:
        try:
            if (replacement := attempt(candidate, build)) is not None:
                return replacement
        except DeclinedError as reason:
            declined = reason
        build.abandon()
    if declined is not None:
        raise declined
    return None


def one_of(*rules: Rule) -> Rule:
    """Several ways to the same rewrite as one rule, so that none forgets why another declined."""

    def rewrite(node: ir.Node, build: Builder) -> Replacement:
        return first_that_fits(rules, lambda each, build: each.rewrite(node, build), build)

    return replace(rules[0], rewrite=rewrite)


def rule(
    name: str, *roots: str | Iterable[str], role: Role = "simplification"
) -> Callable[[Rewrite], Rule]:
    """Make a rule of a function that is tried on every node of the `roots` ops."""
    ops = frozenset(
        op for each in roots for op in (each.split() if isinstance(each, str) else each)
    )

    def define(rewrite: Rewrite) -> Rule:
        return Rule(
            name, (rewrite.__doc__ or "").partition("\n")[0], ops, rewrite, role, ANY_OP in ops
        )

    return define
