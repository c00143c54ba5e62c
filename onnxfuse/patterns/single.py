"""Finds or applies one match of a rule, outside `optimize`. The work is done on a copy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from onnxfuse.engine import driver
from onnxfuse.engine.rule import Rule
from onnxfuse.engine.workspace import Workspace
from onnxfuse.errors import InputError
from onnxfuse.graph.nodes import kind, label, walk
from onnxfuse.patterns.graphs import Graph, Model, copy_of, overwrite
from onnxfuse.rules import SIMPLIFY
from onnxfuse.runtimes.deployment import Deployment
from onnxfuse.targets import LOWERINGS
from onnxfuse.targets.finish import finish, reopen


@dataclass(frozen=True)
class PatternMatch:
    """A region that a pattern can fuse."""

    pattern: str
    anchor: str  # the output of the node that it was found from
    nodes: tuple[str, ...]  # by name, or by first output where a node has no name


def find(rules: Sequence[Rule], graph: Model | Graph) -> PatternMatch | None:
    found = _fuse_first(rules, graph, None)
    return None if found is None else found[1]


def apply(rules: Sequence[Rule], model: Model, match: PatternMatch) -> None:
    if isinstance(model, onnx.GraphProto | ir.Graph):
        raise InputError(
            "apply_fusion needs the model and not its graph: "
            "a fused node needs a function or an opset import, which belong to the model"
        )
    if not isinstance(match, PatternMatch) or match.pattern != rules[0].name:
        raise InputError(f"{match!r} is not a match of the pattern '{rules[0].name}'")
    found = _fuse_first(rules, model, match.anchor)
    if found is None:
        raise InputError(f"the match at '{match.anchor}' is not in this model; find a new one")
    workspace = found[0]
    refinements = [each for each in rules if all(op.startswith("private.") for op in each.roots)]
    driver.run(workspace, refinements)
    driver.run(workspace, LOWERINGS, SIMPLIFY)
    finish(workspace, SIMPLIFY)
    overwrite(model, workspace.model)


def _fuse_first(
    rules: Sequence[Rule], graph: Model | Graph, anchor: str | None
) -> tuple[Workspace, PatternMatch] | None:
    model = copy_of(graph)
    workspace = reopen(model, Deployment().target_for(model.opset_imports.get("", 0)))
    # The rest of the model is left as it is, unless only simplifying uncovers the match.
    for preparation in ((), SIMPLIFY):
        driver.run(workspace, preparation)
        labels = {node: label(node) for node in walk(workspace.graph)}
        for node in labels:
            name = node.outputs[0].name if node.outputs else None
            for rule in rules if name and anchor in (None, name) else ():
                if kind(node) in rule.roots and driver.attempt(rule, node, workspace) is not None:
                    nodes = tuple(labels[each] for each in labels if not workspace.is_alive(each))
                    workspace.tidy(reorder=True)
                    return workspace, PatternMatch(rule.name, name or "", nodes)
    return None
