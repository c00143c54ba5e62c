"""Turns the `patterns` option into rules and shape functions for the engine."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from onnxfuse.engine.rule import Rule
from onnxfuse.errors import InputError
from onnxfuse.graph.nodes import kind_of
from onnxfuse.ops.definition import ShapeFunction
from onnxfuse.options import StrPath
from onnxfuse.patterns.custom_op import CustomOp, shape_function
from onnxfuse.patterns.declaration import DeclarationError, split_id
from onnxfuse.patterns.file import read_patterns
from onnxfuse.patterns.fusion import CHAIN, FusionPattern, rules_of


@dataclass(frozen=True)
class Extensions:
    rules: tuple[Rule, ...] = ()
    shape_functions: dict[str, ShapeFunction] = field(default_factory=dict)


def load_extensions(patterns: Sequence[FusionPattern | CustomOp | StrPath]) -> Extensions:
    rules: dict[str, list[Rule]] = {}
    shape_functions: dict[str, ShapeFunction] = {}

    def add(declared: FusionPattern | CustomOp) -> None:
        if isinstance(declared, CustomOp):
            op = kind_of(*split_id("id", declared.id))
            if op in shape_functions:
                raise DeclarationError(f"the op '{declared.id}' is declared twice", "id")
            shape_functions[op] = shape_function(declared)
        elif declared.name in rules:
            raise DeclarationError(f"two patterns have the name '{declared.name}'", "name")
        elif declared.kind == CHAIN:  # The built-in rules run in any case.
            rules[declared.name] = rules_of(declared)

    if isinstance(patterns, str | os.PathLike | FusionPattern | CustomOp):
        raise InputError(f"patterns takes a list: patterns=[{patterns!r}]")
    for each in patterns:
        if isinstance(each, FusionPattern | CustomOp):
            add(each)
        elif isinstance(each, str | os.PathLike):
            read_patterns(each, add)
        else:
            raise InputError(f"patterns: {each!r} is not a FusionPattern, a CustomOp or a path")
    return Extensions(tuple(rule for group in rules.values() for rule in group), shape_functions)
