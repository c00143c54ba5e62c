"""Replaces the calls of local functions with their bodies."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass


def inline_calls(model: ir.Model, functions: Collection[ir.OperatorIdentifier]) -> None:
    """Each copy of a body is numbered here: onnx-ir would count up from 1 for each of its names."""
    copies = Counter[object]()
    names = {key: list(_named_parts(model.functions[key])) for key in functions}

    def number_next_copy(function: ir.Function) -> bool:
        for each, name in names.get(function.identifier(), ()):
            copies[key := (type(each), name)] += 1
            each.name = name if copies[key] == 1 else f"{name or 'node'}_{copies[key]}"
        return function.identifier() in names

    InlinePass(number_next_copy)(model)


def _named_parts(function: ir.Function) -> Iterator[tuple[ir.Node | ir.Value, str | None]]:
    for node in function.all_nodes():
        yield node, node.name
        yield from ((value, value.name) for value in node.outputs if value.name)
