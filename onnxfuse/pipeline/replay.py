"""Turns one side of a recorded region into a small model, with inputs to run it on."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import cycle

import numpy as np
import onnx_ir as ir

from onnxfuse.engine import driver
from onnxfuse.engine.regions import Region, Side
from onnxfuse.engine.workspace import Workspace
from onnxfuse.files import to_bytes
from onnxfuse.graph.facts import FLOATS, Array, Facts
from onnxfuse.graph.nodes import split_kind
from onnxfuse.rules.attention.scores import HIDING
from onnxfuse.runtimes.target import HIGHEST_OPSET, Target
from onnxfuse.targets import expand
from onnxfuse.targets.finish import finish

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
    for index, (value, (fact, (low, high))) in enumerate(region.inputs.items()):
        assert fact.dtype is not None and fact.shape is not None
        shape = [facts.symbols.evaluate(dim, sizes) for dim in fact.shape]
        if math.prod(shape) > _MAX_ELEMENTS:
            raise TooLargeError
        if fact.data is not None:
            data = np.reshape([facts.symbols.evaluate(dim, sizes) for dim in fact.data.flat], shape)
        elif value in region.samples:
            data = rng.choice(region.samples[value], shape)
        elif fact.dtype not in FLOATS:
            first = min(max(0, low), high)
            data = rng.integers(int(first), int(min(first + 1, high)), shape, endpoint=True)
        elif low <= HIDING and high < math.inf:
            data = np.where(rng.random(shape) < 0.3, low, min(high, 0))
        else:
            data = np.clip(rng.standard_normal(shape) * _SPREAD, low, high)
        feed[f"x{index}"] = np.asarray(data).astype(fact.dtype.numpy())
    return feed


def as_model(region: Region, side: Side, feed: Feed, whole: Workspace) -> bytes:
    """Private ops are spelled out in arithmetic, and the rest is what the output file holds."""
    inputs = [
        ir.val(name, ir.DataType.from_numpy(array.dtype), array.shape)
        for name, array in feed.items()
    ]
    values: dict[ir.Value | None, ir.Value | None] = dict(zip(region.inputs, inputs, strict=True))
    opset = region.opsets[side is region.after]
    graph = ir.Graph(inputs, [], nodes=[], opset_imports={**whole.model.opset_imports, "": opset})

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
    for index, result in enumerate(side.results):
        node = ir.node("Identity", [mapped(result)], graph=graph)
        node.outputs[0].name = f"y{index}"
        graph.outputs.append(node.outputs[0])

    model = ir.Model(graph, ir_version=whole.model.ir_version)
    # A private op means its expansion, whichever runtime can run that.
    workspace = Workspace(model, Target(ceiling=max(HIGHEST_OPSET, opset)))
    workspace.chains, workspace.facts.custom_ops = whole.chains, whole.facts.custom_ops
    driver.run(workspace, [expand.private])
    # The input may call one of our functions where the target has none.
    target = whole.target if whole.target.functions else Target(functions=True, contrib=True)
    workspace.target = replace(target, ceiling=max(whole.target.ceiling, opset), binding=())
    return to_bytes(finish(workspace))
