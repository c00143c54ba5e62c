"""The table of shape functions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import onnx_ir as ir

from onnxfuse.graph.dims import Dim, Shape
from onnxfuse.graph.facts import Fact, Facts

T = TypeVar("T")
ShapeFunction = Callable[[ir.Node, Facts], Fact | Sequence[Fact]]
SHAPE_FUNCTIONS: dict[str, ShapeFunction] = {}


class NotInferableError(Exception):
    """A shape function lacks something that it needs."""


def infers(*groups: str | Iterable[str]) -> Callable[[ShapeFunction], ShapeFunction]:
    def register(function: ShapeFunction) -> ShapeFunction:
        for group in groups:
            SHAPE_FUNCTIONS.update(
                dict.fromkeys(group.split() if isinstance(group, str) else group, function)
            )
        return function

    return register


def need(known: T | None) -> T:
    if known is None:
        raise NotInferableError
    return known


def shape_of(node: ir.Node, facts: Facts, index: int = 0) -> Shape:
    return need(facts.shape(node.inputs[index]))


def like_input(node: ir.Node, facts: Facts, shape: Iterable[Dim] | None) -> Fact:
    """A result with the first input's type."""
    return Fact(facts.dtype(node.inputs[0]), None if shape is None else tuple(shape))
