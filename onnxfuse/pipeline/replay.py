"""Turns one side of a recorded region into a small model, with inputs to run it on."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from itertools import cycle

import numpy as np
import onnx_ir as ir

from onnxfuse.engine import driver
from onnxfuse.engine.regions import Region, Side
from onnxfuse.engine.target import CPU, Target
from onnxfuse.engine.workspace import Workspace
from onnxfuse.files import to_bytes
from onnxfuse.graph.facts import FLOATS, Array, Facts
from onnxfuse.graph.nodes import PRIVATE, split_kind
from onnxfuse.rules.attention.scores import HIDING
from onnxfuse.targets import FALLBACKS, opset

Feed = dict[str, Array]

_MAX_ELEMENTS = 1 << 22
_SPREAD = 1.5


class TooLargeError(Exception):
    """The region's fixed sizes make it too costly to run alone."""


class Sizes(dict[str, int]):
    """Gives each free dimension the next of some sizes."""

    def __init__(self, choices: Iterable[int]) -> None:
        self._choices: Iterator[int] = cycle(choices)

    def __missing__(self, name: str) -> int:
        return self.setdefault(name, next(self._choices))


def invent_feed(region: Region, facts: Facts, sizes: Sizes, rng: np.random.Generator) -> Feed:
    """Values that the region's inputs can have in the model: sizes agree, masks stay masks."""
    feed = {}
    for index, (fact, (low, high)) in enumerate(region.inputs.values()):
        assert fact.dtype is not None and fact.shape is not None
        shape = [facts.symbols.evaluate(dim, sizes) for dim in fact.shape]
        if math.prod(shape) > _MAX_ELEMENTS:
            raise TooLargeError
        if fact.data is not None:
            data = np.reshape([facts.symbols.evaluate(dim, sizes) for dim in fact.data.flat], shape)
        elif fact.dtype not in FLOATS:
            first = min(max(0, low), high)
            data = rng.integers(int(first), int(min(first + 1, high)), shape, endpoint=True)
        elif low <= HIDING and high < math.inf:
            data = np.where(rng.random(shape) < 0.3, low, min(high, 0))
        else:
            data = np.clip(rng.standard_normal(shape) * _SPREAD, low, high)
        feed[f"x{index}"] = np.asarray(data).astype(fact.dtype.numpy())
    return feed


def as_model(region: Region, side: Side, feed: Feed, whole: ir.Model) -> bytes:
    """Private ops are spelled out in arithmetic, and the rest is what the output file holds."""
    inputs = [
        ir.val(name, ir.DataType.from_numpy(array.dtype), array.shape)
        for name, array in feed.items()
    ]
    values: dict[ir.Value | None, ir.Value | None] = dict(zip(region.inputs, inputs, strict=True))
    graph = ir.Graph(inputs, [], nodes=[], opset_imports={**whole.opset_imports, "": region.opset})

    def mapped(value: ir.Value | None) -> ir.Value | None:
        if value is not None and value not in values:
            tensor, name = region.constants[value], f"c{len(values)}"
            values[value] = copy = ir.val(
                name, const_value=ir.Tensor(tensor.numpy(), tensor.dtype, name=name)
            )
            graph.register_initializer(copy)
        return values.get(value)

    for step in side.steps:
        domain, op_type = split_kind(step.op)
        sources = [mapped(value) for value in step.inputs]
        node = ir.Node(
            domain,
            op_type,
            sources,
            step.attributes,
            overload=step.overload,
            num_outputs=len(step.outputs),
            graph=graph,
        )
        values |= zip(step.outputs, node.outputs, strict=True)
        if domain != PRIVATE:
            graph.opset_imports.setdefault(domain, 1)
    for index, result in enumerate(side.results):
        node = ir.node("Identity", [mapped(result)], graph=graph)
        node.outputs[0].name = f"y{index}"
        graph.outputs.append(node.outputs[0])

    model = ir.Model(graph, ir_version=max(whole.ir_version, 10))
    final = max(
        whole.opset_imports.get("", 0), *opset.needed(graph, region.opset).values(), region.opset
    )
    workspace = Workspace(model, Target("onnx", CPU, max(final, opset.HIGHEST)))
    driver.run(workspace, FALLBACKS)
    opset.raise_to(workspace, max([final, *opset.needed(graph, final).values()]))
    # A call on the old side is of a definition that the output no longer has.
    called = {node.op_identifier() for node in graph} if side is region.after else set()
    model.functions.update({key: each for key, each in whole.functions.items() if key in called})
    for function in model.functions.values():
        graph.opset_imports.update(function.opset_imports)
    return to_bytes(model)
