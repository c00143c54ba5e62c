"""What a rule is."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeAlias

import onnx_ir as ir

if TYPE_CHECKING:
    from onnxfuse.engine.builder import Builder

# The value that replaces the node's output, a mapping from old values to new, or no match.
Replacement: TypeAlias = ir.Value | Mapping[ir.Value, ir.Value] | None
Rewrite: TypeAlias = Callable[[ir.Node, "Builder"], Replacement]
# Fusions and prunings are reported with their declines. A lowering cannot be switched off.
Role: TypeAlias = Literal["simplification", "fusion", "pruning", "lowering"]

ANY_OP = "*"


class DeclinedError(Exception):
    """The region has the rule's structure, but must stay as it is. The message says why."""


@dataclass(frozen=True)
class Rule:
    name: str
    summary: str
    roots: frozenset[str]
    rewrite: Rewrite
    role: Role = "simplification"


def rule(
    name: str, *roots: str | Iterable[str], role: Role = "simplification"
) -> Callable[[Rewrite], Rule]:
    """Make a rule of a function that is tried on every node of the `roots` ops."""
    ops = frozenset(
        op for each in roots for op in (each.split() if isinstance(each, str) else each)
    )

    def define(rewrite: Rewrite) -> Rule:
        return Rule(name, (rewrite.__doc__ or "").partition("\n")[0], ops, rewrite, role)

    return define
