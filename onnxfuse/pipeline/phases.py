"""The rewrites in order: simplify, recognise, prune, lower."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from difflib import get_close_matches

import onnx
import onnx_ir as ir

from onnxfuse import rules
from onnxfuse.engine import driver
from onnxfuse.engine.regions import Recorder
from onnxfuse.engine.target import Target
from onnxfuse.engine.workspace import Workspace
from onnxfuse.errors import InputError
from onnxfuse.graph.nodes import kind, label, walk
from onnxfuse.graph.shapes import forget
from onnxfuse.options import PRECISIONS, TARGETS, Options
from onnxfuse.patterns import Extensions, load_extensions
from onnxfuse.pipeline.interface import narrow_interface
from onnxfuse.rules.prune.padding import remove_padding
from onnxfuse.rules.prune.rows import remove_unread_rows
from onnxfuse.targets import FALLBACKS, LOWERINGS, decompose, inline, opset
from onnxfuse.verify import Padding, resolve_provider

# Before 7, arithmetic broadcasts by other rules.
_OPSETS = range(7, onnx.defs.onnx_opset_version() + 1)


@dataclass(frozen=True)
class Plan:
    """All that decides how a model is rewritten."""

    options: Options
    provider: str
    extensions: Extensions = field(default_factory=Extensions)
    alternatives: frozenset[str] = frozenset()
    budget: int | None = None


def make_plan(options: Options) -> Plan:
    """Check the options that need no model, and read the user's patterns."""
    for flag, value, choices in (
        ("--target", options.target, TARGETS),
        ("--precision", options.precision, (*PRECISIONS, None)),
    ):
        if value not in choices:
            raise InputError(
                f"{flag} must be one of {', '.join(filter(None, choices))}, not '{value}'"
            )
    if options.max_error is not None and options.precision is None:
        raise InputError("--max-error is the budget of --precision, which was not given")
    extensions = load_extensions(options.patterns)
    known = [each.name for each in rules.catalog()] + [each.name for each in extensions.rules]
    for name in (*options.disable, *options.require):
        if name not in known:
            guesses = "".join(
                f"did you mean {guess}? " for guess in get_close_matches(name, known, 1)
            )
            raise InputError(f"there is no rule '{name}'; {guesses}`onnxfuse rules` lists them")
    return Plan(options, resolve_provider(options.provider), extensions)


def rewrite(
    model: ir.Model, plan: Plan, recorder: Recorder | None = None
) -> tuple[Workspace, Padding | None]:
    """Rewrite the model in place, up to the point where only its finishing is left."""
    options = plan.options
    narrow_interface(model, options)
    workspace = _open(model, plan, recorder)

    if not _is_known(model):
        workspace.journal.notes.append(
            f"No rule ran: onnxfuse knows opsets {_OPSETS[0]} to {_OPSETS[-1]}."
        )
        return workspace, None

    options.progress("Simplifying")
    # A user's chain may be written for the model as it is, or for what simplifying uncovers.
    driver.run(workspace, plan.extensions.rules)
    driver.run(workspace, rules.SIMPLIFY)
    if workspace.journal.simplifications["constant-if"]:
        # What follows an If was inferred for both its branches.
        forget(model.graph, workspace.facts)
        driver.run(workspace, rules.SIMPLIFY)
    _limit_opset(workspace)

    options.progress("Recognising")
    _recognise(workspace, plan)

    options.progress("Removing unread work")
    while remove_unread_rows(workspace):
        driver.run(workspace, rules.SIMPLIFY)
        _recognise(workspace, plan)
    padding = _remove_padding(workspace, options)

    options.progress("Lowering")
    for stage in rules.SCHEDULE:
        driver.run(workspace, stage, rules.SIMPLIFY)
    driver.run(workspace, (*LOWERINGS, *FALLBACKS), rules.SIMPLIFY)
    opset.raise_as_needed(workspace)
    driver.run(workspace, (*rules.SIMPLIFY, *rules.FINAL))
    if options.target == "onnx":
        _require_standard_ops(workspace)
    return workspace, padding


def _is_known(model: ir.Model) -> bool:
    return model.opset_imports.get("", _OPSETS[0]) in _OPSETS


def _open(model: ir.Model, plan: Plan, recorder: Recorder | None) -> Workspace:
    """A workspace on the model, with its functions inlined and its fused ops taken apart."""
    options = plan.options
    current = model.opset_imports.get("", 0)
    ceiling = max(current, opset.HIGHEST) if options.opset is None else options.opset
    target = Target(options.target, plan.provider, ceiling, alternatives=plan.alternatives)
    contracts = inline.take_our_contracts(model)
    while True:
        inline.inline_functions(model)
        workspace = Workspace(model, target, options.disable)
        workspace.recorder, workspace.budget = recorder, plan.budget
        workspace.facts.custom_ops = plan.extensions.shape_functions
        nodes = list(walk(model.graph))
        workspace.remove_dead(nodes, even_opaque=set(nodes) if options.outputs else ())
        workspace.tidy(reorder=False)
        decompositions = decompose.rules_for(workspace)
        present = {kind(node) for node in nodes}
        if _is_known(model) and any(present & each.roots for each in decompositions):
            driver.run(workspace, decompositions)
            # Simplifying may uncover the shapes that the remaining ones need.
            if any(
                workspace.is_alive(n) and kind(n) in r.roots for n in nodes for r in decompositions
            ):
                driver.run(workspace, (*decompositions, *rules.SIMPLIFY))
        # A call whose shapes are not known cannot be taken by its name, so its body is used.
        left = {node.op_identifier() for node in nodes if workspace.is_alive(node)}
        needed = [function for function in contracts if function.identifier() in left]
        if not needed:
            return workspace
        model.functions.update({function.identifier(): function for function in needed})
        contracts = []


def _limit_opset(workspace: Workspace) -> None:
    reach, obstacle = opset.reachable(workspace)
    if reach < workspace.target.ceiling:
        workspace.target = replace(workspace.target, ceiling=reach, ceiling_cause=obstacle)


def _recognise(workspace: Workspace, plan: Plan) -> None:
    for stage in (plan.extensions.rules, *rules.RECOGNISE):
        driver.run(workspace, stage, rules.SIMPLIFY)


def _remove_padding(workspace: Workspace, options: Options) -> Padding | None:
    if not (workspace.target.is_cpu_runtime or options.skip_padding):
        return None
    removed = remove_padding(workspace, skip=options.skip_padding)
    if removed is None or not removed[1]:
        return None
    mask, outputs = removed
    return Padding(mask.input.name or "", mask.real_is_nonzero, outputs)


def _require_standard_ops(workspace: Workspace) -> None:
    for node in walk(workspace.graph):
        contrib = node.domain == "com.microsoft" or kind(node) == "SimplifiedLayerNormalization"
        if contrib:
            reasons = [
                each.reason for each in workspace.journal.declines if each.node == label(node)
            ]
            cause = reasons[0] if reasons else "onnxfuse knows no standard form of it"
            raise InputError(
                f"--target onnx cannot decompose {node.domain}::{node.op_type} "
                f"'{label(node)}': {cause}"
            )
