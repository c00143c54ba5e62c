"""The work and the memory of one run, at given dimensions."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

import onnx_ir as ir

from onnxfuse.engine import driver
from onnxfuse.engine.workspace import Workspace
from onnxfuse.errors import InputError
from onnxfuse.graph.facts import Fact, Facts
from onnxfuse.graph.interface import axis_key
from onnxfuse.inspection.flops import flops
from onnxfuse.inspection.memory import activations, peak_bytes
from onnxfuse.ops.onnx_inference import DISPUTED, infer_standard
from onnxfuse.patterns import Extensions
from onnxfuse.report.inspection import Cost
from onnxfuse.rules.simplify.constants import constant_folding, constant_if, shape_arithmetic
from onnxfuse.runtimes.target import Target
from onnxfuse.targets.inline import inline_functions


def cost_of(
    model: ir.Model, dims: Mapping[str, int], weight_bytes: int, extensions: Extensions
) -> Cost:
    """The model is changed: its functions are inlined, as a runtime would."""
    inline_functions(model)
    workspace = Workspace(model, Target())
    graph, facts = model.graph, workspace.facts
    # Sizes that runtimes may round either way are too unsure for a rewrite, but do for a cost.
    estimates = dict.fromkeys(DISPUTED, partial(infer_standard, trusting=True))
    facts.custom_ops = estimates | extensions.shape_functions
    assumed = _pin_inputs(graph, facts, dims)
    # This infers every shape. Some need constants folded, and a branch not taken is free.
    driver.run(workspace, (shape_arithmetic, constant_folding, constant_if))
    fed = [value for value in graph.inputs if value.const_value is None]
    made = activations(graph)
    return Cost(
        dims=dict(dims),
        assumed_dims=assumed,
        flops=flops(graph, facts),
        weight_bytes=weight_bytes,
        input_bytes=sum(facts.nbytes(value) or 0 for value in fed),
        peak_activation_bytes=peak_bytes(graph, made, facts),
        unsized_values=sum(facts.nbytes(value) is None for value in (*fed, *made)),
    )


def _pin_inputs(graph: ir.Graph, facts: Facts, dims: Mapping[str, int]) -> list[str]:
    """Give every input a fixed shape. Returns the dimensions that were taken as 1."""
    labels = {
        name: axis_key(value.name or "", axis)
        if name.startswith("#")
        else facts.symbols.declared.get(name, name)
        for name, (value, axis) in facts.sources.items()
        if value.const_value is None
    }
    for name, size in dims.items():
        if name not in labels.values():
            present = ", ".join(dict.fromkeys(labels.values())) or "none"
            raise InputError(f"--dim: no input has a dimension '{name}'; there are {present}")
        if not isinstance(size, int) or size < 0:
            raise InputError(f"--dim: '{name}' cannot be {size!r}")
    sizes = {name: dims.get(label, 1) for name, label in labels.items()}
    for value in graph.inputs:
        fact = facts[value]
        if value.const_value is not None:
            facts[value] = facts[ir.Value(const_value=value.const_value)]
        elif fact.shape is not None:
            shape = tuple(facts.symbols.evaluate(dim, sizes) for dim in fact.shape)
            facts[value] = Fact(fact.dtype, shape)
    return [label for label in dict.fromkeys(labels.values()) if label not in dims]
