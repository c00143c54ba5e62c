"""Rules and ops that users add."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from onnxfuse.engine.rule import Rule
from onnxfuse.graph.shapes.registry import ShapeFunction


@dataclass(frozen=True)
class Extensions:
    rules: tuple[Rule, ...] = ()
    shape_functions: dict[str, ShapeFunction] = field(default_factory=dict)


def load_extensions(patterns: Sequence[Any]) -> Extensions:
    return Extensions()
