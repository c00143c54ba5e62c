"""Inlines a model's local functions, so that rules see what they compute."""

from __future__ import annotations

import onnx_ir as ir
from onnx_ir.passes.common import OutputFixPass, RemoveUnusedFunctionsPass

from onnxfuse.graph.inlining import inline_calls
from onnxfuse.graph.nodes import kind_of, root_graphs, subgraphs, walk
from onnxfuse.graph.schemas import schema_at
from onnxfuse.runtimes.deployment import ONNXRUNTIME
from onnxfuse.runtimes.runtime import runtime_named


def inline_functions(model: ir.Model) -> None:
    if not model.functions:
        return
    awkward = {
        node.op_identifier()
        for graph in root_graphs(model)
        for node in walk(graph)
        if (called := model.functions.get(node.op_identifier())) is not None
        and (
            subgraphs(node)
            or len(node.inputs) > len(called.inputs)
            or len(node.outputs) != len(called.outputs)
        )
    }
    inlinable = {
        key
        for key, function in model.functions.items()
        if key not in awkward and _adopt_opsets(function, model)
    }
    OutputFixPass()(model)
    inline_calls(model, inlinable)
    RemoveUnusedFunctionsPass()(model)  # type: ignore[no-untyped-call]


def _adopt_opsets(function: ir.Function, model: ir.Model) -> bool:
    """Give the function the model's opsets, if its body is what runs and means the same in them."""
    op, opset = kind_of(function.domain, function.name), model.opset_imports.get("", 1)
    if runtime_named(ONNXRUNTIME).kernels(op, opset) or (
        not function.domain and schema_at(op, opset)
    ):
        return False  # A runtime's own op of that name beats the function.
    for domain, own in function.opset_imports.items():
        wanted = model.opset_imports.setdefault(domain, own)
        ops = {node.op_type for node in walk(function.graph) if node.domain == domain}
        if own != wanted and any(domain or _version(op, own) != _version(op, wanted) for op in ops):
            return False
    function.opset_imports.update(
        {domain: model.opset_imports[domain] for domain in function.opset_imports}
    )
    return True


def _version(op_type: str, opset: int) -> int | None:
    schema = schema_at(op_type, opset)
    return None if schema is None else schema.since_version
