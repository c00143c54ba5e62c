"""The pairs of values by which padding removal is checked alone.

The rewrite changes what dropped tokens hold. It is right if it changes nothing at the kept tokens,
and if no reader can tell what the dropped ones hold. These nodes never reach the model.
"""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from onnxfuse.engine.builder import Builder
from onnxfuse.rules.skip.reads import weight_work
from onnxfuse.rules.skip.tokens import TokenReaders

# Layers repeat, so the first ones of a large model stand for the rest.
_MAX_WEIGHTS = 12_000_000


def first_layers(nodes: Iterable[ir.Node]) -> list[ir.Node]:
    found, weights = [], 0
    for node in nodes:
        if (weights := weights + weight_work([node])) > _MAX_WEIGHTS:
            break
        found.append(node)
    return found


def at(tokens: ir.Value, x: ir.Value, build: Builder) -> ir.Value:
    """`x` at these tokens, and zero at the others."""
    rows = build.cast(x, ir.DataType.FLOAT)
    return build.op("Where", _across(tokens, x, build), rows, build.like(0, rows))


def unmoved_readers(
    readers: TokenReaders, kept: ir.Value, build: Builder
) -> dict[ir.Value, ir.Value]:
    """Each reader's result, with what it gives when the dropped tokens hold something else."""
    pairs = {}
    for node, indices in readers.examples.items():
        inputs = [
            build.cast(at(kept, x, build), build.facts.dtype(x)) if x and index in indices else x
            for index, x in enumerate(node.inputs)
        ]
        pairs[node.outputs[0]] = build.copy(node, inputs).outputs[0]
    return pairs


def _across(tokens: ir.Value, x: ir.Value, build: Builder) -> ir.Value:
    """Keys and values have their heads before their tokens."""
    return build.unsqueeze(tokens, *((1, 3) if len(build.shape(x)) == 4 else (2,)))
