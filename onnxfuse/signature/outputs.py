"""What a graph says about each of its outputs, so that the graph can be let go."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Literal

import onnx_ir as ir

from onnxfuse.graph.dataflow import MOVERS, PRODUCTS, SHAPE_READERS, data_values, made_from
from onnxfuse.signature.decisions import NMS, PICKS, Decision
from onnxfuse.signature.precision import RELATIVE, Precision, output_precisions

OutputKind = Literal["scores", "embeddings"]

_SCORE_WORDS = re.compile("logit|prob|class")
_EMBEDDING_WORDS = re.compile("embed|hidden|feature|pool")
_POOLING = {"Div", "ReduceMean", "GlobalAveragePool"}


@dataclass(frozen=True)
class OutputTraits:
    precision: Precision
    kind: OutputKind | None
    follows_data: bool  # it is made from the elements of an input
    decided: bool  # a threshold or a choice at the end of the model comes before it
    picked: bool  # by ArgMax, TopK or non-maximum suppression
    # Its rows are those that passed a threshold or the suppression, or were among the best.
    selected: Literal["passed", "best"] | None

    def rounded_to(self, dtype: str | None) -> OutputTraits:
        """The traits for a comparison with values that were stored in this type."""
        if RELATIVE.get(dtype or "", 0) <= RELATIVE[self.precision.narrowest]:
            return self
        return replace(self, precision=Precision(dtype or ""))


def survey_outputs(model: ir.Model, decisions: list[Decision]) -> dict[str, OutputTraits]:
    graph = model.graph
    data, precisions = data_values(graph), output_precisions(model)
    nodes = [decision.node for decision in decisions]

    def after(chosen: list[ir.Node]) -> set[ir.Value]:
        results = [value for node in chosen for value in node.outputs]
        return (
            made_from(graph, results, lambda n: n.op_type not in SHAPE_READERS)
            if results
            else set()
        )

    decided, picked = after(nodes), after([node for node in nodes if node.op_type in PICKS])
    filters = (node for node in graph if node.op_type in (NMS, "NonZero", "Compress"))
    passed = after([node for node in filters if node.outputs[0] in decided])
    best = after([node for node in nodes if node.op_type == "TopK"])
    return {
        value.name or "": OutputTraits(
            precisions[value.name or ""],
            _kind(value, data),
            value in data,
            value in decided,
            value in picked,
            "passed" if value in passed else "best" if value in best else None,
        )
        for value in graph.outputs
    }


def _kind(output: ir.Value, data: set[ir.Value]) -> OutputKind | None:
    name = (output.name or "").lower()
    if _SCORE_WORDS.search(name):
        return "scores"
    if _EMBEDDING_WORDS.search(name):
        return "embeddings"
    node = output.producer()
    while node is not None:
        varying = [value for value in node.inputs if value in data]
        is_affine = node.op_type in ("Add", "Mul", "Div") and len(varying) == 1
        if not varying or not (is_affine or node.op_type in MOVERS):
            break
        node = varying[0].producer()
    op = node.op_type if node else ""
    if op in ("Softmax", "LogSoftmax") or (op in PRODUCTS and "Conv" not in op):
        return "scores"
    return "embeddings" if op in _POOLING or op.endswith("Normalization") else None
