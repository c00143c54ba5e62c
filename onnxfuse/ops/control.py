"""Facts that cross the boundary of a graph: its inputs, and the results of control flow."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from onnxfuse.graph.dims import Dim, symbol
from onnxfuse.graph.facts import Fact, Facts
from onnxfuse.graph.nodes import attribute, kind
from onnxfuse.ops.definition import define, need

# Exporters write these for axes that need not be equal.
_PLACEHOLDERS = frozenset({"none", "null", "unk", "unknown", "dyn", "dynamic", "any", "n/a"})


def declared(value: ir.Value, facts: Facts) -> Fact:
    """The element type and the rank that the file declares. Its sizes may be stale."""
    if not isinstance(value.type, ir.TensorType) or value.dtype == ir.DataType.UNDEFINED:
        return Fact()
    shape = None if value.shape is None else tuple(facts.symbols.unknown() for _ in value.shape)
    return Fact(value.dtype, shape)


def declare_axes(graph: ir.Graph, facts: Facts, tied: Mapping[str, str]) -> None:
    """Give each dynamic input axis a symbol of its own, or the earlier one that it is tied to."""
    seen: set[str] = set()
    for value in graph.inputs:
        fact = declared(value, facts)
        if fact.shape is None or value.shape is None:
            facts[value] = fact
            continue
        dims: list[Dim] = list(fact.shape)
        for axis, dim in enumerate(value.shape):
            if isinstance(dim, int) and dim >= 0:
                dims[axis] = dim
                continue
            name = "" if isinstance(dim, int) else dim.value or ""
            if any(c.isalpha() for c in name) and name.lower() not in _PLACEHOLDERS:
                own = f"{name}#{len(seen)}" if name in seen else name
                seen.add(own)
                dims[axis] = symbol(tied.get(own, own))
                facts.symbols.declared.update({own: name} if own != name else {})
            facts.sources.setdefault(str(dims[axis]), (value, axis))
        facts[value] = Fact(fact.dtype, tuple(dims))


def declare_body_inputs(body: ir.Graph, owner: ir.Node, facts: Facts) -> None:
    """A Loop's carried values get their type alone: each turn may change their shapes."""
    for index, value in enumerate(body.inputs):
        stated = declared(value, facts)
        # The runtime makes a Loop's counter in the declared rank. Other ranks may be stale.
        is_counter = kind(owner) == "Loop" and index == 0
        facts[value] = stated if owner.domain or is_counter else Fact(stated.dtype)
    if kind(owner) == "Loop":
        for inner, initial in zip(body.inputs[2:], owner.inputs[2:], strict=False):
            facts[inner] = Fact(facts.dtype(inner) or facts.dtype(initial))
    elif kind(owner) == "Scan" and facts.opset > 8:
        states = len(owner.inputs) - attribute(owner, "num_scan_inputs")
        axes = attribute(owner, "scan_input_axes", [0] * len(owner.inputs))
        for index, (inner, outer) in enumerate(zip(body.inputs, owner.inputs, strict=False)):
            shape = facts.shape(outer)
            if shape is not None:
                dims = list(shape)
                if index >= states:
                    del dims[axes[index - states]]
                facts[inner] = Fact(facts.dtype(outer), tuple(dims))


def common(a: Fact, b: Fact, facts: Facts) -> Fact:
    """What holds for a value that is either of two."""
    shape = None
    if a.shape is not None and b.shape is not None and len(a.shape) == len(b.shape):
        sizes = zip(a.shape, b.shape, strict=True)
        shape = tuple(x if x == y else facts.symbols.unknown() for x, y in sizes)
    return Fact(a.dtype or b.dtype, shape)


def branches(node: ir.Node, facts: Facts) -> list[Fact]:
    outputs = (attribute(node, name).outputs for name in ("then_branch", "else_branch"))
    return [common(facts[a], facts[b], facts) for a, b in zip(*outputs, strict=True)]


def loop(node: ir.Node, facts: Facts) -> list[Fact]:
    outputs, initial = attribute(node, "body").outputs[1:], node.inputs[2:]
    results = [common(facts[a], facts[b], facts) for a, b in zip(initial, outputs, strict=False)]
    for output in outputs[len(initial) :]:
        # With no turn at all, the runtime picks the sizes of a scan output.
        rank = facts.rank(output)
        sizes = None if rank is None else tuple(facts.symbols.unknown() for _ in range(rank + 1))
        results.append(Fact(facts.dtype(output), sizes))
    return results


def scan(node: ir.Node, facts: Facts) -> list[Fact]:
    need(facts.opset > 8 or None)
    states = len(node.inputs) - attribute(node, "num_scan_inputs")
    scanned = facts.shape(node.inputs[states])
    length = (
        scanned[attribute(node, "scan_input_axes", [0])[0]] if scanned else facts.symbols.unknown()
    )
    results = [Fact(facts.dtype(value), facts.shape(value)) for value in node.inputs[:states]]
    outputs = attribute(node, "body").outputs[states:]
    for output, axis in zip(
        outputs, attribute(node, "scan_output_axes", [0] * len(outputs)), strict=True
    ):
        shape = facts.shape(output)
        if shape is not None:
            place = axis % (len(shape) + 1)
            shape = (*shape[:place], length, *shape[place:])
        results.append(Fact(facts.dtype(output), shape))
    return results


define("If", branches, attributes="then_branch else_branch")
define("Loop", loop, attributes="body")
define(
    "Scan",
    scan,
    attributes="""body num_scan_inputs directions scan_input_axes scan_input_directions
    scan_output_axes scan_output_directions""",
)
