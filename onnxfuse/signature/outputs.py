"""What a graph says about each of its outputs, so that the graph can be let go."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Literal

import onnx_ir as ir

from onnxfuse.graph.dataflow import SHAPE_READERS, data_values, made_from
from onnxfuse.signature.decisions import NMS, PICKS, Decision
from onnxfuse.signature.endings import Ending, find_ending
from onnxfuse.signature.precision import RELATIVE, Precision, output_precisions

_SCORE_WORDS = re.compile("logit|prob|class")
_EMBEDDING_WORDS = re.compile("embed|hidden|feature|pool")


@dataclass(frozen=True)
class OutputTraits:
    precision: Precision
    ending: Ending
    named: Literal["classes", "embedding"] | None  # what its name suggests
    follows_data: bool  # it is made from the elements of an input
    decided: bool  # a threshold or a choice at the end of the model comes before it
    picked: bool  # by ArgMax, TopK or non-maximum suppression
    # Its rows are those that passed a threshold or the suppression, or were among the best.
    selected: Literal["passed", "best"] | None

    @property
    def may_be_scores(self) -> bool:
        """A guess, for what only adds to a check or offers a flag."""
        return self.named == "classes" or (not self.named and self.ending.is_product)

    @property
    def has_a_kind(self) -> bool:
        """Whether anything suggests that it holds more than plain numbers."""
        ending = self.ending
        is_shown = ending.is_product or ending.is_squashed or ending.op == "norm"
        return bool(is_shown or self.named or self.decided or ending.op.endswith("Classifier"))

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
            find_ending(value, data),
            _named(value.name or ""),
            value in data,
            value in decided,
            value in picked,
            "passed" if value in passed else "best" if value in best else None,
        )
        for value in graph.outputs
    }


def _named(name: str) -> Literal["classes", "embedding"] | None:
    if _SCORE_WORDS.search(name.lower()):
        return "classes"
    return "embedding" if _EMBEDDING_WORDS.search(name.lower()) else None
